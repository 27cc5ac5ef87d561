// Copy one slice of a step's rows into a wide network's first layer, each followed by a 1.
//
// Warp:  one row at a time. Places that have no row get zeros.
// Moves: a row's values, in and out.
#include "mlp/mlp_batches.cuh"

KERNEL mlp_gather(i64 step, i32 partition, i64 skipped, i32 count, const i64* __restrict__ shares,
                  const i64* __restrict__ blocks, i64 first_row, const real* __restrict__ values,
                  const real* __restrict__ weights, i32 width, i32 pitch, i64* __restrict__ picks,
                  real* __restrict__ layer) {
  const Share& share = reinterpret_cast<const Share*>(shares)[partition];
  const i64 begin = share.begin(step) + skipped, end = share.begin(step + 1);
  const int lane = threadIdx.x % WARP, warps = gridDim.x * (THREADS / WARP);
  for (int i = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP; i < count; i += warps) {
    const i64 row = begin + i < end ? pick(share, begin + i, blocks, first_row, weights) : -1;
    if (lane == 0) picks[i] = row;
    for (int j = lane; j <= width; j += WARP) {
      layer[i64(i) * pitch + j] = j == width ? real(1)
                                  : row < 0  ? real(0)
                                             : values[row * width + j];
    }
  }
}
