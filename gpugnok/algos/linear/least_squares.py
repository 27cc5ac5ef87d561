"""Least squares and ridge regression, from moments.

A summary's first `features` columns are the features, and the rest are targets.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from gpugnok.algos.linear import moments
from gpugnok.algos.linear.few_rows import FewRows, singular
from gpugnok.algos.linear.moments import Spectrum, Summary, column_lengths
from gpugnok.arrays import Array
from gpugnok.data.statistics import Statistics
from gpugnok.engine.partitions import Partitions

# The normal equations lose about as many digits as their inverse is large. Three are tolerated.
_MOST_AMPLIFICATION = 1e3

# The standard errors of a ridge regression lose twice as many.
_MOST_FOR_ERRORS = 1e6

_MOST_REFINEMENTS = 3


@dataclass(frozen=True)
class LeastSquaresProblem:
    features: int
    alpha: float
    intercept: bool
    #: Whether a ridge regression needs standard errors. Without a penalty they come free.
    errors: bool = True
    #: The features' values at which the intercept's standard error is wanted.
    origin: Array | float = 0.0


class Solution(NamedTuple):
    """Arrays have a row for each target, behind any axes of a stack of problems."""

    coefficients: Array
    intercepts: Array
    coefficient_errors: Array
    intercept_errors: Array
    #: The weighted sum of squared residuals.
    residual: Array
    rank: int


def least_squares(
    problem: LeastSquaresProblem,
    summary: Summary | FewRows,
    source: tuple[Partitions, Statistics] | None,
) -> Solution:
    """Further passes over `source`, if there is one, are spent only where they are needed."""
    if isinstance(summary, FewRows):
        return _of_few_rows(problem, summary)
    sums = map(np.asarray, (summary.rows, summary.weight, summary.mean, summary.products))
    solution, reliable = normal_equations(problem, *sums, epsilon=summary.sum_epsilon)
    if reliable:
        return solution
    if source and summary.sum_epsilon > moments.EPSILON:
        return least_squares(problem, moments.summarise(*source, moments.DOUBLE), source)
    return _orthogonal(problem, summary, source)


def is_well_conditioned(gram: Array, alpha: float) -> bool:
    """Whether a solve with this matrix, and `alpha` on its diagonal, loses at most three digits."""
    return not gram.size or bool(_scaled_inverse(gram, alpha)[2] <= _MOST_AMPLIFICATION)


@np.errstate(all="ignore")
def _scaled_inverse(gram: Array, alpha: float) -> tuple[Array, Array, Array]:
    """The inverse of gram + alpha·I, the columns' lengths, and its norm if those were all one."""
    lengths = column_lengths(_diagonal(gram) + alpha)
    scaling = lengths[..., :, None] * lengths[..., None, :]
    inverse = _inverse((gram + alpha * np.eye(gram.shape[-1]) if alpha else gram) / scaling)
    amplification = np.abs(inverse).sum(axis=-1).max(axis=-1)
    inverse /= scaling
    return inverse, lengths, amplification


def _keeps_residual(residual: Array, cancelled: Array, epsilon: float) -> Array:
    """A residual is a difference of terms as large as `cancelled`, so a tiny one has few digits."""
    return np.asarray((30 * residual >= math.sqrt(epsilon) * cancelled).all(axis=-1))


def normal_equations(
    problem: LeastSquaresProblem,
    rows: Array,
    weight: Array,
    mean: Array,
    gram: Array,
    *,
    epsilon: float,
) -> tuple[Solution, Array]:
    """Solve a problem, or a stack of them, and say of each whether its answer can be trusted."""
    p = problem.features
    sums = second_moments(problem.intercept, weight, mean, gram)
    xx, yx, yy = sums[..., :p, :p], sums[..., p:, :p], _diagonal(sums)[..., p:]
    inverse, lengths, amplification = _scaled_inverse(xx, problem.alpha)
    limit = _MOST_AMPLIFICATION
    if problem.alpha:  # no rank is at stake, and one-hot columns amplify by about rows / alpha
        limit = max(limit, moments.HALF_THE_DIGITS / epsilon)
        limit = min(limit, _MOST_FOR_ERRORS) if problem.errors else limit
    with np.errstate(all="ignore"):  # what goes wrong is not trusted
        coefficients = yx @ inverse
        if problem.alpha:  # multiplying by a large inverse is not backward stable by itself
            coefficients += (yx - coefficients @ xx - problem.alpha * coefficients) @ inverse
        residual = yy - ((2 * yx - coefficients @ xx) * coefficients).sum(axis=-1)
        cancelled = yy + np.square(coefficients * lengths[..., None, :]).sum(axis=-1)
        reliable = amplification <= limit
        if problem.errors or not problem.alpha:
            reliable &= _keeps_residual(residual, cancelled, epsilon)

        x_mean, y_mean = mean[..., None, :p], mean[..., p:]
        intercepts = y_mean - (coefficients * x_mean).sum(axis=-1)
        fitted, spread = np.asarray(p), inverse
        if problem.alpha and problem.errors:
            hat = inverse @ xx
            fitted, spread = _diagonal(hat).sum(axis=-1), hat @ inverse
        away = x_mean - problem.origin
        at_mean = (away @ spread * away).sum(axis=(-2, -1))
        errors = _errors(problem, rows - fitted, weight, residual, _diagonal(spread), at_mean)
    intercepts = intercepts if problem.intercept else np.zeros_like(intercepts)
    return Solution(coefficients, intercepts, *errors, residual, p), reliable


