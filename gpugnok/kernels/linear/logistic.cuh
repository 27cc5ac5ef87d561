// What the logistic kernels share. gpugnok/ops/linear/logistic.py describes the accumulators.
#pragma once

#include "common/accumulators.cuh"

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
DEVICE real to_residuals(real* values, int label, real weight, real* probabilities) {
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

// Add each lane's share of the loss. All lanes of a warp call this together.
DEVICE void add_loss(u64* accumulators, real share) {
  const real sum = warp_sum(share);
  if (threadIdx.x % WARP == 0) add_exact(accumulators + LOSS_OFFSET, sum, accumulators);
}
