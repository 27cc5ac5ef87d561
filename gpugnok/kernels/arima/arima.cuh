// Kalman filters for one ARIMA model a thread. ops/arima/kalman.py describes the model and the job
// table.
//
// Orders arrive at run time, so one build serves a whole search. A thread's vectors, its lines,
// lie in global memory, interleaved with those of its block: a warp's accesses coalesce. Every
// operation matches one in fallback/arima/filters.py, in the same order.
#pragma once
#include "arima/regression.cuh"

// A row of the job table.
struct Job {
  i64 terms[2], seasonal_terms[2];  // AR, then MA
  i64 differences, seasonal_differences, intercept, first_row, length, full_filter, pulses, lags;

  DEVICE int axes() const {
    return int(terms[0] + terms[1] + seasonal_terms[0] + seasonal_terms[1]);
  }
};

// Those from GAIN on are borrowed while a model is set up. After the last come one for each
// unknown starting value and the covariance's rows, in the full filter, and then a state for each
// pulse and regressor.
enum { AR, MA, COLUMN, GAIN, CHANGE, STATE, TREND, INTEGRATED, LINES };

// The product of the variances is kept below this, by taking it out and counting how often.
constexpr double CARRY = 0x1p400, LOG_CARRY = 400 * 0.6931471805599453;
// A value tells of the unknown start if its variance from there is above this.
constexpr double INFORMATIVE = 1e-10;
// Series are scaled to about 1, so a variance below this is rounding.
constexpr double LEAST_VARIANCE = 1e-28;
// No prediction's variance is below the shocks' own. One that is shows that rounding has won.
constexpr double LEAST_SOUND = 0.999;

struct Baseline {
  double factor, height, slope;
};

// A job's rows: the series, and then its regressors.
struct Columns {
  const real* rows;
  const Baseline* baselines;
  int width;

  DEVICE bool has(i64 t) const { return rows[t * width] == rows[t * width]; }

  DEVICE double scaled(i64 t, int k) const {
    return double(rows[t * width + k]) * baselines[k].factor - baselines[k].height;
  }

  // Less its regressors' part.
  DEVICE double series(i64 t) const {
    double value = scaled(t, 0);
    ROLLED for (int k = 1; k < width; ++k) value -= baselines[k].slope * scaled(t, k);
    return value;
  }
};

// A thread's working memory.
struct Room {
  double* first;
  int pitch;

  DEVICE Room(double* of_grid, int lines, int length)
      : first(of_grid + i64(blockIdx.x) * lines * length * THREADS + threadIdx.x), pitch(length) {}

  DEVICE Line operator[](int number) const { return {first + i64(number) * pitch * THREADS}; }
};

// The degrees of a job's polynomials.
struct Model {
  int ar, ma, lost, size;

  DEVICE Model(const Job& job, int season)
      : ar(int(job.terms[0] + season * job.seasonal_terms[0])),
        ma(int(job.terms[1] + season * job.seasonal_terms[1])),
        lost(int(job.differences + season * job.seasonal_differences)),
        size(ar + lost > ma ? ar + lost : ma + 1) {}

  // The state's size without the differencing.
  DEVICE int stationary_size() const { return ar > ma ? ar : ma + 1; }
};

struct Solution {
  double variance, nll;
};

// Over the predictions: products of the series' and the trend's errors, over their variance F.
struct Sums {
  double series = 0, mixed = 0, trend = 0, product = 1, least = 1;
  int carries = 0, count = 0;

  DEVICE void add(double error, double trend_error, double variance, double inverse) {
    const double weighted = error * inverse;
    series = fma(weighted, error, series);
    mixed = fma(weighted, trend_error, mixed);
    trend = fma(trend_error * inverse, trend_error, trend);
    product *= variance;
    if (!(product < CARRY)) product *= 1 / CARRY, ++carries;
    least = lesser(least, variance);
    ++count;
  }

  // Each pulse takes the place of a value, and of its variance. With no terms but the trend, the
  // Gram matrix is among these sums.
  DEVICE Solution solve(Regression terms, double collinear, double rounding) const {
    const int last = terms.last();
    if (last == 1) terms.gram(0)[0] = trend, terms.gram(1)[0] = mixed, terms.gram(1)[1] = series;
    terms.eliminate(collinear, rounding * count);
    double logs = log(product) + carries * LOG_CARRY;
    int left = count;
    ROLLED for (int k = 0; k < terms.pulses; ++k) {
      if (terms.gram(k)[k] > 0) logs -= log(terms.gram(k)[k]), --left;
    }
    double variance = terms.gram(last)[last] / left;
    if (variance < LEAST_VARIANCE) variance = LEAST_VARIANCE;
    const double nll = (log(variance) + logs / left) / 2, never = infinity();
    return {variance, least > LEAST_SOUND && nll < never ? nll : never};
  }
};

