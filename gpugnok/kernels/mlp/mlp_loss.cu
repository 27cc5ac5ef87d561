// The summed loss and weight of the rows held out, or of all, from their scores.
//
// Thread: one row at a time.
// Warp:   32 neighbouring rows, whose sums are added exactly.
// Moves:  a counted row's scores, target and weight.
#include "mlp/mlp.cuh"
#include "mlp/mlp_batches.cuh"

struct Shared {
  u64 cells[1 + 2 * EXACT_DIGITS];
};

KERNEL mlp_loss(const real* __restrict__ scores, i32 outputs, i32 classes,
                const real* __restrict__ terms, const real* __restrict__ targets,
                const real* __restrict__ weights, i64 first_row, i64 count, i64 table_rows,
                i64 holdout_key, i64 held, u64* accumulators) {
  u64* cells = shared_memory<Shared>().cells;
  clear_accumulators(cells, 1 + 2 * EXACT_DIGITS);
  __syncthreads();
  const Loss rule{outputs, classes, terms, targets, weights};
  for (i64 top = i64(blockIdx.x) * THREADS; top < count; top += i64(gridDim.x) * THREADS) {
    const i64 row = top + threadIdx.x;
    const bool counts =
        row < count && (!held || is_held(first_row + row, {table_rows, holdout_key, held}));
    const double weight = counts ? rule.weight(row) : 0;
    const double own = weight > 0 ? weight * rule.of(row, scores + row * outputs, nullptr, 0) : 0;
    const double loss = warp_sum(own), total_weight = warp_sum(weight);
    if (threadIdx.x % WARP == 0) {
      add_exact(cells + 1, loss, cells);
      add_exact(cells + 1 + EXACT_DIGITS, total_weight, cells);
    }
  }
  publish_accumulators(accumulators, cells, 1 + 2 * EXACT_DIGITS);
}
