// The weight of each value of one byte of the residuals' keys, for every leaf.
//
// Thread: one row, a grid apart. After the first byte, few rows still match their leaf's prefix.
// Moves:  a row's target, sum and node, and the pair of one that matches.
#include "tree/trees.cuh"

KERNEL residual_digits(const real* __restrict__ targets, const real* __restrict__ sums,
                       const i64* __restrict__ pairs, const i32* __restrict__ nodes, i64 n,
                       double origin, double unit, const i32* __restrict__ leaves,
                       const i64* __restrict__ prefixes, i32 shift, u64* accumulators) {
  for (i64 row = i64(blockIdx.x) * THREADS + threadIdx.x; row < n;
       row += i64(gridDim.x) * THREADS) {
    const i32 tag = nodes[row];
    if (tag & 1) continue;
    const float residual = float((targets[row] - origin - sums[row]) * unit);
    const u32 bits = *reinterpret_cast<const u32*>(&residual);
    const i64 key = bits ^ (bits >> 31 ? 0xffffffffu : 0x80000000u), leaf = leaves[tag / 2];
    if (key >> (shift + 8) == prefixes[leaf]) {
      atomicAdd(accumulators + leaf * 256 + (key >> shift & 255),
                u64(load_pair(pairs, row).hessian()));
    }
  }
}
