"""Which regressors each series can use, and least-squares slopes for the filters to start from."""

from dataclasses import replace

import numpy as np

from gpugnok.algos.arima import fitting as arima
from gpugnok.arrays import Array
from gpugnok.ops.arima import kalman as ops

# A regressor is collinear if the others leave less than this share of its sum of squares. The
# filters' own limit is far lower, so that one which is kept here stays at every point of a fit.
_COLLINEAR = 1e-9
# Or if what they leave is within so many roundings of its largest value.
_ROUNDINGS = 4


def screen(problem: arima.ArimaProblem, owners: Array, orders: Array) -> arima.ArimaProblem:
    """Regress each series by least squares, under the differencing and intercept of its orders.

    Of collinear regressors the later is dropped. Differencing can make them so, as a seasonal
    difference does with indicators of the season.
    """
    batch = problem.batch
    if not batch.n_regressors:
        return problem
    used, slopes = np.zeros_like(problem.used), np.zeros_like(problem.slopes)
    used[owners] = True
    white_noise = orders.copy()
    white_noise[:, : ops.DIFFERENCES] = 0
    models = arima.Candidates.untried(owners, white_noise)
    jobs = arima.jobs_for(replace(problem, used=used, slopes=slopes), models)
    rounding = (_ROUNDINGS * float(np.finfo(batch.table.dtype).eps)) ** 2
    op = ops.Likelihoods(jobs, np.zeros((3, 1, len(jobs))), True, _COLLINEAR, rounding)
    found = problem.rows.reduce(op).fetch()
    used[owners] = found.variances[1:, 0, 0].T > 0
    slopes[owners] = np.where(used[owners], found.solved[1:, 0, 0].T, 0)
    return replace(problem, used=used, slopes=slopes)
