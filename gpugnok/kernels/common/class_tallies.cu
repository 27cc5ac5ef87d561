// The log loss, and each class's true, predicted and rightly predicted weight, all as integers.
//
// Thread: one row at a time, a grid apart.
// Block:  gathers the first classes' sums in shared memory.
// Moves:  a row's weight in, and if that is positive its class and scores.
#include "common/accumulators.cuh"

struct Shared {
  u64 sums[SHARED_SUMS];
};

KERNEL class_tallies(const real* __restrict__ scores, const real* __restrict__ targets,
                     const real* __restrict__ weights, i64 n, i32 columns, i32 logits, double scale,
                     double least, u64* accumulators) {
  u64* near = shared_memory<Shared>().sums;
  clear_accumulators(near, SHARED_SUMS);
  __syncthreads();
  const auto add = [&](int at, u64 amount) {
    if (at < SHARED_SUMS) {
      atomicAdd(near + at, amount);
    } else {
      atomicAdd(accumulators + at, amount);
    }
  };

  u64 losses = 0;
  const i64 grid = i64(gridDim.x) * THREADS;
  for (i64 row = i64(blockIdx.x) * THREADS + threadIdx.x; row < n; row += grid) {
    const double units = rint((weights ? weights[row] : 1) * scale);
    if (!(units > 0)) continue;
    const real* own = scores + row * columns;
    const int truth = int(targets[row]);
    int best = 0;
    double top = own[0], chance;
    if (columns == 1) {
      best = top > 0, chance = 1 / (1 + exp(truth ? -top : top));
    } else {
      for (int c = 1; c < columns; ++c) {
        if (own[c] > top) best = c, top = own[c];
      }
      chance = own[truth];
      if (logits) {
        double whole = 0;
        for (int c = 0; c < columns; ++c) whole += exp(own[c] - top);
        chance = exp(chance - top) / whole;
      }
    }
    losses += u64(rint(units * -log(fmin(fmax(chance, least), 1 - least)) / LOSS_BOUND));
    add(1 + 3 * truth, u64(units));
    add(2 + 3 * best, u64(units));
    if (best == truth) add(3 + 3 * truth, u64(units));
  }
  losses = warp_sum(losses);
  if (threadIdx.x % WARP == 0) add(0, losses);
  publish_accumulators(accumulators, near, SHARED_SUMS);
}
