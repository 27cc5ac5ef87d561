// Each column's finite extremes among its entries, and how many it has. sparse_zeros.cu follows.
//
// Group:  one row at a time (see sparse.cuh), with three atomics an entry. It runs once a table.
// Moves:  a row's entries, and its weight.
#include "common/sparse.cuh"

// `counts` has the entries of each column, and then the rows, of positive weight.
KERNEL sparse_ranges(const i64* __restrict__ starts, const i32* __restrict__ columns,
                     const real* __restrict__ values, const real* __restrict__ weights, i64 n,
                     i64 width, u64* counts, u64* accumulators) {
  u64 counted = 0;
  for (i64 top = first_tile(); top < n; top += tile_stride()) {
    const SparseRow own(starts, top, n);
    const bool weighs = own.row < n && (!weights || weights[own.row] > 0);
    counted += weighs && leads_group();
    for (i64 at = own.first; at < own.stop; at += GROUP) {
      const i64 column = columns[at];
      const double x = values[at];
      if (x - x != 0) {
        atomicMax(accumulators + 2 * width + column, 1ull);
      } else if (weighs) {
        atomicMax(accumulators + column, ordered_key(x));
        atomicMax(accumulators + width + column, ordered_key(-x));
      }
      if (weighs) atomicAdd(counts + column, 1ull);
    }
  }
  counted = warp_sum(counted);
  if (threadIdx.x % WARP == 0 && counted) atomicAdd(counts + width, counted);
}
