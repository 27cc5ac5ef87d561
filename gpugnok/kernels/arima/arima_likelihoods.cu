// Each job's negative log-likelihood (NLL), on both sides of its point along each axis.
//
// Thread: one probe, through its whole series. Unless it needs the full filter, a state of up to 14
//         stays in registers. A larger one, and those of regressors, stay in the thread's lines.
// Warp:   the probes of a few neighbouring jobs, which mostly share their branches and loads.
// Moves:  one value a row for each column of each job. Arithmetic is the limit: 4 multiply-adds a
//         row for each element of the state, and 2 more for a trend, a regressor or a pulse.
#include "arima/arima.cuh"

// Dropping a correction whose square is below this keeps the CPU kernel clear of denormal numbers.
constexpr double NEGLIGIBLE = 1e-60;

template <class Values>
DEVICE double differenced(Values values, i64 t, int lag, int times) {
  const double first = values(t);
  if (times == 0) return first;
  const double second = values(t + lag);
  return times == 1 ? second - first : (values(t + 2 * lag) - second) - (second - first);
}

// A vector in registers, or with N = 0 the line itself. Padding is zero, and changes no result.
template <int N>
struct Vector {
  double at[N + 1] = {};
  DEVICE Vector(Line) {}
  DEVICE double& operator[](int i) { return at[i]; }
};

template <>
struct Vector<0> : Line {
  DEVICE Vector(Line line) : Line(line) {}
};

template <int N, class Work>
DEVICE void for_each(int size, Work work) {
  if constexpr (N > 0) {
    UNROLL
    for (int i = 0; i < N; ++i) work(i);
  } else {
    for (int i = 0; i < size; ++i) work(i);
  }
}

// For a series whose gaps, if any, have pulses. The covariance then changes by rank one a step, so
// a vector stands in for it (the Chandrasekhar recursions), and a step is linear in the state's
// size. Without OTHERS, there are neither pulses nor regressors.
template <int N, bool OTHERS>
DEVICE void filter_whole(const Job& job, int season, Model model, Room room, Columns columns,
                         Regression terms, Sums& sums) {
  const int others = OTHERS ? terms.pulses + terms.regressors : 0;
  if (others) {
    ROLLED for (int k = 0; k < others; ++k) room[LINES + k].clear(model.size + 1);
    terms.clear_gram();
    ROLLED for (i64 t = 0, k = 0; k < terms.pulses; ++t) {
      if (!columns.has(t)) terms.gaps()[int(k++)] = double(t);
    }
  }
  const int size = model.stationary_size();
  const Line column = room[COLUMN];
  for (int line = GAIN; N == 0 && line < INTEGRATED; ++line) room[line].clear(size + 1);
  Vector<N> ar = room[INTEGRATED], gain = room[GAIN], change = room[CHANGE];
  Vector<N> state = room[STATE], trend = room[TREND];
  double variance = column[0];
  for_each<N>(size, [&](int i) {
    if (i >= size) return;
    ar[i] = room[AR][i + 1], gain[i] = column[i + 1];
    change[i] = fma(ar[i], -variance, gain[i]);
  });

  const int plain = int(job.differences), seasonal = int(job.seasonal_differences);
  const auto difference = [=](auto values, i64 t) {
    const auto unseasoned = [=](i64 at) { return differenced(values, at, season, seasonal); };
    return differenced(unseasoned, t, 1, plain);
  };
  // A missing row repeats the one before it. Its pulse makes any values as good as those.
  const auto filled = [=](i64 t) {
    while (terms.pulses && !columns.has(t)) --t;
    return t;
  };
  const Baseline own = columns.baselines[0];
  const auto series = [=](i64 t) {
    return OTHERS ? columns.series(filled(t)) : double(columns.rows[t]) * own.factor - own.height;
  };
  const double shift = own.slope * model.lost;
  const double unit = !job.intercept ? 0 : model.lost ? model.lost : 1;
  for (i64 t = 0, count = job.length - model.lost; t < count; ++t) {
    const double value = difference(series, t) - shift, inverse = 1 / variance;
    const double error = value - state[0], trend_error = unit - trend[0];
    sums.add(error, trend_error, variance, inverse);
    if (unit != 0) {
      const double by = trend_error * inverse;
      for_each<N>(size,
                  [&](int i) { trend[i] = fma(gain[i], by, fma(ar[i], -unit, trend[i + 1])); });
    }
    ROLLED for (int k = 0; k < others; ++k) {
      const Line other = room[LINES + k];
      const bool is_pulse = k < terms.pulses;
      const i64 gap = is_pulse ? i64(terms.gaps()[k]) : 0;
      const auto values = [=](i64 at) {
        return is_pulse ? double(at == gap) : columns.scaled(filled(at), 1 + k - terms.pulses);
      };
      const double given = difference(values, t), other_error = given - other[0];
      terms.errors()[k + !is_pulse] = other_error;
      if (t + model.lost < gap) continue;  // a pulse's state is zero before it
      const double by = other_error * inverse;
      for_each<N>(size, [&](int i) {
        if (i < size) other[i] = fma(gain[i], by, fma(ar[i], -given, other[i + 1]));
      });
    }
    if (others) terms.add_errors(error, trend_error, inverse);
    double turn = -change[0] * inverse;
    if (turn * turn < NEGLIGIBLE) turn = 0;
    variance = fma(turn, change[0], variance);
    const double by = error * inverse;
    for_each<N>(size, [&](int i) {
      const double old = gain[i], later = change[i + 1];
      state[i] = fma(old, by, fma(ar[i], -value, state[i + 1]));
      change[i] = fma(turn, old, later);
      gain[i] = fma(turn, later, old);
    });
  }
}

