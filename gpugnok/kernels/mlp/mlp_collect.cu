// Add one slice's gradient, as cuBLAS left it, to a round's accumulators.
//
// Thread: one parameter at a time.
// Moves:  a parameter's sum, and its two accumulators.
#include "mlp/mlp.cuh"

KERNEL mlp_collect(const real* __restrict__ gradient, i64 count, double factor, double limit,
                   u64* accumulators) {
  const i64 grid = i64(gridDim.x) * THREADS;
  for (i64 i = i64(blockIdx.x) * THREADS + threadIdx.x; i < count; i += grid) {
    add_to_round(accumulators, count, i, gradient[i], factor, limit);
  }
}