def second_moments(centred: bool, weight: Array | float, mean: Array, gram: Array) -> Array:
    if centred:
        return gram
    return gram + np.asarray(weight)[..., None, None] * mean[..., :, None] * mean[..., None, :]


def _diagonal(matrices: Array) -> Array:
    return matrices.diagonal(0, -2, -1)


def _inverse(matrices: Array) -> Array:
    """NaN for a singular matrix, which would otherwise fail its whole stack."""
    if matrices.ndim == 2:  # Cholesky's method takes a third of the work, but no stacks
        factor, failed = lapack.dpotrf(matrices)
        if failed:
            return np.full_like(matrices, np.nan)
        upper, _ = lapack.dpotri(factor, overwrite_c=True)
        inverse = upper + upper.T  # `dpotrf` left zeros below the diagonal
        inverse.flat[:: len(inverse) + 1] = upper.diagonal()
        return inverse
    try:
        return np.linalg.inv(matrices)
    except np.linalg.LinAlgError:
        singular = (np.linalg.slogdet(matrices).sign == 0)[..., None, None]
        stand_ins = np.where(singular, np.eye(matrices.shape[-1]), matrices)
        return np.where(singular, np.nan, np.linalg.inv(stand_ins))


def _errors(
    problem: LeastSquaresProblem,
    spare: Array | float,
    weight: Array | float,
    residual: Array,
    spread: Array,
    at_mean: Array,
) -> tuple[Array, Array]:
    """Standard errors. `spare` is the rows less the degrees of freedom that the fit used."""
    freedom = np.asarray(spare - problem.intercept)[..., None]
    variance = np.maximum(residual, 0) / np.where(freedom > 1e-6, freedom, np.nan)
    of_intercept = np.sqrt(variance * np.asarray(1 / weight + at_mean)[..., None])
    of_coefficients = np.sqrt(variance[..., None] * spread[..., None, :])
    return of_coefficients, of_intercept if problem.intercept else np.zeros_like(of_intercept)


def _variances(factor: Array, x_mean: Array) -> tuple[Array, Array]:
    """Of the coefficients and of the fit at the mean, given a factor of their covariance."""
    return np.square(factor).sum(axis=1), np.square(x_mean @ factor).sum()


def _of_few_rows(problem: LeastSquaresProblem, few: FewRows) -> Solution:
    p, x_mean = problem.features, few.mean[: problem.features]
    whole = few.weighted(centred=False)
    x, y = np.hsplit(few.deviations if problem.intercept else whole, [p])
    left, values, right = singular(x, few.rows - problem.intercept)
    values = values[: len(right)]
    # As in `_solve`; but here the rounding of all the columns falls on only a few directions.
    grain = few.row_epsilon * np.linalg.norm(whole[:, :p], axis=0) * x.any(axis=0)
    rounding = np.sqrt(np.square(right) @ np.square(grain) * p / few.rows)
    kept = values > np.maximum(rounding, p * np.finfo(np.float64).eps * values[:1])
    gains = 1 / (values[kept] + problem.alpha / values[kept])
    spread = right[kept].T * gains
    coefficients = spread @ (left[:, kept].T @ y)
    residual = np.square(y - x @ coefficients).sum(axis=0)
    spare = few.rows - gains @ values[kept]
    variances = _variances(spread, x_mean - problem.origin)
    errors = _errors(problem, spare, few.weight, residual, *variances)
    intercepts = few.mean[p:] - x_mean @ coefficients if problem.intercept else 0 * residual
    rank = p if problem.alpha else int(kept.sum())
    return Solution(coefficients.T, intercepts, *errors, residual, rank)


class _Step(NamedTuple):
    #: To add to the coefficients; a column for each target.
    change: Array
    residual: Array
    #: F, where the coefficients' covariance is the residual variance times F·Fᵀ.
    spread: Array
    fitted: float
    rank: int