// The rows begin at `first_row`, and hold the series of the jobs from `first` up to `stop`. A
// thread's cells follow its first `cells_line` lines.
KERNEL arima_likelihoods(const real* __restrict__ rows, i64 first_row, i32 width,
                         const i64* __restrict__ table, const double* __restrict__ baselines,
                         i64 jobs, i64 first, i64 stop, i32 season,
                         const double* __restrict__ points, i32 axes, i32 with_solution,
                         double collinear, double rounding, double* scratch, i32 scratch_lines,
                         i32 cells_line, i32 pitch, u64* accumulators) {
  const Room room(scratch, scratch_lines, pitch);
  const i64 probes = (stop - first) * axes * 2, grid = i64(gridDim.x) * THREADS;
  for (i64 probe = i64(blockIdx.x) * THREADS + threadIdx.x; probe < probes; probe += grid) {
    const i64 number = first + probe / (2 * axes);
    const int moved = int(probe % (2 * axes)) / 2, side = int(probe % 2);
    const Job& job = reinterpret_cast<const Job*>(table)[number];
    if (moved > 0 && moved >= job.axes()) continue;

    const Model model(job, season);
    const auto point = [=](int axis) {
      return points[((axis == moved ? side : 2) * axes + axis) * jobs + number];
    };
    set_up(job, season, model, point, room);
    const Columns columns{rows + (job.first_row - first_row) * width,
                          reinterpret_cast<const Baseline*>(baselines) + number * width, width};
    const Regression terms{room[cells_line], int(job.pulses), width - 1};
    Sums sums;
    if (job.full_filter) {
      start_any(job, season, model, room);
      filter_any(job.length, model, room, columns, job.intercept, terms, model.lost, false, sums,
                 [](i64, bool, double, double) {});
    } else if (model.stationary_size() > 14) {
      filter_whole<0, true>(job, season, model, room, columns, terms, sums);
    } else if (terms.last() > 1) {
      filter_whole<14, true>(job, season, model, room, columns, terms, sums);
    } else if (model.stationary_size() > 6) {
      filter_whole<14, false>(job, season, model, room, columns, terms, sums);
    } else {
      filter_whole<6, false>(job, season, model, room, columns, terms, sums);
    }

    const auto write = [=](int field, double value) {
      const i64 cell = ((i64(field) * 2 + side) * axes + moved) * jobs + number;
      accumulators[cell] = u64(__double_as_longlong(value));
    };
    const Solution solution = sums.solve(terms, collinear, rounding);
    write(0, solution.nll);
    if (!with_solution) continue;
    terms.substitute();
    ROLLED for (int k = 0; k < width; ++k) {
      const bool is_mean = k == 0 && !model.lost;
      ROLLED for (int i = k; i < width; ++i) {
        terms.errors()[terms.pulses + i] = i == k ? 1 : is_mean ? -columns.baselines[i].height : 0;
      }
      write(1 + k, terms.solved()[terms.pulses + k]);
      write(1 + width + k, solution.variance * terms.variance_ratio(terms.pulses + k));
    }
  }
}
