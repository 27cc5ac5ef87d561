// Sum the clusters of rows that already have labels, for any k. With WIDTH = 0, only their weights.
//
// Block:  RANGE clusters and a slab of 32 columns, over SPAN blocks of rows. Their integer sums
//         stay in shared memory, and are added to the device's once.
// Warp:   one block of rows at a time. A stable counting sort lists the rows of the range by
//         cluster, which fixes the order of every sum. The warp then walks that list.
// Thread: one column. Its sum stays in a register until the cluster changes.
// Moves:  WIDTH values and a weight a row, and its label once for each range and slab.
#include "kmeans/kmeans.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int SLABS = WIDTH ? ceil_div(WIDTH, WARP) : 1;
constexpr int LANE_LABELS = BLOCK_ROWS / WARP;

// A cluster of the range, above a row's place in its block.
using Key = unsigned short;
static_assert(RANGE * BLOCK_ROWS <= 1 << 16 && RANGE % WARP == 0);

// Rows whose loads are in flight together.
constexpr int BATCH = 64 / sizeof(real) / (1 + WEIGHTED);

struct alignas(2 * BATCH < 16 ? 2 * BATCH : 16) Keys {
  Key at[BATCH];
};

struct WarpShared {
  Keys sorted[BLOCK_ROWS / BATCH];
  Key counts[RANGE], starts[RANGE];
  real weights[RANGE];
};

// Each cluster has a sum for each column of the slab. The last line has the clusters' weights.
struct Shared {
  u64 accumulators[SUMS_OFFSET];
  double factors[WARP];
  SharedSums<RANGE*(WARP + 1)> sums;
  real centres[RANGE * WARP];
  WarpShared warps[WARPS];
};

// List the block's rows that are in the range and have weight. Gives their number.
DEVICE int sort_rows(WarpShared& mine, const i32* labels, const real* weights, int count,
                     int first_cluster) {
  const int lane = threadIdx.x % WARP;
  u32 found[LANE_LABELS];
  UNROLL
  for (int i = 0; i < LANE_LABELS; ++i) {
    const int place = i * WARP + lane;
    const bool counts = place < count && (!WEIGHTED || weights[place] > 0);
    found[i] = counts ? labels[place] - first_cluster : RANGE;
  }
  for (int c = lane; c < RANGE; c += WARP) mine.counts[c] = 0;
  __syncwarp();

  // Each row's rank among those of its cluster goes above the cluster's number, two to a register.
  u32 ranked[LANE_LABELS / 2] = {}, in_range = 0;
  UNROLL
  for (int i = 0; i < LANE_LABELS; ++i) {
    const u32 cluster = lesser<u32>(found[i], RANGE);
    const u32 peers = __match_any_sync(ALL_LANES, cluster);
    const u32 rank = __popc(peers & ((1u << lane) - 1)) + mine.counts[cluster % RANGE];
    __syncwarp();
    if (cluster < RANGE && peers >> lane == 1) mine.counts[cluster] = rank + 1;
    __syncwarp();
    if (cluster < RANGE)
      ranked[i / 2] |= (rank * RANGE + cluster) << i % 2 * 16, in_range |= 1u << i;
  }

  int listed = 0;
  UNROLL
  for (int c = lane; c < RANGE; c += WARP) {
    const int own = mine.counts[c], through = warp_prefix_sum(own);
    mine.starts[c] = listed + through - own;
    listed += __shfl_sync(ALL_LANES, through, WARP - 1);
  }
  __syncwarp();

  Key* sorted = mine.sorted[0].at;
  UNROLL
  for (int i = 0; i < LANE_LABELS; ++i) {
    const u32 own = Key(ranked[i / 2] >> i % 2 * 16), cluster = own % RANGE;
    if (!(in_range >> i & 1)) continue;
    sorted[mine.starts[cluster] + own / RANGE] = cluster * BLOCK_ROWS + i * WARP + lane;
  }
  __syncwarp();
  return listed;
}

