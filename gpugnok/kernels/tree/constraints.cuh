// What the splits above a node allow in it: which features, and which values for its leaves.
#pragma once

#include "tree/growth.cuh"

struct Constraint {
  i64 direction, sets, column;
};

DEVICE bool allows(const Settings& s, const Path& path, const Constraint& own) {
  if (path.first_column < 0 || own.column == path.first_column) return true;
  if (s.pairwise) return path.second_column < 0 || own.column == path.second_column;
  return (path.sets & own.sets) != 0;
}

// Two children's values within their parent's bounds, and the gain which that costs.
struct Clipped {
  double left, right, cost;
};

DEVICE Clipped clip_children(const Settings& s, const Path& path, i64 left, i64 right, double a,
                             double b) {
  const auto clipped = [&](double value) { return fmin(fmax(value, path.lower), path.upper); };
  double one = double(left) / a, other = double(right) / b, both = double(left + right) / (a + b);
  const double low = clipped(one), high = clipped(other);
  one -= low, other -= high, both -= clipped(both);
  if (low == high && (one != 0 || other != 0)) return {low, high, infinity()};
  const double cost = fmax(a * (one * one) + b * (other * other) - (a + b) * (both * both), 0.0);
  return {low, high, cost * (s.entropy ? 0.0 : s.n_classes ? 2.0 : 1.0)};
}

// The same, from the sums of a left child and of its parent.
DEVICE Clipped clip_nodes(const Settings& s, const Path& path, const i64* left, const i64* whole) {
  const i64 last = s.channels - 1;
  return clip_children(s, path, left[last], whole[last] - left[last], double(left[HESSIAN]) + s.l2,
                       double(whole[HESSIAN] - left[HESSIAN]) + s.l2);
}

// The path of the child on one `side` of a split.
DEVICE Path extended(const Settings& s, Path path, const Constraint& own, int rule, int side,
                     const i64* left, const i64* whole) {
  path.sets &= own.sets;
  if (path.first_column < 0)
    path.first_column = i32(own.column);
  else if (own.column != path.first_column)
    path.second_column = i32(own.column);
  if (!own.direction || rule >> 1 == BINS - 1) return path;
  const Clipped values = clip_nodes(s, path, left, whole);
  const double middle = (values.left + values.right) / 2;
  if ((own.direction > 0) == (side == 1))
    path.lower = middle;
  else
    path.upper = middle;
  return path;
}
