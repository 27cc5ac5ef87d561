// The nearest centre of each of THREADS rows, by float scores (see score_tiles.cuh).
//
// A thread keeps the best centre so far for each of its SPLIT rows. Shuffles then leave each thread
// with the winner of one row.
#pragma once

#include "common/score_tiles.cuh"

// Thread i gets the label of row i.
template <class RowAt>
DEVICE int nearest_centre(Tiles& tiles, RowAt row_at, int count, const Coefficients& centres,
                          int k) {
  real best[SPLIT];
  int labels[SPLIT];
  UNROLL
  for (int r = 0; r < SPLIT; ++r) best[r] = infinity(), labels[r] = 0;

  for (int first = 0; first < k; first += TILE_SCORES) {
    real scores[SPLIT][THREAD_SCORES];
    score_tile(tiles, row_at, count, centres, first, scores);
    UNROLL
    for (int c = 0; c < THREAD_SCORES; ++c) {
      UNROLL
      for (int r = 0; r < SPLIT; ++r) {
        labels[r] = scores[r][c] < best[r] ? score_index(first, c) : labels[r];
        best[r] = fmin(best[r], scores[r][c]);
      }
    }
  }

  // Each step halves the rows that a thread still answers for, and trades the rest with a partner.
  UNROLL
  for (int half = SPLIT / 2; half > 0; half /= 2) {
    const bool upper = threadIdx.x & half;
    UNROLL
    for (int r = 0; r < half; ++r) {
      const real kept = upper ? best[r + half] : best[r];
      const int kept_label = upper ? labels[r + half] : labels[r];
      const real other = __shfl_xor_sync(ALL_LANES, upper ? best[r] : best[r + half], half);
      const int label = __shfl_xor_sync(ALL_LANES, upper ? labels[r] : labels[r + half], half);
      const bool wins = other < kept || (other == kept && label < kept_label);
      best[r] = wins ? other : kept, labels[r] = wins ? label : kept_label;
    }
  }
  const int lane = threadIdx.x % WARP;
  return __shfl_sync(ALL_LANES, labels[0], lane % WARP_GROUPS * SPLIT + lane / WARP_GROUPS);
}
