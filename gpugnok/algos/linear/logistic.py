"""Logistic regression, binary and multinomial, with scikit-learn's objective.

The unknowns are one row of slopes, and a score at the origin, for each of K − 1 orthonormal
contrasts of the K classes. Adding the same to every class's score changes nothing, so the optimum
has scores that sum to zero, and contrasts leave no flat direction for the optimiser to drift in.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from gpugnok.algos.linear import moments, normal_logit
from gpugnok.algos.linear.quasi_newton import Point, Preconditioner, minimise
from gpugnok.arrays import Array, all_finite
from gpugnok.data.statistics import Statistics
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History
from gpugnok.fixedpoint import AccumulatorOverflow, Scale
from gpugnok.ops.common.scores import Coefficients
from gpugnok.ops.linear.gram import Pair
from gpugnok.ops.linear.logistic import LossAndGradient, shares_row_buffer

# Past this many unknowns a matrix costs more to hold and factor than it saves.
_LARGEST_MATRIX = 2500

# A first preconditioner may cost this many passes; wider tables start from their variances alone.
_FIRST_BUDGET = 8

# Most well-conditioned problems end within this many iterations, and need no Hessian.
_PLAIN_ITERATIONS = 8


@dataclass(frozen=True)
class LogisticProblem:
    #: 1 / C, or 0 for no penalty.
    penalty: float
    intercept: bool
    class_weights: Array
    #: The rows' weight in each class, before `class_weights`.
    class_totals: Array


class LogisticFit(NamedTuple):
    coefficients: Array
    intercepts: Array
    history: History
    #: Found only where there is no penalty, as a penalty makes both harmless.
    separable: bool
    rank: int


def logistic_regression(
    rows: Partitions,
    columns: Statistics,
    problem: LogisticProblem,
    start: tuple[Array, Array] | None,
    *,
    max_iter: int,
    tol: float,
) -> LogisticFit:
    """`start` is earlier coefficients and intercepts, if there are any."""
    objective = _Objective(rows, columns, problem, max_iter)
    rows.expect(lambda: objective.op_at(objective.position_of(None), 0))
    first = objective.from_moments() if start is None else None
    first = first or objective.evaluate(objective.position_of(start), 0)
    if not math.isfinite(first.value):
        raise AccumulatorOverflow
    found = minimise(rows, objective, first, max_iter=max_iter, tol=tol)
    rows.forget(shares_row_buffer(len(problem.class_weights)))

    scores = objective.scores_of(found.position)
    slopes, separable, rank = scores[:, :-1], False, rows.width
    if not problem.penalty:
        # Along a separating direction the curvature dies away while the steps stay long.
        flat = -found.slope < 1e-4 * objective.first_curvature(found.step)
        separable, rank = flat or found.value < math.log(2) / columns.rows, objective.rank()
    intercepts = (
        scores[:, -1] - slopes @ objective.origin if problem.intercept else 0 * scores[:, -1]
    )
    return LogisticFit(slopes, intercepts, found.history, bool(separable), rank)


class _Objective:
    """The mean weighted log loss, plus the penalty."""

    def __init__(
        self, rows: Partitions, columns: Statistics, problem: LogisticProblem, max_iter: int
    ) -> None:
        self._rows, self._columns, self._problem = rows, columns, problem
        self.epsilon = float(np.finfo(rows.dtype).eps)
        self._basis = moments.Basis.of(columns, rows.dtype)
        self.origin = self._basis.shift.astype(np.float64)

        accumulators = problem.class_totals * problem.class_weights
        self._weight, classes = float(accumulators.sum()), len(accumulators)
        self._priors = np.maximum(accumulators / self._weight, 1e-3 / columns.rows)
        # A row for each class. Of two, only the second is scored, and takes the whole penalty.
        self._contrasts = np.eye(2)[:, 1:] if classes == 2 else linalg.helmert(classes).T
        self._scored = self._contrasts[classes == 2 :]
        self._ridge = np.full(rows.width + problem.intercept, problem.penalty / self._weight)
        self._ridge[rows.width :] = 0
        self._ridges = np.tile(self._ridge, classes - 1)
        # Two classes have one contrast, of 1. So with an intercept the unknowns are the scores.
        self._plain = classes == 2 and problem.intercept

        self._class_weights = problem.class_weights.astype(rows.dtype)
        self._max_weight = columns.max_weight * float(problem.class_weights.max())
        reach = np.append(1 / self._basis.shrink.astype(np.float64), 1.0)
        self._scale = Scale.for_terms(reach * self._max_weight, rows.count)

        # Costs are in passes for a gradient. Paying for a Hessian once as much has gone on
        # gradients never takes more than twice the better choice's time.
        size = len(self._ridge)
        cost = 1 + size / (32 + 8 * len(self._scored))
        self._newton = size * (classes - 1) <= _LARGEST_MATRIX
        self._gram_first = cost <= _FIRST_BUDGET and size <= _LARGEST_MATRIX
        self._gram_later = not self._gram_first and size <= _LARGEST_MATRIX
        cost *= math.comb(classes, 2) if self._newton else 1
        self.renewal_cost = max(min(round(cost), max_iter // 3), 1)
        self._first_renewal = max(self.renewal_cost, min(_PLAIN_ITERATIONS, max_iter // 3))
        self._gram: Array | None = None
        self._guess: normal_logit.Guess | None = None

    def from_moments(self) -> Point | None:
        """A start for two classes, from the pass that the first preconditioner needs anyway."""
        weights = self._problem.class_weights
        if not self._gram_first or len(weights) > 2 or weights[0] != weights[1]:
            return None
        (shift, shrink), width, dtype = self._basis, self._rows.width, self._rows.dtype
        basis = moments.Basis(np.append(shift, dtype.type(0)), np.append(shrink, dtype.type(1)))
        sums = self._pulled_back(np.delete(self._mean_products(basis), width, axis=1))
        with_label, mean = sums[width:]
        self._gram = self._pulled_back(np.delete(sums, width, axis=0).T)

        plain = self.position_of(None)
        guess = normal_logit.guess(
            *(mean, self._gram - np.outer(mean, mean), with_label, self._ridge, plain),
            partial(_solver, epsilon=self.epsilon),
        )
        if guess is None:
            return None
        point = self.evaluate(guess.position, 0)
        score = float(plain @ mean)  # of every row
        if not point.value <= np.logaddexp(0, score) - score * self._priors[1]:
            return None  # the rows are far from normal
        self._guess = guess
        return point

    def position_of(self, start: tuple[Array, Array] | None) -> Array:
        """By default, the classes' frequencies."""
        if start is None:
            odds = np.log(self._priors) - math.log(self._priors[0])
            start = np.zeros((len(self._scored), self._rows.width)), odds[-len(self._scored) :]
        slopes, intercepts = start
        scores = np.column_stack([slopes, intercepts + slopes @ self.origin])
        return (self._scored.T @ scores[:, : len(self._ridge)]).ravel()

    def scores_of(self, position: Array) -> Array:
        """For each scored class, its slopes and its score at the origin."""
        scores = self._scored @ self._by_contrast(position)
        return (
            scores if self._problem.intercept else np.column_stack([scores, scores @ self.origin])
        )

    def _by_contrast(self, vector: Array) -> Array:
        return vector.reshape(-1, len(self._ridge))

    def _pulled_back(self, by_score: Array) -> Array:
        """Derivatives by slopes and the score at the origin, as derivatives by the unknowns."""
        if self._problem.intercept:
            return by_score
        return by_score[:, :-1] + by_score[:, -1:] * self.origin

    def renews(self, iteration: int) -> bool:
        since = iteration - self._first_renewal
        if self._newton:
            return since >= 0 and since % self.renewal_cost == 0
        return self._gram_later and since == 0

    def op_at(self, position: Array, iteration: int) -> LossAndGradient:
        scores = position[None] if self._plain else self.scores_of(position)
        coefficients, keep_shares = _coefficients(self._basis.shift, scores), self.renews(iteration)
        return LossAndGradient(
            coefficients, self._class_weights, self._scale, self._newton and keep_shares
        )

    def evaluate(self, position: Array, iteration: int) -> Point:
        try:
            loss, gradient = self._rows.reduce(self.op_at(position, iteration)).fetch()
        except AccumulatorOverflow:
            return Point(position, math.inf, np.zeros_like(position))
        pull = self._ridges * position
        if not self._plain:
            gradient = self._scored.T @ self._pulled_back(gradient)
        value = loss / self._weight + float(pull.dot(position)) / 2
        return Point(position, value, gradient.ravel() / self._weight + pull)

    def preconditioner(self, iteration: int) -> Preconditioner:
        if iteration and self._newton:
            return self._inverse_hessian()
        if (guess := self._guess) is not None:
            return guess.precondition
        if self._gram is None and (iteration or self._gram_first):
            self._gram = self._pulled_back(self._pulled_back(self._mean_products(self._basis)).T)
        return self._inverse_at_priors()

    def _mean_products(self, basis: moments.Basis) -> Array:
        """They only steer, unless there is no penalty: then they also decide the rank."""
        rows, columns = self._rows, self._columns
        if self._problem.penalty:
            return moments.rough_mean_products(rows, basis, columns)
        return moments.products_about(rows, basis, columns.max_weight) / columns.weight

    def _products(self, pair: Pair | None) -> Array:
        largest = self._columns.max_weight if pair is None else self._max_weight
        sums = moments.products_about(self._rows, self._basis, largest, pair)
        return self._pulled_back(self._pulled_back(sums).T)

    def _inverse_hessian(self) -> Preconditioner:
        """The Hessian is a sum over pairs of classes, in which nothing cancels."""
        classes, size = len(self._contrasts), len(self._ridge)
        if classes == 2:
            hessian = self._products(Pair(shares_row_buffer(2), 0, 1)) / self._weight
            _add_to_diagonal(hessian, self._ridges)
            return _solver(hessian, self.epsilon)
        pairs, shares = self._pair_terms
        sums = np.array([self._products(pair) for pair in pairs]).reshape(len(pairs), -1)
        blocks = (shares.dot(sums) / self._weight).reshape(classes - 1, classes - 1, size, size)
        hessian = blocks.transpose(0, 2, 1, 3).reshape((classes - 1) * size, -1)
        _add_to_diagonal(hessian, self._ridges)
        return _solver(hessian, self.epsilon)

    @cached_property
    def _pair_terms(self) -> tuple[list[Pair], Array]:
        """The pairs of classes, and in a column for each its share in every block."""
        classes = len(self._contrasts)
        pairs = [
            Pair(shares_row_buffer(classes), *pair) for pair in combinations(range(classes), 2)
        ]
        gaps = np.array([self._contrasts[a] - self._contrasts[b] for _, a, b in pairs])
        shares = (gaps[:, :, None] * gaps[:, None, :]).transpose(1, 2, 0)
        return pairs, shares.reshape(-1, len(pairs))

    def _class_curvature(self) -> Array:
        covariance = (
            np.diag(self._priors) - np.outer(self._priors, self._priors) / self._priors.sum()
        )
        return self._contrasts.T @ covariance @ self._contrasts

    def _mean_squares(self) -> Array:
        deviation, mean = self._columns.deviation, self._columns.mean
        if self._problem.intercept:
            return np.append(np.square(deviation), 1.0)
        return np.square(np.hypot(deviation, mean))

    def _inverse_at_priors(self) -> Preconditioner:
        """Where all rows have the same probabilities, the Hessian is a Kronecker product."""
        strengths, axes = np.linalg.eigh(self._class_curvature())
        gram, squares = self._gram, self._mean_squares()

        @cache
        def solver(strength: float) -> Preconditioner:
            if gram is not None:
                return _solver(strength * gram + np.diag(self._ridge), self.epsilon)
            diagonal = np.square(moments.column_lengths(strength * squares + self._ridge))
            return lambda gradient: gradient / diagonal

        # Like strengths share one factorisation.
        solvers = [solver(2 ** (round(4 * math.log2(strength)) / 4)) for strength in strengths]

        def solve_each(gradient: Array) -> Array:
            lines = zip(solvers, axes.T @ self._by_contrast(gradient), strict=True)
            return (axes @ np.array([solve(line) for solve, line in lines])).ravel()

        return solve_each

    def first_curvature(self, step: Array) -> float:
        step = self._by_contrast(step)
        spread = step * self._mean_squares() if self._gram is None else step @ self._gram
        return float(np.vdot(self._class_curvature() @ step, spread))

    def rank(self) -> int:
        """Of the features, as far as the sums can tell."""
        if self._gram is None and len(self._ridge) > _LARGEST_MATRIX:
            return int(np.count_nonzero(self._mean_squares())) - self._problem.intercept
        gram = self._products(None) if self._gram is None else self._gram
        factor, _ = moments.Spectrum.of(gram, self.epsilon).factor()
        return int(factor.any(axis=1).sum()) - self._problem.intercept


