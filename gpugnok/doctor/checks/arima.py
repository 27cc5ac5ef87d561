"""ARIMA's filters."""

from collections.abc import Iterator

import numpy as np

from gpugnok.algos.arima import fitting as arima
from gpugnok.arrays import Array
from gpugnok.data.series import as_series
from gpugnok.data.tables.host import HostTable
from gpugnok.doctor.parity import Verdict, difference, run_ops
from gpugnok.engine.placement import Placement
from gpugnok.ops.arima import kalman as ops
from gpugnok.ops.base import Op

_SEASON, _LENGTHS = 7, (41, 53, 47)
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


def _check(device: str) -> Iterator[Verdict]:
    values, work = every_op()
    table = HostTable(values[:, None])
    found, expected = (run_ops(work, Placement.plan(table, None, 1, on)) for on in (device, "cpu"))
    for op, ours, cpu_kernels in zip(work, found, expected, strict=True):
        problems = (difference(*pair, _TOLERANCE) for pair in zip(ours, cpu_kernels, strict=True))
        yield type(op).__name__, next(filter(None, problems), None)


def every_op() -> tuple[Array, list[Op]]:
    """Each order on a whole series, on one with gaps, and on one that lacks a whole season."""
    generator = np.random.default_rng(0)
    walks = [np.cumsum(generator.normal(size=length)) for length in _LENGTHS]
    walks[1][[0, 3, 20, 21, -1]] = walks[2][2::_SEASON] = np.nan
    series, _ = as_series(np.concatenate(walks), np.repeat(np.arange(len(walks)), _LENGTHS))
    owners = np.repeat(np.arange(len(walks)), len(_ORDERS))
    models = arima.Candidates.untried(owners, np.tile(_ORDERS, (len(walks), 1)))
    jobs = arima.jobs_for(series, _SEASON, models, to_end=True)
    points = generator.uniform(-0.8, 0.8, (3, *models.angles.shape))
    return series.values, [ops.Likelihoods(jobs, points), ops.FinalStates(jobs, points[2])]


CHECKS = [_check]
