"""CPU kernels for ARIMA. Threads share out the jobs, and a job's probes fill the lanes."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.config import current_config
from gpugnok.fallback.arima import filters, regression
from gpugnok.fallback.arima.filters import FilterModel, Sums, line
from gpugnok.fallback.arima.regression import LANES, Regression, cell, put
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, Whole, cpu_kernel
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.pool import share_out
from gpugnok.fallback.runtime.scratch import aligned_zeros
from gpugnok.fallback.runtime.simd import advance, pointer_to
from gpugnok.ops.arima import kalman as ops

# Updates of one element of a state that take about as long as waking a thread.
_INLINE_UPDATES = 200_000
_PIECES_A_THREAD = 4

# No prediction's variance is below the shocks' own. One that is shows a numerical breakdown.
_LEAST_VARIANCE_RATIO = 0.999
_LOG_CARRY = math.log(filters.CARRY)


@cpu_kernel.register
def _(op: ops.Likelihoods, width: int, dtype: DType) -> CpuKernel:
    def run(chunk: Chunk) -> int:
        out = chunk.accumulators.view(np.float64).reshape(-1, *op.points[:2].shape)
        _share(_likelihoods, chunk, op.jobs, op.points, op.collinear, op.rounding, out)
        return 1

    return Whole(run)


@cpu_kernel.register
def _(op: ops.FinalStates, width: int, dtype: DType) -> CpuKernel:
    initial = _read_only(np.empty(0) if op.initial is None else op.initial)

    def run(chunk: Chunk) -> int:
        out = chunk.accumulators.view(np.float64)
        _share(_final_states, chunk, op.jobs, op.points, initial, op.offsets, out)
        return 1

    return Whole(run)


def _read_only(values: Array) -> Array:
    """Numba would compile a function again for an array that can be written."""
    view = values.reshape(-1)
    view.flags.writeable = False
    return view


def _share(
    kernel: Callable[..., None], chunk: Chunk, jobs: ops.Jobs, points: Array, *own: Any
) -> None:
    """Call a kernel on runs of this chunk's jobs, of about equal cost, each with its scratch."""
    first, stop = jobs.within(chunk.first_row, chunk.count)
    if first == stop:
        return
    table, sizes, axes = jobs.table[first:stop], jobs.sizes[first:stop], points.shape[-2]
    steps = sizes * (jobs.width + table[:, ops.PULSES]) + sizes**2 // 4 * table[:, ops.FULL_FILTER]
    costs = np.cumsum(table[:, ops.LENGTH] * (steps + 8))
    threads = current_config().thread_count if costs[-1] * axes > _INLINE_UPDATES else 1
    pieces = threads * _PIECES_A_THREAD if threads > 1 else 1
    cuts = first + np.searchsorted(costs, np.arange(1, pieces) * (costs[-1] / pieces))

    # One of the two is empty, so that one compiled function serves both types.
    values = chunk.values
    rows = [_read_only(values if values.dtype == t else np.empty(0, t)) for t in ("f4", "f8")]
    given = (*rows, chunk.first_row, jobs.table, jobs.baselines, jobs.season, points)
    lines, length, cells = jobs.scratch_shape
    longest = int(table[:, ops.LENGTH].max())

    def run(runs: Iterator[tuple[int, int]]) -> None:
        counts = lines * length, cells, max(axes, len(Sums._fields))
        scratch = [aligned_zeros((count, LANES), np.float64) for count in counts]
        columns = np.empty(longest * jobs.width)
        for begin, end in runs:
            kernel(*given, begin, end, *scratch, columns, *own)

    share_out(pairwise(sorted({first, *cuts.tolist(), stop})), run, threads)


@inner
def _read(
    singles: Array, doubles: Array, row: int, length: int, baselines: Array, out: Any
) -> None:
    """The series less its regressors' part, and then each regressor, `length` apart."""
    width, from_singles, from_doubles = len(baselines), pointer_to(singles), pointer_to(doubles)
    for k in range(width):
        factor, height = baselines[k, ops.FACTOR], baselines[k, ops.HEIGHT]
        column, first = advance(out, k * length), row * width + k
        if len(singles):
            for t in range(length):
                column[t] = np.float64(from_singles[first + t * width]) * factor - height
        else:
            for t in range(length):
                column[t] = from_doubles[first + t * width] * factor - height
        slope = baselines[k, ops.SLOPE]
        for t in range(length if k else 0):
            out[t] -= slope * column[t]


@inner
def _take_line(series: Any, length: int, slope: float) -> None:
    for t in range(length):
        series[t] -= slope * t


