// The loss of the trees so far, on the training rows and on those held out.
//
// Warp:   one block of rows. Each lane sums every 32nd, in order, and the warp adds the lanes up.
// Moves:  a row's target, weight and sums in; past two classes, a normaliser out.
#include "common/accumulators.cuh"
#include "tree/objective.cuh"

KERNEL tree_loss(const double* __restrict__ packed, const real* __restrict__ targets,
                 const real* __restrict__ weights, const real* __restrict__ sums, i64 n,
                 i64 first_row, real* __restrict__ normalisers, u64* accumulators) {
  const Objective objective(packed);
  const int lane = threadIdx.x % WARP, outputs = objective.outputs, kind = objective.kind;
  const double origin = objective.base[0];
  const i64 warp = (i64(blockIdx.x) * THREADS + threadIdx.x) / WARP;
  for (i64 top = warp * BLOCK_ROWS; top < n; top += i64(gridDim.x) * THREADS / WARP * BLOCK_ROWS) {
    double parts[LOSS_SUMS] = {};
    const i64 stop = lesser<i64>(top + BLOCK_ROWS, n), first = lesser(top + lane, stop - 1);
    // The branches below would keep any load from starting early, so the next row's starts here.
    real next_y = targets[first], next_sum = sums[first * outputs];
    UNROLL_BY(1)
    for (i64 row = top + lane; row < stop; row += WARP) {
      const real y = next_y, sum = next_sum, *own = sums + row * outputs;
      if (row + WARP < stop) next_y = targets[row + WARP], next_sum = own[WARP * i64(outputs)];
      const double margin = origin + sum;
      double loss, size = 0;
      if (kind == LOGISTIC) {
        loss = fmax(margin * (1 - 2 * y), 0.0) + log1p(exp(real(-fabs(margin))));
      } else if (kind == SOFTMAX) {
        double best = margin;
        UNROLL_BY(1)
        for (int c = 1; c < outputs; ++c) best = fmax(best, objective.base[c] + own[c]);
        real rest = -1;
        UNROLL_BY(1)
        for (int c = 0; c < outputs; ++c) rest += exp(real(objective.base[c] + own[c] - best));
        best += log1p(rest);
        normalisers[row] = real(best);
        loss = best - (objective.base[int(y)] + own[int(y)]);
      } else if (kind == POISSON) {
        const double mean = exp(margin);
        loss = mean - y * margin, size = fmax(mean, double(y)) * objective.unit;
      } else {
        size = (y - origin - sum) * objective.unit;
        loss = kind == SQUARED ? size * size / 2 : size * (objective.quantile - (size < 0));
      }
      const double weight = objective.weight(weights, row, y), fourth = size * size * (size * size);
      if (!(weight > 0)) continue;
      if (objective.holds_out(first_row + row)) {
        parts[2] += weight * loss, parts[3] += weight;
      } else {
        parts[0] += weight * loss, parts[1] += weight, parts[4] += fourth * fourth;
      }
    }
    UNROLL
    for (int k = 0; k < LOSS_SUMS; ++k) {
      const double sum = warp_sum(parts[k]);
      if (lane == k) add_exact(accumulators + 1 + k * EXACT_DIGITS, sum, accumulators);
    }
  }
}
