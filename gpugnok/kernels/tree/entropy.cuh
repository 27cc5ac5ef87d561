// The entropy criterion, in the very operations of gpugnok/fallback/tree/criteria.py.
#pragma once

#include "tree/trees.cuh"

// By the series of the inverse hyperbolic tangent, as libraries' logarithms round apart.
DEVICE double x_log2_x(i64 weight) {
  constexpr double ROOT_OF_TWO = 1.4142135623730951, TWO_LOG2_E = 2.8853900817779268;
  const double x = double(weight < 1 ? 1 : weight);
  const i64 exponent = (__double_as_longlong(x * ROOT_OF_TWO) >> 52) - 1023;
  const double power = double(1ll << exponent), ratio = (x - power) / (x + power);
  double series = 0;
  UNROLL
  for (int odd = 19; odd > 0; odd -= 2) series = series * (ratio * ratio) + 1.0 / odd;
  return x * (double(exponent) + TWO_LOG2_E * (ratio * series));
}

// The bits that it takes to say which of a weight goes left.
DEVICE double mixing(i64 left, i64 whole) {
  if (left == 0 || left == whole) return 0;
  return x_log2_x(whole) - (x_log2_x(left) + x_log2_x(whole - left));
}
