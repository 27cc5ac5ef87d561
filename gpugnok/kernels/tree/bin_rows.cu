// Values into bins, by a binary search of each column's cuts.
//
// Block:  TILE columns, whose cuts lie in shared memory with a column to a bank.
// Warp:   neighbouring cells of a row, or of a few.
// Thread: one column of BATCH rows at a time, so that their loads overlap.
// Moves:  the row in, and a byte a cell out.
#include "common/common.cuh"

constexpr int BINS = 256, BATCH = 8, LINES = THREADS / TILE;

struct Shared {
  real cuts[BINS * TILE];
};

// `cuts` is [tile][cut][column]. The grid is a multiple of the number of tiles.
KERNEL bin_rows(const real* __restrict__ rows, i64 n, i32 width, i32 pitch,
                const real* __restrict__ cuts, unsigned char* __restrict__ bins, u64* infinities) {
  Shared& shared = shared_memory<Shared>();
  const int tiles = ceil_div(pitch, TILE), tile = blockIdx.x % tiles, own = threadIdx.x % TILE;
  for (int i = threadIdx.x; i < BINS * TILE; i += THREADS) {
    shared.cuts[i] = cuts[i64(tile) * BINS * TILE + i];
  }
  __syncthreads();

  const int column = tile * TILE + own;
  if (column >= pitch) return;
  const i64 step = i64(gridDim.x / tiles) * LINES * BATCH;
  bool infinite = false;
  for (i64 top = i64(blockIdx.x / tiles) * LINES * BATCH + threadIdx.x / TILE; top < n;
       top += step) {
    real values[BATCH];
    UNROLL
    for (int k = 0; k < BATCH; ++k) {
      const i64 row = top + k * LINES;
      values[k] = row < n && column < width ? rows[row * width + column] : real(0);
    }
    UNROLL
    for (int k = 0; k < BATCH; ++k) {
      int below = 0;
      UNROLL
      for (int half = BINS / 2; half; half /= 2) {
        below += shared.cuts[(below + half - 1) * TILE + own] < values[k] ? half : 0;
      }
      infinite |= fabs(values[k]) == infinity();
      const i64 row = top + k * LINES;
      if (row < n) bins[row * pitch + column] = below + (column < width && values[k] == values[k]);
    }
  }
  if (infinite) atomicAdd(infinities, 1ull);
}