@np.errstate(over="ignore")  # the pass reports what is not finite
def _coefficients(origin: Array, scores: Array) -> Coefficients:
    """From rows of slopes that end in the score at `origin`, which is in the rows' type."""
    rounded = scores.astype(origin.dtype, "C")
    return Coefficients(origin, -rounded[:, :-1], rounded[:, -1])


def _add_to_diagonal(matrix: Array, amounts: Array | float) -> None:
    """Of a square matrix that is contiguous in either order."""
    assert matrix.flags.forc
    diagonal = matrix.ravel("K")[:: len(matrix) + 1]
    diagonal += amounts


def _solver(matrix: Array, epsilon: float) -> Preconditioner:
    """Solves with a matrix of sums, damped by as little as outweighs their rounding."""
    lengths = moments.column_lengths(matrix.diagonal())
    scaled, damping = matrix / lengths / lengths[:, None], max(4 * epsilon, 1e-13)
    if not all_finite(scaled):
        raise ValueError("a matrix of sums is not finite")
    # LAPACK is called directly: SciPy's checks take ten times as long as a small solve.
    while True:
        damped = scaled.copy("F")
        _add_to_diagonal(damped, damping)
        factor, failed = lapack.dpotrf(damped, clean=False, overwrite_a=True)
        if not failed:
            break
        damping *= 10
    return lambda gradient: lapack.dpotrs(factor, gradient / lengths)[0] / lengths
