// Each job's negative log-likelihood (NLL), on both sides of its point along each axis.
//
// Thread: one probe, through its whole series. Without gaps, a state of up to 14 stays in
//         registers; a larger one, or one with gaps, stays in the thread's lines.
// Warp:   the probes of a few neighbouring jobs, which mostly share their branches and loads.
// Moves:  8 bytes a row of each job. Arithmetic is the limit: 4 multiply-adds a row for each
//         element of the state, or 6 with a trend.
#include "arima/arima.cuh"

// Dropping a correction whose square is below this keeps the CPU's CPU kernel clear of denormal
// numbers.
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

// For a series without gaps. The covariance then changes by rank one a step, so a vector stands in
// for it (the Chandrasekhar recursions), and a step is linear in the state's size.
template <int N>
DEVICE void filter_whole(const Job& job, int season, Model model, Room room, const double* series,
                         double shift, Sums& sums) {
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
  const auto raw = [=](i64 t) { return series[t]; };
  const auto unseasoned = [=](i64 t) { return differenced(raw, t, season, seasonal); };
  const double unit = !job.intercept ? 0 : model.lost ? model.lost : 1;
  for (i64 t = 0, count = job.length - model.lost; t < count; ++t) {
    const double value = differenced(unseasoned, t, 1, plain) - shift, inverse = 1 / variance;
    const double error = value - state[0], trend_error = unit - trend[0];
    sums.add(error, trend_error, variance, inverse);
    if (unit != 0) {
      const double by = trend_error * inverse;
      for_each<N>(size,
                  [&](int i) { trend[i] = fma(gain[i], by, fma(ar[i], -unit, trend[i + 1])); });
    }
    double turn = -change[0] * inverse;
    if (turn * turn < NEGLIGIBLE) turn = 0;
    variance = fma(turn, change[0], variance);
    const double by = error * inverse;
    for_each<N>(size, [&](int i) {
      const double own = gain[i], later = change[i + 1];
      state[i] = fma(own, by, fma(ar[i], -value, state[i + 1]));
      change[i] = fma(turn, own, later);
      gain[i] = fma(turn, later, own);
    });
  }
}

KERNEL arima_likelihoods(const double* __restrict__ rows, const i64* __restrict__ table,
                         const double* __restrict__ lines, i64 jobs, i32 season,
                         const double* __restrict__ points, i32 axes, double* scratch,
                         i32 scratch_lines, i32 pitch, u64* accumulators) {
  const Room room(scratch, scratch_lines, pitch);
  const i64 probes = jobs * axes * 2, grid = i64(gridDim.x) * THREADS;
  for (i64 probe = i64(blockIdx.x) * THREADS + threadIdx.x; probe < probes; probe += grid) {
    const i64 number = probe / (2 * axes);
    const int moved = int(probe - number * 2 * axes) / 2, side = int(probe % 2);
    const Job& job = reinterpret_cast<const Job*>(table)[number];
    if (moved > 0 && moved >= job.axes()) continue;

    const Model model(job, season);
    const auto point = [=](int axis) {
      return points[((axis == moved ? side : 2) * axes + axis) * jobs + number];
    };
    set_up(job, season, model, point, room);
    const double* series = rows + job.first_row;
    const double height = lines[2 * number], slope = lines[2 * number + 1];
    const double shift = model.lost ? slope * model.lost : height;
    Sums sums;
    if (job.has_gaps) {
      filter_any(job, season, model, room, series, height, slope, sums);
    } else if (model.stationary_size() <= 6) {
      filter_whole<6>(job, season, model, room, series, shift, sums);
    } else if (model.stationary_size() <= 14) {
      filter_whole<14>(job, season, model, room, series, shift, sums);
    } else {
      filter_whole<0>(job, season, model, room, series, shift, sums);
    }
    accumulators[(side * axes + moved) * jobs + number] =
        u64(__double_as_longlong(sums.solve().nll));
  }
}
