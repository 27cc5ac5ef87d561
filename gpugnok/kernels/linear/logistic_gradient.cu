// A family's loss and its gradient in one read, where the gradient fits a warp's registers.
//
// Warp:   one block of rows at a time, a tile after another (see warp_tile.cuh), with no
//         block-wide barrier in the loop.
// Thread: first scores its rows and leaves their residuals in shared memory. Then it owns a pack of
//         columns for every class, and adds residual * value in registers.
// Block:  collects its warps' integer sums, and adds them to the accumulators once.
// Moves:  WIDTH values, a target, any offset and a weight, a row; its probabilities out, if kept.
#include "common/warp_tile.cuh"
#include "linear/logistic.cuh"

constexpr int RESIDUAL_PACK = SCORED == 1 ? 1 : FULL_PACK;
constexpr int RESIDUAL_PITCH = (ceil_div(SCORED, RESIDUAL_PACK) | 1) * RESIDUAL_PACK;

constexpr int SUMS = SCORED * (WIDTH + 1);
constexpr int CELLS = GRADIENT_OFFSET + 2 * SUMS;

struct WarpShared {
  alignas(16) real tile[TILE_ROWS * PITCH];
  alignas(16) real residuals[TILE_ROWS * RESIDUAL_PITCH];
};

struct Shared {
  WarpShared warps[THREADS / WARP];
  alignas(16) real coefficients[(SCORED + 1) * WIDTH + SCORED];
  alignas(16) u64 accumulators[CELLS];
};

using Gradient = Pack<PACK>[SCORED][LANE_PACKS];

DEVICE void add_rows(const WarpShared& mine, const real* origin, int lane, Gradient& gradient) {
  const int group = lane / PACKS;
  UNROLL
  for (int p = 0; p < LANE_PACKS; ++p) {
    const int column = lane_column(lane, p);
    if (group >= GROUPS || column >= WIDTH) break;
    const Pack<PACK> shift = load<PACK>(origin + column);
    UNROLL_BY(4)
    for (int row = group; row < TILE_ROWS; row += GROUPS) {
      const Pack<PACK> x = load<PACK>(mine.tile + row * PITCH + column) - shift;
      UNROLL
      for (int first = 0; first < SCORED; first += RESIDUAL_PACK) {
        const auto residuals = load<RESIDUAL_PACK>(mine.residuals + row * RESIDUAL_PITCH + first);
        UNROLL
        for (int m = first; m < lesser(first + RESIDUAL_PACK, SCORED); ++m) {
          UNROLL
          for (int v = 0; v < PACK; ++v) {
            gradient[m][p].at[v] = fma(residuals.at[m - first], x.at[v], gradient[m][p].at[v]);
          }
        }
      }
    }
  }
}

// Add up the groups' sums in order, and turn them into integers. A 64-bit atomic on shared memory
// is a loop of compare-and-swap, so each group takes a different sum and all lanes loop together.
DEVICE void close_block(u64* accumulators, int lane, Gradient& gradient, real (&intercepts)[SCORED],
                        const double* factors, double limit) {
  const auto add = [&](int m, int column, real sum) {
    const Fixed fixed = to_fixed(sum * factors[column], limit, accumulators);
    add_fixed(accumulators + GRADIENT_OFFSET, SUMS, m * (WIDTH + 1) + column, fixed);
  };
  const int group = lane / PACKS;
  real own = 0;
  UNROLL
  for (int p = 0; p < LANE_PACKS; ++p) {
    UNROLL
    for (int at = 0; at < SCORED * PACK; ++at) {
      const real part = gradient[at / PACK][p].at[at % PACK];
      real sum = GROUPS > 1 ? __shfl_sync(ALL_LANES, part, lane % PACKS) : part;
      UNROLL_BY(4)
      for (int g = 1; g < GROUPS; ++g)
        sum += __shfl_sync(ALL_LANES, part, g * PACKS + lane % PACKS);
      if (group == at % GROUPS) own = sum;
      if (at % GROUPS < GROUPS - 1 && at < SCORED * PACK - 1) continue;
      const int taken = at - at % GROUPS + group, column = lane_column(lane, p);
      if (taken <= at && column < WIDTH) add(taken / PACK, column + taken % PACK, own);
    }
  }
  static_assert(SCORED <= WARP, "a lane takes one intercept");
  UNROLL
  for (int m = 0; m < SCORED; ++m) {
    const real sum = warp_sum(intercepts[m]);
    if (lane == m) own = sum;
  }
  if (lane < SCORED) add(lane, WIDTH, own);
}

KERNEL logistic_gradient(const real* __restrict__ rows, const real* __restrict__ targets,
                         const real* __restrict__ weights, i64 n,
                         const real* __restrict__ scorer_buffer, const real* __restrict__ constants,
                         const double* __restrict__ factors, double row_limit, real* probabilities,
                         u64* accumulators) {
  Shared& shared = shared_memory<Shared>();
  const int lane = threadIdx.x % WARP;
  WarpShared& mine = shared.warps[threadIdx.x / WARP];
  for (int i = threadIdx.x; i < (SCORED + 1) * WIDTH + SCORED; i += THREADS) {
    shared.coefficients[i] = scorer_buffer[i];
  }
  clear_accumulators(shared.accumulators, CELLS);
  __syncthreads();
  const Coefficients coefficients(shared.coefficients, SCORED);

  for (i64 start = first_block_start(); start < n; start += block_stride()) {
    const i64 stop = lesser<i64>(start + BLOCK_ROWS, n);
    Gradient gradient = {};
    real intercepts[SCORED] = {}, loss = 0;
    for (i64 top = start; top < stop; top += TILE_ROWS) {
      real row_weights[LANE_ROWS], scores[LANE_ROWS][SCORED];
      Target own[LANE_ROWS];
      fetch_tile(mine.tile, rows, weights, top, stop, lane, row_weights);
      if (SCORED >= 8) prefetch_tile(rows, top, stop);
      UNROLL
      for (int r = 0; r < LANE_ROWS; ++r) {
        const i64 row = lesser<i64>(top + r * WARP + lane, stop - 1);
        own[r] = read_target(targets, row, row_weights[r], constants);
      }
      await_copies();
      __syncwarp();

      score_rows(mine.tile, lane, coefficients.origin, coefficients.lines, coefficients.offsets,
                 scores);
      UNROLL
      for (int r = 0; r < LANE_ROWS; ++r) {
        const int row = r * WARP + lane;
        real* kept =
            probabilities && top + row < stop ? probabilities + (top + row) * CLASSES : nullptr;
        loss += to_residuals(scores[r], own[r], constants, kept);
        UNROLL
        for (int first = 0; first < SCORED; first += RESIDUAL_PACK) {
          Pack<RESIDUAL_PACK> residuals = {};
          UNROLL
          for (int m = first; m < lesser(first + RESIDUAL_PACK, SCORED); ++m) {
            intercepts[m] += residuals.at[m - first] = scores[r][m];
          }
          store(mine.residuals + row * RESIDUAL_PITCH + first, residuals);
        }
      }
      __syncwarp();
      add_rows(mine, coefficients.origin, lane, gradient);
      __syncwarp();
    }
    close_block(shared.accumulators, lane, gradient, intercepts, factors,
                (stop - start) * row_limit);
    add_loss(shared.accumulators, loss);
  }
  publish_accumulators(accumulators, shared.accumulators, CELLS);
}
