// A row's loss and residuals, in every family. gpugnok/ops/linear/logistic.py describes the
// accumulators, and families.py beside it the formula. Only the LOGIT link has more than one class.
#pragma once

#include "common/accumulators.cuh"

enum { LOGIT, LOG, IDENTITY, LINEAR };
enum { A_POWER, B_POWER, A_LOSS, B_LOSS, LOG_LOSS, A_HESSIAN, B_HESSIAN, PEARSON };

// Of two classes only the second is scored.
constexpr int UNSCORED = CLASSES == 2;
constexpr int SCORED = CLASSES - UNSCORED;

// Only a full unrolling keeps a row's scores in registers. Past 32 classes they are in memory.
#if CLASSES <= 32
#define UNROLL_CLASSES UNROLL
#else
#define UNROLL_CLASSES UNROLL_BY(4)
#endif

// Replace a row's scores by weight * (p - y), and give weight * its loss. Nothing is found by
// taking from 1, so a row that is classified almost surely still has all its digits.
DEVICE real class_residuals(real* values, int label, real weight, real* probabilities) {
  real top = UNSCORED ? real(0) : values[0], own_score = 0;
  UNROLL_CLASSES
  for (int m = 0; m < SCORED; ++m) {
    top = fmax(top, values[m]);
    if (m + UNSCORED == label) own_score = values[m];
  }
  const real unscored = UNSCORED ? exp(-top) : real(0);
  real own = label ? real(0) : unscored, others = label ? unscored : real(0);
  UNROLL_CLASSES
  for (int m = 0; m < SCORED; ++m) {
    values[m] = exp(values[m] - top);
    own += m + UNSCORED == label ? values[m] : real(0);
    others += m + UNSCORED == label ? real(0) : values[m];
  }

  const bool counts = weight > 0;  // else the scores may have overflowed
  const real total = own + others, part = weight / total;
  if (probabilities) {
    const real factor = sqrt(weight) / total;
    if (UNSCORED) probabilities[0] = counts ? factor * unscored : real(0);
    UNROLL_CLASSES
    for (int m = 0; m < SCORED; ++m)
      probabilities[m + UNSCORED] = counts ? factor * values[m] : real(0);
  }
  UNROLL_CLASSES
  for (int m = 0; m < SCORED; ++m) {
    values[m] = counts ? part * (m + UNSCORED == label ? -others : values[m]) : real(0);
  }
  return counts ? weight * (top - own_score + log1p(own == 1 ? others : total - 1)) : real(0);
}

// The same for a lone score, in a Tweedie family with the constants `k`.
DEVICE real tweedie_residual(real& value, real y, real weight, const real* k, real* root) {
  const real score = value;
  real residual = score - y, hessian = 1, loss = residual * residual * real(k[PEARSON] ? 1 : 0.5);
  if (LINK != LINEAR) {
    const real log_mean = LINK == LOG ? score : log(score), log_y = y > 0 ? log(y) : real(0);
    const real a = exp(k[A_POWER] * log_mean);
    real b = y, c = y;
    if (k[B_POWER] != 0 && y != 0) {
      b = y * exp(k[B_POWER] * log_mean);
      c = y > 0 ? exp(k[A_POWER] * log_y) : real(0);
    }
    residual = a - b, hessian = k[A_HESSIAN] * a + k[B_HESSIAN] * b;
    loss = k[LOG_LOSS] * (c * (log_mean - log_y)) + k[A_LOSS] * (a - c) + k[B_LOSS] * (b - c);
    if (k[PEARSON] != 0) loss = a > 0 ? residual * (residual / a) : real(0);
    // At a score that is not positive this is not finite, which counts as an overflow.
    if (LINK == IDENTITY) residual /= score, hessian = hessian / score / score;
  }
  const bool counts = weight > 0;
  value = counts ? weight * residual : real(0);
  if (root) *root = counts ? sqrt(weight * hessian) : real(0);
  return counts ? weight * loss : real(0);
}

// What the loss needs of a row besides its scores. The weight includes that of its class.
struct Target {
  real y, offset, weight;
};

DEVICE Target read_target(const real* targets, i64 row, real weight, const real* constants) {
  const real y = targets[row * (1 + OFFSET)];
  return {y, OFFSET ? targets[2 * row + 1] : real(0),
          LINK == LOGIT ? weight * constants[int(y)] : weight};
}

// Replace a row's SCORED scores by its residuals, and give its weighted loss. `kept` is null, or
// takes the row's CLASSES values for the Hessian.
DEVICE real to_residuals(real* values, Target target, const real* constants, real* kept) {
  if (LINK == LOGIT) return class_residuals(values, int(target.y), target.weight, kept);
  values[0] += target.offset;
  return tweedie_residual(values[0], target.y, target.weight, constants, kept);
}

// Add each lane's share of the loss. All lanes of a warp call this together.
DEVICE void add_loss(u64* accumulators, real share) {
  const real sum = warp_sum(share);
  if (threadIdx.x % WARP == 0) add_exact(accumulators + LOSS_OFFSET, sum, accumulators);
}
