// The trees' objective and quantization, as gpugnok/ops/tree/gradients.py declares them and
// kernels/tree/gradients.py packs them.
#pragma once

#include "tree/trees.cuh"

enum Kind { CLASSES, SQUARED, QUANTILE, HUBER, POISSON, TWEEDIE, LOGISTIC, SOFTMAX };

// The base of each output follows it, and then the classes' weights.
struct Objective {
  i64 kind, outputs, n_class_weights, has_offsets;
  u64 held_key, held_threshold;
  double unit, quantile, parameter;
  double gradient_scale, hessian_scale, max_gradient, max_hessian;

  DEVICE double base(int output) const { return reinterpret_cast<const double*>(this + 1)[output]; }

  DEVICE double weight(const real* weights, i64 row, real target) const {
    const double given = weights ? weights[row] : 1;
    return n_class_weights ? given * base(int(outputs) + int(target)) : given;
  }

  DEVICE bool holds_out(u64 global_row) const {
    return held_threshold && mix(held_key, global_row) >> 32 < held_threshold;
  }

  DEVICE real target(const real* targets, i64 row) const { return targets[row << has_offsets]; }

  DEVICE double with_offset(const real* targets, i64 row, real sum) const {
    return has_offsets ? double(sum) + targets[2 * row + 1] : sum;
  }

  DEVICE double residual(real target, double sum) const { return (target - base(0) - sum) * unit; }

  DEVICE double residual(const real* targets, const real* sums, i64 row) const {
    return residual(target(targets, row), with_offset(targets, row, sums[row]));
  }

  DEVICE double huber_gradient(double residual) const {
    return fmin(fmax(residual, -parameter), parameter);
  }

  // Scaled by the rounded hessian, a leaf's value stays a true mean over its rows.
  DEVICE double by_hessian(double gradient, double hessian) const {
    return gradient * (hessian * (gradient_scale / hessian_scale));
  }
};

DEVICE const Objective& objective_at(const i64* words) {
  return *reinterpret_cast<const Objective*>(words);
}

// A size of at least 2^e, and less than twice that, has exponent e.
DEVICE int exponent_of(double size) { return int(__double_as_longlong(size) >> 52 & 0x7ff) - 1023; }
