// Labels from tensor cores, for the float32 rows whose nearest centre is beyond doubt. The others
// are marked UNDECIDED for kmeans_recheck, so every label is the one that float32 scores give.
//
// Each value is split into two bfloat16 parts, and three products stand for x . c. They differ from
// the float32 score by at most TOLERANCE * (|x|^2 / 2 + |c|^2). A row is decided when its two best
// scores lie further apart than their errors can bridge.
//
// Warp:   ROW_TILES tiles of 16 rows, against CENTRE_TILES tiles of 8 centres at a time.
//         Operands go straight from memory to registers; the centres stay in cache.
// Thread: four columns of every 16, in two rows of each tile. It keeps each row's two best scores,
//         with the centre's place in their lowest bits.
// Moves:  WIDTH values in and a label out, a row. Rows too wide for the registers are read
//         again for each group of centres, from cache as far as it holds them.
#include "common/coefficients.cuh"
#include "kmeans/tensor_cores.cuh"

constexpr int STEPS = ceil_div(WIDTH, MMA_DEPTH);
constexpr int PACK = pack_length(WIDTH);
constexpr int WARP_ROWS = ROW_TILES * MMA_ROWS;
constexpr int THREAD_ROWS = 2 * ROW_TILES;

// A thread's scores among PAGE_TILES tiles of centres are told apart by PLACE_BITS bits.
constexpr int PLACE_BITS = 5, PLACES = 1 << PLACE_BITS, PAGE_TILES = PLACES / 2;
static_assert(PAGE_TILES % CENTRE_TILES == 0);

// In units of 2^-23: the split drops 3 * 2^-16 of a product; each column adds a float32 rounding
// and three truncated additions; the place overwrites PLACE_BITS bits. The rest is slack.
constexpr float TOLERANCE = (3 * 128 + 4 * STEPS * MMA_DEPTH + PLACES + 16) * 0x1p-23f;

// Tensor cores may flush subnormal parts, and so rows this near the origin are left undecided.
constexpr float LEAST_MARGIN = 0x1p-80f;

struct RowParts {
  Fragment high[ROW_TILES], low[ROW_TILES];
};

// This thread's four columns of a step. Those past the row's end are zero.
DEVICE Pack<4> load_columns(const real* row, int step) {
  Pack<4> values = {};
  UNROLL
  for (int part = 0; part < 4; part += PACK) {
    const int column = step * MMA_DEPTH + threadIdx.x % 4 * 4 + part;
    if (WIDTH % MMA_DEPTH == 0 || column < WIDTH) store(values.at + part, load<PACK>(row + column));
  }
  return values;
}

DEVICE RowParts load_rows(const real* rows, int count, const real* origin, int step,
                          float (&squares)[THREAD_ROWS]) {
  const Pack<4> shift = load_columns(origin, step);
  RowParts parts;
  UNROLL
  for (int r = 0; r < THREAD_ROWS; ++r) {
    const int row = lesser<int>(r * 8 + threadIdx.x % WARP / 4, count - 1);
    const Pack<4> x = load_columns(rows + row * WIDTH, step) - shift;
    UNROLL
    for (int v = 0; v < 4; v += 2) {
      split_pair(x.at[v], x.at[v + 1], parts.high[r / 2].at[v + r % 2],
                 parts.low[r / 2].at[v + r % 2]);
      squares[r] = fma(x.at[v], x.at[v], fma(x.at[v + 1], x.at[v + 1], squares[r]));
    }
  }
  return parts;
}

