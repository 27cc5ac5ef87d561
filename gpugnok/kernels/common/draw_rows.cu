// For each slot, the row of highest priority among those whose global number falls in it.
//
// Thread: the rows a grid apart. The grid is a multiple of `slots`, so they share one slot, and
//         the thread issues one atomic.
// Moves:  a row's size and weight; the row itself is not read.
#include "common/hashing.cuh"

// A number in (0, 1] from a key and a row number.
DEVICE double uniform(u64 key, u64 row) {
  return double((mix(key, row) >> 11) + 1) * (1.0 / (1ull << 53));
}

KERNEL draw_rows(const real* __restrict__ sizes, const real* __restrict__ weights, i64 n,
                 i64 first_row, i64 slots, i32 at_random, u64 key, u64* accumulators) {
  const i64 mine = i64(blockIdx.x) * THREADS + threadIdx.x, grid = i64(gridDim.x) * THREADS;
  const u64 laps_a_step = grid / slots;
  u64 best = 0, lap = (first_row + mine) / slots;
  for (i64 row = mine; row < n; row += grid, lap += laps_a_step) {
    const double size = sizes ? sizes[row] : 1, weight = weights ? weights[row] : 1;
    if (size > 0 && weight > 0) {
      const double priority = at_random ? weight * size / uniform(key, first_row + row) : size;
      const u64 entry = (u64(__double_as_longlong(priority)) >> 32 << 32) | lap;
      if (entry > best) best = entry;
    }
  }
  if (best) atomicMax(accumulators + (first_row + mine) % slots, best);
}
