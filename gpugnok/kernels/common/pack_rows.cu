// Write columns of type SOURCE, each with its own address and stride, into row-major rows.
// A value becomes ((NaN ? fill : value) - shift) * factor, computed in float64.
//
// Block:  a tile of 32 rows by 32 columns, turned in shared memory.
// Warp:   reads down a column, or along a row when `along_rows` says that is the contiguous way,
//         and writes along a row.
// Moves:  each value once in and once out.
#include "common/common.cuh"

struct Shared {
  real tile[WARP][WARP + 1];
};

// `layout` holds an address, a stride in bytes and a target column for each of `count` columns.
// `encoding` holds a fill, a shift and a factor for each target column.
KERNEL pack_rows(const i64* __restrict__ layout, i64 count, i32 along_rows,
                 const double* __restrict__ encoding, i64 n, i64 width, real* rows) {
  Shared& shared = shared_memory<Shared>();
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const i64 across = (count + WARP - 1) / WARP, tiles = (n + WARP - 1) / WARP * across;

  for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const i64 top = tile / across * WARP, left = tile % across * WARP;
    for (int line = warp; line < WARP; line += THREADS / WARP) {
      const int r = along_rows ? line : lane, c = along_rows ? lane : line;
      if (top + r >= n || left + c >= count) continue;
      const i64* column = layout + 3 * (left + c);
      const double* rule = encoding + 3 * column[2];
      const double value = *reinterpret_cast<const SOURCE*>(column[0] + (top + r) * column[1]);
      shared.tile[r][c] = real(((value != value ? rule[0] : value) - rule[1]) * rule[2]);
    }
    __syncthreads();
    if (left + lane < count) {
      const i64 target = layout[3 * (left + lane) + 2];
      for (int r = warp; r < WARP && top + r < n; r += THREADS / WARP) {
        rows[(top + r) * width + target] = shared.tile[r][lane];
      }
    }
    __syncthreads();
  }
}
