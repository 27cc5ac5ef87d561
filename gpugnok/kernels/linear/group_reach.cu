// How far each group's values lie from that group's shift, for the scales of group_gram.
//
// Thread: one value at a time, so a warp reads neighbouring values.
// Moves:  WIDTH + TARGETS + 1 values a row; an atomic only for a value that may be a new extreme.
#include "linear/gram.cuh"

constexpr int COLUMNS = SIZE - 1;

KERNEL group_reach(const SOURCE* __restrict__ rows, const SOURCE* __restrict__ targets, i64 n,
                   i64 first_group, i64 groups, const real* __restrict__ shifts,
                   u64* accumulators) {
  const i64 stride = i64(gridDim.x) * THREADS;
  for (i64 cell = i64(blockIdx.x) * THREADS + threadIdx.x; cell < n * COLUMNS; cell += stride) {
    const i64 row = cell / COLUMNS;
    const int j = cell % COLUMNS;
    const i64 group = i64(targets[row * (TARGETS + 1) + TARGETS]) - first_group;
    if (group < 0 || group >= groups) continue;
    const real value = j < WIDTH ? rows[row * WIDTH + j] : targets[row * (TARGETS + 1) + j - WIDTH];
    const i64 at = group * COLUMNS + j;
    // Distances sort as their bits do, and those of infinity and NaN lie above all others.
    const u64 bits = u64(__double_as_longlong(fabs(value - shifts[at])));
    // The accumulators only grow, so a stale read costs at most a needless atomic.
    if (bits < 0x7ffull << 52 && bits > accumulators[at]) atomicMax(accumulators + at, bits);
  }
}
