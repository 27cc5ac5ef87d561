// What clipping took from each leaf's sum of gradients.
//
// Thread: one row, a grid apart. Few rows were clipped, so they add straight to global memory.
// Moves:  a row's target, sum, pair and leaf.
#include "tree/objective.cuh"

KERNEL clipped_gradients(const i64* __restrict__ packed, const real* __restrict__ targets,
                         const real* __restrict__ sums, const i64* __restrict__ pairs,
                         const i32* __restrict__ row_leaves, i64 n, const i32* __restrict__ leaves,
                         u64* accumulators) {
  constexpr double MOST = 1ll << (EXCESS_BITS + LIMB_BITS);
  const Objective& objective = objective_at(packed);
  for (i64 row = i64(blockIdx.x) * THREADS + threadIdx.x; row < n;
       row += i64(gridDim.x) * THREADS) {
    const int times = row_leaves[row] & ((1 << DRAW_BITS) - 1);
    if (!times) continue;
    const double residual = objective.residual(targets, sums, row);
    const double whole = objective.by_hessian(residual, hessian_of(pairs[row]));
    if (!(fabs(whole) > objective.max_gradient)) continue;
    const double excess = whole - (whole < 0 ? -objective.max_gradient : objective.max_gradient);
    const int above = exponent_of(excess) - EXCESS_BITS;
    const int limb = above < 0 ? 0 : lesser(above / LIMB_BITS, LIMBS - 1);
    const double scaled = excess * __longlong_as_double(i64(1023 - limb * LIMB_BITS) << 52);
    atomicAdd(accumulators + i64(leaves[row_leaves[row] >> DRAW_BITS]) * LIMBS + limb,
              u64(times * __double2ll_rn(fmin(fmax(scaled, -MOST), MOST))));
  }
}
