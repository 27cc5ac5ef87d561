// Comparing rows with coefficients for any k and any width, tiled like a matrix product.
//
// A thread block holds THREADS rows and 8 * SPLIT coefficients in shared memory, CHUNK columns at a
// time. SPLIT neighbouring threads share SPLIT rows and take 8 coefficients each, so a thread keeps
// SPLIT * 8 running values in registers. With SPLIT = 8 a 16-byte load feeds 16 multiply-adds.
#pragma once

#include "common/coefficients.cuh"

constexpr int THREAD_SCORES = 8;
constexpr int TILE_SCORES = THREAD_SCORES * SPLIT;
constexpr int WARP_GROUPS = WARP / SPLIT;

constexpr int PACK = pack_length(WIDTH);

// Equal chunks of at most 128 bytes, padded with zeros, which change no sum.
constexpr int CHUNKS = ceil_div(WIDTH, 8 * FULL_PACK);
constexpr int CHUNK = ceil_div(ceil_div(WIDTH, CHUNKS), FULL_PACK) * FULL_PACK;

// An odd number of packs from line to line puts neighbouring lines in different banks.
constexpr int PITCH = (CHUNK / FULL_PACK | 1) * FULL_PACK;

// The launcher pads the coefficients to whole tiles, with ones that never win.
DEVICE Coefficients tiled_coefficients(const real* buffer, int k) {
  return Coefficients(buffer, ceil_div(k, TILE_SCORES) * TILE_SCORES);
}

constexpr int RESULT_PITCH = TILE_SCORES + SPLIT;

struct Tiles {
  alignas(16) real rows[THREADS * PITCH];
  alignas(16) real coefficients[TILE_SCORES * PITCH];
  real results[THREADS / WARP][WARP_GROUPS * RESULT_PITCH];
};

// Where a tile's lines are, when they lie end to end.
struct Consecutive {
  const real* first;
  DEVICE const real* operator()(int line) const { return first + i64(line) * WIDTH; }
};

// Copy one chunk of the first `count` of LINES lines into a tile, less `origin` if SHIFT is set.
template <int LINES, bool SHIFT, class LineAt>
DEVICE void stage(real* tile, LineAt line_at, int count, int chunk, const real* origin) {
  constexpr int LINE_PACKS = CHUNK / PACK;
  constexpr int STEPS = ceil_div(LINES * LINE_PACKS, THREADS);
  constexpr int IN_FLIGHT = lesser(STEPS, 8);
  UNROLL_BY(1)
  for (int first = 0; first < STEPS; first += IN_FLIGHT) {
    Pack<PACK> values[IN_FLIGHT] = {}, shift = {};
    UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const u32 pack = (first + i) * THREADS + threadIdx.x;
      const int line = pack / LINE_PACKS, column = chunk * CHUNK + pack % LINE_PACKS * PACK;
      if (line < count && column < WIDTH) values[i] = load<PACK>(line_at(line) + column);
    }
    UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const u32 pack = (first + i) * THREADS + threadIdx.x;
      const int line = pack / LINE_PACKS, offset = pack % LINE_PACKS * PACK;
      const int column = chunk * CHUNK + offset;
      // A thread keeps to its columns where whole lines fill the thread block.
      if (SHIFT && column < WIDTH) {
        if (i == 0 || THREADS % LINE_PACKS) shift = load<PACK>(origin + column);
        values[i] = values[i] - shift;
      }
      if (line < LINES) store(tile + line * PITCH + offset, values[i]);
    }
  }
}

DEVICE void stage_coefficients(real* tile, const real* from, int chunk) {
  constexpr int LINE_PACKS = CHUNK / FULL_PACK;
  if constexpr (WIDTH % CHUNK != 0) {
    stage<TILE_SCORES, false>(tile, Consecutive{from}, TILE_SCORES, chunk, nullptr);
  } else {
    UNROLL
    for (int step = 0; step < ceil_div(TILE_SCORES * LINE_PACKS, THREADS); ++step) {
      const u32 pack = step * THREADS + threadIdx.x;
      const int line = pack / LINE_PACKS, offset = pack % LINE_PACKS * FULL_PACK;
      if (TILE_SCORES * LINE_PACKS % THREADS == 0 || line < TILE_SCORES) {
        begin_copy(tile + line * PITCH + offset, from + line * WIDTH + chunk * CHUNK + offset);
      }
    }
  }
}

