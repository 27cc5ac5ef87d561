// The memory floor: read every word once, and do as little as proves it. Words add as integers,
// so the total modulo 2^32 is exact, and one that is missed or read twice changes it.
//
// Thread: IN_FLIGHT loads of 16 bytes a turn, all issued before the first is used.
// Block:  one unbroken tile a turn; one atomic a warp at the end.
// Moves:  4 bytes a word.
#include "common/common.cuh"

struct alignas(16) Quad {
  u32 at[4];
};

DEVICE u32 sum_of(Quad quad) { return quad.at[0] + quad.at[1] + quad.at[2] + quad.at[3]; }

KERNEL one_read(const u32* __restrict__ words, i64 count, u64* total) {
  constexpr int TILE = IN_FLIGHT * THREADS;
  const Quad* quads = reinterpret_cast<const Quad*>(words);
  const i64 tiles = count / (4 * TILE);
  u32 sum = 0;

  for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    Quad loaded[IN_FLIGHT];
    UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i) loaded[i] = quads[tile * TILE + i * THREADS + threadIdx.x];
    UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i) sum += sum_of(loaded[i]);
  }

  const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x;
  for (i64 i = tiles * 4 * TILE + thread; i < count; i += i64(gridDim.x) * THREADS) sum += words[i];

  sum = warp_sum(sum);
  if (threadIdx.x % WARP == 0) atomicAdd(total, u64(sum));
}
