// Each column's finite extremes, and whether it holds a value that is not finite.
//
// Thread: the running extremes of one pack of columns, in registers (see columns.cuh).
// Block:  merges its threads in shared memory, then issues three atomics a column.
// Moves:  WIDTH values a row, and its weight.
#include "common/columns.cuh"

struct Shared {
  u64 keys[3][SLAB_WIDTH];
};

KERNEL column_ranges(const real* __restrict__ rows, const real* __restrict__ weights, i64 n,
                     u64* accumulators) {
  Shared& shared = shared_memory<Shared>();
  for (int part = 0; part < 3; ++part) clear_accumulators(shared.keys[part], SLAB_WIDTH);
  __syncthreads();

  const ColumnShare share;
  if (share.busy) {
    real low[PACK], high[PACK], probe[PACK];
    UNROLL
    for (int v = 0; v < PACK; ++v) low[v] = infinity(), high[v] = -infinity(), probe[v] = 0;

    for (i64 start = share.first_start(); start < n; start += share.stride()) {
      share.scan(rows, weights, n, start, [&](Pack<PACK> x, real weight) {
        UNROLL
        for (int v = 0; v < PACK; ++v) {
          const real finite = fma(x.at[v], real(0), x.at[v]);  // NaN for an infinity too
          probe[v] = fma(finite, real(0), probe[v]);
          if (weight > 0) low[v] = fmin(low[v], finite), high[v] = fmax(high[v], finite);
        }
      });
    }

    UNROLL
    for (int v = 0; v < PACK; ++v) {
      atomicMax(&shared.keys[0][share.offset + v], ordered_key(high[v]));
      atomicMax(&shared.keys[1][share.offset + v], ordered_key(-low[v]));
      if (probe[v] != 0) atomicMax(&shared.keys[2][share.offset + v], 1ull);
    }
  }
  __syncthreads();

  for (int i = threadIdx.x; i < SLAB_WIDTH && share.slab_start + i < WIDTH; i += THREADS) {
    for (int part = 0; part < 3; ++part) {
      atomicMax(accumulators + part * WIDTH + share.slab_start + i, shared.keys[part][i]);
    }
  }
}
