// A boosting round's one pass: add the last trees to the rows' sums, and take the loss and the
// gradient pairs for the next.
//
// Block:  one block of rows at a time, whose sums it adds in a fixed order. The first STAGED nodes
//         of the trees wait in shared memory.
// Thread: BATCH rows, which go down a tree together so that their loads overlap.
// Moves:  a byte of the column-major bins for each level, and the row's target and weight in; its
//         sums in and out; its pairs out.
#include "common/accumulators.cuh"
#include "tree/objective.cuh"

constexpr int BATCH = BLOCK_ROWS / THREADS, WARPS = THREADS / WARP, CHANNELS = GRADIENT + 1;
constexpr int FIRST_MAGNITUDE = 1 + EXACT_SUMS * EXACT_DIGITS;
enum Sum { LOSS, WEIGHT, HELD_LOSS, HELD_WEIGHT, SQUARED_GRADIENTS, HESSIANS };

struct Shared {
  Move moves[STAGED];
  u64 accumulators[FIRST_MAGNITUDE];
  double parts[WARPS][EXACT_SUMS];
  u32 magnitudes[MAGNITUDES];
};

// A row's loss, and for one output its negative gradient and hessian.
struct Terms {
  double loss, gradient, hessian;
  // What has no bound, and so is counted by magnitude.
  double size;
};

DEVICE Terms row_terms(const Objective& objective, int kind, real y, double sum) {
  const double margin = objective.base(0) + sum;
  if (kind == LOGISTIC) {
    const real power = exp(real(-fabs(margin)));
    const double more = 1 / (1.0 + power), less = power * more, sign = 2.0 * y - 1;
    return {fmax(-sign * margin, 0.0) + log1p(power), sign * (sign * margin > 0 ? less : more),
            less * more, 0};
  }
  if (kind == POISSON) {
    const double mean = exp(margin), unit = objective.unit;
    return {mean - y * margin, (y - mean) * unit, mean * unit, fmax(mean, double(y)) * unit};
  }
  if (kind == TWEEDIE) {
    const double rising = 2 - objective.parameter, falling = objective.parameter - 1;
    const double seen = y * exp(-falling * margin), expected = rising ? exp(rising * margin) : 1;
    const double unit = objective.unit;
    return {seen / falling + (rising ? expected / rising : margin), (seen - expected) * unit,
            (falling * seen + rising * expected) * unit, fmax(seen, expected) * unit};
  }
  const double residual = objective.residual(y, sum);
  if (kind == HUBER) {
    const double slope = objective.huber_gradient(residual);
    return {slope * (residual - slope / 2), slope, 1, slope};
  }
  if (kind == SQUARED) return {residual * residual / 2, residual, 1, residual};
  const double slope = objective.quantile - (residual < 0);
  return {residual * slope, residual ? slope : 0, 1, 0};
}

DEVICE double log_sum_exp(const Objective& objective, const real* sums) {
  const int outputs = int(objective.outputs);
  double best = objective.base(0) + sums[0];
  UNROLL_BY(1)
  for (int c = 1; c < outputs; ++c) best = fmax(best, objective.base(c) + sums[c]);
  real rest = -1;
  UNROLL_BY(1)
  for (int c = 0; c < outputs; ++c) rest += exp(real(objective.base(c) + sums[c] - best));
  return best + log1p(rest);
}

DEVICE i64 quantize(const Objective& objective, int kind, double weight, Terms terms) {
  if (!(weight > 0)) return 0;
  const double hessian = rint(
      fmin(fmax(weight * terms.hessian * objective.hessian_scale, 1.0), objective.max_hessian));
  double gradient = terms.gradient;
  if (kind != CLASSES) {
    gradient = kind < POISSON ? objective.by_hessian(gradient, hessian)
                              : gradient * (weight * objective.gradient_scale);
    gradient = fmin(fmax(gradient, -objective.max_gradient), objective.max_gradient);
  }
  return __double2ll_rn(gradient) * (1ll << HESSIAN_BITS) + i64(hessian);
}

