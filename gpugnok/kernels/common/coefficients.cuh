// Linear scores of a row: offset - (x - origin) . line. See gpugnok/ops/common/scores.py.
#pragma once

#include "common/common.cuh"

// The label of a row whose best score is still to be found.
constexpr int UNDECIDED = -1;

// `count` coefficients travel in one buffer: the origin, their lines, then their offsets.
struct Coefficients {
  const real *origin, *lines, *offsets;

  DEVICE Coefficients(const real* buffer, i64 count)
      : origin(buffer), lines(buffer + WIDTH), offsets(buffer + (count + 1) * WIDTH) {}
};

// score - x . c, a column at a time: the order that every back end follows.
template <int N>
DEVICE real less_dot(real score, Pack<N> x, Pack<N> c) {
  UNROLL
  for (int v = 0; v < N; ++v) score = fma(-x.at[v], c.at[v], score);
  return score;
}
