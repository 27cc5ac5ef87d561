// Each target's weighted sums of squared and absolute residuals.
//
// Warp:   one block of rows. Each lane sums every 32nd, in order, and the warp adds the lanes up.
// Moves:  a row's weight in, and if that is positive its targets and scores.
#include "common/accumulators.cuh"

KERNEL residual_sums(const real* __restrict__ scores, const real* __restrict__ targets,
                     const real* __restrict__ weights, i64 n, i32 columns, u64* accumulators) {
  const int lane = threadIdx.x % WARP;
  const i64 warp = (i64(blockIdx.x) * THREADS + threadIdx.x) / WARP;
  for (i64 top = warp * BLOCK_ROWS; top < n; top += i64(gridDim.x) * THREADS / WARP * BLOCK_ROWS) {
    for (int column = 0; column < columns; ++column) {
      double squares = 0, sizes = 0;
      for (i64 row = top + lane; row < lesser<i64>(top + BLOCK_ROWS, n); row += WARP) {
        const double weight = weights ? weights[row] : 1;
        if (!(weight > 0)) continue;
        const i64 at = row * columns + column;
        const double size = fabs(double(targets[at]) - scores[at]);
        squares += weight * size * size, sizes += weight * size;
      }
      squares = warp_sum(squares), sizes = warp_sum(sizes);
      u64* own = accumulators + 1 + i64(2 * column + lane % 2) * EXACT_DIGITS;
      if (lane < 2) add_exact(own, lane ? sizes : squares, accumulators);
    }
  }
}