@inner
def _difference(job: Array, season: int, slope: float, columns: Any, terms: Regression) -> None:
    """A missing row repeats the one before it. Its pulse makes any values as good as those."""
    length, pulses, count = job[ops.LENGTH], 0, 0
    for t in range(length if terms.pulses else 0):
        if np.isnan(columns[t]):
            terms.gaps[pulses], pulses = t, pulses + 1
            for k in range(terms.regressors + 1):
                columns[k * length + t] = columns[k * length + t - 1]
    for k in range(terms.regressors + 1):
        column, count = advance(columns, k * length), length
        for done in range(job[ops.SEASONAL_DIFFERENCES] + job[ops.DIFFERENCES]):
            lag = season if done < job[ops.SEASONAL_DIFFERENCES] else 1
            count -= lag
            for t in range(count):
                column[t] = column[t + lag] - column[t]
    shift = slope * (length - count)
    for t in range(count):
        columns[t] -= shift


@inner
def _spill(sums: Sums, terms: Regression, to: Any) -> None:
    """With no terms but the trend, the filters keep the Gram matrix among their own sums."""
    for at in range(len(sums)):
        put(to, at, sums[at])
    if terms.last == 1:
        put(terms.gram, 0, sums.trend)
        put(terms.gram, 1, sums.mixed)
        put(terms.gram, 2, sums.series)


@inner
def _solve(
    sums: Array, terms: Regression, lane: int, count: int, collinear: float, rounding: float
) -> tuple[float, float]:
    """One lane's variance and NLL. Each pulse takes the place of a value, and of its variance."""
    regression.eliminate(terms, lane, collinear, rounding * count)
    logs = math.log(sums[3, lane]) + sums[4, lane] * _LOG_CARRY
    for k in range(terms.pulses):
        inverse = terms.gram[cell(k, k) * LANES + lane]
        if inverse > 0:
            logs, count = logs - math.log(inverse), count - 1
    variance = terms.gram[cell(terms.last, terms.last) * LANES + lane] / count
    variance = ops.LEAST_VARIANCE if variance < ops.LEAST_VARIANCE else variance
    nll = (math.log(variance) + logs / count) / 2
    valid = sums[5, lane] > _LEAST_VARIANCE_RATIO and nll < np.inf
    return variance, nll if valid else np.inf


@inner
def _write_solution(
    terms: Regression, lane: int, variance: float, baselines: Array, is_mean: bool, out: Array
) -> None:
    regression.substitute(terms, lane)
    width = len(baselines)
    for k in range(width):
        for i in range(k, width):
            other = -baselines[i, ops.HEIGHT] if k == 0 and is_mean else 0.0
            terms.errors[(terms.pulses + i) * LANES + lane] = 1.0 if i == k else other
        out[1 + k] = terms.solved[(terms.pulses + k) * LANES + lane]
        out[1 + width + k] = variance * regression.variance_ratio(terms, lane, terms.pulses + k)


