// Write z for a batch of whole blocks, as input to cuBLAS. Rows past the shard's end are zeros.
//
// Thread: one value at a time; a warp walks along a row.
// Moves:  each value once in and once out.
#include "linear/gram.cuh"

// Unless `weigh` is set, a weight only decides whether its row is zeros.
KERNEL stage_rows(const SOURCE* __restrict__ rows, const SOURCE* __restrict__ targets, i64 n,
                  const SOURCE* __restrict__ weights, const SOURCE* __restrict__ partners,
                  i64 weight_pitch, const real* __restrict__ shift, const real* __restrict__ shrink,
                  i32 weigh, i64 start, i64 count, real* z) {
  const u64 grid = u64(gridDim.x) * THREADS;
  UNROLL_BY(4)
  for (u64 at = u64(blockIdx.x) * THREADS + threadIdx.x; at < u64(count) * SIZE; at += grid) {
    const i64 row = start + at / SIZE;
    const int j = int(at % SIZE);
    real root = row < n ? root_weight(weights, partners, weight_pitch, row) : real(0);
    if (!weigh) root = root > 0;
    if (row < n && j < SIZE - 1) {
      const real value = j < WIDTH ? rows[row * WIDTH + j] : targets[row * TARGETS + j - WIDTH];
      root = standardise(value, shift[j], shrink[j], root);
    }
    z[at] = root;
  }
}
