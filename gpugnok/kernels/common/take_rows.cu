// Copy out those of the wanted rows that this shard holds, as float64 bits, each with its weight.
//
// Thread: one value at a time; a warp walks along a row.
// Moves:  only the wanted rows.
#include "common/common.cuh"

KERNEL take_rows(const real* __restrict__ rows, const real* __restrict__ weights, i64 n,
                 i64 first_row, i64 width, const i64* __restrict__ numbers, i64 count,
                 u64* accumulators) {
  const i64 cells = count * (width + 1), grid = i64(gridDim.x) * THREADS;
  for (i64 cell = i64(blockIdx.x) * THREADS + threadIdx.x; cell < cells; cell += grid) {
    const i64 row = numbers[cell / (width + 1)] - first_row, column = cell % (width + 1);
    if (row < 0 || row >= n) continue;
    const double value = column < width ? rows[row * width + column] : weights ? weights[row] : 1;
    accumulators[cell] = u64(__double_as_longlong(value));
  }
}
