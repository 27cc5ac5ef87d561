// Each row's value and weight for the next tree, as integers, and its place at the root.
//
// Thread: one row, a grid apart.
// Moves:  a row's target, weight and sum in, and 20 bytes out.
#include "tree/objective.cuh"

KERNEL tree_pairs(const double* __restrict__ packed, const real* __restrict__ targets,
                  const real* __restrict__ weights, const real* __restrict__ sums,
                  const real* __restrict__ normalisers, i64 n, i64 first_row, i32 output,
                  double value_scale, double weight_scale, const u64* __restrict__ bars,
                  i32 bar_count, u64 key, i64* __restrict__ pairs, i32* __restrict__ nodes) {
  constexpr double MOST_VALUE = (1ll << VALUE_BITS) - 1, MOST_WEIGHT = (1ll << WEIGHT_BITS) - 1;
  const Objective objective(packed);
  const int kind = objective.kind;
  const double origin = objective.base[output], ratio = value_scale / weight_scale;
  for (i64 row = i64(blockIdx.x) * THREADS + threadIdx.x; row < n;
       row += i64(gridDim.x) * THREADS) {
    const real y = targets[row], sum = sums ? sums[row * objective.outputs + output] : real(0);
    const double margin = origin + sum;
    double value, curve = 1;
    if (kind == LOGISTIC) {
      const real power = exp(real(-fabs(margin)));
      const double more = 1 / (1.0 + power), less = power * more, sign = 2.0 * y - 1;
      value = sign * (sign * margin > 0 ? less : more), curve = less * more;
    } else if (kind == SOFTMAX) {
      const double p = exp(real(fmin(margin - normalisers[row], 0.0)));
      value = (y == output) - p, curve = p * (1 - p);
    } else if (kind == POISSON) {
      const double mean = exp(margin);
      value = (y - mean) * objective.unit, curve = mean * objective.unit;
    } else {
      value = (y - origin - sum) * objective.unit;
      if (kind == QUANTILE) value = objective.quantile - (value < 0);
    }
    if (kind >= LOGISTIC) curve = fmax(rint(curve * (1 << CURVE_BITS)), 1.0) / (1 << CURVE_BITS);

    double share = objective.holds_out(first_row + row) ? 0 : objective.weight(weights, row, y);
    if (bar_count) {
      const u64 drawn = mix(key, first_row + row) >> 32;
      int times = 0;
      for (int bar = 0; bar < bar_count; ++bar) times += drawn >= bars[bar];
      share *= times;
    }
    const double weight = rint(fmin(fmax(share * curve * weight_scale, 1.0), MOST_WEIGHT));
    // Against the rounded weight, a leaf's value stays a true mean of its rows'.
    value *= kind < POISSON ? weight * ratio : share * value_scale;
    value = kind == CLASSES ? y : fmin(fmax(value, -MOST_VALUE), MOST_VALUE);
    const Pair pair = {__double2ll_rn(value), i64(weight) << COUNT_BITS | 1};
    reinterpret_cast<Pair*>(pairs)[row] = share > 0 ? pair : Pair{0, 0};
    nodes[row] = !(share > 0);
  }
}
