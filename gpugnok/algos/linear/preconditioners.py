"""Preconditioners for logistic regression: estimates of the inverse Hessian of `LogLoss`.

From the cheapest to the best, they come from the columns' variances, from their Gram matrix, and
from the exact Hessian. A fit starts with a cheap one, and pays for better ones only if it is slow.
"""

import math
from functools import cache, cached_property, partial
from itertools import combinations

import numpy as np
from scipy.linalg import lapack

from gpugnok.algos.linear import moments, normal_logit
from gpugnok.algos.linear.lbfgs import Point, Preconditioner
from gpugnok.algos.linear.log_loss import LogLoss
from gpugnok.arrays import Array, all_finite
from gpugnok.ops.linear.gram import ClassPair
from gpugnok.ops.linear.logistic import probabilities_row_buffer

# Past this many unknowns a matrix costs more to hold and factor than it saves.
_LARGEST_MATRIX = 2500
# A first preconditioner may cost this many passes; wider tables start from their variances alone.
_FIRST_BUDGET = 8
# Most well-conditioned problems end within this many iterations, and need no Hessian.
_PLAIN_ITERATIONS = 8

_ONLY_PAIR = ClassPair(probabilities_row_buffer(2), 0, 1)


class HessianEstimates:
    def __init__(self, loss: LogLoss, max_iter: int) -> None:
        self._loss, size = loss, len(loss.ridge)
        # Costs are in passes for a gradient. Paying for a Hessian once as much has gone on
        # gradients never takes more than twice the better choice's time.
        cost = 1 + size / (32 + 8 * len(loss.scored))
        self.exact = len(loss.ridges) <= _LARGEST_MATRIX
        self._gram_first = cost <= _FIRST_BUDGET and size <= _LARGEST_MATRIX
        self._gram_later = not self._gram_first and size <= _LARGEST_MATRIX
        cost *= math.comb(loss.classes, 2) if self.exact else 1
        self.renewal_cost = max(min(round(cost), max_iter // 3), 1)
        first = max(self.renewal_cost, min(_PLAIN_ITERATIONS, max_iter // 3))
        self.renewals = range(first, first + self._gram_later)
        if self.exact:
            self.renewals = range(first, max_iter + 1, self.renewal_cost)
        self._gram: Array | None = None
        self._guess: normal_logit.Guess | None = None

    def at(self, iteration: int) -> Preconditioner:
        if iteration and self.exact:
            return self._inverse_hessian()
        if self._guess is not None:
            return self._guess.precondition
        if self._gram is None and (iteration or self._gram_first):
            self._gram = self._by_unknowns(self._mean_gram(self._loss.basis))
        return self._inverse_at_priors()

    def start_from_moments(self) -> Point | None:
        """A start for two classes, from the pass that the first preconditioner needs anyway."""
        loss, weights = self._loss, self._loss.problem.class_weights
        if not self._gram_first or len(weights) > 2 or weights[0] != weights[1]:
            return None
        (shift, shrink), width, dtype = loss.basis, loss.rows.width, loss.rows.dtype
        basis = moments.Basis(np.append(shift, dtype.type(0)), np.append(shrink, dtype.type(1)))
        sums = loss.by_unknowns(np.delete(self._mean_gram(basis), width, axis=1))
        with_label, mean = sums[width:]
        self._gram = loss.by_unknowns(np.delete(sums, width, axis=0).T)

        covariance, at_priors = self._gram - np.outer(mean, mean), loss.position_of(None)
        solver = partial(_solver, epsilon=loss.epsilon)
        guess = normal_logit.guess(mean, covariance, with_label, loss.ridge, at_priors, solver)
        if guess is None:
            return None
        point, score = loss.evaluate(guess.position), float(at_priors @ mean)
        if not point.value <= np.logaddexp(0, score) - score * loss.priors[1]:
            return None  # worse than predicting the priors: the rows are far from normal
        self._guess = guess
        return point

    def curvature_at_priors(self, step: Array) -> float:
        """stepᵀ·H·step, where every row has the classes' prior probabilities."""
        step = step.reshape(-1, len(self._loss.ridge))
        spread = step * self._mean_squares() if self._gram is None else step @ self._gram
        return float(np.vdot(self._class_covariance() @ step, spread))

    def rank(self) -> int:
        """The rank of the features, as far as their Gram matrix can tell."""
        loss = self._loss
        if self._gram is None and len(loss.ridge) > _LARGEST_MATRIX:
            return int(np.count_nonzero(self._mean_squares())) - loss.problem.intercept
        gram = self._weighted_gram(None) if self._gram is None else self._gram
        factor, _ = moments.Spectrum.of(gram, loss.epsilon).factor()
        return int(factor.any(axis=1).sum()) - loss.problem.intercept

    def _inverse_hessian(self) -> Preconditioner:
        """The Hessian is a sum of Gram matrices, one for each pair of classes: nothing cancels."""
        loss = self._loss
        if loss.classes == 2:
            hessian = self._weighted_gram(_ONLY_PAIR) / loss.weight
        else:
            (pairs, mixing), size = self._class_pairs, len(loss.ridge)
            grams = np.array([self._weighted_gram(pair) for pair in pairs])
            blocks = mixing.dot(grams.reshape(len(pairs), -1)) / loss.weight
            blocks = blocks.reshape(loss.classes - 1, -1, size, size)
            hessian = blocks.transpose(0, 2, 1, 3).reshape(len(loss.ridges), -1)
        _add_to_diagonal(hessian, loss.ridges)
        return _solver(hessian, loss.epsilon)

    @cached_property
    def _class_pairs(self) -> tuple[list[ClassPair], Array]:
        """The pairs, and a column for each with its factor in every block of the Hessian."""
        classes, contrasts = self._loss.classes, self._loss.contrasts
        row_buffer = probabilities_row_buffer(classes)
        pairs = [ClassPair(row_buffer, *pair) for pair in combinations(range(classes), 2)]
        gaps = np.array([contrasts[a] - contrasts[b] for _, a, b in pairs])
        mixing = (gaps[:, :, None] * gaps[:, None, :]).transpose(1, 2, 0)
        return pairs, mixing.reshape(-1, len(pairs))

    def _inverse_at_priors(self) -> Preconditioner:
        """Where all rows have the same probabilities, the Hessian is a Kronecker product."""
        eigenvalues, axes = np.linalg.eigh(self._class_covariance())
        gram, squares, ridge = self._gram, self._mean_squares(), self._loss.ridge

        @cache
        def solver(eigenvalue: float) -> Preconditioner:
            if gram is not None:
                return _solver(eigenvalue * gram + np.diag(ridge), self._loss.epsilon)
            diagonal = np.square(moments.column_lengths(eigenvalue * squares + ridge))
            return lambda gradient: gradient / diagonal

        # Eigenvalues are rounded, so that close ones share a factorisation.
        solvers = [solver(2 ** (round(4 * math.log2(value)) / 4)) for value in eigenvalues]

        def solve_each(gradient: Array) -> Array:
            parts = zip(solvers, axes.T @ gradient.reshape(-1, len(ridge)), strict=True)
            return (axes @ np.array([solve(part) for solve, part in parts])).ravel()

        return solvers[0] if len(solvers) == 1 else solve_each

    def _class_covariance(self) -> Array:
        priors, contrasts = self._loss.priors, self._loss.contrasts
        return contrasts.T @ (np.diag(priors) - np.outer(priors, priors) / priors.sum()) @ contrasts

    def _mean_squares(self) -> Array:
        deviation, mean = self._loss.columns.deviation, self._loss.columns.mean
        if self._loss.problem.intercept:
            return np.append(np.square(deviation), 1.0)
        return np.square(np.hypot(deviation, mean))

    def _mean_gram(self, basis: moments.Basis) -> Array:
        """An estimate will do, unless there is no penalty: then it also decides the rank."""
        rows, columns = self._loss.rows, self._loss.columns
        if self._loss.problem.penalty:
            return moments.approximate_mean_gram(rows, basis, columns)
        return moments.gram_matrix(rows, basis, columns.max_weight) / columns.weight

    def _weighted_gram(self, pair: ClassPair | None) -> Array:
        loss = self._loss
        largest = loss.columns.max_weight if pair is None else loss.max_weight
        return self._by_unknowns(moments.gram_matrix(loss.rows, loss.basis, largest, pair))

    def _by_unknowns(self, gram: Array) -> Array:
        return self._loss.by_unknowns(self._loss.by_unknowns(gram).T)


def _add_to_diagonal(matrix: Array, amounts: Array | float) -> None:
    """The matrix must be square, and contiguous in either order."""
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
