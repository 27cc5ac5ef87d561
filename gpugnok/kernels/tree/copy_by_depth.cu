// Copy a tree that was grown best first in order of depth, without the splits that still wait.
//
// Block:  the only one. The copy is its own queue, and prefix sums number the children.
// Thread: one copied node at a time, whose children it copies.
// Moves:  no rows.
#include "tree/growth.cuh"

struct Shared {
  i64 totals[THREADS / WARP];
};

KERNEL copy_by_depth(const i64* __restrict__ settings, const i64* __restrict__ nodes,
                     const i64* __restrict__ states, i64* out) {
  Shared& shared = shared_memory<Shared>();
  const i64 words = SPLIT_WORDS + as<Settings>(settings)->channels;
  const auto copy = [&](i64 to, i64 from) {
    const bool taken = as<NodeState>(states)[from].taken;
    for (i64 w = 0; w < words; ++w) {
      out[to * words + w] = taken || w >= SPLIT_WORDS ? nodes[from * words + w] : 0;
    }
  };
  if (threadIdx.x == 0) copy(0, 0);
  for (i64 done = 0, count = 1, splits; done < count; count += 2 * splits) {
    __syncthreads();
    const i64 at = done + threadIdx.x;
    const i64 child = at < count ? as<Split>(out + at * words)->left_child : 0;
    const i64 left = count + 2 * (block_prefix_sum<i64>(child != 0, shared.totals, splits) - 1);
    if (child) {
      copy(left, child), copy(left + 1, child + 1);
      as<Split>(out + at * words)->left_child = i32(left);
    }
    done = lesser<i64>(done + THREADS, count);
  }
}
