// Keep the histograms that were built, and take them from their parents' to leave their siblings'.
//
// Block:  THREADS neighbouring words of one histogram at a time.
// Moves:  no rows; each histogram in, and up to two out.
#include "tree/growth.cuh"

KERNEL subtract_histograms(const i64* __restrict__ settings, const i64* __restrict__ status,
                           const i64* __restrict__ built, const i64* __restrict__ exchange,
                           i64* __restrict__ kept) {
  const i64 words = as<Settings>(settings)->histogram_words();
  const i64 runs = (words + THREADS - 1) / THREADS;
  for (i64 work = blockIdx.x; work < as<Status>(status)->n_built * runs; work += gridDim.x) {
    const Built one = as<Built>(built)[work / runs];
    const i64 at = work % runs * THREADS + threadIdx.x;
    if (at >= words) continue;
    const i64 sum = exchange[one.offset + at];
    if (one.keep_slot != NONE) kept[one.keep_slot * words + at] = sum;
    if (one.parent_slot != NONE) kept[one.parent_slot * words + at] -= sum;
  }
}
