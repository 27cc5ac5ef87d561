// After sparse_ranges.cu: put zero in the range of each column that some row has no entry for.
//
// Thread: one column at a time.
// Moves:  a count and two keys a column, and nothing for a row.
#include "common/accumulators.cuh"

KERNEL sparse_zeros(const u64* __restrict__ counts, i64 width, u64* accumulators) {
  const i64 grid = i64(gridDim.x) * THREADS;
  for (i64 column = i64(blockIdx.x) * THREADS + threadIdx.x; column < width; column += grid) {
    const double bound = counts[column] < counts[width] ? 0.0 : -double(infinity());
    atomicMax(accumulators + column, ordered_key(bound));
    atomicMax(accumulators + width + column, ordered_key(bound));
  }
}
