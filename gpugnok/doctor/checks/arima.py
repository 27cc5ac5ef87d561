"""ARIMA's filters."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from gpugnok.algos.arima import fitting as arima
from gpugnok.algos.arima.batch import measure
from gpugnok.arrays import Array
from gpugnok.data.tables.host import HostTable
from gpugnok.doctor.parity import Verdict, difference, run_ops
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.placement import Placement
from gpugnok.ops.arima import kalman as ops
from gpugnok.ops.base import Op

_SEASON, _LENGTHS = 7, np.array([41, 53, 47, 44])
# Rows of p, q, P, Q, d, D and intercept. Their states fall in each of the kernel's size classes.
_ORDERS = np.array(
    [
        (0, 0, 0, 0, 0, 0, 1),
        (2, 1, 0, 0, 2, 0, 0),
        (0, 1, 0, 1, 1, 1, 0),
        (1, 0, 1, 1, 0, 1, 1),
        (3, 1, 2, 1, 1, 0, 1),
        (0, 3, 0, 2, 0, 2, 0),
    ]
)
# Both sides do the same operations in the same order, but each has its own logarithm.
_TOLERANCE = 1e-14


def _check(dtype: str, regressors: int, device: str) -> Iterator[Verdict]:
    values, work = every_op(dtype, regressors)
    table = HostTable(values)
    found, expected = (run_ops(work, Placement.plan(table, None, 1, on)) for on in (device, "cpu"))
    verdicts: dict[str, str | None] = {}
    for op, ours, on_cpu in zip(work, found, expected, strict=True):
        name = f"{type(op).__name__} ({dtype}, {regressors} regressors)"
        for pair in zip(ours, on_cpu, strict=True):
            verdicts[name] = verdicts.get(name) or _difference(*pair)
    yield from verdicts.items()


def _difference(found: Array, expected: Array) -> str | None:
    """A residual is NaN where its value was not counted, which must be so on both sides."""
    absent = np.isnan(expected)
    if absent.all():
        return difference(np.isnan(found), absent)
    problem = difference(found[~absent], expected[~absent], _TOLERANCE)
    return problem or difference(np.isnan(found), absent)


def every_op(dtype: str, regressors: int) -> tuple[Array, list[Op]]:
    """Each order on a whole series, on ones with many gaps and with few, and on one that lacks a
    whole season."""
    generator, ends = np.random.default_rng(0), np.cumsum(_LENGTHS)
    table = generator.normal(size=(ends[-1], 1 + regressors)).astype(dtype)
    table[:, 0] = np.cumsum(table[:, 0])
    _, gappy, unseen, nearly_whole = np.split(table, ends[:-1])
    gappy[[0, 3, 9, 20, 21, 30, -1]] = unseen[2::_SEASON] = nearly_whole[[2, 25]] = np.nan
    owners = np.repeat(np.arange(len(ends)), len(_ORDERS))
    models = arima.Candidates.untried(owners, np.tile(_ORDERS, (len(ends), 1)))
    used = np.ones((len(ends), regressors), bool)
    used[1, :1] = False
    points = generator.uniform(-0.8, 0.8, (3, *models.angles.shape))

    with Partitions(Placement.plan(HostTable(table), None, 1, "cpu")) as rows:
        slopes = generator.normal(size=used.shape) * used
        batch = measure(table, _LENGTHS)
        problem = arima.ArimaProblem(rows, batch, _SEASON, 0, 0, models, used, slopes)
        jobs = arima.jobs_for(problem, models)
        diagnosed, resumed = (jobs.take(np.arange(len(jobs))) for _ in range(2))
        for own in (diagnosed, resumed):
            own.table[:, ops.FULL_FILTER], own.table[:, ops.PULSES] = True, 0
        diagnosed.table[:, ops.LAGS] = 9
        resumed.table[:, ops.LENGTH] //= 2
        final = ops.FinalStates(diagnosed, points[2])
        states = rows.reduce(final).fetch().states
    return table, [
        ops.Likelihoods(jobs, points, with_solution=True),
        final,
        ops.FinalStates(resumed, points[2], initial=states, with_residuals=True),
    ]


CHECKS = [partial(_check, "float64", 0), partial(_check, "float32", 2)]
