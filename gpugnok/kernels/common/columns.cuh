// How the column statistics share out a table of any width.
//
// A thread keeps one pack of columns for the whole launch. A thread block covers a slab of up to
// THREADS packs; where rows are narrower, it takes GROUPS neighbouring rows at a time. Either way
// a warp reads consecutive addresses. The grid is a multiple of SLABS.
#pragma once

#include "common/accumulators.cuh"

constexpr int PACK = pack_length(WIDTH);
constexpr int SLAB_PACKS = lesser(WIDTH / PACK, THREADS);
constexpr int SLAB_WIDTH = SLAB_PACKS * PACK;
constexpr int SLABS = ceil_div(WIDTH, SLAB_WIDTH);
constexpr int GROUPS = THREADS / SLAB_PACKS;

// Loads that a thread has in flight.
constexpr int BATCH = 4;

struct ColumnShare {
  int slab_start, offset, group;
  bool busy;

  DEVICE ColumnShare()
      : slab_start(blockIdx.x % SLABS * SLAB_WIDTH),
        offset(threadIdx.x % SLAB_PACKS * PACK),
        group(threadIdx.x / SLAB_PACKS),
        busy(group < GROUPS && slab_start + offset < WIDTH) {}

  DEVICE int column() const { return slab_start + offset; }
  DEVICE i64 first_start() const { return i64(blockIdx.x / SLABS) * BLOCK_ROWS; }
  DEVICE i64 stride() const { return i64(gridDim.x / SLABS) * BLOCK_ROWS; }

  // Call visit(pack, weight) for this thread's rows of the block at `start`, in row order.
  template <class Visit>
  DEVICE void scan(const real* rows, const real* weights, i64 n, i64 start, Visit visit) const {
    const int count = int(lesser<i64>(BLOCK_ROWS, n - start));
    const real* from = rows + start * WIDTH + column();
    for (int first = group; first < count; first += BATCH * GROUPS) {
      Pack<PACK> x[BATCH];
      real w[BATCH];
      UNROLL
      for (int i = 0; i < BATCH; ++i) {
        const int row = lesser(first + i * GROUPS, count - 1);
        x[i] = load<PACK>(from + i64(row) * WIDTH);
        w[i] = weights ? weights[start + row] : real(1);
      }
      UNROLL
      for (int i = 0; i < BATCH; ++i) {
        if (first + i * GROUPS < count) visit(x[i], w[i]);
      }
    }
  }
};
