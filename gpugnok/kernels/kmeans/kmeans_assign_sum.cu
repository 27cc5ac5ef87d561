// A whole Lloyd pass in one read, for K centres whose sums fit in shared memory.
//
// Warp:   one block of rows at a time, a tile of 32 * LANE_ROWS rows after another. Warps share
//         nothing but constants, so there is no block-wide barrier in the loop, and while one
//         computes the others keep their tiles in flight.
// Thread: first owns LANE_ROWS rows of the tile and finds their centres, reading the centres as
//         broadcasts. Then it owns one pack of columns in one of GROUPS row groups, and adds rows
//         to sums that only it touches: no atomics, no bank conflicts, and a fixed order.
// Block:  collects its warps' integer sums, and adds them to the accumulators once.
// Moves:  WIDTH values a row, and its weight. Nothing is written for a row.
#include "common/warp_tile.cuh"
#include "kmeans/kmeans.cuh"

// Centres are scored in equal batches of at most 8, the last padded with centres that never win.
constexpr int BATCH = ceil_div(K, ceil_div(K, 8));
constexpr int PADDED_K = ceil_div(K, BATCH) * BATCH;

constexpr int SUMS = K * (WIDTH + 1);
constexpr int ACCUMULATORS = SUMS_OFFSET + 2 * SUMS;

struct WarpShared {
  alignas(16) real tile[TILE_ROWS * PITCH];
  alignas(16) real residuals[K][GROUPS * WIDTH];
  alignas(16) real weights[K][WARP];
};

struct Shared {
  WarpShared warps[THREADS / WARP];
  alignas(16) real origin[WIDTH];
  alignas(16) real centres[PADDED_K * WIDTH];
  alignas(16) real half_norms[PADDED_K];
  alignas(16) u64 accumulators[ACCUMULATORS];
};

DEVICE void assign(const Shared& shared, const real* tile, int lane, int (&labels)[LANE_ROWS]) {
  real best[LANE_ROWS];
  UNROLL
  for (int r = 0; r < LANE_ROWS; ++r) best[r] = infinity(), labels[r] = 0;

  for (int first = 0; first < PADDED_K; first += BATCH) {
    real scores[LANE_ROWS][BATCH];
    score_rows(tile, lane, shared.origin, shared.centres + first * WIDTH, shared.half_norms + first,
               scores);
    UNROLL
    for (int c = 0; c < BATCH; ++c) {
      UNROLL
      for (int r = 0; r < LANE_ROWS; ++r) {
        labels[r] = scores[r][c] < best[r] ? first + c : labels[r];
        best[r] = fmin(best[r], scores[r][c]);
      }
    }
  }
}

// Add 32 rows to their clusters. Each lane brings its row's label (negative to skip) and weight.
DEVICE void add_rows(const Shared& shared, WarpShared& mine, const real* rows, int lane,
                     int lane_label, real lane_weight, real& inertia) {
  const int group = lane / PACKS;
  Pack<PACK> origin[LANE_PACKS];
  UNROLL
  for (int p = 0; p < LANE_PACKS; ++p) {
    origin[p] = load<PACK>(shared.origin + lesser(lane_column(lane, p), WIDTH - PACK));
  }

  UNROLL_BY(8)
  for (int step = 0; step < ceil_div(WARP, GROUPS); ++step) {
    const int row = step * GROUPS + group;
    const int label = __shfl_sync(ALL_LANES, lane_label, row % WARP);
    const real weight = WEIGHTED ? __shfl_sync(ALL_LANES, lane_weight, row % WARP) : real(1);
    if (group >= GROUPS || row >= WARP || label < 0) continue;
    UNROLL
    for (int p = 0; p < LANE_PACKS; ++p) {
      const int column = lane_column(lane, p);
      if (column >= WIDTH) break;
      real* sums = mine.residuals[label] + group * WIDTH + column;
      const Pack<PACK> residual = load<PACK>(rows + row * PITCH + column) - origin[p] -
                                  load<PACK>(shared.centres + label * WIDTH + column);
      Pack<PACK> sum = load<PACK>(sums);
      UNROLL
      for (int v = 0; v < PACK; ++v) {
        const real term = weight * residual.at[v];
        sum.at[v] += term, inertia = fma(term, residual.at[v], inertia);
      }
      store(sums, sum);
    }
  }
}

