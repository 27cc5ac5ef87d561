// Each leaf's sum of Huber gradients about its centre.
//
// Block:  sums the first SHARED_LEAVES leaves in shared memory. The rest go to global memory.
// Thread: one row, a grid apart.
// Moves:  a row's target, sum, pair and leaf.
#include "tree/objective.cuh"

struct Shared {
  u64 sums[SHARED_LEAVES];
};

KERNEL huber_gradients(const i64* __restrict__ packed, const real* __restrict__ targets,
                       const real* __restrict__ sums, const i64* __restrict__ pairs,
                       const i32* __restrict__ row_leaves, i64 n, const i32* __restrict__ leaves,
                       const double* __restrict__ centres, u64* accumulators) {
  Shared& shared = shared_memory<Shared>();
  const Objective& objective = objective_at(packed);
  for (int i = threadIdx.x; i < SHARED_LEAVES; i += THREADS) shared.sums[i] = 0;
  __syncthreads();
  for (i64 row = i64(blockIdx.x) * THREADS + threadIdx.x; row < n;
       row += i64(gridDim.x) * THREADS) {
    const int times = row_leaves[row] & ((1 << DRAW_BITS) - 1);
    if (!times) continue;
    const int leaf = leaves[row_leaves[row] >> DRAW_BITS];
    const double slope =
        objective.huber_gradient(objective.residual(targets, sums, row) - centres[leaf]);
    const double whole = objective.by_hessian(slope, hessian_of(pairs[row]));
    const double most = objective.max_gradient;
    const u64 amount = u64(times * __double2ll_rn(fmin(fmax(whole, -most), most)));
    if (leaf < SHARED_LEAVES)
      atomicAdd(shared.sums + leaf, amount);
    else
      atomicAdd(accumulators + leaf, amount);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < SHARED_LEAVES; i += THREADS) {
    if (shared.sums[i]) atomicAdd(accumulators + i, shared.sums[i]);
  }
}
