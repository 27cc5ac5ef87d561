// Turn the lengths of a piece's lists of rows into their starts.
//
// Block:  one does it all.
// Moves:  no rows.
#include "tree/growth.cuh"

struct Shared {
  i64 totals[THREADS / WARP];
};

// `cursors` has the lengths on entry.
KERNEL start_lists(const i64* __restrict__ status, u32* starts, u32* cursors) {
  Shared& shared = shared_memory<Shared>();
  const i64 n_built = as<Status>(status)->n_built;
  i64 before = 0, total;
  for (i64 top = 0; top < n_built; top += THREADS, before += total) {
    const i64 list = top + threadIdx.x, length = list < n_built ? cursors[list] : 0;
    const i64 start = before + block_prefix_sum(length, shared.totals, total) - length;
    if (list < n_built) starts[list] = cursors[list] = u32(start);
  }
  if (threadIdx.x == 0) starts[n_built] = u32(before);
}
