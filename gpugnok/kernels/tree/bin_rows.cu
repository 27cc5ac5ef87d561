// Values into bins, by a binary search of each feature's cuts.
//
// Block:  TILE groups. The cuts of each one's first feature lie in shared memory, in a bank of
//         their own. A bundle's other features are searched through the cache.
// Warp:   neighbouring groups of a row, or of a few.
// Thread: one group of BATCH neighbouring rows at a time, so that their loads overlap and their
//         bytes are one word of the column-major copy.
// Moves:  the row in, and a byte a group out; two if `tiles` is given.
#include "tree/trees.cuh"

constexpr int BATCH = 8, LINES = THREADS / TILE;

struct Shared {
  real cuts[BINS * TILE];
};

// `members` has the features in order of their groups, and `member_starts` each group's first. The
// grid is a multiple of the number of tiles.
KERNEL bin_rows(const real* __restrict__ rows, i64 n, i32 width, i32 n_groups, i32 pitch,
                const i32* __restrict__ feature_words, const i32* __restrict__ members,
                const i32* __restrict__ member_starts, const real* __restrict__ cuts,
                unsigned char* __restrict__ bins, unsigned char* __restrict__ tiles,
                u64* accumulators) {
  Shared& shared = shared_memory<Shared>();
  const Feature* features = reinterpret_cast<const Feature*>(feature_words);
  const int n_tiles = ceil_div(pitch, TILE), own = threadIdx.x % TILE;
  const int group = blockIdx.x % n_tiles * TILE + own;
  const int first = group < n_groups ? member_starts[group] : 0;
  const int end = group < n_groups ? member_starts[group + 1] : 0;
  for (int cut = threadIdx.x / TILE; first < end && cut < BINS; cut += LINES) {
    shared.cuts[cut * TILE + own] = cuts[i64(members[first]) * BINS + cut];
  }
  __syncthreads();

  if (group >= pitch) return;
  const i64 step = i64(gridDim.x / n_tiles) * LINES * BATCH;
  bool infinite = false;
  for (i64 top = (i64(blockIdx.x / n_tiles) * LINES + threadIdx.x / TILE) * BATCH; top < n;
       top += step) {
    u64 bytes = 0;
    for (int member = first; member < end; ++member) {
      const int at = members[member];
      const Feature feature = features[at];
      real values[BATCH];
      UNROLL
      for (int k = 0; k < BATCH; ++k) {
        values[k] = rows[lesser(top + k, n - 1) * width + feature.column];
      }
      UNROLL
      for (int k = 0; k < BATCH; ++k) {
        int below = 0;
        if (member == first) {
          UNROLL
          for (int half = BINS / 2; half; half /= 2) {
            below += shared.cuts[(below + half - 1) * TILE + own] < values[k] ? half : 0;
          }
        } else {
          UNROLL_BY(1)
          for (int above = feature.n_bins - 2; below < above;) {
            const int middle = (below + above) / 2;
            if (cuts[i64(at) * BINS + middle] < values[k])
              below = middle + 1;
            else
              above = middle;
          }
        }
        infinite |= fabs(values[k]) == infinity();
        const int bin = below + (values[k] == values[k]);
        if (bin == feature.default_bin || top + k >= n) continue;
        if (bytes >> 8 * k & 255)
          atomicAdd(accumulators + 1 + at, 1ull);
        else
          bytes |= u64(feature.first_byte + bin) << 8 * k;
      }
    }
    UNROLL
    for (int k = 0; k < BATCH; ++k) {
      if (top + k < n) bins[(top + k) * pitch + group] = (unsigned char)(bytes >> 8 * k);
    }
    if (!tiles || group >= n_groups) continue;
    const i64 block = top - top % BLOCK_ROWS, length = lesser<i64>(n - block, BLOCK_ROWS);
    unsigned char* column = tiles + block * n_groups + group * length + (top - block);
    if (length == BLOCK_ROWS) {
      *reinterpret_cast<u64*>(column) = bytes;
    } else {
      for (int k = 0; k < BATCH && top + k < n; ++k) column[k] = (unsigned char)(bytes >> 8 * k);
    }
  }
  if (infinite) atomicAdd(accumulators, 1ull);
}
