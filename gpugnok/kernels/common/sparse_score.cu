// score_rows.cu for sparse rows, in float64 about zero.
//
// Group:  one row at a time, and its scores in turn (see sparse.cuh).
// Moves:  a row's entries in, each with `count` slopes, and `count` scores out.
#include "common/sparse.cuh"

KERNEL sparse_score(const i64* __restrict__ starts, const i32* __restrict__ columns,
                    const real* __restrict__ values, i64 n, const real* __restrict__ slopes,
                    const double* __restrict__ offsets, i32 count, real* scores,
                    u64* accumulators) {
  real probe = 0;
  for (i64 top = first_tile(); top < n; top += tile_stride()) {
    const SparseRow own(starts, top, n);
    for (int c = 0; c < count; ++c) {
      const real score = real(score_row(own, columns, values, slopes, offsets, count, c));
      if (own.row < n && leads_group()) {
        probe = fma(score, real(0), probe);  // turns NaN at a NaN or an infinity
        scores[own.row * count + c] = score;
      }
    }
  }
  if (probe != 0) atomicAdd(accumulators, 1ull);
}
