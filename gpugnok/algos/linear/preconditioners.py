"""Estimates of the Hessian of an `Objective`, and when each is worth its cost.

From the cheapest to the best, they come from the columns' variances, from their Gram matrix, from
a sample of the rows, and from all the rows. A fit starts with a cheap one, and pays for better ones
only if it is slow.
"""

from functools import cached_property

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from gpugnok.algos.linear import hessians, moments
from gpugnok.algos.linear.directions import Preconditioner
from gpugnok.algos.linear.objective import Objective
from gpugnok.algos.linear.outliers import sample_rows
from gpugnok.arrays import Array, all_finite

# A first preconditioner may cost this many passes; wider tables start from their variances alone.
_FIRST_BUDGET = 8
# Most well-conditioned problems end within this many iterations, and need no Hessian.
_PLAIN_ITERATIONS = 8
# One-hot tables do not, as the null model misjudges the curvature at their rare levels.
_ONE_HOT_ITERATIONS = 4
# From this many classes on, Hessians come from a sample before they come from all the rows.
_SAMPLED_CLASSES = 6
_SAMPLE_ROWS_AN_UNKNOWN, _SAMPLE_CELLS = 5, 1 << 23
# Where the whole matrix is too large, each class's own block is used, up to this many cells.
_BLOCK_CELLS = 1 << 20
# The null model's Hessian is added with the weight of this many rows, for what the sample missed.
_UNSEEN_ROWS = 4


