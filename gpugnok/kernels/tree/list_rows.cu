// Move rows to their children, list them by full histogram, and write the sparse histograms.
//
// Block:  a tile of rows. It counts them by histogram in shared memory, and then claims room in
//         each list with one atomic.
// Thread: BATCH rows of the tile.
// Moves:  a row's node in and out, one sector of its bins, and its number or its entry out.
#include "tree/trees.cuh"

constexpr int BATCH = 8, MOVE_WORDS = 2 + MASK_WORDS;

struct Shared {
  u32 counts[MOST_FULL];
};

// `starts` has the start of each full histogram's list in `order`, and then the first cell of this
// rank's room in each sparse one. `entries` counts what that room holds.
KERNEL list_rows(const unsigned char* __restrict__ bins, const i64* __restrict__ pairs,
                 i32* __restrict__ nodes, i64 n, i32 pitch, const u32* __restrict__ moves,
                 i32 first_moved, u32 moved, const i32* __restrict__ slots, i32 first, u32 slotted,
                 const i64* __restrict__ starts, i32 full, u32* __restrict__ order, u32* lengths,
                 u64* __restrict__ accumulators, u64* entries) {
  Shared& shared = shared_memory<Shared>();
  const int words = pitch / WORD_BINS;
  for (i64 top = i64(blockIdx.x) * THREADS * BATCH; top < n;
       top += i64(gridDim.x) * THREADS * BATCH) {
    for (int s = threadIdx.x; s < full; s += THREADS) shared.counts[s] = 0;
    __syncthreads();

    const i64 mine = top + threadIdx.x;
    i32 tags[BATCH], slot[BATCH], bin[BATCH];
    u32 place[BATCH];
    UNROLL
    for (int k = 0; k < BATCH; ++k)
      tags[k] = mine + k * THREADS < n ? nodes[mine + k * THREADS] : -1;
    UNROLL
    for (int k = 0; k < BATCH; ++k) {
      const u32 at = (tags[k] >> 1) - first_moved;
      bin[k] = at < moved ? bins[(mine + k * THREADS) * pitch + moves[i64(at) * MOVE_WORDS]] : -1;
    }
    UNROLL
    for (int k = 0; k < BATCH; ++k) {
      if (bin[k] >= 0) {
        const u32* move = moves + i64((tags[k] >> 1) - first_moved) * MOVE_WORDS;
        tags[k] = 2 * (move[1] + goes_right(move + 2, bin[k])) + (tags[k] & 1);
        nodes[mine + k * THREADS] = tags[k];
      }
      const u32 at = (tags[k] >> 1) - first;
      slot[k] = at < slotted && !(tags[k] & 1) ? slots[at] : -1;
      place[k] = u32(slot[k]) < u32(full) ? atomicAdd(shared.counts + slot[k], 1u) : 0;
    }
    __syncthreads();
    for (int s = threadIdx.x; s < full; s += THREADS) {
      if (shared.counts[s]) shared.counts[s] = atomicAdd(lengths + s, shared.counts[s]);
    }
    __syncthreads();

    UNROLL
    for (int k = 0; k < BATCH; ++k) {
      const i64 row = mine + k * THREADS;
      if (slot[k] >= full) {
        u64* entry = accumulators + starts[slot[k]] +
                     atomicAdd(entries + slot[k] - full, 1ull) * (2 + words);
        const GradientPair pair = load_pair(pairs, row);
        entry[0] = pair.value, entry[1] = pair.packed;
        UNROLL_BY(2)
        for (int w = 0; w < words; ++w)
          entry[2 + w] = reinterpret_cast<const u64*>(bins)[row * words + w];
      } else if (slot[k] >= 0) {
        order[starts[slot[k]] + shared.counts[slot[k]] + place[k]] = u32(row);
      }
    }
    __syncthreads();
  }
}
