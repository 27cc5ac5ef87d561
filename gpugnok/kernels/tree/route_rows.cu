// Move rows to their nodes' children, list them by the histogram that they add to, and write the
// entries of small nodes.
//
// Block:  BATCH × THREADS rows. It sorts them by list in shared memory, claims room in each list
//         with one atomic, and writes them in runs. Past THREADS lists, each row claims its own.
// Thread: BATCH of those rows, whose loads overlap.
// Moves:  a row's node in and out, one byte of the column-major bins, and for a listed row its
//         number. The first pass of a tree reads the row's pair in place of its node.
#include "tree/growth.cuh"

constexpr int BATCH = 8, ROWS_A_TILE = BLOCK_ROWS / THREADS;
static_assert(BATCH % ROWS_A_TILE == 0, "a thread block takes whole blocks of rows");
// The node of a row that was not drawn.
constexpr u32 LEFT_OUT = (SOURCE)~0u;

struct Shared {
  // For each list: its rows here, where they begin in `sorted`, and how far on in `order`.
  u32 counts[THREADS], firsts[THREADS], shifts[THREADS];
  // A row's number within the thread block, above its list.
  u32 sorted[BATCH * THREADS];
  u32 totals[THREADS / WARP];
};

// With no `order`, rows are only counted, in `cursors`. Without `moving`, they are only listed.
KERNEL route_rows(const i64* __restrict__ settings, const i64* __restrict__ seed,
                  const u64* __restrict__ thresholds, const i64* __restrict__ status,
                  const unsigned char* __restrict__ bins, const unsigned char* __restrict__ tiles,
                  const i64* __restrict__ pairs, SOURCE* __restrict__ row_nodes, i64 n,
                  i64 first_row, i32 fresh, i32 moving, i32 rank, const i64* __restrict__ nodes,
                  const i64* __restrict__ moves, const i32* __restrict__ targets, i64* jobs,
                  u32* cursors, u32* __restrict__ order, i64* __restrict__ exchange) {
  Shared& shared = shared_memory<Shared>();
  const Settings& s = *as<Settings>(settings);
  const Status& now = *as<Status>(status);
  if (!now.n_jobs) return;
  const u32 first_open = now.first_open, n_open = now.end_open - now.first_open;
  const int channels = int(s.channels);
  const auto drawn_pair = [&](i64 row) {
    const Draws draws = {thresholds, int(s.n_thresholds), as<Seed>(seed)->row_key};
    const i64 pair = pairs[row * s.n_outputs + as<Seed>(seed)->output];
    return draws.drawn_pair(pair, first_row + row, s.n_classes);
  };

  for (i64 top = i64(blockIdx.x) * THREADS * BATCH; top < n;
       top += i64(gridDim.x) * THREADS * BATCH) {
    shared.counts[threadIdx.x] = 0;
    __syncthreads();

    const i64 mine = top + threadIdx.x;
    u32 node[BATCH];
    if (fresh) {
      UNROLL
      for (int k = 0; k < BATCH; ++k) {
        node[k] = mine + k * THREADS < n && drawn_pair(mine + k * THREADS) ? 0 : LEFT_OUT;
      }
    } else {
      UNROLL
      for (int k = 0; k < BATCH; ++k) {
        node[k] = mine + k * THREADS < n ? row_nodes[mine + k * THREADS] : LEFT_OUT;
      }
    }
    if (moving) {
      Move move[BATCH];
      int byte[BATCH];
      UNROLL
      for (int k = 0; k < BATCH; ++k) {
        move[k] = node[k] == LEFT_OUT ? Move{} : as<Move>(moves)[node[k]];
        const Tile tile(tiles, top + k / ROWS_A_TILE * BLOCK_ROWS, n, s.n_groups);
        const int row = threadIdx.x + k % ROWS_A_TILE * THREADS;
        byte[k] = move[k].left_child ? tile.byte(move[k].group(), row) : 0;
      }
      UNROLL
      for (int k = 0; k < BATCH; ++k) {
        if (move[k].left_child)
          node[k] = move[k].child(byte[k], split_of(nodes, node[k], channels));
        if (move[k].left_child || (fresh && mine + k * THREADS < n)) {
          row_nodes[mine + k * THREADS] = (SOURCE)node[k];
        }
      }
    }

    int target[BATCH];
    u32 place[BATCH];
    UNROLL
    for (int k = 0; k < BATCH; ++k) {
      target[k] = node[k] - first_open < n_open ? targets[node[k]] : NONE;
      place[k] = target[k] < 0         ? 0
                 : target[k] < THREADS ? atomicAdd(shared.counts + target[k], 1u)
                                       : atomicAdd(cursors + target[k], 1u);
    }
    __syncthreads();
    const u32 count = shared.counts[threadIdx.x];
    const u32 claimed = count ? atomicAdd(cursors + threadIdx.x, count) : 0;
    u32 listed;
    const u32 first = block_prefix_sum(count, shared.totals, listed) - count;
    shared.firsts[threadIdx.x] = first, shared.shifts[threadIdx.x] = claimed - first;
    __syncthreads();

    UNROLL
    for (int k = 0; k < BATCH; ++k) {
      const i64 row = mine + k * THREADS;
      if (target[k] >= THREADS) {
        if (order) order[place[k]] = u32(row);
      } else if (target[k] >= 0) {
        shared.sorted[shared.firsts[target[k]] + place[k]] = u32(row - top) * THREADS + target[k];
      } else if (target[k] != NONE && moving) {
        Job& job = as<Job>(jobs)[entries_target(target[k])];
        const i64 at = rank * job.entries + i64(atomicAdd(&job.written, 1ull));
        const i64 words = s.entry_words - 1;
        i64* entry = exchange + job.offset + at * s.entry_words;
        entry[0] = drawn_pair(row);
        UNROLL_BY(1)
        for (i64 w = 0; w < words; ++w) {
          entry[1 + w] = reinterpret_cast<const i64*>(bins)[row * words + w];
        }
      }
    }
    __syncthreads();
    for (u32 at = threadIdx.x; order && at < listed; at += THREADS) {
      order[shared.shifts[shared.sorted[at] % THREADS] + at] =
          u32(top) + shared.sorted[at] / THREADS;
    }
  }
}
