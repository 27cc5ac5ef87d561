// Each row's nearest centre and, unless `distances` is null, its squared distance and the inertia.
//
// Block:  THREADS rows at a time, against every tile of centres (see score_tiles.cuh).
// Thread: keeps the best centre so far for each of its SPLIT rows. Shuffles then leave each thread
//         with the winner of one row, whose distance it takes from differences, free of the
//         cancellation in a score.
// Moves:  WIDTH values in, and a label and a distance out, a row. Rows wider than a chunk are
//         staged again for each tile of centres, from cache as far as it holds them.
#include "kmeans.cuh"
#include "score_tiles.cuh"

struct Shared {
  Tiles tiles;
  u64 totals[SUMS_CELL];
};

DEVICE int nearest_centre(Tiles& tiles, const real* rows, int count, const Scorers& centres,
                          int k) {
  real best[SPLIT];
  int labels[SPLIT];
  UNROLL
  for (int r = 0; r < SPLIT; ++r) best[r] = infinity(), labels[r] = 0;

  for (int first = 0; first < k; first += TILE_SCORERS) {
    real scores[SPLIT][THREAD_SCORERS];
    score_tile(tiles, rows, count, centres, first, scores);
    UNROLL
    for (int c = 0; c < THREAD_SCORERS; ++c) {
      UNROLL
      for (int r = 0; r < SPLIT; ++r) {
        labels[r] = scores[r][c] < best[r] ? scorer_of(first, c) : labels[r];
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
  return labels[0];
}

DEVICE real squared_distance(Tiles& tiles, const real* rows, int count, const Scorers& centres,
                             int label) {
  const real* centre = centres.lines + i64(label) * WIDTH;
  real sum = 0;
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    if (CHUNKS > 1) {
      __syncthreads();
      stage<THREADS, true>(tiles.rows, rows, count, chunk, centres.origin);
      __syncthreads();
    }
    UNROLL_BY(8)
    for (int offset = 0; offset < CHUNK; offset += PACK) {
      const int column = chunk * CHUNK + offset;
      if (column < WIDTH) {
        const Pack<PACK> x = load<PACK>(tiles.rows + threadIdx.x * PITCH + offset);
        sum = plus_squared_distance(sum, x, load<PACK>(centre + column));
      }
    }
  }
  return sum;
}

KERNEL kmeans_nearest(const real* __restrict__ rows, const real* __restrict__ weights, i64 n,
                      const real* __restrict__ centre_buffer, i32 k, i32 first_label, i32* labels,
                      real* distances, u64* totals) {
  Shared& shared = shared_memory<Shared>();
  clear_cells(shared.totals, SUMS_CELL);  // compare() has a barrier before the first use
  const Scorers centres = tiled_scorers(centre_buffer, k);

  for (i64 top = i64(blockIdx.x) * THREADS; top < n; top += i64(gridDim.x) * THREADS) {
    const int count = int(lesser<i64>(THREADS, n - top));
    const i64 row = top + threadIdx.x;
    const int label = nearest_centre(shared.tiles, rows + top * WIDTH, count, centres, k);
    if (!distances) {
      if (row < n) labels[row] = label;
      continue;
    }

    real distance = squared_distance(shared.tiles, rows + top * WIDTH, count, centres, label);
    real share = 0;
    if (row < n) {
      const real earlier = first_label ? distances[row] : infinity();
      if (first_label == 0 || distance < earlier) {
        labels[row] = first_label + label, distances[row] = distance;
      } else {
        distance = earlier;
      }
      const real weight = weights ? weights[row] : real(1);
      if (weight > 0) share = weight * distance;
    }
    add_inertia(shared.totals, share);
  }
  publish_cells(totals, shared.totals, SUMS_CELL);
}
