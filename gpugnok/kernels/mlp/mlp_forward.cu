// A small network's outputs for every row.
//
// Thread: a pack of units for a row or two, in each layer.
// Block:  a tile of rows at a time, with the whole network in shared memory.
// Moves:  a row's values in, and its outputs out.
#include "mlp/mlp_tile.cuh"

KERNEL mlp_forward(const real* __restrict__ values, i64 count, const real* __restrict__ parameters,
                   real* __restrict__ scores, u64* accumulators) {
  Shared& shared = shared_memory<Shared>();
  load_network(shared, parameters);
  bool finite = true;
  for (i64 top = i64(blockIdx.x) * TILE; top < count; top += i64(gridDim.x) * TILE) {
    if (threadIdx.x < TILE)
      shared.picks[threadIdx.x] = top + threadIdx.x < count ? top + threadIdx.x : -1;
    __syncthreads();
    finite &= load_rows(shared, values);
    forward(shared);
    for (int i = threadIdx.x; i < lesser<i64>(TILE, count - top) * OUTPUTS; i += THREADS) {
      const real score = row_of<LAST>(shared, i / OUTPUTS)[i % OUTPUTS];
      scores[top * OUTPUTS + i] = score;
      finite &= is_finite(score);
    }
  }
  if (!finite) atomicAdd(accumulators, 1ull);
}
