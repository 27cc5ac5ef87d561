"""Logistic regression, binary and multinomial: the penalised log loss, minimised by L-BFGS."""

import math
from typing import NamedTuple

import numpy as np

from gpugnok.algos.linear.lbfgs import minimise
from gpugnok.algos.linear.log_loss import LogisticProblem, LogLoss
from gpugnok.algos.linear.preconditioners import HessianEstimates
from gpugnok.arrays import Array
from gpugnok.data.statistics import Statistics
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History
from gpugnok.fixedpoint import AccumulatorOverflow
from gpugnok.ops.linear.logistic import probabilities_row_buffer


class LogisticFit(NamedTuple):
    coefficients: Array
    intercepts: Array
    history: History
    #: Separability and rank are checked only without a penalty, which makes both harmless.
    separable: bool
    rank: int


@np.errstate(over="ignore")  # a pass reports coefficients that overflow the rows' type
def logistic_regression(
    rows: Partitions,
    columns: Statistics,
    problem: LogisticProblem,
    start: tuple[Array, Array] | None,
    *,
    max_iter: int,
    tol: float,
) -> LogisticFit:
    """`start` holds the coefficients and intercepts of a warm start."""
    loss = LogLoss(rows, columns, problem)
    hessians = HessianEstimates(loss, max_iter)
    rows.expect(lambda: loss.op_at(loss.position_of(None)))
    first = hessians.start_from_moments() if start is None else None
    first = first or loss.evaluate(loss.position_of(start))
    if not math.isfinite(first.value):
        raise AccumulatorOverflow
    found = minimise(rows, loss, hessians, first, max_iter=max_iter, tol=tol)
    rows.forget(probabilities_row_buffer(loss.classes))

    separable, rank = False, rows.width
    if not problem.penalty:
        # Along a separating direction the curvature vanishes while the steps stay long.
        flat = -found.slope < 1e-4 * hessians.curvature_at_priors(found.step)
        separable, rank = bool(flat or found.value < math.log(2) / columns.rows), hessians.rank()
    return LogisticFit(*loss.model_at(found.position), found.history, separable, rank)
