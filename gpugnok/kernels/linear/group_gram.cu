// The Gram matrix, in float64, for each of many groups of rows.
//
// Warp:   RUN_ROWS neighbouring rows, one after another. While they stay in one group their
//         products add up in registers; at a change they become integers.
// Thread: every 32nd cell of the triangle.
// Moves:  WIDTH + TARGETS + 1 values a row; an atomic or two a cell at each change of group.
#include "linear/gram.cuh"

constexpr int RUN_ROWS = 128;
constexpr int CELLS = SIZE * (SIZE + 1) / 2;
constexpr int LANE_CELLS = ceil_div(CELLS, WARP);

struct Shared {
  real z[THREADS / WARP][SIZE];
  unsigned short pairs[LANE_CELLS * WARP];  // a cell's row, above its column
};

KERNEL group_gram(const SOURCE* __restrict__ rows, const SOURCE* __restrict__ targets, i64 n,
                  i64 first_group, i64 groups, const real* __restrict__ shifts,
                  const real* __restrict__ shrinks, double factor, double row_limit,
                  u64* accumulators) {
  Shared& shared = shared_memory<Shared>();
  for (int at = threadIdx.x; at < SIZE * SIZE; at += THREADS) {
    const int i = at / SIZE, j = at % SIZE;
    if (i <= j) shared.pairs[triangle_cell(i, j, SIZE)] = i << 8 | j;
  }
  __syncthreads();
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  real* z = shared.z[warp];

  const i64 stride = i64(gridDim.x) * (THREADS / WARP) * RUN_ROWS;
  for (i64 start = (i64(warp) * gridDim.x + blockIdx.x) * RUN_ROWS; start < n; start += stride) {
    const i64 stop = lesser<i64>(start + RUN_ROWS, n);
    const auto group_of = [&](i64 row) {
      return i64(targets[row * (TARGETS + 1) + TARGETS]) - first_group;
    };
    real sums[LANE_CELLS] = {};
    int run = 0;
    for (i64 row = start; row < stop; ++row) {
      const i64 group = group_of(row);
      if (group < 0 || group >= groups) continue;
      __syncwarp();
      for (int j = lane; j < SIZE - 1; j += WARP) {
        const real value =
            j < WIDTH ? rows[row * WIDTH + j] : targets[row * (TARGETS + 1) + j - WIDTH];
        const i64 at = group * (SIZE - 1) + j;
        z[j] = (value - shifts[at]) * shrinks[at];
      }
      if (lane == 0) z[SIZE - 1] = 1;
      __syncwarp();

      ++run;
      const bool last = row + 1 == stop || group_of(row + 1) != group;
      UNROLL
      for (int c = 0; c < LANE_CELLS; ++c) {
        const int cell = c * WARP + lane;
        if (cell >= CELLS) break;
        sums[c] = fma(z[shared.pairs[cell] >> 8], z[shared.pairs[cell] & 0xff], sums[c]);
        if (!last) continue;
        const Fixed fixed = to_fixed(sums[c] * factor, run * row_limit, accumulators + group);
        add_fixed(accumulators + groups, groups * CELLS, group * CELLS + cell, fixed);
        sums[c] = 0;
      }
      if (last) run = 0;
    }
  }
}
