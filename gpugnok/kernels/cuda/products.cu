// The products of all pairs of columns in one read, for tables of up to some 64 columns.
//
// Block:  one block of rows at a time, staged as z in shared memory, STAGE_ROWS rows after another.
//         The next stage's loads are in flight while this one is multiplied.
// Thread: to stage, the same LOAD columns of every STEP_ROWS-th row. To multiply, one SIDE x SIDE
//         square of the upper triangle, in registers, for one of GROUPS groups of rows. With
//         SIDE = 8, four 16-byte loads feed 64 multiply-adds. When a block of rows ends, the
//         groups' squares are added in order, and turned into integers.
// Moves:  WIDTH + TARGETS values a row, and its weight.
#include "products.cuh"

constexpr int ACROSS = ceil_div(SIZE, SIDE);
constexpr int SQUARES = ACROSS * (ACROSS + 1) / 2;
constexpr int GROUPS = THREADS / SQUARES;
constexpr int PITCH = (ACROSS * SIDE / FULL_PACK | 1) * FULL_PACK;

// Values in the widest load that divides a row.
constexpr int LOAD = WIDTH * sizeof(SOURCE) % 16 == 0 ? 16 / sizeof(SOURCE) : WIDTH % 2 ? 1 : 2;
constexpr int STORE = lesser(LOAD, FULL_PACK);
constexpr int ROW_LOADS = WIDTH / LOAD;
constexpr int STEP_ROWS = THREADS / ROW_LOADS;
constexpr int STEPS = ceil_div(STAGE_ROWS, STEP_ROWS);

struct alignas(LOAD * sizeof(SOURCE)) Loaded {
  SOURCE at[LOAD];
};

struct Shared {
  alignas(16) real z[STAGE_ROWS * PITCH];
  alignas(16) real lines[THREADS * SIDE];
};

// The top row and left column of a square.
DEVICE void locate(int square, int& top, int& left) {
  int row = 0;
  while (square >= ACROSS - row) square -= ACROSS - row++;
  top = row * SIDE, left = (row + square) * SIDE;
}

// Where there are threads left over, they begin past the stage's end.
DEVICE int first_own_row() {
  return threadIdx.x < STEP_ROWS * ROW_LOADS ? threadIdx.x / ROW_LOADS : STAGE_ROWS;
}

DEVICE int own_column() { return threadIdx.x % ROW_LOADS * LOAD; }

// Begin to load this thread's part of the stage at row `first`.
DEVICE void fetch_stage(Loaded (&x)[STEPS], const SOURCE* rows, i64 first, i64 n) {
  const int count = int(lesser<i64>(STAGE_ROWS, n - first));
  const SOURCE* from = rows + (first + first_own_row()) * WIDTH + own_column();
  UNROLL
  for (int step = 0; step < STEPS; ++step) {
    if (first_own_row() + step * STEP_ROWS < count) {
      x[step] = *reinterpret_cast<const Loaded*>(from + step * STEP_ROWS * WIDTH);
    }
  }
}

// If WEIGHTED, the last value of each row of z must already be there: it is the weight's root.
template <bool WEIGHTED>
DEVICE void write_stage(real* z, const Loaded (&x)[STEPS], int count, const real* shift,
                        const real* shrink) {
  UNROLL
  for (int part = 0; part < LOAD; part += STORE) {
    const int column = own_column() + part;
    const Pack<STORE> from = load<STORE>(shift + column), by = load<STORE>(shrink + column);
    UNROLL
    for (int step = 0; step < STEPS; ++step) {
      const int r = first_own_row() + step * STEP_ROWS;
      if (r >= count) continue;
      const real root = WEIGHTED ? z[r * PITCH + SIZE - 1] : real(1);
      Pack<STORE> values;
      UNROLL
      for (int v = 0; v < STORE; ++v) {
        values.at[v] = standardise(x[step].at[part + v], from.at[v], by.at[v], root);
      }
      store(z + r * PITCH + column, values);
    }
  }
}

