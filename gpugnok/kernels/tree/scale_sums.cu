// From sums of leaves to scores.
//
// Thread: one cell, a grid apart.
// Moves:  a row's sums in, with its offset if the targets have a pitch, and its scores out.
#include "common/common.cuh"

KERNEL scale_sums(const real* __restrict__ sums, i64 cells, const double* __restrict__ base,
                  i32 outputs, double divisor, i32 exponential, const real* __restrict__ targets,
                  i32 pitch, real* __restrict__ scores) {
  for (i64 i = i64(blockIdx.x) * THREADS + threadIdx.x; i < cells; i += i64(gridDim.x) * THREADS) {
    double score = base[outputs == 1 ? 0 : i % outputs] + sums[i] / divisor;
    if (pitch) score += targets[(i + 1) * pitch - 1];
    scores[i] = real(exponential ? exp(score) : score);
  }
}