// Sum and clear COUNT values, STEP apart. Starting at `turn` spreads the lanes over the banks.
template <int COUNT, int STEP>
DEVICE real drain(real* values, int turn) {
  real sum = 0;
  UNROLL_BY(4)
  for (int i = 0; i < COUNT; ++i) {
    real& value = values[u32(i + turn) % COUNT * STEP];
    sum += value, value = 0;
  }
  return sum;
}

// Turn a finished block's float sums into integers.
DEVICE void close_block(Shared& shared, WarpShared& mine, int lane, const double* factors,
                        double limit) {
  u64* sums = shared.accumulators + SUMS_OFFSET;
  for (int i = lane; i < K * WIDTH; i += WARP) {
    const int c = i / WIDTH, column = i % WIDTH;
    const real sum = drain<GROUPS, WIDTH>(mine.residuals[c] + column, c);
    add_fixed(sums, SUMS, i + c, to_fixed(sum * factors[column], limit, shared.accumulators));
  }
  for (int c = lane; c < K; c += WARP) {
    const real sum = drain<WARP, 1>(mine.weights[c], c);
    const int at = c * (WIDTH + 1) + WIDTH;
    add_fixed(sums, SUMS, at, to_fixed(sum * factors[WIDTH], limit, shared.accumulators));
  }
}

KERNEL kmeans_assign_sum(const real* __restrict__ rows, const real* __restrict__ weights, i64 n,
                         i64 first_row, const real* __restrict__ centre_buffer,
                         const double* __restrict__ factors, double row_limit, u64* accumulators) {
  Shared& shared = shared_memory<Shared>();
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  WarpShared& mine = shared.warps[warp];

  const Coefficients centres(centre_buffer, K);
  for (int i = threadIdx.x; i < WIDTH; i += THREADS) shared.origin[i] = centres.origin[i];
  for (int i = threadIdx.x; i < PADDED_K * WIDTH; i += THREADS) {
    shared.centres[i] = i < K * WIDTH ? centres.lines[i] : real(0);
  }
  for (int c = threadIdx.x; c < PADDED_K; c += THREADS) {
    shared.half_norms[c] = c < K ? centres.offsets[c] : infinity();
  }
  for (int c = 0; c < K; ++c) {
    for (int i = lane; i < GROUPS * WIDTH; i += WARP) mine.residuals[c][i] = 0;
    mine.weights[c][lane] = 0;
  }
  clear_accumulators(shared.accumulators, ACCUMULATORS);
  __syncthreads();

  u64 fingerprint = 0;
  for (i64 start = first_block_start(); start < n; start += block_stride()) {
    const i64 stop = lesser<i64>(start + BLOCK_ROWS, n);
    real inertia = 0;
    for (i64 top = start; top < stop; top += TILE_ROWS) {
      real row_weights[LANE_ROWS];
      fetch_tile(mine.tile, rows, weights, top, stop, lane, row_weights);
      prefetch_tile(rows, top, stop);
      await_copies();
      __syncwarp();

      int labels[LANE_ROWS];
      assign(shared, mine.tile, lane, labels);
      UNROLL
      for (int r = 0; r < LANE_ROWS; ++r) {
        const bool counts = row_weights[r] > 0;
        if (counts) {
          mine.weights[labels[r]][lane] += row_weights[r];
          fingerprint += label_hash(first_row + top + r * WARP + lane, labels[r]);
        }
        add_rows(shared, mine, mine.tile + r * WARP * PITCH, lane, counts ? labels[r] : -1,
                 row_weights[r], inertia);
      }
      __syncwarp();
    }
    close_block(shared, mine, lane, factors, (stop - start) * row_limit);
    add_inertia(shared.accumulators, inertia);
  }
  add_fingerprint(shared.accumulators, fingerprint);
  publish_accumulators(accumulators, shared.accumulators, ACCUMULATORS);
}
