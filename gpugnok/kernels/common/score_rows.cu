// Every linear score of each row: predictions, margins, projections.
//
// Block:  THREADS rows at a time, against every tile of coefficients (see score_tiles.cuh).
// Thread: SPLIT rows by 8 coefficients; neighbouring threads write neighbouring scores.
// Moves:  WIDTH values in and `count` out, a row.
#include "common/score_tiles.cuh"

KERNEL score_rows(const real* __restrict__ rows, i64 n, const real* __restrict__ coefficient_buffer,
                  i32 count, real* scores, u64* accumulators) {
  Tiles& tiles = shared_memory<Tiles>();
  const Coefficients coefficients = tiled_coefficients(coefficient_buffer, count);
  real probe = 0;

  for (i64 top = i64(blockIdx.x) * THREADS; top < n; top += i64(gridDim.x) * THREADS) {
    for (int first = 0; first < count; first += TILE_SCORES) {
      real values[SPLIT][THREAD_SCORES];
      score_tile(tiles, Consecutive{rows + top * WIDTH}, int(lesser<i64>(THREADS, n - top)),
                 coefficients, first, values);
      write_tile(tiles, scores, n, count, top, first, values, [&](real score) {
        probe = fma(score, real(0), probe);  // turns NaN at a NaN or an infinity
        return score;
      });
    }
  }
  if (probe != 0) atomicAdd(accumulators, 1ull);
}
