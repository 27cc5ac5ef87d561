// The gradient of sparse rows, from the residuals that logistic_residuals.cu has left.
//
// Group:  one row at a time (see sparse.cuh). Each entry's term becomes an integer by itself.
// Block:  gathers its common columns in shared memory.
// Moves:  a row's entries, each with its column's factor, and its `scored` residuals.
#include "common/sparse.cuh"

// The two parts of a sum lie side by side, and a column's sums lie together.
KERNEL sparse_gradient(const i64* __restrict__ starts, const i32* __restrict__ columns,
                       const real* __restrict__ values, i64 n, i64 width,
                       const real* __restrict__ residuals, i32 scored,
                       const double* __restrict__ factors, double row_limit, u64* accumulators) {
  ColumnSums& gathered = shared_memory<ColumnSums>();
  const SumLayout layout = {accumulators + GRADIENT_OFFSET, 1, 2, 2 * scored, scored};
  gathered.begin(starts, columns, n, layout);
  for (int c = 0; c < scored; ++c) {
    Fixed total = {};
    for (i64 top = first_tile(); top < n; top += tile_stride()) {
      const SparseRow own(starts, top, n);
      const double residual = own.row < n ? residuals[own.row * scored + c] : 0;
      if (residual == 0) continue;  // so the row may have no weight, and values out of range
      if (leads_group()) {
        accumulate(total, to_fixed(residual * factors[width], row_limit, accumulators));
      }
      for (i64 at = own.first; at < own.stop; at += GROUP) {
        const int column = columns[at];
        const double term = residual * values[at] * factors[column];
        gathered.add(layout, c, column, to_fixed(term, row_limit, accumulators));
      }
    }
    add_from_warp(layout.sums, layout.low, layout.cell(c, width), total);
  }
  gathered.publish(layout);
}
