// Merge the accumulators of other devices, laid end to end, into this device's.
//
// Thread: one cell at a time, across all the devices.
// Moves:  8 bytes a cell and device.
#include "common/common.cuh"

KERNEL merge_accumulators(const u64* __restrict__ others, i32 count, i64 cells, i32 by_maximum,
                          u64* accumulators) {
  const i64 grid = i64(gridDim.x) * THREADS;
  for (i64 cell = i64(blockIdx.x) * THREADS + threadIdx.x; cell < cells; cell += grid) {
    u64 merged = accumulators[cell];
    for (int rank = 0; rank < count; ++rank) {
      const u64 other = others[rank * cells + cell];
      merged = !by_maximum ? merged + other : other > merged ? other : merged;
    }
    accumulators[cell] = merged;
  }
}
