// The Gram matrix in one read, for tables of up to some 64 columns.
//
// The last BORDER values of z, the targets and the 1, stay out of the squares below, where they
// would add a whole column of squares. BORDER is 0 if there are too many targets for that.
//
// Block:  one block of rows at a time, staged as z in shared memory, STAGE_ROWS rows after another.
//         The next stage's loads are in flight while this one is multiplied. When a block of rows
//         ends, the threads' sums are added in a fixed order and turned into integers. With
//         LOCAL_ACCUMULATORS, those stay in shared memory until the last block of rows.
// Thread: to stage, the same LOAD columns of every STEP_ROWS-th row, and their products with the
//         border. To multiply, one SIDE x SIDE square of the upper triangle, in registers, for one
//         of GROUPS groups of rows. With SIDE = 8, four 16-byte loads feed 64 multiply-adds.
// Moves:  WIDTH + TARGETS values a row, and its weight.
#include "linear/gram.cuh"

static_assert(BORDER == 0 || BORDER == TARGETS + 1, "the border is all of the tail, or none");

constexpr int CELLS = SIZE * (SIZE + 1) / 2;
constexpr int INNER = SIZE - BORDER;
constexpr int ACROSS = ceil_div(INNER, SIDE);
constexpr int SQUARES = ACROSS * (ACROSS + 1) / 2;
constexpr int GROUPS = THREADS / SQUARES;

// Where a column lies in a staged row. A gap after each 128 bytes, and an odd number of packs to
// a row, keep the squares' loads in different banks.
__host__ __device__ constexpr int place(int column) {
  return column + column / (8 * FULL_PACK) * FULL_PACK;
}
constexpr int PITCH = ((place(ACROSS * SIDE - 1) + 1) / FULL_PACK | 1) * FULL_PACK;

// Values in the widest load that divides a row.
constexpr int LOAD = WIDTH * sizeof(SOURCE) % 16 == 0 ? 16 / sizeof(SOURCE) : WIDTH % 2 ? 1 : 2;
constexpr int STORE = lesser(LOAD, FULL_PACK);
constexpr int ROW_LOADS = WIDTH / LOAD;
constexpr int STEP_ROWS = THREADS / ROW_LOADS;
constexpr int STEPS = ceil_div(STAGE_ROWS, STEP_ROWS);

// A row's tail is the border's targets, and then the weight's root. One thread prepares it.
constexpr int TAIL = BORDER ? BORDER : 1;
constexpr int TAIL_STEPS = ceil_div(STAGE_ROWS, THREADS);

// The sums that a thread hands over at once, at the end of a block of rows.
constexpr int HANDED = 128 / sizeof(real);
constexpr int EXCHANGE = HANDED * (THREADS + WARP);

struct alignas(LOAD * sizeof(SOURCE)) Loaded {
  SOURCE at[LOAD];
};

struct alignas(pack_length(TAIL) * sizeof(real)) Tail {
  real at[TAIL];
};

// A thread's part of a stage, on its way from global memory.
struct Fetched {
  Loaded x[STEPS];
  SOURCE targets[TAIL_STEPS][TAIL], weights[TAIL_STEPS], partners[TAIL_STEPS];
};

struct Sources {
  const SOURCE *rows, *targets, *weights, *partners;
  i64 weight_pitch;
};

struct Sums {
  real square[SIDE * SIDE], border[TAIL * LOAD], corner[TAIL * TAIL];
};

struct Shared {
  alignas(16) real z[STAGE_ROWS * PITCH < EXCHANGE ? EXCHANGE : STAGE_ROWS * PITCH];
  alignas(16) Tail tails[STAGE_ROWS];
  alignas(16) real shift[SIZE];
  alignas(16) real shrink[SIZE];
  alignas(16) u64 accumulators[LOCAL_ACCUMULATORS ? 2 * CELLS : 1];
};

// The top row and left column of a square.
DEVICE void locate(int square, int& top, int& left) {
  int row = 0;
  while (square >= ACROSS - row) square -= ACROSS - row++;
  top = row * SIDE, left = (row + square) * SIDE;
}

