// Each lane makes one access of LENGTH values, at the pack that the expression AT gives for it.
#include "common/common.cuh"

enum { GLOBAL_LOAD, GLOBAL_ATOMIC, SHARED_LOAD, SHARED_STORE, SHARED_ATOMIC, COPY };

struct Shared {
  alignas(16) real values[SHARED_BYTES / sizeof(real)];
};

KERNEL access_pattern(const real* from, u32* counters) {
  real* values = shared_memory<Shared>().values;
  const int lane = threadIdx.x % WARP, at = (AT)*LENGTH;
  Pack<LENGTH> pack = {};
  if (ACCESS == GLOBAL_LOAD) pack = load<LENGTH>(from + at);
  if (ACCESS == GLOBAL_ATOMIC) atomicAdd(counters + at, 1u);
  if (ACCESS == SHARED_LOAD) pack = load<LENGTH>(values + at);
  if (ACCESS == SHARED_STORE) store(values + at, pack);
  if (ACCESS == SHARED_ATOMIC) atomicAdd(reinterpret_cast<u32*>(values) + at, 1u);
  if (ACCESS == COPY) begin_copy(values + at, from + at), await_copies();
}
