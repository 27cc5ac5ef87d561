// Write sparse rows' entries into row-major rows that are already zero.
//
// Group:  one row at a time (see sparse.cuh); each of its threads takes every eighth entry.
// Moves:  an entry's column and value in, and its value out.
#include "common/sparse.cuh"

KERNEL sparse_expand(const i64* __restrict__ starts, const i32* __restrict__ columns,
                     const real* __restrict__ values, i64 n, i64 width, real* rows) {
  for (i64 top = first_tile(); top < n; top += tile_stride()) {
    const SparseRow own(starts, top, n);
    for (i64 at = own.first; at < own.stop; at += GROUP) {
      rows[own.row * width + columns[at]] = values[at];
    }
  }
}