DEVICE double dot(Line left, int first, Line right, int start, int step, int count) {
  double total = 0;
  ROLLED for (int at = 0; at < count; ++at) total =
      fma(left[first + at], right[start + step * at], total);
  return total;
}

// Levinson's step, on the terms between the first and the one of this degree.
DEVICE void reflect(Line polynomial, int degree, double by, double scale) {
  ROLLED for (int low = 1; low <= degree / 2; ++low) {
    const double a = polynomial[low], b = polynomial[degree - low];
    polynomial[low] = fma(by, b, a) * scale;
    polynomial[degree - low] = fma(by, a, b) * scale;
  }
}

template <class Point>
DEVICE void factor(Line polynomial, Point point, int first, int degree) {
  polynomial[0] = 1;
  ROLLED for (int k = 1; k <= degree; ++k) {
    polynomial[k] = point(first + k - 1);
    reflect(polynomial, k, polynomial[k], 1);
  }
}

// The stationary state's covariance with the series, without solving any system.
DEVICE void first_column(Model model, Room room) {
  const int p = model.ar, q = model.ma;
  const Line ar = room[AR], ma = room[MA], work = room[GAIN], covariances = room[CHANGE];
  const Line pure = room[STATE];  // it runs on into the next line

  // The autocovariances of the AR part alone: down to its reflections, and up again.
  ROLLED for (int k = 0; k <= p; ++k) work[k] = ar[k];
  double variance = 1;
  ROLLED for (int k = p; k > 0; --k) {
    const double scale = 1 / fma(-work[k], work[k], 1.0);
    reflect(work, k, -work[k], scale);
    variance *= scale;
  }
  pure[0] = variance;
  ROLLED for (int k = 1; k <= p + q; ++k) {
    if (k <= p) reflect(work, k, work[k], 1);
    pure[k] = -dot(k <= p ? work : ar, 1, pure, k - 1, -1, lesser(k, p));
  }

  covariances.clear(p + 1);
  ROLLED for (int lag = 0; lag <= q; ++lag) {
    const double weight = dot(ma, 0, ma, lag, 1, q + 1 - lag);
    ROLLED for (int k = 1; k <= p; ++k) {
      const double both = lag ? pure[k + lag] + pure[k < lag ? lag - k : k - lag] : pure[k];
      covariances[k] = fma(weight, both, covariances[k]);
    }
  }

  const Line responses = work;
  ROLLED for (int k = 0; k <= q; ++k) responses[k] =
      ma[k] - dot(ar, 1, responses, k - 1, -1, lesser(k, p));
  ROLLED for (int i = 0; i < model.stationary_size(); ++i) {
    const double shocks = dot(ma, i, responses, 0, 1, q + 1 - i);
    room[COLUMN][i] = shocks - dot(ar, i + 1, covariances, 1, 1, p - i);
  }
}

// Fill the lines AR, MA and COLUMN. `point(axis)` gives a reflection coefficient.
template <class Point>
DEVICE void set_up(const Job& job, int season, Model model, Point point, Room room) {
  const Line plain = room[GAIN], seasonal = room[CHANGE];
  int first = 0, first_seasonal = int(job.terms[0] + job.terms[1]);
  ROLLED for (int side = AR; side <= MA; ++side) {
    const int degree = int(job.terms[side]), seasonal_degree = int(job.seasonal_terms[side]);
    factor(plain, point, first, degree);
    factor(seasonal, point, first_seasonal, seasonal_degree);
    first += degree, first_seasonal += seasonal_degree;
    const Line product = room[side];
    product.clear(model.size + 1);
    ROLLED for (int j = 0; j <= seasonal_degree; ++j) ROLLED for (int i = 0; i <= degree; ++i)
        product[i + season * j] = fma(plain[i], seasonal[j], product[i + season * j]);
  }
  room[COLUMN].clear(model.size + 1);
  first_column(model, room);
}

// Shift a state, and add multiples of the AR terms and of the gain.
DEVICE void advance(Line state, int size, Line ar, double value, Line gain, double by) {
  for (int i = 0; i < size; ++i) state[i] = fma(gain[i], by, fma(ar[i + 1], value, state[i + 1]));
}

