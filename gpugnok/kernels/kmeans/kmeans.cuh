// What the k-means kernels share. gpugnok/ops/kmeans/lloyd.py describes the centres and the
// accumulators.
#pragma once

#include "common/accumulators.cuh"
#include "common/coefficients.cuh"

// sum + |x - c|^2
template <int N>
DEVICE real plus_squared_distance(real sum, Pack<N> x, Pack<N> c) {
  const Pack<N> gap = x - c;
  UNROLL
  for (int v = 0; v < N; ++v) sum = fma(gap.at[v], gap.at[v], sum);
  return sum;
}

// One row's share of the fingerprint, which wraps by design.
DEVICE u64 label_hash(u64 row, int label) {
  const u64 z = row * 0x9e3779b97f4a7c15ull;
  return (z ^ z >> 29) * u64(label);
}

// Add each lane's share of the inertia. All lanes of a warp call this together.
DEVICE void add_inertia(u64* accumulators, real share) {
  const real sum = warp_sum(share);
  if (threadIdx.x % WARP == 0) add_exact(accumulators + INERTIA_OFFSET, sum, accumulators);
}

DEVICE void add_fingerprint(u64* accumulators, u64 share) {
  const u64 sum = warp_sum(share);
  if (threadIdx.x % WARP == 0) atomicAdd(accumulators + FINGERPRINT_OFFSET, sum);
}
