// Filter every job to its series' end, and write out what its forecasts and diagnostics need.
//
// Thread: one job, through its whole series, with the covariance in the thread's lines.
// Moves:  one value a row for each column; a row also updates half the covariance, in the cache.
#include "arima/arima.cuh"

// The sums behind the Ljung-Box statistic. The first and the latest residuals let the mean be
// taken out afterwards.
struct Autocorrelations {
  Line products, earliest, latest;
  int lags, count = 0;
  double total = 0, squares = 0;

  DEVICE Autocorrelations(Line cells, int lags)
      : products(cells), earliest(cells.from(lags)), latest(cells.from(2 * lags)), lags(lags) {
    products.clear(lags);
  }

  DEVICE void add(double value) {
    ROLLED for (int k = lesser(lags, count) - 1; k >= 0; --k) {
      products[k] += value * latest[k];
      if (k + 1 < lags) latest[k + 1] = latest[k];
    }
    latest[0] = value;
    if (count < lags) earliest[count] = value;
    ++count, total += value, squares += value * value;
  }

  DEVICE double ljung_box() const {
    const double mean = total / (count ? count : 1);
    double ends = 0, statistic = 0;
    ROLLED for (int k = 0; k < lesser(lags, count - 1); ++k) {
      const int pairs = count - 1 - k;
      ends += earliest[k] + latest[k];
      const double covariance = products[k] - mean * (2 * total - ends) + pairs * mean * mean;
      const double correlation = covariance / (squares - total * mean);
      statistic += correlation * correlation / pairs;
    }
    return statistic * count * (count + 2);
  }
};

// Put a stored state in the lines, and give the count of its unknown directions: 0 or 1.
DEVICE int resume(Model model, Room room, const double* stored, double factor) {
  const int size = model.size;
  int unknown = 0, cell = 2 * size;
  ROLLED for (int i = 0; i < size; ++i) {
    unknown |= stored[size + i] != 0;
    room[STATE][i] = stored[i] * factor;
    ROLLED for (int k = 0; k < model.lost; ++k) {
      room[LINES + k][i] = k == 0 ? stored[size + i] / sqrt(1.1) : 0;
    }
    ROLLED for (int j = i; j < size; ++j) room[LINES + model.lost + i][j] = stored[cell++];
  }
  return unknown;
}

// The arguments up to `season`, and from `scratch` on, are those of arima_likelihoods.
KERNEL arima_states(const real* __restrict__ rows, i64 first_row, i32 width,
                    const i64* __restrict__ table, const double* __restrict__ baselines, i64 jobs,
                    i64 first, i64 stop, i32 season, const double* __restrict__ points,
                    const i64* __restrict__ offsets, const double* __restrict__ initial,
                    double* scratch, i32 scratch_lines, i32 cells_line, i32 pitch,
                    u64* accumulators) {
  const Room room(scratch, scratch_lines, pitch);
  const auto write = [=](i64 cell, double value) {
    accumulators[cell] = u64(__double_as_longlong(value));
  };
  const i64 grid = i64(gridDim.x) * THREADS;
  for (i64 number = first + i64(blockIdx.x) * THREADS + threadIdx.x; number < stop;
       number += grid) {
    const Job& job = reinterpret_cast<const Job*>(table)[number];
    const Model model(job, season);
    const Columns columns{rows + (job.first_row - first_row) * width,
                          reinterpret_cast<const Baseline*>(baselines) + number * width, width};
    const double factor = columns.baselines[0].factor;
    const i64 state = offsets[number], residuals = offsets[jobs + 1 + number];
    const bool with_residuals = offsets[jobs + 2 + number] > residuals;
    set_up(job, season, model, [=](int axis) { return points[axis * jobs + number]; }, room);
    start_any(job, season, model, room);
    int unknown =
        initial ? resume(model, room, initial + (state - offsets[0]), factor) : model.lost;

    const Regression terms{room[cells_line], 0, 0};
    Autocorrelations correlations(terms.gram(terms.last() + 1), int(job.lags));
    const auto observe = [&](i64 t, bool counted, double error, double variance) {
      const double missing = __longlong_as_double(0x7ff8000000000000ll);
      if (with_residuals) write(residuals + t, counted ? error / factor : missing);
      if (counted && correlations.lags) correlations.add(error / sqrt(variance));
    };
    Sums sums;
    unknown = filter_any(job.length, model, room, columns, false, terms, unknown,
                         initial != nullptr, sums, observe);
    const Solution solution = sums.solve(terms, 0, 0);
    write(number, solution.variance);
    write(jobs + number, solution.nll);
    write(2 * jobs + number, sums.count);
    write(3 * jobs + number, correlations.ljung_box());

    i64 cell = state + 2 * model.size;
    for (int i = 0; i < model.size; ++i) {
      write(state + i, room[STATE][i] / factor);
      double mixture = 0;  // irrational weights cannot cancel
      for (int k = 0; unknown && k < model.lost; ++k) mixture += sqrt(k + 1.1) * room[LINES + k][i];
      write(state + model.size + i, mixture);
      for (int j = i; j < model.size; ++j) write(cell++, room[LINES + model.lost + i][j]);
    }
  }
}
