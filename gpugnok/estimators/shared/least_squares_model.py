"""What the regressions with a squared loss share. They differ only in their penalty."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
from scipy.linalg import LinAlgWarning
from sklearn.base import MultiOutputMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from gpugnok.algos.linear import wide_sparse
from gpugnok.algos.linear.few_rows import FewRows
from gpugnok.algos.linear.hessians import LARGEST_MATRIX
from gpugnok.algos.linear.least_squares import LeastSquaresProblem, Solution, least_squares
from gpugnok.algos.linear.moments import Summary
from gpugnok.arrays import Array
from gpugnok.data.encoding.learning import Recipe
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History
from gpugnok.errors import InputError, warn
from gpugnok.estimators.inspection.linear import LinearInspection
from gpugnok.estimators.moments import (
    MomentColumns,
    MomentsEstimator,
    SummarisedRows,
    in_source_units,
)
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.base import FitSize, Training
from gpugnok.estimators.shared.predicting import Regressor
from gpugnok.estimators.shared.summary_table import linear_summary
from gpugnok.estimators.shared.supervised import check_shapes, linear_recipe, linear_scores
from gpugnok.ops.base import RowBuffer


class Objective(NamedTuple):
    """Σ w·(y − x·b)² / 2 + l1·Σ|b| + l2·Σ b² / 2, and how to seek its minimum."""

    intercept: bool
    positive: bool
    l1: float
    #: One for all targets, or one for each.
    l2: float | Array
    #: Whether the squares are divided by the total weight.
    averaged: bool = False
    max_iter: int = 1000
    warm_start: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether it is ordinary least squares, for which the classical tests hold."""
        return not (self.positive or self.l1 or np.count_nonzero(self.l2))


class Fitted(NamedTuple):
    """A solution in the source's units. Arrays have a row for each target, unless y was flat."""

    coef: Array
    intercept: Any
    coef_errors: Array
    intercept_errors: Any
    rank: int
    iterations: Any
    duality_gaps: Any


