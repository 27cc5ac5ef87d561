// Full histograms of gradient pairs, in shared memory.
//
// Block:  an item of listed rows, for TILE_WORDS words of bins. Neighbouring blocks take the same
//         rows' other columns, so that the rows come from memory once.
// Thread: one row at a time. A bin has a bank for each of a word's 8 columns and a pair's 4 limbs.
//         Each lane visits those 32 in an order of its own, so a warp's atomics never conflict,
//         whatever the bins.
// Moves:  a row's number, pair and bins.
#include "tree/trees.cuh"

constexpr int LIMBS = 4;

struct Shared {
  alignas(16) u32 limbs[TILE_WORDS][BINS][WORD_BINS * LIMBS];
};

DEVICE void swap_if(bool wanted, u32& a, u32& b) {
  const u32 first = a;
  a = wanted ? b : a, b = wanted ? first : b;
}

KERNEL pair_histograms(const unsigned char* __restrict__ bins, const i64* __restrict__ pairs,
                       i32 width, i32 used_bins, const i64* __restrict__ items, i64 item_count,
                       const u32* __restrict__ order, const u32* __restrict__ lengths,
                       u64* accumulators) {
  Shared& shared = shared_memory<Shared>();
  const int lane = threadIdx.x % WARP, own_limb = lane % LIMBS, own_column = lane / LIMBS;
  const int words = ceil_div(width, WORD_BINS), tiles = ceil_div(words, TILE_WORDS);
  for (int i = threadIdx.x / WARP; i < TILE_WORDS * BINS; i += THREADS / WARP) {
    shared.limbs[i / BINS][i % BINS][lane] = 0;
  }
  __syncthreads();

  for (i64 work = blockIdx.x; work < item_count * tiles; work += gridDim.x) {
    const Item item = load_item(items, work / tiles, order, lengths);
    if (!item.count) continue;
    const int first_word = work % tiles * TILE_WORDS;
    // A row's number is loaded a turn early, or its pair and bins would wait for memory twice.
    u32 next = int(threadIdx.x) < item.count ? item.rows[threadIdx.x] : 0;
    for (int i = threadIdx.x; i < item.count; i += THREADS) {
      const i64 row = next;
      if (i + THREADS < item.count) next = item.rows[i + THREADS];
      const GradientPair pair = load_pair(pairs, row);
      u64 found[TILE_WORDS];
      UNROLL
      for (int w = 0; w < TILE_WORDS; ++w) {
        const int word = lesser(first_word + w, words - 1);
        found[w] = reinterpret_cast<const u64*>(bins)[row * words + word];
      }
      u32 parts[LIMBS] = {counted_limb(pair.hessian()), u32(pair.hessian()) & LIMB_MASK,
                          u32(pair.value) & LIMB_MASK, u32(pair.value >> LIMB_BITS)};
      swap_if(own_limb & 1, parts[0], parts[1]), swap_if(own_limb & 1, parts[2], parts[3]);
      swap_if(own_limb & 2, parts[0], parts[2]), swap_if(own_limb & 2, parts[1], parts[3]);
      UNROLL
      for (int w = 0; w < TILE_WORDS; ++w) {
        if (first_word + w >= words) break;
        // A lane's own column and limb make its number, so in bytes each address is one XOR away.
        auto* bytes = reinterpret_cast<unsigned char*>(shared.limbs[w]);
        UNROLL
        for (int turn = 0; turn < WORD_BINS; ++turn) {
          const u32 bin = found[w] >> 8 * (turn ^ own_column) & 255, own = (bin * WARP | lane) * 4;
          UNROLL
          for (int k = 0; k < LIMBS; ++k) {
            atomicAdd(reinterpret_cast<u32*>(bytes + (own ^ (turn * LIMBS + k) * 4)), parts[k]);
          }
        }
      }
    }
    __syncthreads();

    // A warp empties one bin of a word at a time; three of a column's four lanes have a channel.
    for (int i = threadIdx.x / WARP; i < TILE_WORDS * used_bins; i += THREADS / WARP) {
      const int w = i % TILE_WORDS, bin = i / TILE_WORDS;
      const int column = (first_word + w) * WORD_BINS + own_column;
      const u32* cell = shared.limbs[w][bin] + own_column * LIMBS;
      const u64 sum = own_limb == COUNT     ? cell[0] >> LIMB_COUNT_BIT
                      : own_limb == HESSIAN ? hessian_of_limbs(cell[1], cell[0])
                                            : cell[2] + u64(i64(i32(cell[3])) * (1 << LIMB_BITS));
      __syncwarp();
      shared.limbs[w][bin][lane] = 0;
      if (sum && own_limb <= GRADIENTS && column < width) {
        atomicAdd(accumulators + ((item.slot * width + column) * used_bins + bin) * 3 + own_limb,
                  sum);
      }
    }
    __syncthreads();
  }
}
