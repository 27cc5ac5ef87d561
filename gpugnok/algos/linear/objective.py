"""The objective of a generalised linear model, as in scikit-learn:

    Σ w·loss / Σ w + alpha·(l1_ratio·|β|₁ + (1 − l1_ratio)·|β|² / 2).

A *position* is the vector of unknowns. For each score it holds the coefficients, and then the score
at an origin near the columns' means. Adding the same to every class's score changes nothing, so K
classes have K − 1 orthonormal contrasts in place of their scores, which leaves no flat direction to
drift in. An L1 penalty is not invariant to that rotation, so under one the scores are kept.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from gpugnok.algos.linear import moments
from gpugnok.algos.linear.lbfgs import Point
from gpugnok.algos.linear.moments import Basis
from gpugnok.algos.linear.outliers import Outliers
from gpugnok.arrays import Array
from gpugnok.data.statistics import Statistics
from gpugnok.engine.partitions import Partitions
from gpugnok.fixedpoint import AccumulatorOverflow, Scale
from gpugnok.ops.common.scores import Coefficients
from gpugnok.ops.linear.families import A_LOSS, LOG_LOSS, LOGISTIC, Family, Link
from gpugnok.ops.linear.gram import ClassPair
from gpugnok.ops.linear.logistic import LossAndGradient, LossGradient
from gpugnok.ops.linear.sparse import SparseLossAndGradient

# A regression's residuals have no bound. They may exceed those of the null model by this factor.
_HEADROOM = 2.0**16


@dataclass(frozen=True)
class NullModel:
    """The model without coefficients, from which a fit starts and takes its scales."""

    family: Family
    #: The rows' total weight, class weights included.
    weight: float
    #: Each scored class's score, or a regression's one.
    scores: Array
    #: The mean hessian by the scores of all classes.
    hessian: Array
    #: A bound on a row's residual and hessian, before its own weight.
    bound: float
    #: The size of the terms that cancel in a row's loss, whose rounding it keeps.
    cancelling: float = 0.0
    class_weights: Array | None = None
    offset: bool = False

    @classmethod
    def of_classes(cls, weights: Array, totals: Array, rows: int) -> "NullModel":
        """`totals` are the rows' weights in each class, before the classes' `weights`."""
        weight = float((totals * weights).sum())
        priors = np.maximum(totals * weights / weight, 1e-3 / rows)
        odds = (np.log(priors) - math.log(priors[0]))[int(len(priors) == 2) :]
        hessian = np.diag(priors) - np.outer(priors, priors) / priors.sum()
        return cls(LOGISTIC, weight, odds, hessian, float(weights.max()), class_weights=weights)

    @classmethod
    def of_numbers(cls, family: Family, targets: Statistics, epsilon: float) -> "NullModel":
        """`targets` describes y, and then the offsets if there are any."""
        mean, ends = targets.mean[0], np.array([targets.low[0], targets.high[0]])
        offset = len(targets.mean) > 1
        if family.link == Link.LINEAR:
            size = np.abs([targets.low, targets.high]).max()
            score = mean - targets.mean[1:].sum()
            cancelling = np.square(targets.deviation).sum() + epsilon * mean**2
            facts = np.array([score]), np.ones((1, 1)), _HEADROOM * max(size, 1.0), cancelling
            return cls(family, targets.weight, *facts, offset=offset)

        mean = mean if mean > 0 else ends[1] / 2
        score = math.log(mean) if family.link == Link.LOG else mean
        if offset and family.link == Link.LOG:  # the log of the mean of exp(offset), if normal
            score -= min(targets.mean[1] + targets.deviation[1] ** 2 / 2, targets.high[1])
        elif offset:  # no row's mean may start below zero
            score = max(score - targets.mean[1], mean / 2 - targets.low[1])
        information = family.information(mean)
        residual = (
            information * np.abs(ends - mean).max() / (mean if family.link == Link.LOG else 1)
        )
        cancelling = np.abs(family.constants(np.dtype(float))[A_LOSS : LOG_LOSS + 1]).sum()
        cancelling *= mean ** (2 - family.power)
        bound = _HEADROOM * max(information, residual)
        facts = np.array([score]), np.array([[information]]), bound, cancelling
        return cls(family, targets.weight, *facts, offset=offset)


@dataclass(frozen=True)
class Problem:
    null: NullModel
    intercept: bool
    alpha: float
    l1_ratio: float


class Objective:
    def __init__(self, rows: Partitions, columns: Statistics, problem: Problem) -> None:
        self.rows, self.columns, self.problem, self.null = rows, columns, problem, problem.null
        self.epsilon = float(np.finfo(rows.dtype).eps)
        self.outliers = Outliers.find(rows, columns)
        #: A pass that overflows the scales of one is repeated with those of the next.
        self.bases = self.outliers.bases(Basis.of(columns, rows.dtype))
        self.rare_indicators = moments.sparse_columns(columns, rows.width)
        self.origin = self.bases[0].shift.astype(np.float64)

        null, sparse = problem.null, problem.alpha * problem.l1_ratio > 0
        self.weight, self.classes = null.weight, len(null.hessian)
        #: A row for each class. Of two, only the second is scored, and takes the whole penalty.
        self.contrasts = np.eye(self.classes)[:, int(self.classes == 2) :]
        self.rotated = self.classes > 2 and not sparse
        if self.rotated:
            self.contrasts = linalg.helmert(self.classes).T
        self.scored = self.contrasts[int(self.classes == 2) :]

        #: The number of unknowns of one contrast.
        self.size = rows.width + problem.intercept
        penalised = problem.alpha * (np.arange(self.size) < rows.width)
        #: The L2 penalty on each unknown of one contrast, and of a whole position.
        self.ridge = (1 - problem.l1_ratio) * penalised
        self.ridges = np.tile(self.ridge, self.contrasts.shape[1])
        self.l1 = np.tile(problem.l1_ratio * penalised, self.contrasts.shape[1]) if sparse else None

        constants = null.family.constants(rows.dtype)
        self._constants = (constants if null.class_weights is None else null.class_weights).astype(
            rows.dtype
        )
        self.max_weight = columns.max_weight * null.bound
        self._scales = [
            Scale.for_terms(np.append(1 / shrink.astype(float), 1.0) * self.max_weight, rows.count)
            for _, shrink in self.bases
        ]

    def dispersion(self, value: float) -> float:
        """The unit of the loss. A regression's is its mean deviance, as y may have any unit."""
        return 1.0 if self.classes > 1 else max(2 * value, self.epsilon * self.null.cancelling)

    def rounding(self, value: float) -> float:
        return self.epsilon * (abs(value) + self.null.cancelling)

    def evaluate(self, position: Array, for_hessian: bool = False) -> Point:
        """One pass. `for_hessian` also keeps the rows' weights in the Hessian."""
        for scale in self._scales:
            try:
                op = self._op(position, self._constants, scale, for_hessian)
                loss, gradient = self._reduce(op)
                break
            except AccumulatorOverflow:
                continue
        else:
            return Point(position, math.inf, np.zeros_like(position))
        gradient = self.by_unknowns(gradient)
        gradient = self.scored.T @ gradient if self.rotated else gradient
        penalty_gradient = self.ridges * position
        value = loss / self.weight + float(penalty_gradient.dot(position)) / 2
        if self.l1 is not None:
            value += float(self.l1.dot(np.abs(position)))
        return Point(position, value, gradient.ravel() / self.weight + penalty_gradient)

    def pearson(self, position: Array) -> float:
        """Pearson's χ², for a regression. The pass keeps the weights of Fisher's information."""
        constants = self._constants
        if self.classes == 1:
            constants = self.null.family.constants(self.rows.dtype, inference=True)
        return self._reduce(self._op(position, constants, self._scales[-1], True)).loss

    def gram(self, basis: Basis, max_weight: float, pair: ClassPair | None = None) -> Array:
        """`gram_matrix` of all the rows."""
        if (rare := self.rare_indicators) is None:
            return moments.gram_matrix(self.rows, basis, max_weight, pair)
        return moments.one_hot_gram(self.rows, basis, max_weight, pair, self.columns, rare)

    def _reduce(self, op: LossAndGradient) -> LossGradient:
        return self.rows.reduce(SparseLossAndGradient.of(op) if self.rows.sparse else op).fetch()

    def example_op(self) -> LossAndGradient:
        return self._op(np.zeros_like(self.ridges), self._constants, self._scales[0], False)

    def _op(self, position: Array, constants: Array, scale: Scale, keep: bool) -> LossAndGradient:
        origin, null = self.bases[0].shift, self.null
        scores = self.scores_at(position).astype(origin.dtype, "C")
        coefficients = Coefficients(origin, -scores[:, :-1], scores[:, -1])
        return LossAndGradient(coefficients, constants, scale, keep, null.family, null.offset)

    def position_of(self, model: tuple[Array, Array] | None) -> Array:
        """Of coefficients and intercepts. The default is the null model."""
        if model is None:
            model = np.zeros((len(self.scored), self.rows.width)), self.null.scores
        coefficients, intercepts = model
        scores = np.column_stack([coefficients, intercepts + coefficients @ self.origin])
        return (self.scored.T @ scores[:, : self.size]).ravel()

    def model_at(self, position: Array) -> tuple[Array, Array]:
        """The inverse of `position_of`. The intercepts of several classes sum to zero."""
        scores = self.scores_at(position)
        coefficients, at_origin = scores[:, :-1], scores[:, -1]
        if not self.problem.intercept:
            return coefficients, np.zeros_like(at_origin)
        intercepts = at_origin - coefficients @ self.origin
        return coefficients, intercepts - intercepts.mean() * (self.classes > 2)

    def scores_at(self, position: Array) -> Array:
        """For each scored class, its coefficients and its score at the origin."""
        scores = position.reshape(-1, self.size)
        scores = self.scored @ scores if self.rotated else scores
        if self.problem.intercept:
            return scores
        return np.column_stack([scores, scores @ self.origin])

    def by_unknowns(self, derivatives: Array) -> Array:
        """The chain rule: without an intercept, the score at the origin is not an unknown."""
        if self.problem.intercept:
            return derivatives
        return derivatives[:, :-1] + derivatives[:, -1:] * self.origin
