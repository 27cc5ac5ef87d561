// The trees' objective, as gpugnok/ops/tree/gradients.py declares it and kernels/tree/gradients.py
// packs it.
#pragma once

#include "common/hashing.cuh"
#include "tree/trees.cuh"

enum Kind { CLASSES, SQUARED, QUANTILE, POISSON, LOGISTIC, SOFTMAX };

struct Objective {
  int kind, outputs;
  double unit, quantile;
  u64 held_key, held_below;
  const double *base, *class_weights;

  DEVICE explicit Objective(const double* packed)
      : kind(int(packed[0])),
        outputs(int(packed[1])),
        unit(packed[2]),
        quantile(packed[3]),
        held_key(u64(packed[4]) << 32 | u64(packed[5])),
        held_below(u64(packed[6])),
        base(packed + 8),
        class_weights(packed[7] ? packed + 8 + outputs : nullptr) {}

  DEVICE double weight(const real* weights, i64 row, real target) const {
    const double given = weights ? weights[row] : 1;
    return class_weights ? given * class_weights[int(target)] : given;
  }

  DEVICE bool holds_out(u64 global_row) const {
    return held_below && mix(held_key, global_row) >> 32 < held_below;
  }
};