def _orthogonal(
    problem: LeastSquaresProblem, summary: Summary, source: tuple[Partitions, Statistics] | None
) -> Solution:
    """Solve through a factor of the features. Each pass measures that factor and the residuals."""
    p, targets = problem.features, len(summary.mean) - problem.features
    sums = second_moments(problem.intercept, summary.weight, summary.mean, summary.products)
    spectrum = Spectrum.of(sums[:p, :p], summary.sum_epsilon)
    squares, x_mean = np.diag(sums), summary.mean[:p]
    lengths = column_lengths(squares[:p] + problem.alpha)
    # What rounding the rows to their own type does to each column, against the column's length.
    sizes = np.hypot(
        np.sqrt(np.abs(np.diag(summary.products)[:p])), math.sqrt(summary.weight) * x_mean
    )
    grain = np.where(squares[:p] > 0, summary.row_epsilon * sizes / lengths, 0)

    def solve(factor: tuple[Array, Array], sums: Array, start: Array) -> _Step:
        projected, residual = factor[1] @ sums[:p, p:], np.diag(sums)[p:]
        return _solve(problem.alpha, factor[0], projected, residual, start, lengths, grain)

    step = solve(spectrum.factor(), sums, np.zeros((p, targets)))
    coefficients = step.change
    intercepts = summary.mean[p:] - x_mean @ coefficients

    def cancelled() -> Array:
        return squares[p:] + np.square(coefficients * lengths[:, None]).sum(axis=0)

    settled = source is None or (
        _keeps_residual(step.residual, cancelled(), summary.sum_epsilon)
        and moments.is_resolved(summary, sums[:p, :p], spectrum, source[1])
    )
    for _ in range(0 if settled else _MOST_REFINEMENTS):
        assert source is not None
        back, whiten = spectrum.whitening()
        mapping = np.block([[whiten, np.zeros((p, targets))], [-coefficients.T, np.eye(targets)]])
        doubt = np.maximum(step.residual, 0) + 8 * (p + 1) * summary.sum_epsilon * cancelled()
        found = moments.remeasure(*source, mapping, np.append(np.ones(p), column_lengths(doubt)))
        outputs = zip(mapping, *found.mean, strict=True)
        mean = np.array([_exact_dot(line, found.shift, *parts) for line, *parts in outputs])
        sums = second_moments(problem.intercept, summary.weight, mean, found.gram)
        step = solve(moments.refined_factor(sums[:p, :p], back), sums, coefficients)
        coefficients, intercepts = coefficients + step.change, mean[p:] - x_mean @ step.change
        # A step is right to several digits of its own size, so a small one leaves nothing to mend.
        moved, size = (
            np.linalg.norm(c * lengths[:, None], axis=0) for c in (step.change, coefficients)
        )
        if np.all(moved <= 1e-3 * size):
            break

    coefficients[squares[:p] <= 0] = 0
    variances = _variances(step.spread, x_mean - problem.origin)
    errors = _errors(problem, summary.rows - step.fitted, summary.weight, step.residual, *variances)
    intercepts = intercepts if problem.intercept else np.zeros(targets)
    return Solution(coefficients.T, intercepts, *errors, np.maximum(step.residual, 0), step.rank)


def _solve(
    alpha: float, factor: Array, projected: Array, residual: Array, start: Array, lengths: Array,
    grain: Array,
) -> _Step:  # fmt: skip
    """Minimise |factor·change − projected|² + alpha·|end|² with least end = start + change."""
    p, system, wanted = len(lengths), factor, projected
    if alpha:
        system = np.vstack([factor, math.sqrt(alpha) * np.eye(p)])
        wanted = np.vstack([projected, -math.sqrt(alpha) * start])
    left, values, right = np.linalg.svd(system / lengths, full_matrices=False)
    # A direction is lost if the rows' own rounding could account for all that varies along it.
    rounding = np.minimum(2 * np.linalg.norm(right * grain, axis=1), 1e-3)
    limits = np.maximum(rounding, 4 * p * np.finfo(np.float64).eps * values[0])
    kept = values > limits
    solver = (right[kept].T / values[kept] / lengths[:, None]) @ left[:, kept].T
    change, spread = solver @ wanted, solver[:, :p]

    if not kept.all():
        lost = right[~kept].T
        # Noise in a lost direction must not pull in a column that has no part in it, as it would
        # if that column's units were tiny.
        lost[np.linalg.norm(lost, axis=1) < min(max(100 * limits[~kept].max(), 1e-8), 1e-3)] = 0
        basis, _ = np.linalg.qr(lost / lengths[:, None])
        change = change - basis @ (basis.T @ (start + change))
        spread = spread - basis @ (basis.T @ spread)
    unexplained = np.square(projected - factor @ change).sum(axis=0)
    residual = residual - np.square(projected).sum(axis=0) + unexplained
    return _Step(change, residual, spread, np.square(left[:p, kept]).sum(), int(kept.sum()))


def _exact_dot(line: Array, point: Array, *more: float) -> float:
    """line·point + Σ more, rounded once: an intercept is often a small gap between big terms."""
    terms = [a * b for a in _halves(line) for b in _halves(point)]
    return math.fsum([*np.concatenate(terms).tolist(), *more])


def _halves(values: Array) -> tuple[Array, Array]:
    """Two parts of 26 bits, whose products with another such part are exact."""
    fraction, exponent = np.frexp(values)
    high = np.ldexp(np.rint(np.ldexp(fraction, 26)), exponent - 26)
    return high, values - high
