// Float32 labels for the rows that kmeans_screen left UNDECIDED.
//
// Block:  scans labels, LOOKS a thread, and gathers the undecided rows until it has THREADS
//         of them. Those meet every tile of centres, as in kmeans_nearest, at the same cost a row.
// Moves:  a label a row, and WIDTH values for each undecided one.
#include "kmeans/nearest_centre.cuh"

struct Shared {
  Tiles tiles;
  i64 waiting[(LOOKS + 1) * THREADS];
  u32 count;
};

KERNEL kmeans_recheck(const real* __restrict__ rows, i64 n, const real* __restrict__ centre_buffer,
                      i32 k, i32* labels) {
  Shared& shared = shared_memory<Shared>();
  const Coefficients centres = tiled_coefficients(centre_buffer, k);
  const i64 stride = i64(gridDim.x) * LOOKS * THREADS;
  int waiting = 0;

  for (i64 top = i64(blockIdx.x) * LOOKS * THREADS; top < n; top += stride) {
    bool undecided[LOOKS];
    UNROLL
    for (int i = 0; i < LOOKS; ++i) {
      const i64 row = top + i * THREADS + threadIdx.x;
      undecided[i] = row < n && labels[row] == UNDECIDED;
    }
    __syncthreads();
    if (threadIdx.x == 0) shared.count = waiting;
    __syncthreads();
    UNROLL
    for (int i = 0; i < LOOKS; ++i) {
      if (undecided[i])
        shared.waiting[atomicAdd(&shared.count, 1u)] = top + i * THREADS + threadIdx.x;
    }
    __syncthreads();

    for (waiting = shared.count; waiting >= (top + stride < n ? THREADS : 1);) {
      const int count = lesser(waiting, THREADS);
      const i64* numbers = shared.waiting + (waiting -= count);
      const auto row_at = [&](int line) { return rows + numbers[line] * WIDTH; };
      const int label = nearest_centre(shared.tiles, row_at, count, centres, k);
      if (threadIdx.x < count) labels[numbers[threadIdx.x]] = label;
    }
  }
}