// Where there are threads left over, they begin past the stage's end.
DEVICE int first_own_row() {
  const bool idle = THREADS % ROW_LOADS && threadIdx.x >= STEP_ROWS * ROW_LOADS;
  return idle ? STAGE_ROWS : threadIdx.x / ROW_LOADS;
}

DEVICE int own_column() { return threadIdx.x % ROW_LOADS * LOAD; }

// Call `visit(step, r)` for this thread's rows. In a WHOLE stage only the last step needs a branch.
template <bool WHOLE, class Visit>
DEVICE void for_own_rows(int count, Visit visit) {
  if (THREADS % ROW_LOADS && first_own_row() >= count) return;
  UNROLL
  for (int step = 0; step < STEPS; ++step) {
    const int r = first_own_row() + step * STEP_ROWS;
    if ((WHOLE && step < STAGE_ROWS / STEP_ROWS) || r < count) visit(step, r);
  }
}

// Begin to load `count` rows from row `first`.
DEVICE void fetch_stage(Fetched& next, const Sources& from, i64 first, int count) {
  const SOURCE* rows = from.rows + (first + first_own_row()) * WIDTH + own_column();
  const auto fetch = [&](int step, int) {
    next.x[step] = *reinterpret_cast<const Loaded*>(rows + step * STEP_ROWS * WIDTH);
  };
  if (count == STAGE_ROWS) {
    for_own_rows<true>(count, fetch);
  } else {
    for_own_rows<false>(count, fetch);
  }
  UNROLL
  for (int step = 0; step < TAIL_STEPS; ++step) {
    const int r = threadIdx.x + step * THREADS;
    if (r >= count) continue;
    UNROLL
    for (int t = 0; t < TAIL - 1; ++t) {
      next.targets[step][t] = from.targets[(first + r) * TARGETS + t];
    }
    if (from.weights) next.weights[step] = from.weights[(first + r) * from.weight_pitch];
    if (from.partners) next.partners[step] = from.partners[(first + r) * from.weight_pitch];
  }
}

DEVICE void write_tails(Shared& shared, Sums& sums, const Fetched& next, const Sources& from,
                        int count) {
  UNROLL
  for (int step = 0; step < TAIL_STEPS; ++step) {
    const int r = threadIdx.x + step * THREADS;
    if (r >= count) continue;
    real root = 1;
    if (from.weights) {
      const real weight = next.weights[step];
      root = sqrt(from.partners ? weight * next.partners[step] : weight);
    }
    Tail tail;
    UNROLL
    for (int t = 0; t < TAIL - 1; ++t) {
      const real value = next.targets[step][t];
      tail.at[t] = standardise(value, shared.shift[WIDTH + t], shared.shrink[WIDTH + t], root);
    }
    tail.at[TAIL - 1] = root;
    shared.tails[r] = tail;
    UNROLL
    for (int at = 0; at < BORDER * BORDER; ++at) {
      sums.corner[at] = fma(tail.at[at / TAIL], tail.at[at % TAIL], sums.corner[at]);
    }
  }
}

template <bool WEIGHTED, bool WHOLE>
DEVICE void write_stage(Shared& shared, Sums& sums, const Fetched& next, int count) {
  UNROLL
  for (int part = 0; part < LOAD; part += STORE) {
    const int column = own_column() + part;
    const Pack<STORE> shift = load<STORE>(shared.shift + column);
    const Pack<STORE> shrink = load<STORE>(shared.shrink + column);
    for_own_rows<WHOLE>(count, [&](int step, int r) {
      Tail tail;
      if (WEIGHTED || TAIL > 1) tail = shared.tails[r];
      if (!WEIGHTED) tail.at[TAIL - 1] = 1;
      Pack<STORE> z;
      UNROLL
      for (int v = 0; v < STORE; ++v) {
        const real value = next.x[step].at[part + v];
        z.at[v] = standardise(value, shift.at[v], shrink.at[v], tail.at[TAIL - 1]);
        UNROLL
        for (int t = 0; t < BORDER; ++t) {
          real& sum = sums.border[t * LOAD + part + v];
          sum = fma(z.at[v], tail.at[t], sum);
        }
      }
      store(shared.z + r * PITCH + place(column), z);
    });
  }
}

