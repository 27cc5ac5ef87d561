// Replace a wide network's scores by the loss's slope in them, and add the loss and the weight.
//
// Thread: one row. The grid covers them all.
// Warp:   32 rows, whose sums become integers.
// Moves:  a row's scores in and out, its target and its weight.
#include "mlp/mlp.cuh"

KERNEL mlp_residuals(real* scores, const i64* __restrict__ picks, i32 count, i32 outputs,
                     const real* __restrict__ targets, const real* __restrict__ weights,
                     i64 parameters, i32 classes, const real* __restrict__ terms, real batch_weight,
                     double factor, double limit, u64* accumulators) {
  const Loss rule{outputs, classes, terms, targets, weights};
  const i64 i = i64(blockIdx.x) * THREADS + threadIdx.x, row = i < count ? picks[i] : -1;
  real weight = row < 0 ? 0 : rule.weight(row) / batch_weight, loss = 0;
  if (weight > 0) {
    loss = weight * rule.of(row, scores + i * outputs, scores + i * outputs, weight);
  } else if (i < count) {
    for (int j = 0; j < outputs; ++j) scores[i * outputs + j] = 0;
  }
  loss = warp_sum(loss), weight = warp_sum(weight);
  const int lane = threadIdx.x % WARP;
  if (lane < 2)
    add_to_round(accumulators, parameters, parameters + lane, lane ? weight : loss, factor, limit);
}
