// Comparing rows with scorers for any k and any width, tiled like a matrix product.
//
// A thread block holds THREADS rows and 8 * SPLIT scorers in shared memory, CHUNK columns at a
// time. SPLIT neighbouring threads share SPLIT rows and take 8 scorers each, so a thread keeps
// SPLIT * 8 running values in registers. With SPLIT = 8 a 16-byte load feeds 16 multiply-adds.
#pragma once

#include "scorers.cuh"

constexpr int THREAD_SCORERS = 8;
constexpr int TILE_SCORERS = THREAD_SCORERS * SPLIT;

constexpr int PACK = pack_length(WIDTH);

// Equal chunks of at most 128 bytes, padded with zeros, which change no sum.
constexpr int CHUNKS = ceil_div(WIDTH, 8 * FULL_PACK);
constexpr int CHUNK = ceil_div(ceil_div(WIDTH, CHUNKS), FULL_PACK) * FULL_PACK;

// An odd number of packs from line to line puts neighbouring lines in different banks.
constexpr int PITCH = (CHUNK / FULL_PACK | 1) * FULL_PACK;

// The launcher pads the scorers to whole tiles, with ones that never win.
DEVICE Scorers tiled_scorers(const real* buffer, int k) {
  return Scorers(buffer, ceil_div(k, TILE_SCORERS) * TILE_SCORERS);
}

struct Tiles {
  alignas(16) real rows[THREADS * PITCH];
  alignas(16) real scorers[TILE_SCORERS * PITCH];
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

DEVICE void stage_scorers(real* tile, const real* from, int chunk) {
  constexpr int LINE_PACKS = CHUNK / FULL_PACK;
  if constexpr (WIDTH % CHUNK != 0) {
    stage<TILE_SCORERS, false>(tile, from, TILE_SCORERS, chunk, nullptr);
  } else {
    UNROLL
    for (int step = 0; step < ceil_div(TILE_SCORERS * LINE_PACKS, THREADS); ++step) {
      const u32 pack = step * THREADS + threadIdx.x;
      const int line = pack / LINE_PACKS, offset = pack % LINE_PACKS * FULL_PACK;
      if (TILE_SCORERS * LINE_PACKS % THREADS == 0 || line < TILE_SCORERS) {
        begin_copy(tile + line * PITCH + offset, from + line * WIDTH + chunk * CHUNK + offset);
      }
    }
  }
}

// The scorer behind value `c` of this thread, in the tile of scorers that starts at `first`.
DEVICE int scorer_of(int first, int c) { return first + c * SPLIT + threadIdx.x % SPLIT; }

// The first of this thread's SPLIT rows, within the tile.
DEVICE int first_shared_row() { return threadIdx.x / SPLIT * SPLIT; }

// Fold every column into `values` by step(value, row pack, scorer pack), for `count` rows and the
// tile of scorers at `first`. Rows of one chunk are staged for the first tile only, and stay.
template <class Step>
DEVICE void compare(Tiles& tiles, const real* rows, int count, const Scorers& scorers, int first,
                    real (&values)[SPLIT][THREAD_SCORERS], Step step) {
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    __syncthreads();
    stage_scorers(tiles.scorers, scorers.lines + i64(first) * WIDTH, chunk);
    if (CHUNKS > 1 || first == 0) {
      stage<THREADS, true>(tiles.rows, rows, count, chunk, scorers.origin);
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
      for (int c = 0; c < THREAD_SCORERS; ++c) {
        const auto scorer = load<FULL_PACK>(tiles.scorers + scorer_of(0, c) * PITCH + column);
        UNROLL
        for (int r = 0; r < SPLIT; ++r) values[r][c] = step(values[r][c], x[r], scorer);
      }
    }
  }
}

// This thread's scores in the tile of scorers at `first`.
DEVICE void score_tile(Tiles& tiles, const real* rows, int count, const Scorers& scorers, int first,
                       real (&scores)[SPLIT][THREAD_SCORERS]) {
  UNROLL
  for (int c = 0; c < THREAD_SCORERS; ++c) {
    const real offset = scorers.offsets[scorer_of(first, c)];
    UNROLL
    for (int r = 0; r < SPLIT; ++r) scores[r][c] = offset;
  }
  compare(tiles, rows, count, scorers, first, scores,
          [](real score, Pack<FULL_PACK> x, Pack<FULL_PACK> c) { return less_dot(score, x, c); });
}

// Write finish(value) for this thread's values, into a result of `n` rows by `count` scorers.
template <class Finish>
DEVICE void write_tile(real* result, i64 n, int count, i64 top, int first,
                       const real (&values)[SPLIT][THREAD_SCORERS], Finish finish) {
  UNROLL
  for (int r = 0; r < SPLIT; ++r) {
    const i64 row = top + first_shared_row() + r;
    UNROLL
    for (int c = 0; c < THREAD_SCORERS; ++c) {
      const int scorer = scorer_of(first, c);
      if (row < n && scorer < count) result[row * count + scorer] = finish(values[r][c]);
    }
  }
}
