// take_rows.cu for sparse rows. The accumulators are zero already, as an absent entry is.
//
// Group:  one wanted row at a time (see sparse.cuh).
// Moves:  only the wanted rows' entries.
#include "common/sparse.cuh"

KERNEL sparse_take(const i64* __restrict__ starts, const i32* __restrict__ columns,
                   const real* __restrict__ values, const real* __restrict__ weights, i64 n,
                   i64 first_row, i64 width, const i64* __restrict__ numbers, i64 count,
                   u64* accumulators) {
  for (i64 place = first_tile() + threadIdx.x / GROUP; place < count; place += tile_stride()) {
    const i64 row = numbers[place] - first_row;
    if (row < 0 || row >= n) continue;
    u64* own = accumulators + place * (width + 1);
    if (leads_group()) own[width] = u64(__double_as_longlong(weights ? weights[row] : 1));
    for (i64 at = starts[row] + threadIdx.x % GROUP; at < starts[row + 1]; at += GROUP) {
      own[columns[at]] = u64(__double_as_longlong(values[at]));
    }
  }
}
