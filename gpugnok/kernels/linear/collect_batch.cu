// Turn a batch of cuBLAS results, one for each block of rows, into integers and add them up.
//
// Thread: one entry, through the whole batch, so it issues one atomic or two.
// Moves:  each result once.
#include "common/accumulators.cuh"

// The results are `lines` x `length`, and lie at (`top`, `left`) in a matrix `size` wide. Its
// `count` sums start at `offset`; they are its upper triangle if `symmetric`, else all of
// it. `rows_left` counts the rows from the batch's start to the shard's end.
KERNEL collect_batch(const real* __restrict__ results, i32 batch, i64 rows_left, i64 lines,
                     i64 length, i64 top, i64 left, i64 size, i32 symmetric,
                     const double* __restrict__ factors, double row_limit, i64 offset, i64 count,
                     u64* accumulators) {
  const i64 cells = lines * length, grid = i64(gridDim.x) * THREADS;
  for (i64 at = i64(blockIdx.x) * THREADS + threadIdx.x; at < cells; at += grid) {
    const i64 i = top + at / length, j = left + at % length;
    if (symmetric && j < i) continue;
    const double factor = factors[symmetric ? 0 : j];
    Fixed sum = {};
    UNROLL_BY(4)
    for (i64 b = 0; b < batch && b * BLOCK_ROWS < rows_left; ++b) {
      const double limit = lesser<i64>(BLOCK_ROWS, rows_left - b * BLOCK_ROWS) * row_limit;
      accumulate(sum, to_fixed(results[b * cells + at] * factor, limit, accumulators));
    }
    add_fixed(accumulators + offset, count, symmetric ? triangle_cell(i, j, size) : i * size + j,
              sum);
  }
}
