// A node's histogram as its parent's less its sibling's.
//
// Block:  one stretch of one histogram at a time.
// Moves:  no rows; two cells in and one out.
#include "common/common.cuh"

// `starts` has the parents' first cells, and then the siblings'.
KERNEL sibling_histograms(const u64* __restrict__ built, const u64* __restrict__ above,
                          i64 above_cells, const u64* __restrict__ derived_above,
                          const i64* __restrict__ starts, i64 count, i64 cells,
                          u64* __restrict__ accumulators) {
  const i64 stretches = (cells + THREADS - 1) / THREADS;
  for (i64 work = blockIdx.x; work < count * stretches; work += gridDim.x) {
    const i64 k = work / stretches, i = work % stretches * THREADS + threadIdx.x;
    const u64* parent =
        starts[k] < above_cells ? above + starts[k] : derived_above + (starts[k] - above_cells);
    if (i < cells) accumulators[k * cells + i] = parent[i] - built[starts[count + k] + i];
  }
}
