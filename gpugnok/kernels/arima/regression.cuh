// Generalised least squares on filtered columns, for one model a thread.
//
// The terms are in this order: a pulse for each missing value, the trend, the regressors, and last
// the series itself. Every operation matches one in fallback/arima/regression.py.
#pragma once
#include "common/common.cuh"

// For loops outside the filters' steps, where unrolling would only cost registers and build time.
#define ROLLED UNROLL_BY(1)

// A thread's vector in global memory, interleaved with those of its block.
struct Line {
  double* first;

  DEVICE double& operator[](int at) const { return first[at * THREADS]; }

  DEVICE Line from(int at) const { return {first + at * THREADS}; }

  DEVICE void clear(int count) const { ROLLED for (int at = 0; at < count; ++at)(*this)[at] = 0; }
};

struct Regression {
  Line cells;
  int pulses, regressors;

  // The series' place among the terms.
  DEVICE int last() const { return pulses + 1 + regressors; }

  // A cell for each term: its error in this step, and its coefficient. Then each pulse's row.
  DEVICE Line errors() const { return cells; }
  DEVICE Line solved() const { return cells.from(last() + 1); }
  DEVICE Line gaps() const { return cells.from(2 * (last() + 1)); }

  // A row of a lower triangle: sums of the products of two terms' errors, over the variance.
  DEVICE Line gram(int row) const { return cells.from(3 * (last() + 1) + row * (row + 1) / 2); }

  DEVICE void clear_gram() const { gram(0).clear((last() + 1) * (last() + 2) / 2); }

  // The other terms' errors are in their cells already.
  DEVICE void add_errors(double error, double trend_error, double inverse) const {
    errors()[pulses] = trend_error, errors()[last()] = error;
    ROLLED for (int i = 0; i <= last(); ++i) {
      const double weighted = errors()[i] * inverse;
      const Line row = gram(i);
      ROLLED for (int j = 0; j <= i; ++j) row[j] = fma(weighted, errors()[j], row[j]);
    }
  }

  // Gaussian elimination. The diagonal is left with the pivots' inverses, or with zero for a term
  // that is dropped, and ends with the residual sum of squares.
  DEVICE void eliminate(double collinear, double least) const {
    const Line squares = errors();
    ROLLED for (int j = 0; j < last(); ++j) squares[j] = gram(j)[j];
    ROLLED for (int j = 0; j < last(); ++j) {
      const double pivot = gram(j)[j];
      const double inverse = pivot > collinear * squares[j] && pivot > least ? 1 / pivot : 0;
      gram(j)[j] = inverse;
      ROLLED for (int i = j + 1; i <= last(); ++i) {
        const double ratio = gram(i)[j] * inverse;
        ROLLED for (int k = j + 1; k <= i; ++k) gram(i)[k] -= ratio * gram(k)[j];
      }
    }
  }

  // After elimination, the coefficients of the trend and the regressors.
  DEVICE void substitute() const {
    ROLLED for (int j = last() - 1; j >= pulses; --j) {
      double left = gram(last())[j];
      ROLLED for (int i = j + 1; i < last(); ++i) left -= gram(i)[j] * solved()[i];
      solved()[j] = left * gram(j)[j];
    }
  }

  // After elimination, the variance of a weighted sum of coefficients, over that of the shocks.
  // The weights, from the term `first` on, are in the errors' cells, which this overwrites.
  DEVICE double variance_ratio(int first) const {
    const Line weights = errors();
    double total = 0;
    ROLLED for (int j = first; j < last(); ++j) {
      const double scaled = weights[j] * gram(j)[j];
      total += scaled * weights[j];
      ROLLED for (int i = j + 1; i < last(); ++i) weights[i] -= gram(i)[j] * scaled;
    }
    return total;
  }
};
