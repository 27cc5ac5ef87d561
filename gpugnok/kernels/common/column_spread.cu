// Weighted sums of z and z * z for each column, where z = (x - shift) * shrink, and of the weights.
//
// Thread: float64 sums over its rows of one block (see columns.cuh), which it then adds to
//         integer sums in its registers. No float ever crosses between threads.
// Block:  merges its threads in shared memory, then adds to the accumulators once.
// Moves:  WIDTH values a row, and its weight.
#include "common/columns.cuh"

constexpr int SUMS = 2 * WIDTH + 1;
constexpr int SLAB_SUMS = 2 * SLAB_WIDTH + 1;

struct Shared {
  u64 sums[2 * SLAB_SUMS];
};

KERNEL column_spread(const real* __restrict__ rows, const real* __restrict__ weights, i64 n,
                     const double* __restrict__ shift, const double* __restrict__ shrink,
                     double factor, double row_limit, u64* accumulators) {
  Shared& shared = shared_memory<Shared>();
  clear_accumulators(shared.sums, 2 * SLAB_SUMS);
  __syncthreads();

  const ColumnShare share;
  if (share.busy) {
    double my_shift[PACK], my_shrink[PACK];
    Fixed first_total[PACK] = {}, second_total[PACK] = {}, weight_total = {};
    UNROLL
    for (int v = 0; v < PACK; ++v) {
      my_shift[v] = shift[share.column() + v], my_shrink[v] = shrink[share.column() + v];
    }

    for (i64 start = share.first_start(); start < n; start += share.stride()) {
      double first[PACK] = {}, second[PACK] = {}, weight_sum = 0;
      int counted = 0;
      share.scan(rows, weights, n, start, [&](Pack<PACK> x, double weight) {
        if (weight > 0) {
          ++counted, weight_sum += weight;
          UNROLL
          for (int v = 0; v < PACK; ++v) {
            const double z = (x.at[v] - my_shift[v]) * my_shrink[v], term = weight * z;
            first[v] += term, second[v] = fma(term, z, second[v]);
          }
        }
      });
      const double limit = counted * row_limit;
      UNROLL
      for (int v = 0; v < PACK; ++v) {
        accumulate(first_total[v], to_fixed(first[v] * factor, limit, accumulators));
        accumulate(second_total[v], to_fixed(second[v] * factor, limit, accumulators));
      }
      accumulate(weight_total, to_fixed(weight_sum * factor, limit, accumulators));
    }

    UNROLL
    for (int v = 0; v < PACK; ++v) {
      add_fixed(shared.sums, SLAB_SUMS, share.offset + v, first_total[v]);
      add_fixed(shared.sums, SLAB_SUMS, SLAB_WIDTH + share.offset + v, second_total[v]);
    }
    if (share.column() == 0) add_fixed(shared.sums, SLAB_SUMS, 2 * SLAB_WIDTH, weight_total);
  }
  __syncthreads();

  // Sums of columns past WIDTH are zero, as is the weight in later slabs, and zeros are not added.
  for (int i = threadIdx.x; i < SLAB_SUMS; i += THREADS) {
    const int at = i / SLAB_WIDTH * WIDTH + share.slab_start + i % SLAB_WIDTH;
    add_fixed(accumulators + 1, SUMS, at, {shared.sums[i], shared.sums[SLAB_SUMS + i]});
  }
}
