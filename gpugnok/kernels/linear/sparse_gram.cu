// The upper triangle of the Gram matrix of sparse rows, their targets and a constant.
//
// Group:  one row at a time (see sparse.cuh). For each of its values in turn, the group's threads
//         share the products with the later ones. Each product becomes an integer by itself.
// Moves:  a row's entries, targets and weight in, and one or two atomics a pair.
#include "common/sparse.cuh"

// A row weighs the product of `weights` and `others`, which are `pitch` apart. Either may be null.
KERNEL sparse_gram(const i64* __restrict__ starts, const i32* __restrict__ columns,
                   const real* __restrict__ values, i64 n, i64 width,
                   const real* __restrict__ targets, i64 size, const real* weights,
                   const real* others, i64 pitch, const double* __restrict__ shift,
                   const double* __restrict__ shrink, double factor, double row_limit,
                   u64* accumulators) {
  const i64 extra = size - width, low = size * (size + 1) / 2;
  for (i64 row = first_tile() + threadIdx.x / GROUP; row < n; row += tile_stride()) {
    double weight = weights ? weights[row * pitch] : 1;
    weight = weight * (others ? others[row * pitch] : 1) * factor;
    if (!(weight > 0)) continue;
    const i64 first = starts[row], stored = starts[row + 1] - first;
    const auto place = [&](i64 a) { return a < stored ? columns[first + a] : width + a - stored; };
    const auto z = [&](i64 a, i64 j) {
      if (j == size - 1) return 1.0;
      const double x = a < stored ? values[first + a] : targets[row * (extra - 1) + j - width];
      return (x - shift[j]) * shrink[j];
    };
    for (i64 a = 0; a < stored + extra; ++a) {
      const i64 i = place(a);
      const double scaled = weight * z(a, i);
      for (i64 b = a + threadIdx.x % GROUP; b < stored + extra; b += GROUP) {
        const i64 j = place(b);
        const Fixed term = to_fixed(scaled * z(b, j), row_limit, accumulators);
        add_fixed(accumulators + 1, low, triangle_cell(i, j, size), term);
      }
    }
  }
}
