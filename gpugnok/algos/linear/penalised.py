"""Least squares under an L1 penalty or with positive coefficients, from moments."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from gpugnok.algos.linear import elastic_net, least_squares, moments
from gpugnok.algos.linear.few_rows import FewRows
from gpugnok.algos.linear.moments import Summary
from gpugnok.arrays import Array
from gpugnok.data.statistics import Statistics
from gpugnok.engine.partitions import Partitions

# Sums in float32 that need more iterations than this are too coarse for the problem.
_COARSE_ITERATIONS = 20

# A duality gap below this share of the objective is its own rounding, and is given as zero.
_GAP_ROUNDING = 1e-13


@dataclass(frozen=True)
class PenalisedProblem:
    """Minimise Σ w·(y − x·b)² / 2 + l1·Σ|b| + l2·Σ b² / 2."""

    features: int
    l1: float
    #: One for each target.
    l2: Array
    intercept: bool
    positive: bool
    max_iter: int


class PenalisedSolution(NamedTuple):
    """Arrays have a row for each target."""

    coefficients: Array
    intercepts: Array
    #: The weighted sum of squared residuals.
    residual: Array
    duality_gaps: Array
    iterations: Array
    converged: bool


def penalised_least_squares(
    problem: PenalisedProblem,
    summary: Summary | FewRows,
    source: tuple[Partitions, Statistics] | None,
    start: Array | None,
) -> PenalisedSolution:
    """Rows summed in float32 are summed again in float64 if the chosen columns need that."""
    if isinstance(summary, Summary) and source and summary.sum_epsilon > moments.EPSILON:
        found = _solve(problem, summary, start, min(problem.max_iter, _COARSE_ITERATIONS))
        sums = least_squares.second_moments(problem.intercept, *_parts(summary))
        supports = map(np.flatnonzero, found.coefficients)
        if found.converged and all(
            least_squares.is_well_conditioned(sums[np.ix_(at, at)], l2)
            for at, l2 in zip(supports, problem.l2, strict=True)
        ):
            return found
        summary = moments.summarise(*source, moments.DOUBLE)
    return _solve(problem, summary, start, problem.max_iter)


def _parts(summary: Summary) -> tuple[float, Array, Array]:
    return summary.weight, summary.mean, summary.products


def _solve(
    problem: PenalisedProblem, summary: Summary | FewRows, start: Array | None, max_iter: int
) -> PenalisedSolution:
    p = problem.features
    if isinstance(summary, FewRows):
        x, y = np.hsplit(summary.weighted(problem.intercept), [p])
        minimise, wanted = partial(elastic_net.minimise_residual, x), y.T
    else:
        sums = least_squares.second_moments(problem.intercept, *_parts(summary))
        minimise, wanted = partial(elastic_net.minimise_quadratic, sums[:p, :p]), sums[p:, :p]
    starts = [None] * len(wanted) if start is None else list(start)
    minima = [
        minimise(one, problem.l1, l2, positive=problem.positive, start=first, max_iter=max_iter)
        for one, l2, first in zip(wanted, problem.l2, starts, strict=True)
    ]
    b, iterations, converged = map(np.array, zip(*minima, strict=True))

    if isinstance(summary, FewRows):
        residuals = wanted - b @ x.T
        pull, residual = residuals @ x, np.square(residuals).sum(axis=1)
    else:
        pull = wanted - b @ sums[:p, :p]
        residual = np.maximum(np.diag(sums)[p:] - ((wanted + pull) * b).sum(axis=1), 0)
    intercepts = summary.mean[p:] - b @ summary.mean[:p] if problem.intercept else 0 * residual
    gaps = [
        _duality_gap(problem, *each) for each in zip(problem.l2, b, pull, residual, strict=True)
    ]
    return PenalisedSolution(b, intercepts, residual, np.array(gaps), iterations, all(converged))


def _duality_gap(
    problem: PenalisedProblem, l2: float, b: Array, pull: Array, residual: float
) -> float:
    """A bound on how far the objective is above its minimum. The dual point is the residual."""
    sizes, penalty = pull if problem.positive else np.abs(pull), problem.l1 * np.abs(b).sum()
    if l2:
        conjugate = np.square(np.maximum(sizes - problem.l1, 0)).sum() / l2
        gap = penalty + (l2 * b @ b + conjugate) / 2 - pull @ b
    else:
        # The residual must shrink until no pull exceeds the L1 penalty.
        share = problem.l1 / max(sizes.max(), problem.l1) if problem.l1 else 1.0
        gap = (1 - share) ** 2 * residual / 2 + penalty - share * pull @ b
    return float(gap) if gap > _GAP_ROUNDING * (residual + penalty) else 0.0