// With no `extents` there are no trees to add, and with no `pairs` none are written.
KERNEL compute_gradients(const i64* __restrict__ packed, const real* __restrict__ targets,
                         const real* __restrict__ weights, real* sums, i64 n, i64 first_row,
                         const unsigned char* __restrict__ tiles, i64 n_groups,
                         const i64* __restrict__ extents, const i64* __restrict__ nodes,
                         i32 n_nodes, const real* __restrict__ values, i64* __restrict__ pairs,
                         u64* accumulators) {
  Shared& shared = shared_memory<Shared>();
  const Objective& objective = objective_at(packed);
  const int kind = int(objective.kind), outputs = kind == CLASSES ? 1 : int(objective.outputs);
  clear_accumulators(shared.accumulators, FIRST_MAGNITUDE);
  for (int i = threadIdx.x; i < MAGNITUDES; i += THREADS) shared.magnitudes[i] = 0;
  for (int i = threadIdx.x; i < lesser(n_nodes, STAGED); i += THREADS) {
    shared.moves[i] = move_of(split_of(nodes, i, CHANNELS));
  }
  __syncthreads();

  for (i64 top = i64(blockIdx.x) * BLOCK_ROWS; top < n; top += i64(gridDim.x) * BLOCK_ROWS) {
    const Tile tile(tiles, top, n, n_groups);
    for (int output = 0; extents && output < outputs; ++output) {
      const u32 root = u32(extents[3 * output]);
      u32 node[BATCH] = {};
      UNROLL_BY(1)
      for (int levels = int(extents[3 * output + 2]); levels; --levels) {
        Move move[BATCH];
        int byte[BATCH];
        UNROLL
        for (int k = 0; k < BATCH; ++k) {
          const u32 at = root + node[k];
          move[k] = at < STAGED ? shared.moves[at] : move_by_mask(split_of(nodes, at, CHANNELS));
          const int row = lesser<int>(threadIdx.x + k * THREADS, tile.rows - 1);
          byte[k] = move[k].left_child ? tile.byte(move[k].group(), row) : 0;
        }
        UNROLL
        for (int k = 0; k < BATCH; ++k) {
          if (!move[k].left_child) continue;
          node[k] = move[k].child(byte[k], split_of(nodes, root + node[k], CHANNELS));
        }
      }
      real before[BATCH];
      UNROLL
      for (int k = 0; k < BATCH; ++k) {
        const i64 row = top + threadIdx.x + k * THREADS;
        before[k] = row < n ? sums[row * outputs + output] : real(0);
      }
      UNROLL
      for (int k = 0; k < BATCH; ++k) {
        const i64 row = top + threadIdx.x + k * THREADS;
        if (row < n) sums[row * outputs + output] = before[k] + values[root + node[k]];
      }
    }

    double parts[EXACT_SUMS] = {};
    UNROLL_BY(1)
    for (i64 row = top + threadIdx.x; row < top + tile.rows; row += THREADS) {
      const real y = objective.target(targets, row);
      const bool held = objective.holds_out(first_row + row);
      const double given = objective.weight(weights, row, y), weight = held ? 0 : given;
      if (kind == CLASSES) {
        pairs[row] = quantize(objective, kind, weight, {0, y, 1, 0});
        continue;
      }
      const real* own = sums + row * outputs;
      const double normaliser = kind == SOFTMAX ? log_sum_exp(objective, own) : 0;
      Terms terms =
          kind == SOFTMAX
              ? Terms{normaliser - (objective.base(int(y)) + own[int(y)]), 0, 0, 0}
              : row_terms(objective, kind, y, objective.with_offset(targets, row, own[0]));
      if (given > 0) {
        if (held)
          parts[HELD_LOSS] += given * terms.loss, parts[HELD_WEIGHT] += given;
        else
          parts[LOSS] += given * terms.loss, parts[WEIGHT] += given;
      }
      if (weight > 0 && terms.size != 0) {
        const int magnitude = exponent_of(terms.size) + MAGNITUDE_OF_ONE;
        atomicAdd(shared.magnitudes + (magnitude < 0 ? 0 : lesser(magnitude, MAGNITUDES - 1)), 1u);
      }
      UNROLL_BY(1)
      for (int output = 0; output < outputs; ++output) {
        if (kind == SOFTMAX) {
          const double p = exp(real(fmin(objective.base(output) + own[output] - normaliser, 0.0)));
          terms.gradient = (y == output) - p, terms.hessian = p * (1 - p);
        }
        if (kind == LOGISTIC || kind == SOFTMAX) {
          constexpr double STEPS = 1 << PROBABILITY_BITS;
          terms.hessian = fmax(rint(terms.hessian * STEPS), 1.0) / STEPS;
        }
        if (weight > 0) {
          parts[SQUARED_GRADIENTS] += weight * terms.gradient * (weight * terms.gradient);
          parts[HESSIANS] += weight * terms.hessian;
        }
        if (pairs) pairs[row * outputs + output] = quantize(objective, kind, weight, terms);
      }
    }
    if (kind == CLASSES) continue;

    UNROLL
    for (int k = 0; k < EXACT_SUMS; ++k) {
      const bool unused = (k == HELD_LOSS || k == HELD_WEIGHT) && !objective.held_threshold;
      const double sum = unused ? 0 : warp_sum(parts[k]);
      if (threadIdx.x % WARP == 0) shared.parts[threadIdx.x / WARP][k] = sum;
    }
    __syncthreads();
    if (threadIdx.x < EXACT_SUMS) {
      double sum = 0;
      for (int warp = 0; warp < WARPS; ++warp) sum += shared.parts[warp][threadIdx.x];
      add_exact(shared.accumulators + 1 + threadIdx.x * EXACT_DIGITS, sum, shared.accumulators);
    }
    __syncthreads();
  }
  publish_accumulators(accumulators, shared.accumulators, FIRST_MAGNITUDE);
  for (int i = threadIdx.x; i < MAGNITUDES; i += THREADS) {
    if (shared.magnitudes[i])
      atomicAdd(accumulators + FIRST_MAGNITUDE + i, u64(shared.magnitudes[i]));
  }
}
