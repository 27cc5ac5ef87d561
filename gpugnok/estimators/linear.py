"""`gpugnok.LinearRegression`."""

from typing import Any, Self

import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.base import MultiOutputMixin

from gpugnok.algos.linear import least_squares
from gpugnok.algos.linear.few_rows import FewRows
from gpugnok.algos.linear.moments import Summary
from gpugnok.arrays import Array
from gpugnok.data.encoding.learning import Recipe
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import warn
from gpugnok.estimators.moments import (
    MomentColumns,
    MomentsEstimator,
    SummarisedRows,
    in_source_units,
)
from gpugnok.estimators.registry import (
    REGRESSION,
    SqlType,
)
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.predicting import Regressor
from gpugnok.estimators.shared.supervised import check_shapes, linear_recipe, linear_scores
from gpugnok.ops.base import RowBuffer


class LinearRegression(MultiOutputMixin, Regressor, MomentsEstimator):
    """Least squares or ridge regression, from one pass over well-conditioned rows.

    Parameters
    ----------
    fit_intercept : bool
    alpha : float
        The ridge penalty on the squared coefficients, as in scikit-learn's `Ridge`.
    partitions, device, verbose
        As for `KMeans`.

    Attributes
    ----------
    coef_, intercept_, rank_, n_features_in_, feature_names_in_
        As in scikit-learn. Where rank is lost, `coef_` is the answer of least norm.
    coef_stderr_, intercept_stderr_
        Standard errors, for independent residuals whose variance is inverse to their weight.
    report_
    """

    _algorithm = "linear_regression"
    _sql = SqlType(("linear_regression",), REGRESSION, weights="coefficients")
    _stored = (
        "coef_",
        "intercept_",
        "coef_stderr_",
        "intercept_stderr_",
        "rank_",
        "_origin",
        "_summary",
        "_target_names",
    )

    coef_: Array
    intercept_: Any
    _origin: Array

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        alpha: float = 0.0,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.alpha = alpha
        self.partitions = partitions
        self.device = device
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """`X` is an array, a frame, a `Dataset` or `Moments`. `y` may have many columns."""
        self._problem(0)
        return self._fit_moments(self._solve, X, y, sample_weight, partial=False)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add rows, or `Moments`, to all those fitted so far."""
        self._problem(0)
        return self._fit_moments(self._solve, X, y, sample_weight, partial=True)

    def _recipe(self) -> Recipe:
        return linear_recipe(self.fit_intercept, penalised=self.alpha != 0)

    def _target_count(self) -> int:
        return np.size(self.intercept_)

    def _raw_scores(self, rows: Partitions) -> RowBuffer:
        return linear_scores(self, rows, flat=np.ndim(self.coef_) == 1)

    def _problem(self, features: int) -> least_squares.LeastSquaresProblem:
        alpha = parameters.non_negative("alpha", self.alpha)
        return least_squares.LeastSquaresProblem(
            features, alpha, parameters.flag("fit_intercept", self.fit_intercept)
        )

    def _solve(
        self, summary: Summary | FewRows, schema: MomentColumns, source: SummarisedRows
    ) -> tuple[dict[str, Any], float]:
        solution = least_squares.least_squares(self._problem(schema.width), summary, source)
        if solution.rank < schema.width:
            warn(
                f"the {schema.width} features have rank {solution.rank}: some are constant or "
                "follow from others, or there are too few rows; the coefficients of least norm "
                "were chosen",
                LinAlgWarning,
            )
        loss = float(solution.residual.mean() / summary.weight)
        return attributes(solution, summary.mean[: schema.width], schema), loss

    def _check_restored(self) -> None:
        super()._check_restored()
        check_shapes(self)


def attributes(
    solution: least_squares.Solution, mean: Array, schema: MomentColumns
) -> dict[str, Any]:
    coef, intercepts, coef_errors, intercept_errors = solution[:4]
    if (encoding := schema.encoding) is not None:
        zero = encoding.encode(np.zeros(schema.width))
        if zero.any():  # its error is known only at the encoded zero
            intercepts, intercept_errors = intercepts + coef @ zero, intercept_errors * np.nan
        coef, coef_errors = coef * encoding.factors, coef_errors * encoding.factors
    at = 0 if schema.flat else slice(None)
    return {
        "coef_": coef[at],
        "intercept_": intercepts[at],
        "coef_stderr_": coef_errors[at],
        "intercept_stderr_": intercept_errors[at],
        "rank_": solution.rank,
        "_origin": in_source_units(mean, schema),
    }
