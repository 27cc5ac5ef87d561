// Sums rows of 32 values through a tile in shared memory. FLAW plants one slow access in it.
#include "common/common.cuh"

enum { NONE, BANK_CONFLICT, SCATTERED_LOAD };

constexpr int PITCH = FLAW == BANK_CONFLICT ? WARP : WARP + 1;

struct Shared {
  real tile[WARP * PITCH];
};

KERNEL row_sums(const real* rows, real* sums) {
  real* tile = shared_memory<Shared>().tile;
  const int lane = threadIdx.x, first = blockIdx.x * WARP;
  for (int i = 0; i < WARP; ++i) {
    const int r = FLAW == SCATTERED_LOAD ? lane : i, column = FLAW == SCATTERED_LOAD ? i : lane;
    tile[r * PITCH + column] = rows[(first + r) * WARP + column];
  }
  __syncwarp();
  real sum = 0;
  for (int column = 0; column < WARP; ++column) sum += tile[lane * PITCH + column];
  sums[first + lane] = sum;
}