// The score that is value `c` of this thread, in the tile of coefficients that starts at `first`.
DEVICE int score_index(int first, int c) { return first + c * SPLIT + threadIdx.x % SPLIT; }

// This thread's row `r` of SPLIT, within the tile. A warp's groups of threads read neighbouring
// rows at the same time, as those lie in different banks.
DEVICE int shared_row(int r) {
  return threadIdx.x / WARP * WARP + r * WARP_GROUPS + threadIdx.x % WARP / SPLIT;
}

// Fold every column into `values` by step(value, row pack, weight pack), for `count` rows and the
// tile of coefficients at `first`. Rows of one chunk are staged for the first tile only, and stay.
template <class RowAt, class Step>
DEVICE void compare(Tiles& tiles, RowAt row_at, int count, const Coefficients& coefficients,
                    int first, real (&values)[SPLIT][THREAD_SCORES], Step step) {
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    __syncthreads();
    stage_coefficients(tiles.coefficients, coefficients.lines + i64(first) * WIDTH, chunk);
    if (CHUNKS > 1 || first == 0) {
      stage<THREADS, true>(tiles.rows, row_at, count, chunk, coefficients.origin);
    }
    await_copies();
    __syncthreads();

    UNROLL_BY(2)
    for (int column = 0; column < CHUNK; column += FULL_PACK) {
      Pack<FULL_PACK> x[SPLIT];
      UNROLL
      for (int r = 0; r < SPLIT; ++r) {
        x[r] = load<FULL_PACK>(tiles.rows + shared_row(r) * PITCH + column);
      }
      UNROLL
      for (int c = 0; c < THREAD_SCORES; ++c) {
        const auto weights =
            load<FULL_PACK>(tiles.coefficients + score_index(0, c) * PITCH + column);
        UNROLL
        for (int r = 0; r < SPLIT; ++r) values[r][c] = step(values[r][c], x[r], weights);
      }
    }
  }
}

// This thread's scores in the tile of coefficients at `first`.
template <class RowAt>
DEVICE void score_tile(Tiles& tiles, RowAt row_at, int count, const Coefficients& coefficients,
                       int first, real (&scores)[SPLIT][THREAD_SCORES]) {
  UNROLL
  for (int c = 0; c < THREAD_SCORES; ++c) {
    const real offset = coefficients.offsets[score_index(first, c)];
    UNROLL
    for (int r = 0; r < SPLIT; ++r) scores[r][c] = offset;
  }
  compare(tiles, row_at, count, coefficients, first, scores,
          [](real score, Pack<FULL_PACK> x, Pack<FULL_PACK> c) { return less_dot(score, x, c); });
}

// Write finish(value) for the warp's values, into a result of `n` rows by `count` coefficients.
// They pass through shared memory, so that neighbouring lanes write neighbouring values.
template <class Finish>
DEVICE void write_tile(Tiles& tiles, real* result, i64 n, int count, i64 top, int first,
                       const real (&values)[SPLIT][THREAD_SCORES], Finish finish) {
  const int lane = threadIdx.x % WARP, used = lesser(count - first, TILE_SCORES);
  const int first_line = lane / used, first_score = lane % used;
  const int line_step = WARP / used, score_step = WARP % used;
  real* lines = tiles.results[threadIdx.x / WARP];
  UNROLL
  for (int r = 0; r < SPLIT; ++r) {
    const i64 first_row = top + shared_row(r) - lane / SPLIT;
    __syncwarp();
    UNROLL
    for (int c = 0; c < THREAD_SCORES; ++c) {
      const int score = score_index(0, c);
      if (score < used) lines[lane / SPLIT * RESULT_PITCH + score] = values[r][c];
    }
    __syncwarp();
    for (int line = first_line, score = first_score; line < WARP_GROUPS && first_row + line < n;) {
      const real value = lines[line * RESULT_PITCH + score];
      result[(first_row + line) * count + first + score] = finish(value);
      line += line_step, score += score_step;
      if (score >= used) ++line, score -= used;
    }
  }
}
