"""CPU kernels for ARIMA. Threads share out the jobs, and a job's probes fill the lanes."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.config import current_config
from gpugnok.fallback.arima import filters
from gpugnok.fallback.arima.filters import LANES, Sums, line, put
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
    jobs = op.jobs

    def run(chunk: Chunk) -> int:
        given = chunk.values.reshape(-1), jobs.table, jobs.baselines, jobs.season, op.points
        nlls, longest = op.decode(chunk.accumulators), int(jobs.table[:, ops.LENGTH].max())

        def work(first: int, stop: int, scratch: Array, point: Array) -> None:
            _likelihoods(*given, first, stop, scratch, point, np.empty(longest), nlls)

        _share(jobs, jobs.table[:, ops.HAS_GAPS], op.points.shape[1], work)
        return 1

    return Whole(run)


@cpu_kernel.register
def _(op: ops.FinalStates, width: int, dtype: DType) -> CpuKernel:
    jobs = op.jobs

    def run(chunk: Chunk) -> int:
        given = chunk.values.reshape(-1), jobs.table, jobs.baselines, jobs.season, op.points
        results = op.offsets, chunk.accumulators.view(np.float64)
        _share(jobs, True, len(op.points), lambda *piece: _final_states(*given, *piece, *results))
        return 1

    return Whole(run)


def _share(
    jobs: ops.Jobs,
    with_covariance: Array | bool,
    axes: int,
    work: Callable[[int, int, Array, Array], None],
) -> None:
    """Call `work` on runs of jobs of about equal cost, with scratch for a model and a point."""
    sizes, shape = jobs.sizes, (*jobs.scratch_shape(with_covariance), LANES)
    costs = np.cumsum(jobs.table[:, ops.LENGTH] * (sizes + 8 + sizes**2 // 4 * with_covariance))
    threads = current_config().thread_count if costs[-1] * axes > _INLINE_UPDATES else 1
    pieces = threads * _PIECES_A_THREAD if threads > 1 else 1
    cuts = np.searchsorted(costs, np.arange(1, pieces) * (costs[-1] / pieces)).tolist()

    def run(runs: Iterator[tuple[int, int]]) -> None:
        scratch, point = (aligned_zeros(s, np.float64) for s in (shape, (max(axes, 6), LANES)))
        for first, stop in runs:
            work(first, stop, scratch, point)

    share_out(pairwise(sorted({0, *cuts, len(jobs)})), run, threads)


@inner
def _spill(sums: Sums, to: Any) -> None:
    for at in range(len(sums)):
        put(to, at, sums[at])


@inner
def _solve(sums: Array, lane: int, count: int) -> tuple[float, float, float]:
    """One lane's variance, NLL and trend."""
    series, mixed, squares = sums[0, lane], sums[1, lane], sums[2, lane]
    trend = mixed / squares if squares > 0 else 0.0
    variance = (series - trend * mixed) / count
    variance = ops.LEAST_VARIANCE if variance < ops.LEAST_VARIANCE else variance
    logs = math.log(sums[3, lane]) + sums[4, lane] * _LOG_CARRY
    nll = (math.log(variance) + logs / count) / 2
    valid = sums[5, lane] > _LEAST_VARIANCE_RATIO and nll < np.inf
    return variance, nll if valid else np.inf, trend


@inner
def _difference(job: Array, season: int, series: Any, height: float, slope: float, out: Any) -> int:
    count = job[ops.LENGTH]
    for t in range(count):
        out[t] = series[t]
    for k in range(job[ops.SEASONAL_DIFFERENCES] + job[ops.DIFFERENCES]):
        lag = season if k < job[ops.SEASONAL_DIFFERENCES] else 1
        count -= lag
        for t in range(count):
            out[t] = out[t + lag] - out[t]
    lost = job[ops.LENGTH] - count
    shift = slope * lost if lost else height
    for t in range(count):
        out[t] -= shift
    return count


@compiled
def _likelihoods(
    values: Array, table: Array, baselines: Array, season: int, points: Array, first: int,
    stop: int, scratch: Array, point: Array, work: Array, nlls: Array,
) -> None:  # fmt: skip
    for number in range(first, stop):
        job, height, slope, count = table[number], baselines[number, 0], baselines[number, 1], 0
        series, differenced = advance(pointer_to(values), job[ops.FIRST_ROW]), pointer_to(work)
        if not job[ops.HAS_GAPS]:
            count = _difference(job, season, series, height, slope, differenced)
        axes = max(job[ops.AR] + job[ops.MA] + job[ops.SEASONAL_AR] + job[ops.SEASONAL_MA], 1)
        for lead in range(0, 2 * axes, LANES):
            for axis in range(axes):
                for lane in range(LANES):
                    moved = (lead + lane) // 2 == axis
                    point[axis, lane] = points[lane % 2 if moved else 2, axis, number]
            model = filters.set_up(job, season, pointer_to(point), pointer_to(scratch))
            if job[ops.HAS_GAPS]:
                sums, count, _ = filters.filter_any(model, job, season, series, height, slope)
            else:
                sums = filters.filter_whole(model, differenced, count, job[ops.INTERCEPT] != 0)
            _spill(sums, pointer_to(point))
            for probe in range(lead, min(lead + LANES, 2 * axes)):
                nlls[probe % 2, probe // 2, number] = _solve(point, probe - lead, count)[1]


@compiled
def _final_states(
    values: Array, table: Array, baselines: Array, season: int, points: Array, first: int,
    stop: int, scratch: Array, point: Array, offsets: Array, out: Array,
) -> None:  # fmt: skip
    for number in range(first, stop):
        job, height, slope = table[number], baselines[number, 0], baselines[number, 1]
        for axis in range(len(points)):
            for lane in range(LANES):
                point[axis, lane] = points[axis, number]
        model = filters.set_up(job, season, pointer_to(point), pointer_to(scratch))
        series = advance(pointer_to(values), job[ops.FIRST_ROW])
        sums, count, unknown = filters.filter_any(model, job, season, series, height, slope)
        _spill(sums, pointer_to(point))
        variance, nll, trend = _solve(point, 0, count)
        for at, value in enumerate((variance, nll, float(count), trend)):
            out[at * len(table) + number] = value

        at, size = offsets[number], model.size
        cell = at + 2 * size
        for i in range(size):
            state, unit = line(model, filters.STATE), line(model, filters.TREND)
            out[at + i] = state[i * LANES] - trend * unit[i * LANES]
            for k in range(model.lost if unknown else 0):
                out[at + size + i] += math.sqrt(k + 1.1) * line(model, ops.LINES + k)[i * LANES]
            for j in range(i, size):
                out[cell] = line(model, ops.LINES + model.lost + i)[j * LANES]
                cell += 1
