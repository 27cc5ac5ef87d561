"""Least squares on sparse rows with too many columns for a Gram matrix.

It is the Gaussian family of the generalised linear models, fitted to one target at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from gpugnok.algos.linear.directions import Preconditioner
from gpugnok.algos.linear.glm import fit_glm
from gpugnok.algos.linear.hessians import LARGEST_MATRIX
from gpugnok.algos.linear.lbfgs import minimise
from gpugnok.algos.linear.objective import NullModel, Objective, Problem
from gpugnok.arrays import Array
from gpugnok.data.statistics import Statistics, measure
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.host import HostTable
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History
from gpugnok.ops.linear.families import GAUSSIAN


class SparseProblem(NamedTuple):
    """Σ w·(y − x·b)² / (2·Σ w) + l1·Σ|b| + l2·Σ b² / 2."""

    intercept: bool
    l1: float
    #: One for each target.
    l2: Array
    max_iter: int
    tol: float


class TargetFit(NamedTuple):
    coefficients: Array
    intercept: float
    history: History


def suits(rows: Partitions) -> bool:
    return rows.sparse and rows.width > LARGEST_MATRIX


def sparse_least_squares(
    rows: Partitions,
    columns: Statistics,
    targets: Table,
    problem: SparseProblem,
    start: Array | None,
) -> Iterator[TargetFit]:
    """`start` has the coefficients of a warm start, in a row for each target."""
    for target, l2 in enumerate(problem.l2.tolist()):
        with _with_one_target(rows, targets, target) as (own, values):
            null = NullModel.of_numbers(GAUSSIAN, values, float(np.finfo(rows.dtype).eps))
            alpha = problem.l1 + l2
            penalised = Problem(null, problem.intercept, alpha, alpha and problem.l1 / alpha)
            if not alpha and columns.rows <= rows.width:
                yield _least_norm(Objective(own, columns, penalised), problem)
                continue
            model = None
            if start is not None:
                model = start[target][None], values.mean - start[target] @ columns.mean
            fit = fit_glm(
                own, columns, penalised, model, max_iter=problem.max_iter, tol=problem.tol
            )
            yield TargetFit(fit.coefficients[0], fit.intercepts[0], fit.history)


@contextmanager
def _with_one_target(
    rows: Partitions, targets: Table, column: int
) -> Iterator[tuple[Partitions, Statistics]]:
    if targets.width == 1:
        yield rows, measure(rows, targets)
        return
    table = HostTable(targets.column(column).astype(rows.dtype)[:, None])
    with rows.beside(rows.placement.with_targets(table)) as own:
        yield own, measure(own, table)


class _SameScales:
    """A preconditioner that centres the columns and scales them all alike. From zero, every step
    then lies in the span of the centred rows, as the solution of least norm does."""

    def __init__(self, objective: Objective) -> None:
        columns, self._intercept = objective.columns, objective.problem.intercept
        self._gaps = columns.mean - objective.origin
        squares = np.square(columns.deviation) + (not self._intercept) * np.square(columns.mean)
        self._square = float(squares.mean()) or 1.0

    def renewal_cost(self, iteration: int) -> None:
        return None

    def is_exact(self, iteration: int) -> bool:
        return False

    def at(self, iteration: int, position: Array) -> Preconditioner:
        def solve(gradient: Array) -> Array:
            if not self._intercept:
                return gradient / self._square
            slopes = (gradient[:-1] - gradient[-1] * self._gaps) / self._square
            return np.append(slopes, gradient[-1] - self._gaps @ slopes)

        return Preconditioner(solve, diagonal=True)


def _least_norm(objective: Objective, problem: SparseProblem) -> TargetFit:
    """With no more rows than columns many solutions fit alike, and they predict differently."""
    start, history = objective.evaluate(objective.position_of(None)), History()
    found = minimise(
        *(objective.rows, objective, _SameScales(objective), start, history),
        max_iter=problem.max_iter,
        tol=problem.tol,
    )
    coefficients, intercepts = objective.model_at(found.point.position)
    # A perfect fit leaves no residual to measure the last steps against.
    history.converged |= found.point.value <= problem.tol**2 * start.value
    return TargetFit(coefficients[0], intercepts[0], history)
