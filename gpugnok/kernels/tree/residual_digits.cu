// The weight of each value of one byte of the residuals' keys, for every leaf.
//
// Thread: one row, a grid apart. After the first byte, few rows still match their leaf's prefix.
// Moves:  a row's target, sum and leaf, and the pair of one that matches.
#include "tree/objective.cuh"

KERNEL residual_digits(const i64* __restrict__ packed, const real* __restrict__ targets,
                       const real* __restrict__ sums, const i64* __restrict__ pairs,
                       const i32* __restrict__ row_leaves, i64 n, const i32* __restrict__ leaves,
                       const i64* __restrict__ prefixes, i32 shift, u64* accumulators) {
  for (i64 row = i64(blockIdx.x) * THREADS + threadIdx.x; row < n;
       row += i64(gridDim.x) * THREADS) {
    const int times = row_leaves[row] & ((1 << DRAW_BITS) - 1);
    if (!times) continue;
    const u32 bits = __float_as_uint(float(objective_at(packed).residual(targets, sums, row)));
    const i64 key = bits ^ (bits >> 31 ? 0xffffffffu : 0x80000000u);
    const i64 leaf = leaves[row_leaves[row] >> DRAW_BITS];
    if (key >> (shift + 8) == prefixes[leaf]) {
      atomicAdd(accumulators + leaf * 256 + (key >> shift & 255),
                u64(hessian_of(pairs[row])) * times);
    }
  }
}
