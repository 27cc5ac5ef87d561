// One step of Adam from a round's merged accumulators, which it clears for the next round.
//
// Thread: one parameter at a time; or the loss, or the weight, which go to the state's header.
// Moves:  a parameter's two accumulators, its value and its two moments, in and out.
#include "common/common.cuh"

KERNEL mlp_adam(real rate, real keep, real take, real keep_square, real take_square, real epsilon,
                real decay, const i64* __restrict__ layers, i64 count, double unit,
                u64* accumulators, u64* header, real* state) {
  const i64 grid = i64(gridDim.x) * THREADS;
  for (i64 i = i64(blockIdx.x) * THREADS + threadIdx.x; i < count + 2; i += grid) {
    u64 *high = accumulators + 1 + i, *low = high + count + 2;
    const double sum = (double(i64(*high)) + double(i64(*low)) * (1.0 / (1 << LOW_BITS))) * unit;
    *high = *low = 0;
    if (i >= count) {
      reinterpret_cast<double*>(header)[1 + i - count] += sum;
      if (i == count) header[0] += accumulators[0], accumulators[0] = 0;
      continue;
    }
    // Each layer lists where its biases, which do not decay, begin and end.
    const i64* layer = layers;
    while (i >= layer[1]) layer += 2;
    const real slope = real(sum) + (i < layer[0] ? decay : real(0)) * state[i];
    const real mean = keep * state[count + i] + take * slope;
    const real square = keep_square * state[2 * count + i] + take_square * slope * slope;
    const real value = state[i] - rate * mean / (sqrt(square) + epsilon);
    // As in the CPU kernel, where subnormal numbers would be slow.
    state[i] = fabs(value) < real(0x1p-40) ? real(0) : value;
    state[count + i] = fabs(mean) < real(0x1p-100) ? real(0) : mean;
    state[2 * count + i] = square < real(0x1p-100) ? real(0) : square;
  }
}
