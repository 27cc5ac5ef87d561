// Copy `count` rows into a wide network's first layer or out of its last, and count the threads
// that meet a value that is not finite. Rows up to `lines` get zeros, and spare columns ones.
//
// Thread: one value at a time.
// Moves:  a row's values, in and out.
#include "mlp/mlp.cuh"

KERNEL mlp_copy(const real* __restrict__ from, i64 count, i32 width, real* __restrict__ to,
                i64 lines, i32 pitch, u64* accumulators) {
  bool finite = true;
  const i64 grid = i64(gridDim.x) * THREADS;
  for (i64 i = i64(blockIdx.x) * THREADS + threadIdx.x; i < lines * pitch; i += grid) {
    const i64 row = i / pitch, column = i % pitch;
    const real value = column >= width ? real(1)
                       : row < count   ? from[row * width + column]
                                       : real(0);
    to[i] = value;
    finite &= is_finite(value);
  }
  if (!finite) atomicAdd(accumulators, 1ull);
}
