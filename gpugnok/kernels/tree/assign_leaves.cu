// Each row's leaf in one grown tree, and how often the row was drawn for it.
//
// Thread: one row, a grid apart.
// Moves:  a row's bins and pair in, and 4 bytes out.
#include "tree/trees.cuh"

KERNEL assign_leaves(const unsigned char* __restrict__ bins, i32 pitch,
                     const i64* __restrict__ pairs, i64 n, i64 first_row,
                     const i64* __restrict__ nodes, i32 channels,
                     const u64* __restrict__ thresholds, i32 n_thresholds, u64 key,
                     i32* __restrict__ row_leaves) {
  const Draws draws = {thresholds, n_thresholds, key};
  for (i64 row = i64(blockIdx.x) * THREADS + threadIdx.x; row < n;
       row += i64(gridDim.x) * THREADS) {
    int node = 0;
    for (const Split* split = &split_of(nodes, 0, channels); split->left_child;) {
      node = split->left_child + goes_right(split->goes_right, bins[row * pitch + split->group]);
      split = &split_of(nodes, node, channels);
    }
    row_leaves[row] = node << DRAW_BITS | (pairs[row] ? draws.times(first_row + row) : 0);
  }
}
