// Between two cuBLAS products: turn a batch's scores into residuals in place, and sum the loss.
//
// Thread: one row. A warp's 32 rows give one float sum of the loss.
// Moves:  a row's scores in and out, and its target, offset and weight.
#include "linear/logistic.cuh"

// The batch has `count` rows, a multiple of 32, from row `start` of the shard.
KERNEL logistic_residuals(real* scores, i64 start, i64 count, const real* __restrict__ targets,
                          const real* __restrict__ weights, i64 n,
                          const real* __restrict__ constants, real* probabilities,
                          u64* accumulators) {
  const i64 grid = i64(gridDim.x) * THREADS;
  for (i64 at = i64(blockIdx.x) * THREADS + threadIdx.x; at < count; at += grid) {
    const i64 row = start + at;
    Target target = {};
    if (row < n) target = read_target(targets, row, weights ? weights[row] : real(1), constants);
    real* kept = probabilities && row < n ? probabilities + row * CLASSES : nullptr;
    add_loss(accumulators, to_residuals(scores + at * SCORED, target, constants, kept));
  }
}
