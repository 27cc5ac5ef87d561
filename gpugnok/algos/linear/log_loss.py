"""The objective of logistic regression, as in scikit-learn: Σ w·log loss / Σ w + ridge·|β|² / 2.

A *position* is the vector of unknowns. For each of K − 1 orthonormal contrasts of the K classes it
holds the coefficients, and then the score at an origin near the columns' means. Adding the same to
every class's score changes nothing, so contrasts leave the optimiser no flat direction to drift in.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from gpugnok.algos.linear.lbfgs import Point
from gpugnok.algos.linear.moments import Basis
from gpugnok.arrays import Array
from gpugnok.data.statistics import Statistics
from gpugnok.engine.partitions import Partitions
from gpugnok.fixedpoint import AccumulatorOverflow, Scale
from gpugnok.ops.common.scores import Coefficients
from gpugnok.ops.linear.logistic import LossAndGradient


@dataclass(frozen=True)
class LogisticProblem:
    #: 1 / C, or 0 for no penalty.
    penalty: float
    intercept: bool
    class_weights: Array
    #: The rows' weight in each class, before `class_weights`.
    class_totals: Array


class LogLoss:
    def __init__(self, rows: Partitions, columns: Statistics, problem: LogisticProblem) -> None:
        self.rows, self.columns, self.problem = rows, columns, problem
        self.epsilon = float(np.finfo(rows.dtype).eps)
        self.basis = Basis.of(columns, rows.dtype)
        self._origin = self.basis.shift.astype(np.float64)

        totals = problem.class_totals * problem.class_weights
        self.weight, self.classes = float(totals.sum()), len(totals)
        self.priors = np.maximum(totals / self.weight, 1e-3 / columns.rows)
        #: A row for each class. Of two, only the second is scored, and takes the whole penalty.
        self.contrasts = np.eye(2)[:, 1:] if len(totals) == 2 else linalg.helmert(len(totals)).T
        self.scored = self.contrasts[self.classes == 2 :]
        #: The penalty on each unknown of one contrast, and of a whole position.
        self.ridge = np.full(rows.width + problem.intercept, problem.penalty / self.weight)
        self.ridge[rows.width :] = 0
        self.ridges = np.tile(self.ridge, self.classes - 1)
        # Two classes have one contrast, of 1. So with an intercept the unknowns are the scores.
        self._direct = self.classes == 2 and problem.intercept

        self._class_weights = problem.class_weights.astype(rows.dtype)
        self.max_weight = columns.max_weight * float(problem.class_weights.max())
        bounds = np.append(1 / self.basis.shrink.astype(np.float64), 1.0)
        self._scale = Scale.for_terms(bounds * self.max_weight, rows.count)

    def evaluate(self, position: Array, for_hessian: bool = False) -> Point:
        """One pass. `for_hessian` also keeps the rows' probabilities, from which it is summed."""
        try:
            loss, gradient = self.rows.reduce(self.op_at(position, for_hessian)).fetch()
        except AccumulatorOverflow:
            return Point(position, math.inf, np.zeros_like(position))
        if not self._direct:
            gradient = self.scored.T @ self.by_unknowns(gradient)
        penalty_gradient = self.ridges * position
        value = loss / self.weight + float(penalty_gradient.dot(position)) / 2
        return Point(position, value, gradient.ravel() / self.weight + penalty_gradient)

    def op_at(self, position: Array, for_hessian: bool = False) -> LossAndGradient:
        origin = self.basis.shift
        scores = position[None] if self._direct else self._scores_at(position)
        scores = scores.astype(origin.dtype, "C")
        coefficients = Coefficients(origin, -scores[:, :-1], scores[:, -1])
        return LossAndGradient(coefficients, self._class_weights, self._scale, for_hessian)

    def position_of(self, model: tuple[Array, Array] | None) -> Array:
        """Of coefficients and intercepts. The default model predicts the classes' frequencies."""
        if model is None:
            odds = np.log(self.priors) - math.log(self.priors[0])
            model = np.zeros((len(self.scored), self.rows.width)), odds[-len(self.scored) :]
        coefficients, intercepts = model
        scores = np.column_stack([coefficients, intercepts + coefficients @ self._origin])
        return (self.scored.T @ scores[:, : len(self.ridge)]).ravel()

    def model_at(self, position: Array) -> tuple[Array, Array]:
        """The inverse of `position_of`."""
        scores = self._scores_at(position)
        coefficients, at_origin = scores[:, :-1], scores[:, -1]
        if self.problem.intercept:
            return coefficients, at_origin - coefficients @ self._origin
        return coefficients, 0 * at_origin

    def _scores_at(self, position: Array) -> Array:
        """For each scored class, its coefficients and its score at the origin."""
        scores = self.scored @ position.reshape(-1, len(self.ridge))
        if self.problem.intercept:
            return scores
        return np.column_stack([scores, scores @ self._origin])

    def by_unknowns(self, derivatives: Array) -> Array:
        """The chain rule: without an intercept, the score at the origin is not an unknown."""
        if self.problem.intercept:
            return derivatives
        return derivatives[:, :-1] + derivatives[:, -1:] * self._origin
