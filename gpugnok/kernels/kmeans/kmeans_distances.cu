// The distance from each row to every centre.
//
// Block:  THREADS rows at a time, against every tile of centres (see score_tiles.cuh).
// Thread: SPLIT rows by 8 centres; neighbouring threads write neighbouring centres.
// Moves:  WIDTH values in and k out, a row.
#include "common/score_tiles.cuh"
#include "kmeans/kmeans.cuh"

KERNEL kmeans_distances(const real* __restrict__ rows, i64 n,
                        const real* __restrict__ centre_buffer, i32 k, real* distances) {
  Tiles& tiles = shared_memory<Tiles>();
  const Coefficients centres = tiled_coefficients(centre_buffer, k);

  for (i64 top = i64(blockIdx.x) * THREADS; top < n; top += i64(gridDim.x) * THREADS) {
    const int count = int(lesser<i64>(THREADS, n - top));
    for (int first = 0; first < k; first += TILE_SCORES) {
      real sums[SPLIT][THREAD_SCORES] = {};
      compare(tiles, Consecutive{rows + top * WIDTH}, count, centres, first, sums,
              [](real sum, Pack<FULL_PACK> x, Pack<FULL_PACK> c) {
                return plus_squared_distance(sum, x, c);
              });
      write_tile(tiles, distances, n, k, top, first, sums, [](real sum) { return sqrt(sum); });
    }
  }
}