@compiled
def _likelihoods(
    singles: Array, doubles: Array, first_row: int, table: Array, baselines: Array, season: int,
    points: Array, first: int, stop: int, scratch: Array, cells: Array, point: Array, work: Array,
    collinear: float, rounding: float, out: Array,
) -> None:  # fmt: skip
    columns = pointer_to(work)
    for number in range(first, stop):
        job, own = table[number], baselines[number]
        terms = regression.regression_in(pointer_to(cells), job[ops.PULSES], len(own) - 1)
        _read(singles, doubles, job[ops.FIRST_ROW] - first_row, job[ops.LENGTH], own, columns)
        if job[ops.FULL_FILTER]:
            _take_line(columns, job[ops.LENGTH], own[0, ops.SLOPE])
        else:
            _difference(job, season, own[0, ops.SLOPE], columns, terms)
        axes = max(job[ops.AR] + job[ops.MA] + job[ops.SEASONAL_AR] + job[ops.SEASONAL_MA], 1)
        for lead in range(0, 2 * axes, LANES):
            for axis in range(axes):
                for lane in range(LANES):
                    moved = (lead + lane) // 2 == axis
                    point[axis, lane] = points[lane % 2 if moved else 2, axis, number]
            model = filters.set_up(job, season, pointer_to(point), pointer_to(scratch))
            if job[ops.FULL_FILTER]:
                filters.start_any(model, job, season)
                sums, count, _ = filters.filter_any(
                    model,
                    job,
                    columns,
                    terms,
                    model.lost,
                    np.bool_(False),
                    np.int64(filters.VALUES),
                )
            else:
                sums = filters.filter_whole(model, job, season, columns, terms)
                count = job[ops.LENGTH] - model.lost
            _spill(sums, terms, pointer_to(point))
            for probe in range(lead, min(lead + LANES, 2 * axes)):
                fields = out[:, probe % 2, probe // 2, number]
                variance, fields[0] = _solve(point, terms, probe - lead, count, collinear, rounding)
                if len(fields) > 1:
                    _write_solution(terms, probe - lead, variance, own, model.lost == 0, fields)


@inner
def _resume(model: FilterModel, stored: Any, factor: float) -> int:
    """Put a stored state in the lines, and give the count of its unknown directions: 0 or 1."""
    size, unknown, at = model.size, 0, 2 * model.size
    for i in range(size):
        unknown |= stored[size + i] != 0
        for lane in range(LANES):
            line(model, filters.STATE)[i * LANES + lane] = stored[i] * factor
            for k in range(model.lost):
                mixture = stored[size + i] / math.sqrt(1.1) if k == 0 else 0.0
                line(model, ops.LINES + k)[i * LANES + lane] = mixture
            for j in range(i, size):
                line(model, ops.LINES + model.lost + i)[j * LANES + lane] = stored[at + j - i]
        at += size - i
    return unknown


@inner
def _ljung_box(residuals: Any, length: int, lags: int, products: Any) -> float:
    """The residuals are closed up in place."""
    count, total, squares = 0, 0.0, 0.0
    for k in range(lags):
        products[k] = 0.0
    for t in range(length if lags else 0):
        value = residuals[t]
        if not np.isnan(value):
            for k in range(min(lags, count)):
                products[k] += value * residuals[count - 1 - k]
            residuals[count], count = value, count + 1
            total, squares = total + value, squares + value * value
    mean, ends, statistic = total / max(count, 1), 0.0, 0.0
    for k in range(min(lags, count - 1)):
        ends, pairs = ends + (residuals[k] + residuals[count - 1 - k]), count - 1 - k
        covariance = products[k] - mean * (2 * total - ends) + pairs * mean * mean
        correlation = covariance / (squares - total * mean)
        statistic += correlation * correlation / pairs
    return statistic * count * (count + 2)


@compiled
def _final_states(
    singles: Array, doubles: Array, first_row: int, table: Array, baselines: Array, season: int,
    points: Array, first: int, stop: int, scratch: Array, cells: Array, point: Array, work: Array,
    initial: Array, offsets: Array, out: Array,
) -> None:  # fmt: skip
    series, resumed = pointer_to(work), len(initial) > 0
    for number in range(first, stop):
        job, own = table[number], baselines[number]
        length, factor, at = job[ops.LENGTH], own[0, ops.FACTOR], offsets[0, number]
        terms = regression.regression_in(pointer_to(cells), 0, 0)
        _read(singles, doubles, job[ops.FIRST_ROW] - first_row, length, own, series)
        _take_line(series, length, own[0, ops.SLOPE])
        for axis in range(len(points)):
            for lane in range(LANES):
                point[axis, lane] = points[axis, number]
        model = filters.set_up(job, season, pointer_to(point), pointer_to(scratch))
        filters.start_any(model, job, season)
        unknown = model.lost
        if resumed:
            unknown = _resume(model, advance(pointer_to(initial), at - offsets[0, 0]), factor)
        leave = filters.STANDARDISED if job[ops.LAGS] else filters.ERRORS
        sums, count, unknown = filters.filter_any(
            model, job, series, terms, unknown, resumed, leave
        )
        for t in range(offsets[1, number + 1] - offsets[1, number]):
            out[offsets[1, number] + t] = series[t] / factor
        _spill(sums, terms, pointer_to(point))
        variance, nll = _solve(point, terms, 0, count, 0.0, 0.0)
        statistic = _ljung_box(series, length, job[ops.LAGS], pointer_to(cells))
        for field, value in enumerate((variance, nll, float(count), statistic)):
            out[field * len(table) + number] = value

        size = model.size
        entry = at + 2 * size
        for i in range(size):
            out[at + i] = line(model, filters.STATE)[i * LANES] / factor
            for k in range(model.lost if unknown else 0):  # irrational weights cannot cancel
                out[at + size + i] += math.sqrt(k + 1.1) * line(model, ops.LINES + k)[i * LANES]
            for j in range(i, size):
                out[entry] = line(model, ops.LINES + model.lost + i)[j * LANES]
                entry += 1
