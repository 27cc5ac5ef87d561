// What the kernels on sparse rows share. gpugnok/ops/common/sparse.py describes the rows.
#pragma once

#include "common/accumulators.cuh"

// A group of neighbouring lanes walks one row, so that its loads fill whole sectors.
constexpr int GROUP = 8;
constexpr int GROUPS = THREADS / GROUP;

// The row of this thread's group in the tile that begins at `top`. Past row n it has no entries.
struct SparseRow {
  i64 row, first, stop;

  DEVICE SparseRow(const i64* starts, i64 top, i64 n) : row(top + threadIdx.x / GROUP) {
    first = row < n ? starts[row] + threadIdx.x % GROUP : 0;
    stop = row < n ? starts[row + 1] : 0;
  }
};

DEVICE bool leads_group() { return threadIdx.x % GROUP == 0; }
DEVICE i64 first_tile() { return i64(blockIdx.x) * GROUPS; }
DEVICE i64 tile_stride() { return i64(gridDim.x) * GROUPS; }

// Score c of `count`, in every lane of the group. All lanes of a warp call this together.
DEVICE double score_row(SparseRow own, const i32* columns, const real* values, const real* slopes,
                        const double* offsets, int count, int c) {
  double sum = 0;
  for (i64 at = own.first; at < own.stop; at += GROUP) {
    sum = fma(double(values[at]), double(slopes[i64(columns[at]) * count + c]), sum);
  }
  UNROLL
  for (int step = GROUP / 2; step > 0; step /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
  return offsets[c] + sum;
}

// Where a kernel's scaled sums lie. Each column has one in each of `planes`.
struct SumLayout {
  u64* sums;
  // The accumulators from a sum's high part to its low part, to the next plane and to the next
  // column.
  i64 low, plane_step, column_step;
  int planes;

  DEVICE i64 cell(int plane, i64 column) const { return plane * plane_step + column * column_step; }
};

// Atomics on a column that most rows
// have would queue in global memory, so each thread block gives a slot in shared memory to the
// columns of its first tile, which the common ones are likely to be among. The sums are integers,
// so where they are gathered cannot change them.
struct ColumnSums {
  static constexpr int SUMS = 1024;
  // A slot's column, plus one.
  u64 owners[SUMS];
  SharedSums<SUMS> shared;

  DEVICE void begin(const i64* starts, const i32* columns, i64 n, SumLayout layout) {
    clear_accumulators(owners, SUMS);
    shared.clear();
    __syncthreads();
    const SparseRow own(starts, first_tile(), n);
    const int slots = SUMS / layout.planes;
    for (i64 at = own.first; at < own.stop && slots; at += GROUP) {
      atomicMax(&owners[columns[at] % slots], u64(columns[at]) + 1);
    }
    __syncthreads();
  }

  DEVICE void add(SumLayout layout, int plane, int column, Fixed term) {
    const int slots = SUMS / layout.planes, slot = slots ? column % slots : 0;
    if (owners[slot] == u64(column) + 1) {
      shared.add(plane * slots + slot, term);
    } else {
      add_fixed(layout.sums, layout.low, layout.cell(plane, column), term);
    }
  }

  DEVICE void publish(SumLayout layout) {
    __syncthreads();
    const int slots = SUMS / layout.planes;
    for (int i = threadIdx.x; i < layout.planes * slots; i += THREADS) {
      const i64 column = i64(owners[i % slots]) - 1;
      if (column < 0) continue;
      add_fixed(layout.sums, layout.low, layout.cell(i / slots, column), shared.get(i));
    }
  }
};

// Add every lane's term to one sum. All lanes of a warp call this together.
DEVICE void add_from_warp(u64* sums, i64 count, i64 cell, Fixed term) {
  const Fixed total = {warp_sum(term.high), warp_sum(term.low)};
  if (threadIdx.x % WARP == 0) add_fixed(sums, count, cell, total);
}