KERNEL kmeans_sum(const real* __restrict__ rows, const real* __restrict__ weights, i64 n,
                  i64 first_row, const i32* __restrict__ labels,
                  const real* __restrict__ centre_buffer, i32 k, const double* __restrict__ factors,
                  double row_limit, u64* accumulators) {
  Shared& shared = shared_memory<Shared>();
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  WarpShared& mine = shared.warps[warp];

  // Neighbouring thread blocks take the same rows, so that their labels come from cache.
  const int ranges = ceil_div(k, RANGE), slab = blockIdx.x % SLABS;
  const int first_cluster = blockIdx.x / SLABS % ranges * RANGE;
  const int clusters = lesser(k - first_cluster, RANGE);
  const i64 span_start = i64(blockIdx.x / SLABS / ranges) * SPAN * BLOCK_ROWS;
  const int span_rows = int(lesser<i64>(SPAN * BLOCK_ROWS, n - span_start));

  // A lane past the row's end repeats the last column, and its sums are dropped.
  const bool has_column = slab * WARP + lane < WIDTH;
  const int column = has_column ? slab * WARP + lane : WIDTH ? WIDTH - 1 : 0;
  const Coefficients centres(centre_buffer, k);
  const real origin = WIDTH ? centres.origin[column] : 0;
  if (warp == 0) shared.factors[lane] = factors[column];
  for (int c = warp; WIDTH && c < clusters; c += WARPS) {
    shared.centres[c * WARP + lane] = centres.lines[i64(first_cluster + c) * WIDTH + column];
  }
  clear_accumulators(shared.accumulators, SUMS_OFFSET);
  shared.sums.clear();
  __syncthreads();

  for (int top = warp * BLOCK_ROWS; top < span_rows; top += WARPS * BLOCK_ROWS) {
    const i64 start = span_start + top;
    const int count = lesser(span_rows - top, BLOCK_ROWS);
    const int listed = sort_rows(mine, labels + start, weights + start, count, first_cluster);
    if (slab == 0) {
      u64 fingerprint = 0;
      for (int at = lane; at < listed; at += WARP) {
        const int key = mine.sorted[at / BATCH].at[at % BATCH];
        const i64 row = first_row + start + key % BLOCK_ROWS;
        fingerprint += label_hash(row, first_cluster + key / BLOCK_ROWS);
      }
      add_fingerprint(shared.accumulators, fingerprint);
    }

    const real* own_column = rows + start * WIDTH + column;
    real sum = 0, weight_sum = 0, centre = 0, inertia = 0;
    int cluster = 0, stop = 0;

    const auto close_cluster = [&] {
      if (has_column) {
        const double limit = mine.counts[cluster] * row_limit;
        shared.sums.add(cluster * WARP + lane,
                        to_fixed(sum * shared.factors[lane], limit, shared.accumulators));
      }
      if (WEIGHTED && lane == 0) mine.weights[cluster] = weight_sum;
    };

    for (int first = 0; (WIDTH || WEIGHTED) && first < listed; first += BATCH) {
      const Keys keys = mine.sorted[first / BATCH];
      real x[BATCH] = {}, row_weights[BATCH];
      UNROLL
      for (int b = 0; b < BATCH; ++b) {
        const int place = (first + b < listed ? keys.at[b] : keys.at[0]) % BLOCK_ROWS;
        if (WIDTH) x[b] = own_column[place * WIDTH];
        row_weights[b] = WEIGHTED ? weights[start + place] : real(1);
      }
      UNROLL
      for (int b = 0; b < BATCH; ++b) {
        if (first + b == stop) {
          if (stop == listed) break;
          if (stop) close_cluster();
          cluster = keys.at[b] / BLOCK_ROWS, stop += mine.counts[cluster];
          sum = weight_sum = 0, centre = WIDTH ? shared.centres[cluster * WARP + lane] : 0;
        }
        const real residual = x[b] - origin - centre, term = row_weights[b] * residual;
        sum += term, weight_sum += row_weights[b], inertia = fma(term, residual, inertia);
      }
    }
    if (listed) close_cluster();
    add_inertia(shared.accumulators, has_column ? inertia : real(0));
    __syncwarp();
    for (int c = lane; slab == 0 && c < clusters; c += WARP) {
      if (mine.counts[c] == 0) continue;
      const double scaled = (WEIGHTED ? mine.weights[c] : mine.counts[c]) * factors[WIDTH];
      shared.sums.add(RANGE * WARP + c,
                      to_fixed(scaled, mine.counts[c] * row_limit, shared.accumulators));
    }
    __syncwarp();
  }

  publish_accumulators(accumulators, shared.accumulators, SUMS_OFFSET);
  const auto publish = [&](int c, int to_column, int sum) {
    const i64 slot = i64(first_cluster + c) * (WIDTH + 1) + to_column;
    add_fixed(accumulators + SUMS_OFFSET, i64(k) * (WIDTH + 1), slot, shared.sums.get(sum));
  };
  for (int c = warp; has_column && c < clusters; c += WARPS) publish(c, column, c * WARP + lane);
  for (int c = threadIdx.x; c < clusters; c += THREADS) publish(c, WIDTH, RANGE * WARP + c);
}
