// From a row's scores to its probabilities, their logarithms, or the label of its best class.
//
// Thread: one row. Rows are short, and the cache joins a warp's accesses.
// Moves:  the scores in, and the probabilities or one label out.
#include "common/common.cuh"

// `probabilities` or `chosen` is null. Labels are copied as `label_bytes` bytes, whatever their
// type.
KERNEL classify(const real* __restrict__ scores, i64 n, i32 classes, i32 lone, i32 logarithm,
                real* probabilities, const unsigned char* __restrict__ labels, i32 label_bytes,
                unsigned char* chosen) {
  const i64 grid = i64(gridDim.x) * THREADS;
  for (i64 row = i64(blockIdx.x) * THREADS + threadIdx.x; row < n; row += grid) {
    const auto score = [&](int c) {
      return !lone ? scores[row * classes + c] : c ? scores[row] : real(0);
    };
    int best = 0;
    real top = score(0);
    for (int c = 1; c < classes; ++c) {
      if (score(c) > top) best = c, top = score(c);
    }
    if (chosen) {
      for (int b = 0; b < label_bytes; ++b)
        chosen[row * label_bytes + b] = labels[best * label_bytes + b];
      continue;
    }
    real rest = 0;
    for (int c = 0; c < classes; ++c) rest += c == best ? real(0) : exp(score(c) - top);
    for (int c = 0; c < classes; ++c) {
      const real gap = score(c) - top;
      probabilities[row * classes + c] = logarithm ? gap - log1p(rest) : exp(gap) / (1 + rest);
    }
  }
}
