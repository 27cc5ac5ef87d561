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
from gpugnok.estimators.registry import SqlType
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.predicting import Regressor
from gpugnok.estimators.shared.supervised import check_shapes, linear_recipe, linear_scores
from gpugnok.estimators.shared.tasks import REGRESSION
from gpugnok.ops.base import RowBuffer


class LinearRegression(MultiOutputMixin, Regressor, MomentsEstimator):
    """Ordinary least squares, or ridge regression.

    A fit takes one pass over the rows. Where that would lose more than three digits, as with
    strongly correlated columns, up to three more passes in float64 refine the solution.

    Parameters
    ----------
    fit_intercept : bool, default=True
        Whether to fit an intercept. It is not penalised.
    alpha : float, default=0.0
        The strength of the ridge penalty on the sum of squared coefficients, as in scikit-learn's
        `Ridge`. 0 gives ordinary least squares.
    partitions : int or "auto", default=1
        How many pieces the rows are split into; "auto" is one for each GPU. A fit uses at most this
        many devices. The number does not change the model.
    device : str, default="auto"
        Where to run. "auto" takes the GPUs if there are any, and otherwise the CPU. The other
        values are "cpu", "cuda", a list of GPUs such as "cuda:0,2", and "emulated" or "emulated:N",
        which run the CUDA kernels slowly on the CPU, for tests.
    verbose : bool or int, default=False
        Whether to draw a progress bar on standard error.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients. If the features lack full rank, this is the solution of least norm.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept; 0 if `fit_intercept` is false.
    coef_stderr_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The standard errors of `coef_`. They assume independent residuals whose variance is inverse
        to their weight, and are NaN if no degrees of freedom are left.
    intercept_stderr_ : float or ndarray of shape (n_targets,)
        The standard error of `intercept_`.
    rank_ : int
        The rank of the features. With a ridge penalty, it is their number.
    n_features_in_ : int
        The number of columns seen in `fit`, before any encoding.
    feature_names_in_ : ndarray of shape (n_features,)
        The columns' names. Present only if the training rows had names.
    encoded_features_ : list of str
        A name for each column that the model works on: "x" for a number, or "x=level" for the
        indicator of a category.
    report_ : Report
        Where the fit ran and what it cost. Print it, or call its `to_dict`.

    Examples
    --------
    >>> import numpy as np
    >>> import gpugnok as gg
    >>> X = np.array([[0.0, 1.0], [1.0, 0.0], [2.0, 2.0], [3.0, 1.0]])
    >>> model = gg.LinearRegression().fit(X, X @ [2.0, -1.0] + 5)
    >>> model.coef_.round(6)
    array([ 2., -1.])
    >>> model.predict([[4.0, 4.0]]).round(6)
    array([9.])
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
        """Fit the coefficients, to rows or to their `Moments`.

        Parameters
        ----------
        X : array-like, DataFrame, Source, Dataset or Moments
            Training rows, of shape (n_samples, n_features), on the host or on a GPU. Values must be
            finite numbers. To use text or categorical columns, pass a `Dataset`, which encodes
            them. `Moments` carry their own targets and weights.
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
            If the features lack full rank.
        """
        self._problem(0)
        return self._fit_moments(self._solve, X, y, sample_weight, partial=False)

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
