// column_spread.cu for sparse rows. A column with an absent entry has zero in its range, and so a
// shift of zero: that entry adds nothing.
//
// Group:  one row at a time (see sparse.cuh). Each entry's terms become integers by themselves.
// Block:  gathers its common columns in shared memory.
// Moves:  a row's entries, each with its column's shift and shrink, and its weight.
#include "common/sparse.cuh"

KERNEL sparse_spread(const i64* __restrict__ starts, const i32* __restrict__ columns,
                     const real* __restrict__ values, const real* __restrict__ weights, i64 n,
                     i64 width, const double* __restrict__ shift, const double* __restrict__ shrink,
                     double factor, double row_limit, u64* accumulators) {
  ColumnSums& gathered = shared_memory<ColumnSums>();
  const SumLayout layout = {accumulators + 1, 2 * width + 1, width, 1, 2};
  gathered.begin(starts, columns, n, layout);
  Fixed total = {};
  for (i64 top = first_tile(); top < n; top += tile_stride()) {
    const SparseRow own(starts, top, n);
    const double weight = own.row >= n ? 0 : weights ? weights[own.row] * factor : factor;
    if (!(weight > 0)) continue;
    if (leads_group()) accumulate(total, to_fixed(weight, row_limit, accumulators));
    for (i64 at = own.first; at < own.stop; at += GROUP) {
      const int column = columns[at];
      const double z = (values[at] - shift[column]) * shrink[column], term = weight * z;
      gathered.add(layout, 0, column, to_fixed(term, row_limit, accumulators));
      gathered.add(layout, 1, column, to_fixed(term * z, row_limit, accumulators));
    }
  }
  add_from_warp(layout.sums, layout.low, 2 * width, total);
  gathered.publish(layout);
}
