// Send rows down trees, and add up the leaves that they reach.
//
// With `draws`, a row passes over the trees that drew it, whose leaves have every output.
//
// Thread: one row, through every tree. Its bins wait in shared memory, in a bank of its own, if
//         they are STAGED_WORDS 64-bit words; wider rows (0) are read through the cache.
// Moves:  the row's bins, and its sums in and out. The trees come from the cache.
#include "tree/trees.cuh"

struct alignas(16) Node {
  i32 feature, rule, child, leaf;
};

struct Shared {
  u32 words[STAGED_WORDS ? 2 * STAGED_WORDS : 1][THREADS];
};

KERNEL add_trees(const unsigned char* __restrict__ bins, i64 n, i32 pitch,
                 const i32* __restrict__ nodes, const u32* __restrict__ masks,
                 const real* __restrict__ values, const i64* __restrict__ starts,
                 const i32* __restrict__ depths, i32 trees, i32 leaf_size, i32 outputs, i32 fresh,
                 const u64* __restrict__ draws, i64 first_row, real* __restrict__ sums) {
  Shared& shared = shared_memory<Shared>();
  for (i64 row = i64(blockIdx.x) * THREADS + threadIdx.x; row < n;
       row += i64(gridDim.x) * THREADS) {
    const unsigned char* own = bins + row * pitch;
#if STAGED_WORDS
    UNROLL
    for (int w = 0; w < STAGED_WORDS; ++w) {
      const u64 word = reinterpret_cast<const u64*>(own)[w];
      shared.words[2 * w][threadIdx.x] = u32(word);
      shared.words[2 * w + 1][threadIdx.x] = u32(word >> 32);
    }
#endif
    real* out = sums + row * outputs;
    real first = fresh ? real(0) : out[0];  // the only one, in most models
    for (int c = 1; fresh && c < outputs; ++c) out[c] = 0;

    for (int tree = 0, output = 0; tree < trees; ++tree) {
      if (draws && mix(draws[2 * tree], first_row + row) >> 32 >= draws[2 * tree + 1]) continue;
      const Node* table = reinterpret_cast<const Node*>(nodes) + starts[2 * tree];
      Node node = table[0];
      for (int at = 0, steps = depths[tree]; steps > 0 && node.child != at; --steps) {
        const u32 j = node.feature;
        const int bin = STAGED_WORDS ? shared.words[j / 4][threadIdx.x] >> j % 4 * 8 & 255 : own[j];
        at = node.child + goes_right(masks + i64(node.rule) * MASK_WORDS, bin);
        node = table[at];
      }
      const real* leaf = values + (starts[2 * tree + 1] + node.leaf) * leaf_size;
      if (output == 0) first += leaf[0];
      for (int c = output == 0; c < leaf_size; ++c) out[output + c] += leaf[c];
      output = output + leaf_size < outputs ? output + leaf_size : 0;
    }
    out[0] = first;
  }
}
