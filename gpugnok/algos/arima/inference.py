"""The regression's coefficients at a fitted point, and the standard errors of all coefficients.

The covariance is the inverse of the observed information. The filters concentrate the regression
out, so it is put together from the Hessian of the concentrated likelihood, the regression's own
variances, and how its solution moves with the ARMA coefficients.
"""

from typing import NamedTuple

import numpy as np

from gpugnok.algos.arima import fitting as arima
from gpugnok.algos.arima.batched_bfgs import total
from gpugnok.arrays import Array
from gpugnok.ops.arima import kalman as ops

# The step in a reflection coefficient. Rounding and truncation each cost about 1e-5 of a curvature.
_STEP = 3e-5


class Solution(NamedTuple):
    """In scaled units, with the models along the last axis."""

    #: What to add to the baselines, as in `ops.Probes`.
    solved: Array
    #: The standard errors of the intercept and the regressors, and those of the ARMA terms.
    regression_errors: Array
    arma_errors: Array


def solve(problem: arima.ArimaProblem, jobs: ops.Jobs, models: arima.Candidates) -> Solution:
    """It takes one pass, and one more for each ARMA term."""
    point, terms = arima.reflections(models.angles), arima.count_terms(models.orders)
    own = np.arange(len(point))[:, None] < terms
    steps = _steps(models.orders, point) * own
    gradient, solved, moves, variances = _centre(problem, jobs, point, steps)

    # An axis that a model lacks gets a unit of information, and nothing moves with it.
    information = np.repeat(np.eye(len(point))[:, :, None], len(jobs), axis=2)
    counts = arima.counts_of(problem, models.owners, models.orders)
    for axis in range(terms.max()):
        some = np.flatnonzero(own[axis])
        moved = point[:, some]
        moved[axis] += steps[axis, some]
        found = _probe(problem, jobs.take(some), moved, steps[:, some], False)
        with np.errstate(invalid="ignore"):
            change = _derivatives(found.nll, steps[:, some]) - gradient[:, some]
        information[axis][:, some] = change * (counts[some] / steps[axis, some])

    with np.errstate(all="ignore"):
        covariance, peaked = _inverse((information + information.swapaxes(0, 1)) / 2)
        # On a ridge the ARMA terms have no errors, and the regression's take them as known.
        variances += np.where(peaked, _propagated(moves, covariance), 0)
        arma = _propagated(_arma_derivatives(models.orders, point), covariance)
        return Solution(solved, np.sqrt(variances), np.sqrt(np.where(peaked & own, arma, np.nan)))


def _centre(
    problem: arima.ArimaProblem, jobs: ops.Jobs, point: Array, steps: Array
) -> tuple[Array, Array, Array, Array]:
    """The gradient; and the regression's solution, its derivatives and its variances."""
    found = _probe(problem, jobs, point, steps, True)
    moves = _derivatives(found.solved, steps)
    undifferenced = ops.rows_lost(jobs.table, jobs.season) == 0
    for k in range(1, jobs.width):  # the intercept is the mean where the regressors are zero
        moves[0] -= moves[k] * (jobs.baselines[:, k, ops.HEIGHT] * undifferenced)
    solved, variances = ((both[:, 0, 0] + both[:, 1, 0]) / 2 for both in found[1:])
    return _derivatives(found.nll, steps), solved, moves, variances


def _steps(orders: Array, point: Array) -> Array:
    """An AR coefficient's step shrinks near 1, which it must not pass. An MA coefficient may."""
    ends = np.cumsum(orders[:, : ops.DIFFERENCES], axis=1).T
    kinds = (np.arange(len(point))[:, None, None] >= ends).sum(axis=1)
    is_ar = (kinds == ops.AR) | (kinds == ops.SEASONAL_AR)
    return _STEP * np.where(is_ar, np.sqrt(1 - point * point), 1)


def _probe(
    problem: arima.ArimaProblem, jobs: ops.Jobs, point: Array, steps: Array, with_solution: bool
) -> ops.Probes:
    points = np.ascontiguousarray(np.stack([point - steps, point + steps, point]))
    return problem.rows.reduce(ops.Likelihoods(jobs, points, with_solution)).fetch()


def _derivatives(probes: Array, steps: Array) -> Array:
    with np.errstate(invalid="ignore"):
        change = probes[..., 1, :, :] - probes[..., 0, :, :]
    return change / (2 * np.where(steps > 0, steps, 1))


def _arma_derivatives(orders: Array, point: Array) -> Array:
    """Of each term along each axis: (terms, axes, models). A term is linear in each reflection
    coefficient, so a difference is exact."""

    def terms_at(at: Array) -> Array:
        terms, first = np.zeros_like(at), np.zeros(len(orders), int)
        for degrees, factor in zip(orders.T, arima.polynomials(orders, at), strict=False):
            lags, models = np.nonzero(np.arange(len(factor))[:, None] < degrees)
            terms[first[models] + lags, models] = factor[lags, models]
            first = first + degrees
        return terms

    here = terms_at(point)
    return np.stack([terms_at(point + unit[:, None]) - here for unit in np.eye(len(point))], axis=1)


def _inverse(matrices: Array) -> tuple[Array, Array]:
    """By Gauss–Jordan elimination in place, and whether each was positive definite."""
    positive = np.ones(matrices.shape[2], bool)
    for k in range(len(matrices)):
        pivot, column = matrices[k, k].copy(), matrices[:, k].copy()
        positive &= (pivot > 0) & np.isfinite(pivot)
        matrices[:, k], matrices[k, k], column[k] = 0, 1, 0
        matrices[k] /= pivot
        matrices -= column[:, None] * matrices[k]
    return matrices, positive


def _propagated(derivatives: Array, covariance: Array) -> Array:
    """The variance of each quantity, by the delta method."""
    return np.array([total(total(covariance * row[:, None]) * row) for row in derivatives])