// Shift the covariance, and add what the shock and the line GAIN bring. To `start` is to go from
// the last row up, which solves for the covariance that this step leaves as it is.
DEVICE void advance_covariance(Model model, Room room, bool start) {
  const Line ma = room[MA], gain = room[GAIN], half = room[CHANGE], column = room[COLUMN];
  const double middle = column[0] * 0.5;
  for (int i = 0; i < model.size; ++i) half[i] = fma(gain[i], middle, column[i + 1]);
  for (int step = 0; step < model.size; ++step) {
    const int i = start ? model.size - 1 - step : step;
    const Line row = room[LINES + model.lost + i], below = room[LINES + model.lost + i + 1];
    const double a = ma[i], b = gain[i], c = half[i];
    for (int j = i; j < model.size; ++j)
      row[j] = fma(c, gain[j], fma(b, half[j], fma(a, ma[j], below[j + 1])));
  }
}

DEVICE void start_any(const Job& job, int season, Model model, Room room) {
  const Line ar = room[AR], integrated = room[INTEGRATED];
  ROLLED for (int line = GAIN; line <= LINES + model.lost + model.size; ++line) room[line].clear(
      model.size + 1);
  ROLLED for (int i = 0; i < model.size; ++i) room[GAIN][i] = -ar[i + 1];
  advance_covariance(model, room, true);
  ROLLED for (int k = 0; k < model.lost; ++k) ROLLED for (int i = 0; i <= model.ar; ++i)
      room[LINES + k][k + i] = ar[i];
  ROLLED for (int i = 0; i <= model.size; ++i) integrated[i] = ar[i];
  ROLLED for (int k = 0; k < job.differences + job.seasonal_differences; ++k) {
    const int lag = k < job.differences ? 1 : season;
    ROLLED for (int i = model.size; i >= lag; --i) integrated[i] -= integrated[i - lag];
  }
}

// For any series, with the differencing inside the state and its start exactly diffuse. `unknown`
// counts the starting values; the count of those that are still unknown is returned.
// `observe(t, counted, error, variance)` is told of each step.
template <class Observer>
DEVICE int filter_any(i64 length, Model model, Room room, Columns columns, bool solves_trend,
                      Regression terms, int unknown, bool resumed, Sums& sums, Observer observe) {
  const int size = model.size, lost = model.lost, first_other = LINES + lost + size + 1;
  const Line ar = room[INTEGRATED], column = room[COLUMN], gain = room[GAIN];
  const Line state = room[STATE], trend = room[TREND];
  ROLLED for (int k = 0; k < terms.regressors; ++k) room[first_other + k].clear(size + 1);
  terms.clear_gram();
  const double slope = columns.baselines[0].slope;
  for (i64 t = 0; t < length; ++t) {
    for (int i = 0; i < size; ++i) column[i] = room[LINES + lost][i];
    double spread = 0;
    for (int k = 0; unknown && k < lost; ++k)
      spread = fma(room[LINES + k][0], room[LINES + k][0], spread);
    const bool informative = spread > INFORMATIVE;
    const bool present = columns.has(t) && !(resumed && informative);
    const bool counted = present && !informative;
    const double value = present ? columns.series(t) - slope * double(t) : 0;
    const double unit = present && solves_trend ? (lost ? double(t) : 1) : 0;
    const double error = value - state[0], trend_error = unit - trend[0], inverse = 1 / column[0];
    if (!present) {
      for (int i = 0; i < size; ++i) gain[i] = -ar[i + 1];
    } else if (informative) {
      --unknown;
      gain.clear(size);
      for (int k = 0; k < lost; ++k) {
        const Line start = room[LINES + k];
        const double by = -(start[0] / spread);
        for (int i = 0; i < size; ++i) gain[i] = fma(start[i + 1], by, gain[i]);
      }
    } else {
      sums.add(error, trend_error, column[0], inverse);
      for (int i = 0; i < size; ++i) gain[i] = column[i + 1] * -inverse;
    }
    observe(t, counted, error, column[0]);
    advance(state, size, ar, -value, gain, -error);
    if (solves_trend) advance(trend, size, ar, -unit, gain, -trend_error);
    ROLLED for (int k = 0; k < terms.regressors; ++k) {
      const Line own = room[first_other + k];
      const double given = present ? columns.scaled(t, 1 + k) : 0, own_error = given - own[0];
      terms.errors()[1 + k] = own_error;
      advance(own, size, ar, -given, gain, -own_error);
    }
    if (terms.regressors && counted) terms.add_errors(error, trend_error, inverse);
    for (int k = 0; unknown && k < lost; ++k)
      advance(room[LINES + k], size, ar, 0, gain, room[LINES + k][0]);
    advance_covariance(model, room, false);
  }
  return unknown;
}
