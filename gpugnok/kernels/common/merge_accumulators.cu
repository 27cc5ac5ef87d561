// Merge the accumulators of other devices, laid end to end, into this device's.
//
// Thread: one accumulator at a time, across all the devices.
// Moves:  8 bytes for each accumulator and device.
#include "common/common.cuh"

KERNEL merge_accumulators(const u64* __restrict__ others, i32 count, i64 length, i32 by_maximum,
                          u64* accumulators) {
  const i64 grid = i64(gridDim.x) * THREADS;
  for (i64 at = i64(blockIdx.x) * THREADS + threadIdx.x; at < length; at += grid) {
    u64 merged = accumulators[at];
    for (int rank = 0; rank < count; ++rank) {
      const u64 other = others[rank * length + at];
      merged = !by_maximum ? merged + other : other > merged ? other : merged;
    }
    accumulators[at] = merged;
  }
}