class LinearModel(MultiOutputMixin, Regressor, LinearInspection, MomentsEstimator):
    """A subclass gives its `_objective`, and chooses its own attributes from the solution."""

    _stored: ClassVar[tuple[str, ...]] = (
        *("coef_", "intercept_", "_origin", "_summary", "_target_names"),
        *("_has_intercept", "_degrees_of_freedom"),
    )
    #: Whether a ridge regression gets standard errors, and a y of one column keeps that shape.
    _is_ordinary = False

    fit_intercept: bool
    positive: bool
    copy_X: bool
    alpha: Any
    tol: float
    coef_: Array
    intercept_: Any
    _origin: Array
    _has_intercept: bool
    #: Of the residuals. None unless the objective was plain.
    _degrees_of_freedom: int | None
    #: The standard errors of the coefficients and of the intercepts, if the objective was plain.
    _errors: tuple[Array, Any] | None

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the coefficients, to rows or to their `Moments`.

        Parameters
        ----------
        X : array-like, DataFrame, Source, Dataset or Moments
            Training rows, of shape (n_samples, n_features), on the host or on a GPU. Numbers must
            be finite. A frame's text and categorical columns are one-hot encoded, and its dates
            count days. `Moments` carry their own targets and weights.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
            Target values, which are read in the float type of `X`. Omit them if `X` is `Moments`,
            or a `Dataset` with a label.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row; None weighs all rows equally. A `Dataset` carries
            its own weights.

        Returns
        -------
        self : object
            The fitted estimator.

        Warns
        -----
        LinAlgWarning
            If there is no penalty, and the features lack full rank.
        ConvergenceWarning
            If `max_iter` ends a fit with an L1 penalty or `positive` before it reaches the optimum.
        """
        return self._fit(X, y, sample_weight, more=False)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add a batch of rows to all those fitted so far, and solve again.

        The model keeps only the rows' moments, so its memory does not grow. It cannot follow a
        `fit` that kept none: one on encoded columns, or on more than 128 columns with no more rows
        than columns.

        Parameters
        ----------
        X : array-like, DataFrame, Source, Dataset or Moments
            A batch of rows of any size, with columns of numbers only; or its `Moments`.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
            The batch's target values. Omit them if `X` is `Moments`, or a `Dataset` with a label.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row; None weighs all rows equally. A `Dataset` carries
            its own weights.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        return self._fit(X, y, sample_weight, more=True)

    def summary(self, level: float = 0.95) -> pa.Table:
        """Tabulate the coefficients, with their standard errors, t tests and intervals.

        The tests assume independent normal residuals whose variance is inverse to their weight.
        They do not hold under a penalty or with `positive`, so all columns after `coefficient` are
        then NULL, as they are when no degrees of freedom are left.

        Parameters
        ----------
        level : float, default=0.95
            The confidence level of the intervals, between 0 and 1.

        Returns
        -------
        table : pyarrow.Table
            The columns `term`, `coefficient`, `std_error`, `statistic`, `p_value`, `lower` and
            `upper`, after `target` if there are several. The terms are "intercept", if one was
            fitted, and then `encoded_features_`.
        """
        check_is_fitted(self)
        intercept, freedom = self._inference()
        errors = None if freedom is None else self._standard_errors()
        coef_errors, intercept_errors = errors or (None, None)
        targets = self._target_names or range(self._target_count())
        return linear_summary(
            self,
            coef_errors,
            intercept_errors,
            level,
            intercept=intercept,
            degrees_of_freedom=freedom,
            key=("target", list(targets)),
        )

    def _objective(self) -> Objective:
        """This also checks the parameters."""
        raise NotImplementedError

    def _own_attributes(self, fitted: Fitted, objective: Objective) -> dict[str, Any]:
        errors = (fitted.coef_errors, fitted.intercept_errors) if objective.is_plain else None
        return {"_errors": errors}

    def _inference(self) -> tuple[bool, int | None]:
        return self._has_intercept, self._degrees_of_freedom

    def _standard_errors(self) -> tuple[Array, Any] | None:
        return self._errors

    def _flags(self) -> tuple[bool, bool]:
        parameters.flag("copy_X", self.copy_X)
        intercept = parameters.flag("fit_intercept", self.fit_intercept)
        return intercept, parameters.flag("positive", self.positive)

    def _recipe(self) -> Recipe:
        # Under `positive`, dropping a level would forbid the others to lie below it.
        is_plain = np.array_equiv(self.alpha, 0) and not self.positive
        return linear_recipe(self.fit_intercept, penalised=not is_plain)

    def _bytes(self, size: FitSize) -> int:
        return 8 * size.device_rows + 64 * (size.width + size.outputs) ** 2

    def _target_count(self) -> int:
        return np.size(self.intercept_)

    def _raw_scores(self, rows: Partitions) -> RowBuffer:
        return linear_scores(self, rows, flat=np.ndim(self.coef_) == 1)

    def _check_restored(self) -> None:
        super()._check_restored()
        check_shapes(self)
        errors = self._standard_errors()
        if errors and [*map(np.shape, errors)] != [self.coef_.shape, np.shape(self.intercept_)]:
            raise ValueError("the standard errors do not fit coef_")

    def _fit(self, X: Any, y: Any, sample_weight: Any, more: bool) -> Self:
        objective = self._objective()
        solve, iterate = partial(self._solve, objective), partial(self._iterate, objective)
        return self._fit_moments(solve, X, y, sample_weight, more, iterate)

    def _iterate(
        self, objective: Objective, run: Training, schema: MomentColumns
    ) -> tuple[dict[str, Any], History]:
        """For wide sparse rows. With no Gram matrix there are no standard errors and no gap."""
        assert run.targets is not None
        columns, width, targets = run.columns, schema.width, run.targets.table.width
        if objective.positive:
            raise InputError(
                f"positive=True takes at most {LARGEST_MATRIX:,} sparse columns, not {width:,}"
            )
        if np.size(objective.l2) not in (1, targets):
            raise InputError(f"alpha has {np.size(objective.l2)} values, for {targets} targets")
        weight = 1.0 if objective.averaged else columns.weight
        l1, l2 = objective.l1 / weight, np.full(targets, objective.l2 / weight)
        problem = wide_sparse.SparseProblem(
            objective.intercept, l1, l2, objective.max_iter, self.tol
        )
        start = self._start(schema, targets) if objective.warm_start else None
        fits = wide_sparse.sparse_least_squares(
            run.rows, columns, run.targets.table, problem, start
        )
        coefficients, intercepts, histories = zip(*fits, strict=True)

        history = next((own for own in histories if not own.converged), histories[0])
        if not history.converged:
            warn(
                f"the optimum was not reached in {len(history.loss)} iterations; raise the "
                "penalty, tol or any max_iter, or pass float64",
                ConvergenceWarning,
            )
        # An upper bound: finding the rank would take the Gram matrix.
        varying = (columns.low < columns.high) | ((columns.low != 0) & (not objective.intercept))
        rank = min(int(np.count_nonzero(varying)), columns.rows - objective.intercept)
        if rank < width and not (l1 or l2.all()):
            warn(
                f"the {width} features have a rank of at most {rank}, so without a penalty the "
                "coefficients are not unique",
                LinAlgWarning,
            )
        b, unknown = np.array(coefficients), np.full(targets, np.nan)
        solution = Solution(b, np.array(intercepts), np.nan * b, unknown, unknown, rank)
        progress = np.array([len(own.loss) for own in histories]), unknown
        fitted = self._attributes(objective, solution, columns.rows, columns.mean, schema, progress)
        return fitted | {"_degrees_of_freedom": None}, history

    def _solve(
        self,
        objective: Objective,
        summary: Summary | FewRows,
        schema: MomentColumns,
        source: SummarisedRows,
    ) -> tuple[dict[str, Any], History]:
        width, targets = schema.width, len(summary.mean) - schema.width
        if np.size(objective.l2) not in (1, targets):
            raise InputError(f"alpha has {np.size(objective.l2)} values, for {targets} targets")
        weight = summary.weight if objective.averaged else 1.0
        l1, l2 = objective.l1 * weight, np.full(targets, objective.l2 * weight)
        if not np.isfinite(l1 + l2.max()):
            raise InputError(f"alpha={self.alpha!r}, times the total weight, is too large")
        iterations, gaps, converged = np.ones(targets, int), np.zeros(targets), True

        if l1 or objective.positive:
            # Importing this loads Numba, which least squares on a GPU does not need.
            from gpugnok.algos.linear import penalised

            problem = penalised.PenalisedProblem(
                width, l1, l2, objective.intercept, objective.positive, objective.max_iter
            )
            start = self._start(schema, targets) if objective.warm_start else None
            found = penalised.penalised_least_squares(problem, summary, source, start)
            b, intercepts, residual, gaps, iterations, converged = found
            solution = Solution(b, intercepts, np.nan * b, np.nan * intercepts, residual, width)
        else:
            solution = _ridge(self._problem(objective, schema), l2, summary, source)

        if not converged:
            warn(
                f"the optimum was not reached in max_iter={objective.max_iter} iterations; raise "
                "it or the penalty, or drop columns that nearly repeat others",
                ConvergenceWarning,
            )
        if solution.rank < width and not l2.all():
            warn(
                f"the {width} features have rank {solution.rank}: some are constant or follow "
                "from others, or there are too few rows; the coefficients of least norm "
                "were chosen",
                LinAlgWarning,
            )
        progress = iterations, gaps / weight
        fitted = self._attributes(objective, solution, summary.rows, summary.mean, schema, progress)
        return fitted, History([float(solution.residual.mean() / summary.weight)], bool(converged))

    def _problem(self, objective: Objective, schema: MomentColumns) -> LeastSquaresProblem:
        """For a ridge penalty that all targets share, on squares that are not averaged."""
        origin = 0.0 if schema.encoding is None else schema.encoding.encode(np.zeros(schema.width))
        alpha = float(np.max(objective.l2))
        return LeastSquaresProblem(
            schema.width, alpha, objective.intercept, self._is_ordinary, origin
        )

    def _start(self, schema: MomentColumns, targets: int) -> Array | None:
        """The last fit's coefficients, if they have the right shape. Any start is sound."""
        last = np.atleast_2d(np.asarray(getattr(self, "coef_", ()), np.float64))
        if last.shape != (targets, schema.width):
            return None
        return last if schema.encoding is None else last / schema.encoding.factors

    def _attributes(
        self,
        objective: Objective,
        solution: Solution,
        rows: int,
        mean: Array,
        schema: MomentColumns,
        progress: tuple[Array, Array],
    ) -> dict[str, Any]:
        coef, intercepts, coef_errors, intercept_errors = solution[:4]
        if (encoding := schema.encoding) is not None:
            intercepts = intercepts + coef @ encoding.encode(np.zeros(schema.width))
            coef, coef_errors = coef * encoding.factors, coef_errors * encoding.factors
        at = 0 if schema.flat or (len(coef) == 1 and not self._is_ordinary) else slice(None)
        fitted = Fitted(
            *(coef[at], intercepts[at], coef_errors[at], intercept_errors[at]),
            *(solution.rank, progress[0][at], progress[1][at]),
        )
        freedom = int(rows - solution.rank - objective.intercept) if objective.is_plain else None
        return {
            "coef_": fitted.coef,
            "intercept_": fitted.intercept,
            "_origin": in_source_units(mean[: schema.width], schema),
            "_has_intercept": objective.intercept,
            "_degrees_of_freedom": freedom,
            **self._own_attributes(fitted, objective),
        }


def _ridge(
    problem: LeastSquaresProblem, alphas: Array, summary: Summary | FewRows, source: SummarisedRows
) -> Solution:
    """Each target's row of the solution for its own penalty."""
    solutions = {
        alpha: least_squares(replace(problem, alpha=alpha), summary, source)
        for alpha in dict.fromkeys(alphas.tolist())
    }
    if len(solutions) == 1:
        return solutions[alphas[0]]
    rows = [[part[at] for part in solutions[alpha][:-1]] for at, alpha in enumerate(alphas)]
    parts: list[Any] = [np.array(part) for part in zip(*rows, strict=True)]
    return Solution._make([*parts, min(solution.rank for solution in solutions.values())])
