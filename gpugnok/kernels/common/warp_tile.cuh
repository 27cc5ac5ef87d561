// A warp's own tile of 32 * LANE_ROWS rows in shared memory, for passes that score each row and
// then sum its columns. To score, a lane owns LANE_ROWS rows. To sum, it owns LANE_PACKS packs of
// columns in one of GROUPS groups of rows.
#pragma once

#include "common/coefficients.cuh"

constexpr int PACK = pack_length(WIDTH);
constexpr int PACKS = WIDTH / PACK;
constexpr int TILE_ROWS = WARP * LANE_ROWS;

// An odd number of packs from row to row puts neighbouring lanes' rows in different banks.
constexpr int PITCH = (PACKS | 1) * PACK;

constexpr int GROUPS = PACKS < WARP ? WARP / PACKS : 1;
constexpr int LANE_PACKS = ceil_div(PACKS, WARP);

DEVICE int tile_offset(int value) { return value + value / WIDTH * (PITCH - WIDTH); }

// A tile is one run of memory that starts on 16 bytes, whatever the width.
DEVICE void load_tile(real* tile, const real* from, int count, int lane) {
  constexpr int COPIES = TILE_ROWS * WIDTH / FULL_PACK;
  if (count == TILE_ROWS) {
    UNROLL
    for (int i = 0; i < ceil_div(COPIES, WARP); ++i) {
      const int value = (i * WARP + lane) * FULL_PACK;
      if (COPIES % WARP == 0 || value < TILE_ROWS * WIDTH) {
        begin_copy(tile + tile_offset(value), from + value);
      }
    }
  } else {
    for (int value = lane; value < TILE_ROWS * WIDTH; value += WARP) {
      tile[tile_offset(value)] = value < count * WIDTH ? from[value] : real(0);
    }
  }
}

// Bring the tile at row `top`, and this lane's weights. A row past `stop` weighs nothing.
DEVICE void fetch_tile(real* tile, const real* rows, const real* weights, i64 top, i64 stop,
                       int lane, real (&lane_weights)[LANE_ROWS]) {
  const int count = int(lesser<i64>(TILE_ROWS, stop - top));
  load_tile(tile, rows + top * WIDTH, count, lane);
  UNROLL
  for (int r = 0; r < LANE_ROWS; ++r) {
    const int row = r * WARP + lane;
    lane_weights[r] = row >= count ? real(0) : WEIGHTED ? weights[top + row] : real(1);
  }
}

// Have the tile after the one at `top` brought to the L2 cache. It pays only where the work on a
// tile takes about as long as its load.
DEVICE void prefetch_tile(const real* rows, i64 top, i64 stop) {
  if (top + 2 * TILE_ROWS <= stop) prefetch<TILE_ROWS * WIDTH>(rows + (top + TILE_ROWS) * WIDTH);
}

// Score this lane's rows against COUNT coefficients in shared memory, which all lanes read
// together.
template <int COUNT>
DEVICE void score_rows(const real* tile, int lane, const real* origin, const real* lines,
                       const real* offsets, real (&scores)[LANE_ROWS][COUNT]) {
  UNROLL
  for (int c = 0; c < COUNT; ++c) {
    UNROLL
    for (int r = 0; r < LANE_ROWS; ++r) scores[r][c] = offsets[c];
  }
  UNROLL_BY(4)
  for (int column = 0; column < WIDTH; column += PACK) {
    const Pack<PACK> shift = load<PACK>(origin + column);
    Pack<PACK> x[LANE_ROWS];
    UNROLL
    for (int r = 0; r < LANE_ROWS; ++r) {
      x[r] = load<PACK>(tile + (r * WARP + lane) * PITCH + column) - shift;
    }
    UNROLL
    for (int c = 0; c < COUNT; ++c) {
      const Pack<PACK> line = load<PACK>(lines + c * WIDTH + column);
      UNROLL
      for (int r = 0; r < LANE_ROWS; ++r) scores[r][c] = less_dot(scores[r][c], x[r], line);
    }
  }
}

// The first column of this lane's pack `p`. It is WIDTH or more where the row has ended.
DEVICE int lane_column(int lane, int p) { return (lane % PACKS + p * WARP) * PACK; }

// Numbering warps across the grid first spreads a last, partial round over all processors.
DEVICE i64 first_block_start() {
  return (i64(threadIdx.x / WARP) * gridDim.x + blockIdx.x) * BLOCK_ROWS;
}
DEVICE i64 block_stride() { return i64(gridDim.x) * (THREADS / WARP) * BLOCK_ROWS; }
