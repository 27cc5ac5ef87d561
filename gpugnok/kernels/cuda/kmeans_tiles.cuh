// Comparing rows with centres for any k and any width, tiled like a matrix product.
//
// A thread block holds THREADS rows and 8 * SPLIT centres in shared memory, CHUNK columns at a
// time. SPLIT neighbouring threads share SPLIT rows and take 8 centres each, so a thread keeps
// SPLIT * 8 running values in registers. With SPLIT = 8 a 16-byte load feeds 16 multiply-adds.
#pragma once

#include "kmeans.cuh"

constexpr int THREAD_CENTRES = 8;
constexpr int TILE_CENTRES = THREAD_CENTRES * SPLIT;

constexpr int PACK = pack_length(WIDTH);

// Equal chunks of at most 128 bytes, padded with zeros, which change no sum.
constexpr int CHUNKS = ceil_div(WIDTH, 8 * FULL_PACK);
constexpr int CHUNK = ceil_div(ceil_div(WIDTH, CHUNKS), FULL_PACK) * FULL_PACK;

// An odd number of packs from line to line puts neighbouring lines in different banks.
constexpr int PITCH = (CHUNK / FULL_PACK | 1) * FULL_PACK;

// The launcher pads the centres to whole tiles, with ones that never win.
DEVICE Centres tiled_centres(const real* buffer, int k) {
  return Centres(buffer, ceil_div(k, TILE_CENTRES) * TILE_CENTRES);
}

struct Tiles {
  alignas(16) real rows[THREADS * PITCH];
  alignas(16) real centres[TILE_CENTRES * PITCH];
};

// Copy one chunk of the first `count` of LINES lines into a tile, less `origin` if SHIFT is set.
template <int LINES, bool SHIFT>
DEVICE void stage(real* tile, const real* from, int count, int chunk, const real* origin) {
  constexpr int LINE_PACKS = CHUNK / PACK;
  constexpr int STEPS = ceil_div(LINES * LINE_PACKS, THREADS);
  constexpr int IN_FLIGHT = lesser(STEPS, 8);
  UNROLL_BY(1)
  for (int first = 0; first < STEPS; first += IN_FLIGHT) {
    Pack<PACK> values[IN_FLIGHT] = {};
    UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const u32 pack = (first + i) * THREADS + threadIdx.x;
      const int line = pack / LINE_PACKS, column = chunk * CHUNK + pack % LINE_PACKS * PACK;
      if (line < count && column < WIDTH) values[i] = load<PACK>(from + i64(line) * WIDTH + column);
    }
    UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const u32 pack = (first + i) * THREADS + threadIdx.x;
      const int line = pack / LINE_PACKS, offset = pack % LINE_PACKS * PACK;
      const int column = chunk * CHUNK + offset;
      if (SHIFT && column < WIDTH) values[i] = values[i] - load<PACK>(origin + column);
      if (line < LINES) store(tile + line * PITCH + offset, values[i]);
    }
  }
}

DEVICE void stage_centres(real* tile, const real* from, int chunk) {
  constexpr int LINE_PACKS = CHUNK / FULL_PACK;
  if (WIDTH % CHUNK) return stage<TILE_CENTRES, false>(tile, from, TILE_CENTRES, chunk, nullptr);
  UNROLL
  for (int step = 0; step < ceil_div(TILE_CENTRES * LINE_PACKS, THREADS); ++step) {
    const u32 pack = step * THREADS + threadIdx.x;
    const int line = pack / LINE_PACKS, offset = pack % LINE_PACKS * FULL_PACK;
    if (TILE_CENTRES * LINE_PACKS % THREADS == 0 || line < TILE_CENTRES) {
      begin_copy(tile + line * PITCH + offset, from + line * WIDTH + chunk * CHUNK + offset);
    }
  }
}

// The centre behind value `c` of this thread, in the tile of centres that starts at `first`.
DEVICE int centre_of(int first, int c) { return first + c * SPLIT + threadIdx.x % SPLIT; }

// The first of this thread's SPLIT rows, within the tile.
DEVICE int first_shared_row() { return threadIdx.x / SPLIT * SPLIT; }

// Fold every column into `values` by step(value, row pack, centre pack), for `count` rows and the
// tile of centres at `first`. Rows of one chunk are staged for the first tile only, and stay.
template <class Step>
DEVICE void compare(Tiles& tiles, const real* rows, int count, const Centres& centres, int first,
                    real (&values)[SPLIT][THREAD_CENTRES], Step step) {
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    __syncthreads();
    stage_centres(tiles.centres, centres.shifted + i64(first) * WIDTH, chunk);
    if (CHUNKS > 1 || first == 0) {
      stage<THREADS, true>(tiles.rows, rows, count, chunk, centres.origin);
    }
    await_copies();
    __syncthreads();

    UNROLL_BY(2)
    for (int column = 0; column < CHUNK; column += FULL_PACK) {
      Pack<FULL_PACK> x[SPLIT];
      UNROLL
      for (int r = 0; r < SPLIT; ++r) {
        x[r] = load<FULL_PACK>(tiles.rows + (first_shared_row() + r) * PITCH + column);
      }
      UNROLL
      for (int c = 0; c < THREAD_CENTRES; ++c) {
        const auto centre = load<FULL_PACK>(tiles.centres + centre_of(0, c) * PITCH + column);
        UNROLL
        for (int r = 0; r < SPLIT; ++r) values[r][c] = step(values[r][c], x[r], centre);
      }
    }
  }
}
