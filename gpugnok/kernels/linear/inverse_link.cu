// Each row's mean, from its score and any offset. Those that are not finite are counted.
//
// Thread: one row at a time.
// Moves:  a score and an offset in, and a mean out.
#include "common/common.cuh"

// `targets` is null, or has `pitch` values a row, of which the last is the offset.
KERNEL inverse_link(const real* __restrict__ scores, const real* __restrict__ targets, i64 pitch,
                    i64 n, i32 exponentiate, real* means, u64* overflows) {
  const i64 grid = i64(gridDim.x) * THREADS;
  for (i64 row = i64(blockIdx.x) * THREADS + threadIdx.x; row < n; row += grid) {
    const real score = scores[row] + (targets ? targets[(row + 1) * pitch - 1] : real(0));
    const real mean = exponentiate ? exp(score) : score;
    means[row] = mean;
    // Zero times a value is zero only if the value is finite.
    if (!(0 * score + 0 * mean == 0)) atomicAdd(overflows, 1ull);
  }
}