// With no border, the targets and the 1 are staged like the columns.
DEVICE void write_inner_tails(Shared& shared, const Sources& from, i64 first, int count) {
  for (int at = threadIdx.x; at < count * (TARGETS + 1); at += THREADS) {
    const int r = at / (TARGETS + 1), t = at % (TARGETS + 1);
    real z = shared.tails[r].at[0];
    if (t < TARGETS) {
      const real value = from.targets[(first + r) * TARGETS + t];
      z = standardise(value, shared.shift[WIDTH + t], shared.shrink[WIDTH + t], z);
    }
    shared.z[r * PITCH + place(WIDTH + t)] = z;
  }
}

DEVICE void multiply_row(real (&square)[SIDE * SIDE], const real* down, const real* along) {
  Pack<FULL_PACK> a[SIDE / FULL_PACK], b[SIDE / FULL_PACK];
  UNROLL
  for (int p = 0; p < SIDE / FULL_PACK; ++p) {
    a[p] = load<FULL_PACK>(down + p * FULL_PACK), b[p] = load<FULL_PACK>(along + p * FULL_PACK);
  }
  UNROLL
  for (int at = 0; at < SIDE * SIDE; ++at) {
    const int i = at / SIDE, j = at % SIDE;
    const real one = a[i / FULL_PACK].at[i % FULL_PACK];
    square[at] = fma(one, b[j / FULL_PACK].at[j % FULL_PACK], square[at]);
  }
}

// Columns past INNER hold anything. They reach only cells that are dropped.
DEVICE void multiply_stage(Sums& sums, const real* z, int top, int left, int count) {
  int r = threadIdx.x / SQUARES;
  if (r >= GROUPS) return;
  const real *down = z + place(top), *along = z + place(left);
  if (count == STAGE_ROWS) {
    UNROLL_BY(10)
    for (int turn = 0; turn < STAGE_ROWS / GROUPS; ++turn, r += GROUPS) {
      multiply_row(sums.square, down + r * PITCH, along + r * PITCH);
    }
  }
  UNROLL_BY(1)
  for (; r < count; r += GROUPS) multiply_row(sums.square, down + r * PITCH, along + r * PITCH);
}

