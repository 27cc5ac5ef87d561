// Filter every job to its series' end, and write out what its forecasts need.
//
// Thread: one job, through its whole series, with the covariance in the thread's lines.
// Moves:  8 bytes a row; a row also updates half the covariance, in the cache.
#include "arima/arima.cuh"

KERNEL arima_states(const double* __restrict__ rows, const i64* __restrict__ table,
                    const double* __restrict__ lines, i64 jobs, i32 season,
                    const double* __restrict__ points, const i64* __restrict__ offsets,
                    double* scratch, i32 scratch_lines, i32 pitch, u64* accumulators) {
  const Room room(scratch, scratch_lines, pitch);
  const auto write = [=](i64 cell, double value) {
    accumulators[cell] = u64(__double_as_longlong(value));
  };
  const i64 grid = i64(gridDim.x) * THREADS;
  for (i64 number = i64(blockIdx.x) * THREADS + threadIdx.x; number < jobs; number += grid) {
    const Job& job = reinterpret_cast<const Job*>(table)[number];
    const Model model(job, season);
    set_up(job, season, model, [=](int axis) { return points[axis * jobs + number]; }, room);
    Sums sums;
    const int unknown = filter_any(job, season, model, room, rows + job.first_row,
                                   lines[2 * number], lines[2 * number + 1], sums);
    const Solution solution = sums.solve();
    write(number, solution.variance);
    write(jobs + number, solution.nll);
    write(2 * jobs + number, sums.count);
    write(3 * jobs + number, solution.trend);

    const i64 first = offsets[number];
    i64 cell = first + 2 * model.size;
    for (int i = 0; i < model.size; ++i) {
      write(first + i, room[STATE][i] - solution.trend * room[TREND][i]);
      double mixture = 0;  // irrational weights cannot cancel
      for (int k = 0; unknown && k < model.lost; ++k) mixture += sqrt(k + 1.1) * room[LINES + k][i];
      write(first + model.size + i, mixture);
      for (int j = i; j < model.size; ++j) write(cell++, room[LINES + model.lost + i][j]);
    }
  }
}
