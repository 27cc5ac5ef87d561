// Each row's gradient and hessian for the next tree, as integers, and its place at the root.
//
// Thread: one row, a grid apart.
// Moves:  a row's target, weight and sum in, and 20 bytes out.
#include "tree/objective.cuh"

KERNEL tree_pairs(const double* __restrict__ packed, const real* __restrict__ targets,
                  const real* __restrict__ weights, const real* __restrict__ sums,
                  const real* __restrict__ normalisers, i64 n, i64 first_row, i32 output,
                  double gradient_scale, double hessian_scale, const u64* __restrict__ thresholds,
                  i32 n_thresholds, u64 key, i64* __restrict__ pairs, i32* __restrict__ nodes) {
  constexpr double MAX_GRADIENT = (1ll << GRADIENT_BITS) - 1,
                   MAX_HESSIAN = (1ll << HESSIAN_BITS) - 1;
  const Objective objective(packed);
  const int kind = objective.kind;
  const double origin = objective.base[output], ratio = gradient_scale / hessian_scale;
  for (i64 row = i64(blockIdx.x) * THREADS + threadIdx.x; row < n;
       row += i64(gridDim.x) * THREADS) {
    const real y = targets[row], sum = sums ? sums[row * objective.outputs + output] : real(0);
    const double margin = origin + sum;
    double value, hessian = 1;
    if (kind == LOGISTIC) {
      const real power = exp(real(-fabs(margin)));
      const double more = 1 / (1.0 + power), less = power * more, sign = 2.0 * y - 1;
      value = sign * (sign * margin > 0 ? less : more), hessian = less * more;
    } else if (kind == SOFTMAX) {
      const double p = exp(real(fmin(margin - normalisers[row], 0.0)));
      value = (y == output) - p, hessian = p * (1 - p);
    } else if (kind == POISSON) {
      const double mean = exp(margin);
      value = (y - mean) * objective.unit, hessian = mean * objective.unit;
    } else {
      value = (y - origin - sum) * objective.unit;
      if (kind == QUANTILE) value = objective.quantile - (value < 0);
    }
    if (kind >= LOGISTIC)
      hessian = fmax(rint(hessian * (1 << ROUNDED_BITS)), 1.0) / (1 << ROUNDED_BITS);

    double weight = objective.holds_out(first_row + row) ? 0 : objective.weight(weights, row, y);
    if (n_thresholds) {
      const u64 drawn = mix(key, first_row + row) >> 32;
      int times = 0;
      for (int k = 0; k < n_thresholds; ++k) times += drawn >= thresholds[k];
      weight *= times;
    }
    const double scaled = rint(fmin(fmax(weight * hessian * hessian_scale, 1.0), MAX_HESSIAN));
    // Scaled by the rounded hessian, a leaf's value stays a true mean over its rows.
    value *= kind < POISSON ? scaled * ratio : weight * gradient_scale;
    value = kind == CLASSES ? y : fmin(fmax(value, -MAX_GRADIENT), MAX_GRADIENT);
    const GradientPair pair = {__double2ll_rn(value), i64(scaled) << COUNT_BITS | 1};
    reinterpret_cast<GradientPair*>(pairs)[row] = weight > 0 ? pair : GradientPair{0, 0};
    nodes[row] = !(weight > 0);
  }
}
