// One training step of a small network: forward, loss and backward, without leaving the chip.
//
// Thread: a pack of units for a row or two in each product; and some squares of the
//         gradient, which stay in its registers from tile to tile.
// Warp:   the first finds the tile's rows, and turns their scores into residuals.
// Block:  one slice of one partition's share: every `slices`-th tile. Its sums become integers
//         once.
// Moves:  a row's values, target and weight, once; the parameters and their sums, once a block.
#include "mlp/mlp_batches.cuh"
#include "mlp/mlp_tile.cuh"

static_assert(TILE <= WARP, "one warp must cover a tile's rows");

// The gradient is cut into squares of N × N, numbered through all layers and dealt to the threads.
struct Sums {
  static constexpr int TURNS = ceil_div(Layer<LAST>::SQUARE, THREADS);
  Pack<N> at[TURNS][N];
};

// This thread's square of layer L in one turn, counted from the layer's first; or -1.
template <int L>
DEVICE int square_of(int turn) {
  constexpr int FIRST = Layer<L>::SQUARE, STOP = Layer<L + 1>::SQUARE;
  if (turn < FIRST / THREADS || turn * THREADS >= STOP) return -1;  // known when compiling
  const int square = turn * THREADS + threadIdx.x;
  return square >= FIRST && square < STOP ? square - FIRST : -1;
}

template <int L>
DEVICE void add_products(Shared& shared, Sums& sums) {
  using At = Layer<L>;
  UNROLL
  for (int turn = 0; turn < Sums::TURNS; ++turn) {
    const int square = square_of<L>(turn);
    if (square < 0) continue;
    UNROLL_BY(4)
    for (int row = 0; row < TILE; ++row) {
      const auto values = load<N>(row_of<L>(shared, row) + square / At::NEXT_PACKS * N);
      const auto residuals = load<N>(row_of<L + 1>(shared, row) + square % At::NEXT_PACKS * N);
      UNROLL
      for (int k = 0; k < N; ++k) {
        UNROLL
        for (int v = 0; v < N; ++v) {
          sums.at[turn][k].at[v] = fma(values.at[k], residuals.at[v], sums.at[turn][k].at[v]);
        }
      }
    }
  }
}

// Replace layer L's values by its residuals. Neighbouring threads take neighbouring units.
template <int L>
DEVICE void pass_down(Shared& shared) {
  using At = Layer<L>;
  constexpr int STRIDE = ceil_div(At::SIZE, N);
  for (int item = threadIdx.x; item < TILE / THREAD_ROWS * STRIDE; item += THREADS) {
    const int row = item / STRIDE * THREAD_ROWS, first = item % STRIDE;
    real sums[THREAD_ROWS][N] = {};
    UNROLL_BY(2)
    for (int to = 0; to < At::NEXT_PACKS * N; to += N) {
      Pack<N> above[THREAD_ROWS];
      UNROLL
      for (int r = 0; r < THREAD_ROWS; ++r) above[r] = load<N>(row_of<L + 1>(shared, row + r) + to);
      UNROLL
      for (int k = 0; k < N; ++k) {
        const int unit = first + k * STRIDE;
        const auto line = load<N>(shared.matrices + At::MATRIX + unit * At::MATRIX_PITCH + to);
        UNROLL
        for (int r = 0; r < THREAD_ROWS; ++r) {
          UNROLL
          for (int v = 0; v < N; ++v) sums[r][k] = fma(above[r].at[v], line.at[v], sums[r][k]);
        }
      }
    }
    UNROLL
    for (int r = 0; r < THREAD_ROWS; ++r) {
      UNROLL
      for (int k = 0; k < N; ++k) {
        real* value = row_of<L>(shared, row + r) + first + k * STRIDE;
        if (first + k * STRIDE < At::SIZE) *value = pass_back(ACTIVATION, *value, sums[r][k]);
      }
    }
  }
}

// From the residuals of layer L + 1 down. It begins and ends with a barrier.
template <int L>
DEVICE void backward(Shared& shared, Sums& sums) {
  __syncthreads();
  add_products<L>(shared, sums);
  __syncthreads();
  if constexpr (L > 0) {
    pass_down<L>(shared);
    backward<L - 1>(shared, sums);
  }
}

// The sums take the parameters' place, so that a warp's atomics then touch neighbouring words.
template <int L>
DEVICE void lay_out(Shared& shared, const Sums& sums) {
  using At = Layer<L>;
  UNROLL
  for (int turn = 0; turn < Sums::TURNS; ++turn) {
    const int square = square_of<L>(turn);
    if (square < 0) continue;
    const int from = square / At::NEXT_PACKS * N, to = square % At::NEXT_PACKS * N;
    UNROLL
    for (int k = 0; k < N; ++k) {
      store(shared.matrices + At::MATRIX + (from + k) * At::MATRIX_PITCH + to, sums.at[turn][k]);
    }
  }
  if constexpr (L > 0) lay_out<L - 1>(shared, sums);
}

constexpr int PARAMETERS = Layer<LAST>::FIRST;

template <int L = 0>
DEVICE void publish(const Shared& shared, u64* accumulators, double factor, double limit) {
  using At = Layer<L>;
  for (int i = threadIdx.x; i < (At::SIZE + 1) * At::NEXT; i += THREADS) {
    const real sum = shared.matrices[At::MATRIX + i / At::NEXT * At::MATRIX_PITCH + i % At::NEXT];
    add_to_round(accumulators, PARAMETERS, At::FIRST + i, sum, factor, limit);
  }
  if constexpr (L + 1 < LAST) publish<L + 1>(shared, accumulators, factor, limit);
}

KERNEL mlp_gradient(i64 step, i32 slices, const i64* __restrict__ shares,
                    const i64* __restrict__ blocks, i64 first_row, const real* __restrict__ values,
                    const real* __restrict__ targets, const real* __restrict__ weights,
                    const real* __restrict__ parameters, i32 classes,
                    const real* __restrict__ terms, real batch_weight, double factor, double limit,
                    u64* accumulators) {
  Shared& shared = shared_memory<Shared>();
  const Share& share = reinterpret_cast<const Share*>(shares)[blockIdx.x / slices];
  const i64 begin = share.begin(step) + blockIdx.x % slices * TILE, end = share.begin(step + 1);
  if (begin >= end) return;
  load_network(shared, parameters);

  const Loss rule{OUTPUTS, classes, terms, targets, weights};
  const int own = threadIdx.x;
  Sums sums{};
  real loss = 0, total_weight = 0;
  for (i64 top = begin; top < end; top += slices * TILE) {
    real weight = 0;
    if (own < TILE) {
      const i64 row = top + own < end ? pick(share, top + own, blocks, first_row, weights) : -1;
      shared.picks[own] = row;
      if (row >= 0) weight = rule.weight(row) / batch_weight;
    }
    __syncthreads();
    load_rows(shared, values);
    forward(shared);
    if (own < TILE) {
      real* scores = row_of<LAST>(shared, own);
      if (weight > 0) {
        loss = fma(weight, rule.of(shared.picks[own], scores, scores, weight), loss);
        total_weight += weight;
      } else {
        for (int j = 0; j < OUTPUTS; ++j) scores[j] = 0;
      }
    }
    backward<LAST - 1>(shared, sums);
  }

  lay_out<LAST - 1>(shared, sums);
  __syncthreads();
  publish(shared, accumulators, factor, limit);
  if (own < WARP) {
    loss = warp_sum(loss), total_weight = warp_sum(total_weight);
    if (own < 2)
      add_to_round(accumulators, PARAMETERS, PARAMETERS + own, own ? total_weight : loss, factor,
                   limit);
  }
}