// Threads PERIOD apart hold parts of the same COUNT sums. Add the parts in a fixed order, and call
// `take(index, sum)` in one of those threads.
template <int PERIOD, int COUNT, class Take>
DEVICE void add_parts(real* exchange, const real (&parts)[COUNT], Take take) {
  constexpr int PARTS = THREADS / PERIOD, LINE = THREADS + PERIOD % WARP;
  UNROLL
  for (int first = 0; first < COUNT; first += HANDED) {
    const int count = lesser(HANDED, COUNT - first);
    __syncthreads();
    UNROLL
    for (int i = 0; i < count; ++i) exchange[i * LINE + threadIdx.x] = parts[first + i];
    __syncthreads();
    UNROLL_BY(1)
    for (int i = threadIdx.x < PARTS * PERIOD ? threadIdx.x / PERIOD : count; i < count;
         i += PARTS) {
      const real* line = exchange + i * LINE + threadIdx.x % PERIOD;
      real sums[4] = {};
      UNROLL
      for (int p = 0; p < PARTS; ++p) sums[p % 4] += line[p * PERIOD];
      take(first + i, (sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
  }
}

// Turn the sums over a block of rows into integers. Each cell always falls to the same thread.
DEVICE void close_block(Shared& shared, const Sums& sums, int top, int left, double factor,
                        double limit, u64* accumulators) {
  const auto add = [&](int row, int column, real sum) {
    if (column < row) return;
    const Fixed fixed = to_fixed(sum * factor, limit, accumulators);
    const int cell = row * (2 * SIZE - row - 1) / 2 + column;
    if (LOCAL_ACCUMULATORS) {
      shared.accumulators[cell] += fixed.high;
      if (fixed.low) shared.accumulators[CELLS + cell] += fixed.low;
    } else {
      add_fixed(accumulators + 1, CELLS, cell, fixed);
    }
  };
  add_parts<SQUARES>(shared.z, sums.square, [&](int at, real sum) {
    if (left + at % SIDE < INNER) add(top + at / SIDE, left + at % SIDE, sum);
  });
  if (BORDER == 0) return;
  add_parts<ROW_LOADS>(shared.z, sums.border, [&](int at, real sum) {
    add(own_column() + at % LOAD, WIDTH + at / LOAD, sum);
  });
  real corner[TAIL * TAIL];
  UNROLL
  for (int at = 0; at < TAIL * TAIL; ++at) {
    corner[at] = at % TAIL < at / TAIL ? real(0) : sums.corner[at];
  }
  add_parts<1>(shared.z, corner,
               [&](int at, real sum) { add(WIDTH + at / TAIL, WIDTH + at % TAIL, sum); });
}

// If `block_starts` is given, the `n` rows are those of the blocks that it lists, end to end.
KERNEL gram(const SOURCE* __restrict__ rows, const SOURCE* __restrict__ targets, i64 n,
            const SOURCE* __restrict__ weights, const SOURCE* __restrict__ partners,
            i64 weight_pitch, const real* __restrict__ shift, const real* __restrict__ shrink,
            const i64* __restrict__ block_starts, double factor, double row_limit,
            u64* accumulators) {
  Shared& shared = shared_memory<Shared>();
  if (LOCAL_ACCUMULATORS) clear_accumulators(shared.accumulators, 2 * CELLS);
  for (int j = threadIdx.x; j < SIZE - 1; j += THREADS) {
    shared.shift[j] = shift[j], shared.shrink[j] = shrink[j];
  }
  __syncthreads();
  const Sources from = {rows, targets, weights, partners, weight_pitch};
  int top, left;
  locate(threadIdx.x % SQUARES, top, left);

  // A row is known by its block and its place there, which takes fewer registers than its number.
  const auto rows_of = [&](u32 block) {
    return int(lesser<i64>(BLOCK_ROWS, n - i64(block) * BLOCK_ROWS));
  };
  const auto stored = [&](u32 block) {
    return block_starts ? block_starts[block] : i64(block) * BLOCK_ROWS;
  };
  const u32 blocks = u32((n + BLOCK_ROWS - 1) / BLOCK_ROWS);
  u32 block = blockIdx.x;
  Fetched next = {};
  if (block < blocks) fetch_stage(next, from, stored(block), lesser(STAGE_ROWS, rows_of(block)));
  for (; block < blocks; block += gridDim.x) {
    const int length = rows_of(block);
    Sums sums = {};
    for (int done = 0; done < length; done += STAGE_ROWS) {
      const int count = lesser(STAGE_ROWS, length - done);
      write_tails(shared, sums, next, from, count);
      __syncthreads();
      if (count < STAGE_ROWS) {
        write_stage<true, false>(shared, sums, next, count);
      } else if (weights) {
        write_stage<true, true>(shared, sums, next, count);
      } else {
        write_stage<false, true>(shared, sums, next, count);
      }
      if (BORDER == 0) write_inner_tails(shared, from, stored(block) + done, count);

      const bool is_last = done + count == length;
      const u32 coming = is_last ? block + gridDim.x : block;
      const int first = is_last ? 0 : done + count;
      if (coming < blocks) {
        fetch_stage(next, from, stored(coming) + first,
                    lesser(STAGE_ROWS, rows_of(coming) - first));
      }
      __syncthreads();
      multiply_stage(sums, shared.z, top, left, count);
    }
    close_block(shared, sums, top, left, factor, length * row_limit, accumulators);
  }
  if (LOCAL_ACCUMULATORS) publish_accumulators(accumulators + 1, shared.accumulators, 2 * CELLS);
}
