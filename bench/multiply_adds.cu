// The arithmetic floor: fused multiply-adds on registers, and nothing else. The launcher passes 1
// for `factor` and `term`, which the compiler cannot know, so the total counts the work done.
//
// Thread: CHAINS running values, which are independent so that none waits for another.
// Moves:  nothing but one atomic a warp.
#include "common/common.cuh"

KERNEL multiply_adds(i32 turns, real factor, real term, u64* total) {
  real chains[CHAINS];
  UNROLL
  for (int c = 0; c < CHAINS; ++c) chains[c] = real(threadIdx.x + c);

  for (int turn = 0; turn < turns; ++turn) {
    UNROLL
    for (int step = 0; step < STEPS; ++step) {
      UNROLL
      for (int c = 0; c < CHAINS; ++c) chains[c] = fma(chains[c], factor, term);
    }
  }

  u64 done = 0;
  UNROLL
  for (int c = 0; c < CHAINS; ++c) done += u64(chains[c]) - (threadIdx.x + c);
  done = warp_sum(done);
  if (threadIdx.x % WARP == 0) atomicAdd(total, done);
}
