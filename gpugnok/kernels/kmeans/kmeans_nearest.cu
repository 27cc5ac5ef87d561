// Each row's nearest centre and, unless `distances` is null, its squared distance and the inertia.
//
// Block:  THREADS rows at a time, against every tile of centres. With LABELLED, kmeans_screen and
//         kmeans_recheck have done that, and the nearest centres are in `found`.
// Thread: takes one row's distance from differences, free of the cancellation in a score.
// Moves:  WIDTH values in, and a label and a distance out, a row. Rows wider than a chunk are
//         staged again for each tile of centres, from cache as far as it holds them.
#include "kmeans/kmeans.cuh"
#include "kmeans/nearest_centre.cuh"

struct Shared {
  Tiles tiles;
  u64 accumulators[SUMS_OFFSET];
};

DEVICE real squared_distance(Tiles& tiles, const real* rows, int count, const Coefficients& centres,
                             int label) {
  const real* centre = centres.lines + i64(label) * WIDTH;
  real sum = 0;
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    if (CHUNKS > 1 || LABELLED) {
      __syncthreads();
      stage<THREADS, true>(tiles.rows, Consecutive{rows}, count, chunk, centres.origin);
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
                      const real* __restrict__ centre_buffer, i32 k, i32 first_label,
                      const i32* found, i32* labels, real* distances, u64* accumulators) {
  Shared& shared = shared_memory<Shared>();
  clear_accumulators(shared.accumulators,
                     SUMS_OFFSET);  // staging has a barrier before the first use
  const Coefficients centres = tiled_coefficients(centre_buffer, k);

  for (i64 top = i64(blockIdx.x) * THREADS; top < n; top += i64(gridDim.x) * THREADS) {
    const int count = int(lesser<i64>(THREADS, n - top));
    const i64 row = top + threadIdx.x;
    const int label =
        LABELLED ? (row < n ? found[row] : 0)
                 : nearest_centre(shared.tiles, Consecutive{rows + top * WIDTH}, count, centres, k);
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
    add_inertia(shared.accumulators, share);
  }
  publish_accumulators(accumulators, shared.accumulators, SUMS_OFFSET);
}
