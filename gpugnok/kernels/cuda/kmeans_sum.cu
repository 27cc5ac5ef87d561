// Sum the clusters of rows that already have labels, for any k. With WIDTH = 0, only their weights.
//
// Block:  one block of rows and one slab of columns. It sorts the rows by (label, number) in shared
//         memory, which fixes the order of every sum and makes each cluster one run.
// Team:   TEAM neighbouring lanes walk an equal share of the sorted rows, a lane to a column, so
//         a row is read as whole sectors. Sums stay in registers until the label changes.
// Moves:  WIDTH values, a label and a weight, a row; an atomic or two a run and column.
#include "kmeans.cuh"

using Key = KEY;  // a label above a row's place in its block
constexpr Key SKIPPED = ~Key(0);

constexpr int TEAM_ROWS = BLOCK_ROWS / (THREADS / TEAM);
constexpr int SLAB_WIDTH = TEAM * LANE_COLUMNS;
constexpr int SLABS = WIDTH ? ceil_div(WIDTH, SLAB_WIDTH) : 1;

// Rows whose loads are in flight together.
constexpr int BATCH = lesser(TEAM_ROWS, 8 / LANE_COLUMNS);

struct Shared {
  u64 totals[SUMS_CELL];
  Key keys[BLOCK_ROWS];
};

// A bitonic sort. Pairs less than a warp apart stay within 64 keys that one warp alone handles.
DEVICE void sort_keys(Key* keys) {
  for (int span = 2; span <= BLOCK_ROWS; span *= 2) {
    for (int gap = span / 2; gap > 0; gap /= 2) {
      if (gap >= WARP || span == 2) {
        __syncthreads();
      } else {
        __syncwarp();
      }
      UNROLL
      for (int step = 0; step < BLOCK_ROWS / 2 / THREADS; ++step) {
        const int pair = step * THREADS + threadIdx.x, left = 2 * pair - (pair & (gap - 1));
        const Key a = keys[left], b = keys[left + gap];
        if ((a > b) == ((left & span) == 0)) keys[left] = b, keys[left + gap] = a;
      }
    }
  }
  __syncthreads();
}

// The rows of one cluster that a team has met since the label last changed.
struct Run {
  int label, rows;
  real weight, residuals[LANE_COLUMNS];
};

DEVICE void close_run(const Run& run, int column, i64 k, const double* factors, double row_limit,
                      u64* totals) {
  if (run.rows == 0) return;
  const i64 sums = k * (WIDTH + 1), cell = i64(run.label) * (WIDTH + 1);
  const double limit = run.rows * row_limit;
  UNROLL
  for (int i = 0; i < LANE_COLUMNS; ++i) {
    const int j = column + i * TEAM;
    if (j >= WIDTH) break;
    const Fixed sum = to_fixed(run.residuals[i] * factors[j], limit, totals);
    add_fixed(totals + SUMS_CELL, sums, cell + j, sum);
  }
  if (column == 0) {
    const Fixed sum = to_fixed(run.weight * factors[WIDTH], limit, totals);
    add_fixed(totals + SUMS_CELL, sums, cell + WIDTH, sum);
  }
}

KERNEL kmeans_sum(const real* __restrict__ rows, const real* __restrict__ weights, i64 n,
                  i64 first_row, const i32* __restrict__ labels,
                  const real* __restrict__ centre_buffer, i32 k, const double* __restrict__ factors,
                  double row_limit, u64* totals) {
  Shared& shared = shared_memory<Shared>();
  clear_cells(shared.totals, SUMS_CELL);
  const Scorers centres(centre_buffer, k);
  const i64 items = (n + BLOCK_ROWS - 1) / BLOCK_ROWS * SLABS;
  u64 fingerprint = 0;

  for (i64 item = blockIdx.x; item < items; item += gridDim.x) {
    const i64 start = item / SLABS * BLOCK_ROWS;
    const int slab = int(item % SLABS), column = slab * SLAB_WIDTH + threadIdx.x % TEAM;

    __syncthreads();
    for (int place = threadIdx.x; place < BLOCK_ROWS; place += THREADS) {
      const i64 row = start + place;
      Key key = SKIPPED;
      if (row < n && (!weights || weights[row] > 0)) {
        const int label = labels[row];
        key = Key(label) * BLOCK_ROWS + place;
        if (slab == 0) fingerprint += label_hash(first_row + row, label);
      }
      shared.keys[place] = key;
    }
    sort_keys(shared.keys);

    real origin[LANE_COLUMNS] = {}, inertia = 0;
    UNROLL
    for (int i = 0; i < LANE_COLUMNS; ++i) {
      if (column + i * TEAM < WIDTH) origin[i] = centres.origin[column + i * TEAM];
    }
    Run run = {};
    const Key* mine = shared.keys + threadIdx.x / TEAM * TEAM_ROWS;
    for (int first = 0; first < TEAM_ROWS && mine[first] != SKIPPED; first += BATCH) {
      Key keys[BATCH];
      real weight[BATCH], x[BATCH][LANE_COLUMNS] = {}, centre[BATCH][LANE_COLUMNS] = {};
      UNROLL
      for (int b = 0; b < BATCH; ++b) {
        keys[b] = mine[first + b];
        const Key key = keys[b] == SKIPPED ? keys[0] : keys[b];
        const i64 row = start + key % BLOCK_ROWS, label = key / BLOCK_ROWS;
        weight[b] = weights ? weights[row] : real(1);
        UNROLL
        for (int i = 0; i < LANE_COLUMNS; ++i) {
          const int j = column + i * TEAM;
          if (j < WIDTH) {
            x[b][i] = rows[row * WIDTH + j], centre[b][i] = centres.lines[label * WIDTH + j];
          }
        }
      }
      UNROLL
      for (int b = 0; b < BATCH; ++b) {
        if (keys[b] == SKIPPED) break;
        const int label = int(keys[b] / BLOCK_ROWS);
        if (label != run.label) {
          close_run(run, column, k, factors, row_limit, totals);
          run = {label};
        }
        ++run.rows, run.weight += weight[b];
        UNROLL
        for (int i = 0; i < LANE_COLUMNS; ++i) {
          const real residual = x[b][i] - origin[i] - centre[b][i], term = weight[b] * residual;
          run.residuals[i] += term, inertia = fma(term, residual, inertia);
        }
      }
    }
    close_run(run, column, k, factors, row_limit, totals);
    add_inertia(shared.totals, inertia);
  }
  add_fingerprint(shared.totals, fingerprint);
  publish_cells(totals, shared.totals, SUMS_CELL);
}
