// The targets and the weights that a metric of early stopping reads.
//
// Thread: one row, a grid apart.
// Moves:  a row's target and weight, in and out.
#include "tree/objective.cuh"

KERNEL mark_validation_rows(const i64* __restrict__ packed, const real* __restrict__ targets,
                            const real* __restrict__ weights, i64 n, i64 first_row,
                            real* __restrict__ own_targets, real* __restrict__ own_weights) {
  const Objective& objective = objective_at(packed);
  for (i64 row = i64(blockIdx.x) * THREADS + threadIdx.x; row < n;
       row += i64(gridDim.x) * THREADS) {
    const bool counts = !objective.held_threshold || objective.holds_out(first_row + row);
    own_targets[row] = objective.target(targets, row);
    own_weights[row] = !counts ? real(0) : weights ? weights[row] : real(1);
  }
}
