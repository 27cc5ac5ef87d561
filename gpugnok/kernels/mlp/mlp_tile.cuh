// A whole network, and a tile of TILE rows passing through it, in shared memory.
//
// A layer's row is its values, a 1 for the next layer's biases, and zeros up to a whole pack. Rows
// of values and of parameters lie an odd number of packs apart, which spreads them over the banks.
#pragma once

#include "mlp/mlp.cuh"

constexpr int N = FULL_PACK;

// SIZES is "UNITS(32) UNITS(64) ...": a comma would end the compiler's option.
#define UNITS(count) count,
__host__ __device__ constexpr int units(int layer) {
  constexpr int sizes[] = {SIZES};
  return sizes[layer];
}

// The matrix of layer L leads from it to the next. The outputs, layer LAST, have none.
template <int L>
struct Layer {
  using Below = Layer<L - 1>;
  static constexpr int SIZE = units(L), NEXT = L < LAST ? units(L + 1) : 0;
  static constexpr int PACKS = ceil_div(SIZE + 1, N), NEXT_PACKS = ceil_div(NEXT, N);
  static constexpr int PITCH = (PACKS | 1) * N, MATRIX_PITCH = (NEXT_PACKS | 1) * N;
  // Where its rows and its matrix begin in shared memory, and its parameters in their vector.
  static constexpr int ROWS = Below::ROWS + TILE * Below::PITCH;
  static constexpr int MATRIX = Below::MATRIX + Below::PACKS * N * Below::MATRIX_PITCH;
  static constexpr int FIRST = Below::FIRST + (Below::SIZE + 1) * Below::NEXT;
  // The number of its matrix's first square of N × N.
  static constexpr int SQUARE = Below::SQUARE + Below::PACKS * Below::NEXT_PACKS;
};

template <>
struct Layer<-1> {
  static constexpr int SIZE = 0, NEXT = 0, PACKS = 0, NEXT_PACKS = 0, PITCH = 0, MATRIX_PITCH = 0;
  static constexpr int ROWS = 0, MATRIX = 0, FIRST = 0, SQUARE = 0;
};

constexpr int WIDTH = Layer<0>::SIZE, OUTPUTS = Layer<LAST>::SIZE;

// The rows that a thread takes at once. More of them use each parameter load more often.
constexpr int THREAD_ROWS = TILE >= 32 ? 2 : 1;

struct Shared {
  alignas(16) real matrices[Layer<LAST>::MATRIX];
  alignas(16) real rows[Layer<LAST>::ROWS + TILE * Layer<LAST>::PITCH];
  // Where each of the tile's rows lies, or -1.
  i64 picks[TILE];
};

template <int L>
DEVICE real* row_of(Shared& shared, int row) {
  return shared.rows + Layer<L>::ROWS + row * Layer<L>::PITCH;
}

// Copy the parameters, and set the rows' ones and zeros.
template <int L = 0>
DEVICE void load_network(Shared& shared, const real* __restrict__ parameters) {
  using At = Layer<L>;
  for (int i = threadIdx.x; i < TILE * At::PITCH; i += THREADS) {
    shared.rows[At::ROWS + i] = i % At::PITCH == At::SIZE;
  }
  if constexpr (L < LAST) {
    UNROLL_BY(8)
    for (int i = threadIdx.x; i < At::PACKS * N * At::MATRIX_PITCH; i += THREADS) {
      const int from = i / At::MATRIX_PITCH, to = i % At::MATRIX_PITCH;
      const bool inside = from <= At::SIZE && to < At::NEXT;
      shared.matrices[At::MATRIX + i] = inside ? parameters[At::FIRST + from * At::NEXT + to] : 0;
    }
    load_network<L + 1>(shared, parameters);
  }
}

// Copy the picked rows, with zeros for the others. Says whether this thread's values were finite.
DEVICE bool load_rows(Shared& shared, const real* __restrict__ values) {
  constexpr int PACK = pack_length(WIDTH), PACKS = WIDTH / PACK;
  bool finite = true;
  for (int i = threadIdx.x; i < TILE * PACKS; i += THREADS) {
    const i64 row = shared.picks[i / PACKS];
    const int column = i % PACKS * PACK;
    const Pack<PACK> pack = row < 0 ? Pack<PACK>{} : load<PACK>(values + row * WIDTH + column);
    store(row_of<0>(shared, i / PACKS) + column, pack);
    UNROLL
    for (int v = 0; v < PACK; ++v) finite &= is_finite(pack.at[v]);
  }
  return finite;
}

// From layer L to the outputs. It begins and ends with a barrier.
template <int L = 0>
DEVICE void forward(Shared& shared) {
  __syncthreads();
  if constexpr (L < LAST) {
    using At = Layer<L>;
    for (int item = threadIdx.x; item < TILE / THREAD_ROWS * At::NEXT_PACKS; item += THREADS) {
      const int row = item / At::NEXT_PACKS * THREAD_ROWS, to = item % At::NEXT_PACKS * N;
      Pack<N> sums[THREAD_ROWS] = {};
      UNROLL_BY(2)
      for (int from = 0; from < At::PACKS * N; from += N) {
        Pack<N> values[THREAD_ROWS];
        UNROLL
        for (int r = 0; r < THREAD_ROWS; ++r)
          values[r] = load<N>(row_of<L>(shared, row + r) + from);
        UNROLL
        for (int k = 0; k < N; ++k) {
          const auto line =
              load<N>(shared.matrices + At::MATRIX + (from + k) * At::MATRIX_PITCH + to);
          UNROLL
          for (int r = 0; r < THREAD_ROWS; ++r) {
            UNROLL
            for (int v = 0; v < N; ++v)
              sums[r].at[v] = fma(values[r].at[k], line.at[v], sums[r].at[v]);
          }
        }
      }
      UNROLL
      for (int r = 0; r < THREAD_ROWS; ++r) {
        UNROLL
        for (int v = 0; v < N; ++v) {
          const real value = L + 1 < LAST ? activate(ACTIVATION, sums[r].at[v]) : sums[r].at[v];
          sums[r].at[v] = At::NEXT % N == 0 || to + v < At::NEXT ? value : real(to + v == At::NEXT);
        }
        store(row_of<L + 1>(shared, row + r) + to, sums[r]);
      }
    }
    forward<L + 1>(shared);
  }
}