class HessianEstimates:
    def __init__(self, objective: Objective, max_iter: int) -> None:
        self._objective, size, third = objective, objective.size, max(max_iter // 3, 1)
        # Costs are in passes for a gradient. Paying for a Hessian once as much has gone on
        # gradients never takes more than twice the better choice's time.
        gram_cost = 1 + (objective.rows.row_entries + 1) / (32 + 8 * len(objective.scored))
        self._passes = hessians.exact_passes(objective)
        self._cost = min(round(gram_cost * (self._passes or 1)), third)
        one_hot = objective.rare_indicators is not None
        first = max(self._cost, min(_ONE_HOT_ITERATIONS if one_hot else _PLAIN_ITERATIONS, third))
        self._exact = self._sampled = range(0)
        self._gram_at = None
        if size <= hessians.LARGEST_MATRIX:
            self._gram_at = 0 if gram_cost <= _FIRST_BUDGET else first
        self._whole = hessians.fits_matrix(objective)
        by_blocks = objective.rotated and len(objective.ridges) * size <= _BLOCK_CELLS
        if objective.classes >= _SAMPLED_CLASSES and (self._whole or by_blocks):
            self._sampled = range(_PLAIN_ITERATIONS, max_iter, _PLAIN_ITERATIONS)
            first = max(first, max_iter // 2)
        if self._passes:
            self._exact = range(first, max_iter + 1, self._cost if not self._sampled else 8)
        self._gram: Array | None = None
        self._typical = np.zeros(size, bool)

    def ignore_outliers(self, column: int) -> None:
        """They are now fitted so well that they add no curvature, unless a step undoes that."""
        self._typical[column], self._sampled = True, range(0)
        if self._passes:
            self._exact, self._cost = range(1 << 62), 1

    def renewal_cost(self, iteration: int) -> int | None:
        if iteration in self._exact or iteration == self._gram_at:
            return self._cost
        return _PLAIN_ITERATIONS if iteration in self._sampled else None

    def is_exact(self, iteration: int) -> bool:
        return iteration in self._exact

    def at(self, iteration: int, position: Array) -> Preconditioner:
        objective = self._objective
        if iteration in self._exact:
            return self._of_matrix(hessians.exact_hessian(objective, objective.rows.dtype))
        if iteration == self._gram_at:
            self._gram = self._mean_gram()
        elif iteration in self._sampled and not self._whole:
            return self._of_blocks(hessians.sampled_blocks(objective, position, *self._sample))
        elif iteration in self._sampled:
            hessian = hessians.sampled_hessian(objective, position, *self._sample)
            share = _UNSEEN_ROWS / len(self._sample[0])
            return self._of_matrix(hessian + share * self._null_hessian())
        return self._at_null_model()

    def curvature_at_null_model(self, step: Array) -> float:
        """stepᵀ·H·step there, outliers aside."""
        step, typical = step.reshape(-1, self._objective.size), self._typical.copy()
        typical[self._objective.outliers.columns] = True
        moment = self._second_moments(typical)
        spread = step * moment if moment.ndim == 1 else step @ moment
        return float(np.vdot(self._by_scores @ step, spread))

    def rank(self) -> int:
        """The rank of the features, as far as their Gram matrix can tell."""
        objective = self._objective
        if self._gram_at is None:
            squares = self._second_moments(self._typical)
            return int(np.count_nonzero(squares)) - objective.problem.intercept
        gram = self._mean_gram() if self._gram is None else self._gram
        factor, _ = moments.Spectrum.of(gram, objective.epsilon).factor()
        return int(factor.any(axis=1).sum()) - objective.problem.intercept

    @cached_property
    def _sample(self) -> tuple[Array, Array]:
        unknowns = len(self._objective.ridges)
        cells = (
            _SAMPLE_CELLS // unknowns if self._whole else _BLOCK_CELLS // self._objective.classes
        )
        count = min(max(_SAMPLE_ROWS_AN_UNKNOWN * unknowns, 1024), cells)
        return sample_rows(self._objective.rows, count)

    @cached_property
    def _by_scores(self) -> Array:
        """The null model's hessian by the contrasts."""
        objective = self._objective
        return objective.contrasts.T @ objective.null.hessian @ objective.contrasts

    def _null_hessian(self) -> Array:
        """Where all rows have the same scores, the Hessian is a Kronecker product."""
        moment = self._second_moments(self._typical)
        return np.kron(self._by_scores, np.diag(moment) if moment.ndim == 1 else moment)

    def _at_null_model(self) -> Preconditioner:
        objective, moment = self._objective, self._second_moments(self._typical)
        by_scores, ridge = self._by_scores, objective.ridge
        if moment.ndim == 2 and len(by_scores) == 1:
            return self._of_matrix(by_scores * moment)
        if moment.ndim == 2 and objective.l1 is not None and self._whole:
            return self._of_matrix(self._null_hessian())
        if objective.l1 is not None or len(by_scores) == 1:
            moment = moment if moment.ndim == 1 else moment.diagonal()
            diagonal = _positive(np.outer(by_scores.diagonal(), moment) + ridge).ravel()
            return Preconditioner(lambda gradient: gradient / diagonal, diagonal=True)

        eigenvalues, axes = np.linalg.eigh(by_scores)
        eigenvalues = np.maximum(eigenvalues, 1e-12 * eigenvalues[-1])[:, None]
        if moment.ndim == 1:
            diagonal = _positive(eigenvalues * moment + ridge)
            return Preconditioner(
                lambda g: (axes @ (axes.T @ g.reshape(diagonal.shape) / diagonal)).ravel(),
                diagonal=True,
            )
        # One set of vectors makes both the Gram matrix and the penalty diagonal.
        whole = eigenvalues[-1] * moment + np.diag(ridge)
        damped, _, lengths = _factored(whole, objective.epsilon)
        penalties, vectors = linalg.eigh(np.diag(ridge / lengths**2), damped, check_finite=False)
        penalties, vectors = np.clip(penalties, 0, 1), vectors / lengths[:, None]
        diagonal = eigenvalues / eigenvalues[-1] * (1 - penalties) + penalties

        def solve(gradient: Array) -> Array:
            rotated = axes.T @ gradient.reshape(diagonal.shape) @ vectors
            return (axes @ (rotated / diagonal) @ vectors.T).ravel()

        return Preconditioner(solve)

    def _of_blocks(self, blocks: Array) -> Preconditioner:
        objective, moment = self._objective, self._second_moments(self._typical)
        unseen = objective.null.hessian.diagonal() * _UNSEEN_ROWS / len(self._sample[0])
        blocks += unseen[:, None, None] * (np.diag(moment) if moment.ndim == 1 else moment)
        blocks += np.diag(objective.ridge)
        at, contrasts = np.arange(objective.size), objective.contrasts
        blocks[:, at, at] = _positive(blocks[:, at, at]) * (1 + 1e-6)  # against lost rank
        inverses = np.linalg.inv(blocks)
        # The classes' steps must sum to zero, which a Lagrange multiplier sees to.
        balance = np.linalg.inv(inverses.sum(axis=0))

        def solve(gradient: Array) -> Array:
            steps = np.einsum("kij,kj->ki", inverses, contrasts @ gradient.reshape(-1, len(at)))
            return (contrasts.T @ (steps - inverses @ (balance @ steps.sum(axis=0)))).ravel()

        return Preconditioner(solve)

    def _of_matrix(self, hessian: Array) -> Preconditioner:
        objective = self._objective
        hessian[np.diag_indices(len(hessian))] += objective.ridges
        damped, factor, lengths = _factored(hessian, objective.epsilon)
        return Preconditioner(
            lambda gradient: lapack.dpotrs(factor, gradient / lengths)[0] / lengths,
            None if objective.l1 is None else damped * lengths * lengths[:, None],
        )

    def _second_moments(self, typical: Array) -> Array:
        """The mean Gram matrix if there is one, or else its diagonal. The `typical` columns count
        as uncorrelated, and as spread like their typical values."""
        objective, outliers = self._objective, self._objective.outliers
        if self._gram is not None and not typical.any():
            return self._gram
        squares = np.square(objective.columns.deviation)
        squares[outliers.columns] = np.where(
            typical[outliers.columns], np.square(outliers.scales), squares[outliers.columns]
        )
        if objective.problem.intercept:
            squares = np.append(squares, 1.0)
        else:
            squares += np.square(objective.origin)
        if self._gram is None:
            return squares
        return self._gram * np.outer(~typical, ~typical) + np.diag(squares * typical)

    def _mean_gram(self) -> Array:
        """An estimate will do, unless there is no penalty: then it also decides the rank."""
        objective = self._objective
        rows, columns, basis = objective.rows, objective.columns, objective.bases[-1]
        gram = moments.sampled_mean_gram(rows, basis, columns) if objective.problem.alpha else None
        if gram is None:
            gram = objective.gram(basis, columns.max_weight) / columns.weight
        return objective.by_unknowns(objective.by_unknowns(gram).T)


def _positive(diagonal: Array) -> Array:
    return np.where(diagonal > 0, diagonal, 1.0)


def _factored(matrix: Array, epsilon: float) -> tuple[Array, Array, Array]:
    """A matrix of sums with a unit diagonal, damped by as little as outweighs their rounding; its
    Cholesky factor; and the lengths by which its rows and columns were divided."""
    lengths = moments.column_lengths(matrix.diagonal())
    damped, damping = matrix / lengths / lengths[:, None], max(4 * epsilon, 1e-13)
    if not all_finite(damped):
        raise ValueError("a matrix of sums is not finite")
    while True:
        np.fill_diagonal(damped, 1 + damping)
        # LAPACK is called directly: SciPy's checks take ten times as long as a small solve.
        factor, failed = lapack.dpotrf(damped, clean=False)
        if not failed:
            return damped, factor, lengths
        damping *= 10