// `parts` has, for each tile of centres, step and lane, the high and then the low parts of minus
// the centre. `half_norms` is padded to whole groups with a value that never wins.
KERNEL kmeans_screen(const real* __restrict__ rows, i64 n, const real* __restrict__ origin,
                     const u32* __restrict__ parts, const real* __restrict__ half_norms, i32 k,
                     i32* __restrict__ labels) {
  const int lane = threadIdx.x % WARP, quarter = lane % 4;
  const int tiles = ceil_div(k, CENTRE_TILES * MMA_COLUMNS) * CENTRE_TILES;
  const i64 stride = i64(gridDim.x) * (THREADS / WARP) * WARP_ROWS;

  for (i64 top = (i64(blockIdx.x) * THREADS + threadIdx.x) / WARP * WARP_ROWS; top < n;
       top += stride) {
    const int count = int(lesser<i64>(WARP_ROWS, n - top));
    if (!HAS_TENSOR_CORES) {
      for (int row = lane; row < count; row += WARP) labels[top + row] = UNDECIDED;
      continue;
    }
    const real* own_rows = rows + top * WIDTH;
    float squares[THREAD_ROWS] = {}, best[THREAD_ROWS], second[THREAD_ROWS];
    int page_of_best[THREAD_ROWS] = {};
    RowParts kept[KEEP_ROWS ? STEPS : 1];
    if (KEEP_ROWS) {
      UNROLL
      for (int s = 0; s < STEPS; ++s) kept[s] = load_rows(own_rows, count, origin, s, squares);
    }
    UNROLL
    for (int r = 0; r < THREAD_ROWS; ++r) best[r] = second[r] = infinity();

    for (int page = 0; page < tiles; page += PAGE_TILES) {
      float before[THREAD_ROWS];
      UNROLL
      for (int r = 0; r < THREAD_ROWS; ++r) before[r] = best[r];

      UNROLL_BY(1)
      for (int first = page; first < lesser(page + PAGE_TILES, tiles); first += CENTRE_TILES) {
        // Lowering each offset by its centre's share of the error makes every score a lower bound.
        float scores[CENTRE_TILES][ROW_TILES][4];
        UNROLL
        for (int t = 0; t < CENTRE_TILES; ++t) {
          const Pack<2> offsets = load<2>(half_norms + (first + t) * MMA_COLUMNS + 2 * quarter);
          UNROLL
          for (int i = 0; i < 4 * ROW_TILES; ++i) {
            scores[t][i / 4][i % 4] = offsets.at[i % 2] * (1 - 2 * TOLERANCE);
          }
        }
        const auto add_step = [&](int step, const RowParts& x) {
          UNROLL
          for (int t = 0; t < CENTRE_TILES; ++t) {
            const i64 at = (i64(first + t) * STEPS + step) * WARP + lane;
            const Fragment c = reinterpret_cast<const Fragment*>(parts)[at];
            UNROLL
            for (int m = 0; m < ROW_TILES; ++m) {
              multiply_add(scores[t][m], x.low[m], c.at[0], c.at[1]);
              multiply_add(scores[t][m], x.high[m], c.at[2], c.at[3]);
              multiply_add(scores[t][m], x.high[m], c.at[0], c.at[1]);
            }
          }
        };
        if (KEEP_ROWS) {
          UNROLL
          for (int s = 0; s < STEPS; ++s) add_step(s, kept[s]);
        } else {
          UNROLL
          for (int r = 0; r < THREAD_ROWS; ++r) squares[r] = 0;
          UNROLL_BY(1)
          for (int s = 0; s < STEPS; ++s)
            add_step(s, load_rows(own_rows, count, origin, s, squares));
        }

        UNROLL
        for (int t = 0; t < CENTRE_TILES; ++t) {
          UNROLL
          for (int i = 0; i < 4 * ROW_TILES; ++i) {
            const u32 place = 2 * (first - page + t) + i % 2;
            const float score =
                __uint_as_float(__float_as_uint(scores[t][i / 4][i % 4]) & ~(PLACES - 1u) | place);
            second[i / 2] = fmin(second[i / 2], fmax(best[i / 2], score));
            best[i / 2] = fmin(best[i / 2], score);
          }
        }
      }
      UNROLL
      for (int r = 0; r < THREAD_ROWS; ++r) {
        if (best[r] < before[r]) page_of_best[r] = page;
      }
    }

    // The four threads of a row pool what they found, and then each answers for a quarter of the
    // rows.
    UNROLL
    for (int group = 0; group < THREAD_ROWS; group += 4) {
      int label = 0;
      float gap = 0, square = 0;
      UNROLL
      for (int r = group; r < lesser(group + 4, THREAD_ROWS); ++r) {
        const int place = __float_as_uint(best[r]) % PLACES;
        int centre = (page_of_best[r] + place / 2) * MMA_COLUMNS + 2 * quarter + place % 2;
        UNROLL
        for (int flip = 1; flip < 4; flip *= 2) {
          const float other = __shfl_xor_sync(ALL_LANES, best[r], flip);
          const int other_centre = __shfl_xor_sync(ALL_LANES, centre, flip);
          second[r] = fmin(second[r], __shfl_xor_sync(ALL_LANES, second[r], flip));
          second[r] = fmin(second[r], fmax(best[r], other));
          centre = other < best[r] ? other_centre : centre, best[r] = fmin(best[r], other);
          squares[r] += __shfl_xor_sync(ALL_LANES, squares[r], flip);
        }
        if (r == group + quarter) label = centre, gap = second[r] - best[r], square = squares[r];
      }
      const int row = (group + quarter) * 8 + lane / 4;
      if (row >= count) continue;
      // Below this size no score overflows: the launcher holds the centres to it too.
      const float margin = TOLERANCE * (square + 4 * half_norms[label]) + LEAST_MARGIN;
      labels[top + row] = gap > margin && square < LARGEST_SQUARE ? label : UNDECIDED;
    }
  }
}
