// Reverses each block's values through shared memory. FLAW plants one mistake for the emulator.
#include "common/common.cuh"

enum { NONE, BLOCK_BARRIER, WARP_BARRIER, REUSE, WRITE, READ, SHARED, ALIGNMENT, EXIT, AWAIT };

struct Shared {
  alignas(16) real values[THREADS];
  alignas(16) real copied[THREADS * FULL_PACK];
};

KERNEL planted(const real* from, i64 n, real* to) {
  Shared& shared = shared_memory<Shared>();
  const int t = threadIdx.x;
  const i64 start = i64(blockIdx.x) * THREADS;
  if (FLAW == EXIT && t >= WARP) return;

  // Lanes swap with their neighbours, and the reversal below swaps them back.
  shared.values[t] = from[start + t + (FLAW == READ)];
  if (FLAW != WARP_BARRIER) __syncwarp();
  const real neighbours = shared.values[t ^ 1];
  if (FLAW != REUSE) __syncwarp();
  shared.values[t] = neighbours;
  if (FLAW != BLOCK_BARRIER) __syncthreads();
  real value = shared.values[(THREADS - 1 - t) ^ 1];

  if (FLAW == SHARED) shared.values[t + SHARED_BYTES / sizeof(real)] = value;
  if (FLAW == ALIGNMENT) value += load<FULL_PACK>(from + n % 2 + 1).at[t % FULL_PACK];
  begin_copy(shared.copied + t * FULL_PACK, from);
  if (FLAW != AWAIT) await_copies();
  to[start + t + (FLAW == WRITE)] = value + (shared.copied[t * FULL_PACK] - from[0]);
}
