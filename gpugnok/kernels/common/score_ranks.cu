// The weight of each of two classes, by where a row's last score lies among ascending marks.
//
// Thread: one row at a time, a grid apart. The marks it searches stay in the cache.
// Moves:  a row's weight in, and if that is positive its class and score.
#include "common/common.cuh"

KERNEL score_ranks(const real* __restrict__ scores, const real* __restrict__ targets,
                   const real* __restrict__ weights, i64 n, i32 columns,
                   const real* __restrict__ marks, i32 count, double scale, u64* accumulators) {
  const i64 grid = i64(gridDim.x) * THREADS;
  for (i64 row = i64(blockIdx.x) * THREADS + threadIdx.x; row < n; row += grid) {
    const double units = rint((weights ? weights[row] : 1) * scale);
    if (!(units > 0)) continue;
    const real score = scores[(row + 1) * columns - 1];
    int below = 0;
    for (int left = count; left > 1; left -= left / 2) {
      if (marks[below + left / 2] <= score) below += left / 2;
    }
    const int place = 2 * below + (score >= marks[below]) + (score > marks[below]);
    atomicAdd(accumulators + 2 * place + int(targets[row]), u64(units));
  }
}
