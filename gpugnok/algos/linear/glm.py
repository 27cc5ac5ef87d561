"""Generalised linear models, logistic regression among them: a penalised loss, minimised."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import linalg

from gpugnok.algos.linear import hessians, moments
from gpugnok.algos.linear.directions import steepest_slopes
from gpugnok.algos.linear.lbfgs import Point, minimise, slope_on_arrival
from gpugnok.algos.linear.objective import Objective, Problem
from gpugnok.algos.linear.preconditioners import HessianEstimates
from gpugnok.arrays import Array
from gpugnok.data.statistics import Statistics
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History
from gpugnok.fixedpoint import AccumulatorOverflow
from gpugnok.ops.linear.logistic import probabilities_row_buffer

# An outlier's score must be known to about this much, to be balanced between two coefficients.
_SCORE_RESOLUTION = 1e-3


class Inference(NamedTuple):
    #: For each score, that of its coefficients and then its intercept, at a dispersion of 1.
    covariances: Array
    #: Pearson's χ², for a regression.
    pearson: float


class GlmFit(NamedTuple):
    coefficients: Array
    intercepts: Array
    history: History
    #: Near the typical row.
    origin: Array
    #: Separation and rank are checked only without a penalty, which makes both harmless.
    separable: bool
    rank: int
    #: A column whose outliers kept the fit from converging, if there is one.
    unresolved: int | None
    inference: Inference | None


@np.errstate(over="ignore")  # a pass reports coefficients that overflow the rows' type
def fit_glm(
    rows: Partitions, columns: Statistics, problem: Problem, start: tuple[Array, Array] | None,
    *, max_iter: int, tol: float, inference: bool = False,
) -> GlmFit:  # fmt: skip
    """`start` holds the coefficients and intercepts of a warm start. `inference` is made only for
    a unique optimum without a penalty."""
    objective, history = Objective(rows, columns, problem), History()
    estimates = HessianEstimates(objective, max_iter)
    rows.expect(objective.example_op)
    point: Point | None = _first_point(objective, start)
    while point is not None:
        found = minimise(rows, objective, estimates, point, history, max_iter=max_iter, tol=tol)
        point = _past_outliers(objective, estimates, found.point, tol)
        history.converged &= point is None
        if len(history.loss) == max_iter:
            break

    position, unresolved = found.point.position, _unresolved(objective, found.point, tol)
    history.converged &= unresolved is None
    # So short a step needs no check, unless an outlier magnifies it.
    if history.converged and tol < 1e-2 and not len(objective.outliers.columns):
        position = found.beyond

    separable, rank, errors = False, rows.width, None
    if not problem.alpha:
        # Along a separating direction the curvature vanishes while the steps stay long.
        flat = -found.slope < 1e-4 * estimates.curvature_at_null_model(found.step)
        faultless = objective.classes > 1 and found.point.value < math.log(2) / columns.rows
        rank = estimates.rank()
        separable = bool(faultless or flat)
        if inference and history.converged and rank == rows.width and not separable:
            errors = _inference(objective, position)
    rows.forget(probabilities_row_buffer(objective.classes))
    model = objective.model_at(position)
    return GlmFit(*model, history, objective.origin, separable, rank, unresolved, errors)


def _first_point(objective: Objective, start: tuple[Array, Array] | None) -> Point:
    """A warm start that has no finite loss on these rows is dropped."""
    for model in (None,) if start is None else (start, None):
        if math.isfinite((point := objective.evaluate(objective.position_of(model))).value):
            return point
    raise AccumulatorOverflow


def _probes(objective: Objective, here: Point, tol: float) -> tuple[float, Array]:
    """The least gain that counts; and for each score and each column with outliers, the change of
    its coefficient over which the typical rows' curvature costs about that gain."""
    gain = max(tol, 100 * objective.epsilon) ** 2 * objective.dispersion(here.value)
    curvatures = objective.null.hessian.diagonal()[-len(objective.scored) :]
    return gain, np.sqrt(gain / curvatures)[:, None] / objective.outliers.scales


def _changed(objective: Objective, here: Point, score: int, column: int, change: float) -> Point:
    position = here.position.copy()
    position[column :: objective.size] += change * objective.scored[score]
    return objective.evaluate(position, hessians.exact_passes(objective) is not None)


def _past_outliers(
    objective: Objective, estimates: HessianEstimates, here: Point, tol: float
) -> Point | None:
    """A clearly better point that the curvature of outliers has hidden, if there is one."""
    if not len(columns := objective.outliers.columns):
        return None
    gain, changes = _probes(objective, here, tol)
    slopes = steepest_slopes(here.position, here.gradient, objective.l1)
    slopes = objective.scored @ slopes.reshape(-1, objective.size)[:, columns]
    for score, at in np.argwhere(np.abs(slopes) * changes > gain).tolist():
        change = -math.copysign(changes[score, at], slopes[score, at])
        there = _changed(objective, here, score, columns[at], change)
        if slope_on_arrival(objective, here, there) < -gain:
            estimates.ignore_outliers(columns[at])
            return there
    return None


def _unresolved(objective: Objective, here: Point, tol: float) -> int | None:
    """An outlier that disagrees with the other rows is a wall. One that stops a single coefficient
    does no harm. But the optimum may lie along one that stops several, where rounding hides it."""
    outliers, walls = objective.outliers, []
    far = np.flatnonzero(outliers.reaches * objective.epsilon**0.5 > 1 / _SCORE_RESOLUTION**0.5)
    if len(far) * len(objective.scored) < 2:
        return None
    gain, changes = _probes(objective, here, tol)
    for at, score, sign in product(far, range(len(objective.scored)), (-1, 1)):
        there = _changed(objective, here, score, outliers.columns[at], sign * changes[score, at])
        if not there.value < math.inf or slope_on_arrival(objective, here, there) > 1e3 * gain:
            walls.append(int(outliers.columns[at]))
        if len(walls) > 1:
            return walls[0]
    return None


def _inference(objective: Objective, position: Array) -> Inference | None:
    """From the inverse of Fisher's information, summed in float64."""
    if hessians.exact_passes(objective) is None:
        return None
    pearson, width, size = objective.pearson(position), objective.rows.width, objective.size
    information = objective.weight * hessians.exact_hessian(objective, moments.DOUBLE)
    lengths = moments.column_lengths(information.diagonal())
    try:
        factor = linalg.cho_factor(information / lengths / lengths[:, None])
    except linalg.LinAlgError:
        return None
    inverse = linalg.cho_solve(factor, np.diag(1 / lengths)) / lengths[:, None]
    blocks = inverse.reshape(-1, size, len(inverse) // size, size)
    by_score = np.einsum("ka,aibj,kb->kij", objective.scored, blocks, objective.scored)
    to_model = np.eye(width + 1, size)
    to_model[width, :width] = -objective.origin * objective.problem.intercept
    return Inference(to_model @ by_score @ to_model.T, pearson)