KERNEL products(const SOURCE* __restrict__ rows, const SOURCE* __restrict__ targets, i64 n,
                const SOURCE* __restrict__ weights, const SOURCE* __restrict__ partners,
                i64 weight_pitch, const real* __restrict__ shift, const real* __restrict__ shrink,
                double factor, double row_limit, u64* totals) {
  Shared& shared = shared_memory<Shared>();
  for (int i = threadIdx.x; i < STAGE_ROWS * PITCH; i += THREADS) shared.z[i] = 0;
  const int group = threadIdx.x / SQUARES;
  int top, left;
  locate(threadIdx.x % SQUARES, top, left);

  const i64 stride = i64(gridDim.x) * BLOCK_ROWS;
  Loaded x[STEPS] = {};
  if (i64(blockIdx.x) * BLOCK_ROWS < n) fetch_stage(x, rows, i64(blockIdx.x) * BLOCK_ROWS, n);
  for (i64 start = i64(blockIdx.x) * BLOCK_ROWS; start < n; start += stride) {
    const i64 stop = lesser<i64>(start + BLOCK_ROWS, n);
    real sums[SIDE][SIDE] = {};
    for (i64 first = start; first < stop; first += STAGE_ROWS) {
      const int count = int(lesser<i64>(STAGE_ROWS, stop - first));
      __syncthreads();
      UNROLL_BY(1)
      for (int r = threadIdx.x; r < count; r += THREADS) {
        const real root = root_weight(weights, partners, weight_pitch, first + r);
        real* tail = shared.z + r * PITCH + WIDTH;
        for (int t = 0; t < TARGETS; ++t) {
          const real value = targets[(first + r) * TARGETS + t];
          tail[t] = standardise(value, shift[WIDTH + t], shrink[WIDTH + t], root);
        }
        tail[TARGETS] = root;
      }
      if (weights) {
        __syncthreads();
        write_stage<true>(shared.z, x, count, shift, shrink);
      } else {
        write_stage<false>(shared.z, x, count, shift, shrink);
      }
      const i64 next = first + STAGE_ROWS < stop ? first + STAGE_ROWS : start + stride;
      if (next < n) fetch_stage(x, rows, next, n);
      __syncthreads();

      UNROLL_BY(2)
      for (int r = group < GROUPS ? group : count; r < count; r += GROUPS) {
        Pack<FULL_PACK> a[SIDE / FULL_PACK], b[SIDE / FULL_PACK];
        UNROLL
        for (int p = 0; p < SIDE / FULL_PACK; ++p) {
          a[p] = load<FULL_PACK>(shared.z + r * PITCH + top + p * FULL_PACK);
          b[p] = load<FULL_PACK>(shared.z + r * PITCH + left + p * FULL_PACK);
        }
        UNROLL
        for (int i = 0; i < SIDE; ++i) {
          UNROLL
          for (int j = 0; j < SIDE; ++j) {
            const real one = a[i / FULL_PACK].at[i % FULL_PACK];
            sums[i][j] = fma(one, b[j / FULL_PACK].at[j % FULL_PACK], sums[i][j]);
          }
        }
      }
    }

    // One line of every square at a time passes through shared memory.
    UNROLL
    for (int i = 0; i < SIDE; ++i) {
      __syncthreads();
      UNROLL
      for (int j = 0; j < SIDE; ++j) shared.lines[threadIdx.x * SIDE + j] = sums[i][j];
      __syncthreads();
      for (int at = threadIdx.x; at < SQUARES * SIDE; at += THREADS) {
        int row, column;
        locate(at / SIDE, row, column);
        row += i, column += at % SIDE;
        if (column < row || column >= SIZE) continue;
        real sum = 0;
        UNROLL_BY(4)
        for (int g = 0; g < GROUPS; ++g) sum += shared.lines[g * SQUARES * SIDE + at];
        const Fixed fixed = to_fixed(sum * factor, (stop - start) * row_limit, totals);
        add_fixed(totals + 1, SIZE * (SIZE + 1) / 2, triangle_cell(row, column, SIZE), fixed);
      }
    }
  }
}
