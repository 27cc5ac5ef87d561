// Full histograms of the weight of each class.
//
// Block:  an item of listed rows, for as many columns as fit in shared memory. Where not even one
//         does (`tile` is 0), it adds every column straight to the accumulators.
// Thread: one row at a time.
// Moves:  a row's number, pair and bins.
#include "tree/trees.cuh"

struct Shared {
  u32 limbs[SHARED_BYTES / 8][2];
};

DEVICE void add_to_bin(u64* bin, i64 label, u64 count, u64 weight) {
  atomicAdd(bin + COUNT, count), atomicAdd(bin + HESSIAN, weight);
  atomicAdd(bin + GRADIENTS + label, weight);
}

KERNEL class_histograms(const unsigned char* __restrict__ bins, const i64* __restrict__ pairs,
                        i32 width, i32 used_bins, const i64* __restrict__ items, i64 item_count,
                        const u32* __restrict__ order, const u32* __restrict__ lengths,
                        u64* accumulators, i32 classes, i32 tile) {
  Shared& shared = shared_memory<Shared>();
  const int pitch = ceil_div(width, WORD_BINS) * WORD_BINS, channels = GRADIENTS + classes;
  const int tiles = tile ? ceil_div(width, tile) : 1;
  for (int i = threadIdx.x; i < tile * used_bins * classes; i += THREADS) {
    shared.limbs[i][0] = shared.limbs[i][1] = 0;
  }
  __syncthreads();

  for (i64 work = blockIdx.x; work < item_count * tiles; work += gridDim.x) {
    const Item item = load_item(items, work / tiles, order, lengths);
    if (!item.count) continue;
    const int first = work % tiles * tile, columns = tile ? lesser(tile, width - first) : width;
    u64* out = accumulators + (item.slot * width + first) * used_bins * channels;
    for (int i = threadIdx.x; i < item.count; i += THREADS) {
      const i64 row = item.rows[i];
      const GradientPair pair = load_pair(pairs, row);
      // Lanes start at different columns, so that a common bin draws fewer of them at once.
      for (int turn = 0, j = threadIdx.x % columns; turn < columns; ++turn) {
        const int bin = j * used_bins + bins[row * pitch + first + j];
        if (tile) {
          u32* cell = shared.limbs[bin * classes + int(pair.value)];
          atomicAdd(cell, counted_limb(pair.hessian()));
          atomicAdd(cell + 1, u32(pair.hessian()) & LIMB_MASK);
        } else {
          add_to_bin(out + i64(bin) * channels, pair.value, 1, pair.hessian());
        }
        j = j + 1 < columns ? j + 1 : 0;
      }
    }
    __syncthreads();
    for (int i = threadIdx.x; tile && i < columns * used_bins * classes; i += THREADS) {
      u32* cell = shared.limbs[i];
      if (!cell[0]) continue;
      add_to_bin(out + i / classes * channels, i % classes, cell[0] >> LIMB_COUNT_BIT,
                 hessian_of_limbs(cell[1], cell[0]));
      cell[0] = cell[1] = 0;
    }
    __syncthreads();
  }
}
