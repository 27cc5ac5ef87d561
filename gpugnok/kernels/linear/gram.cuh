// What the kernels for the Gram matrix share. See gpugnok/ops/linear/gram.py.
// Rows are of type SOURCE, with WIDTH columns and TARGETS targets; `real` may be wider.
#pragma once

#include "common/accumulators.cuh"

// The length of z: the columns, the targets and a 1.
constexpr int SIZE = WIDTH + TARGETS + 1;

// A row's weight is weights[row * pitch], times partners[row * pitch] if those are given.
// Multiplying z by its root makes z * z' the weighted product.
DEVICE real root_weight(const SOURCE* weights, const SOURCE* partners, i64 pitch, i64 row) {
  if (!weights) return 1;
  const real weight = weights[row * pitch];
  return sqrt(partners ? weight * partners[row * pitch] : weight);
}

// A row of no weight gives zeros, even where its own values overflow.
DEVICE real standardise(real value, real shift, real shrink, real root) {
  return root > 0 ? (value - shift) * shrink * root : real(0);
}
