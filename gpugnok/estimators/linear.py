"""`gpugnok.LinearRegression`."""

from typing import Any, Self

from gpugnok.arrays import Array
from gpugnok.errors import InputError
from gpugnok.estimators.registry import SqlType
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.least_squares_model import Fitted, LinearModel, Objective
from gpugnok.estimators.shared.tasks import REGRESSION


class LinearRegression(LinearModel):
    """Ordinary least squares, or ridge regression.

    A fit takes one pass over the rows. Where rounding would change the answer, as with strongly
    correlated columns, further passes in float64 refine it.

    Parameters
    ----------
    fit_intercept : bool, default=True
        Whether to fit an intercept. It is not penalised.
    alpha : float, default=0.0
        The strength of the ridge penalty on the sum of squared coefficients, as in scikit-learn's
        `Ridge`. 0 gives ordinary least squares.
    positive : bool, default=False
        Whether to keep every coefficient at or above zero.
    copy_X : bool, default=True
        Accepted for scikit-learn's sake. `X` is never changed.
    tol : float, default=1e-6
        The tolerance of a fit to more than 2,500 sparse columns. Any other solution is exact.
    n_jobs : int or None, default=None
        The CPU threads of a fit. None or a negative number takes the `threads` setting, which by
        default is all cores.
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
        to their weight, and are NaN with `positive`, or if no degrees of freedom are left.
    intercept_stderr_ : float or ndarray of shape (n_targets,)
        The standard error of `intercept_`.
    rank_ : int
        The rank of the features. With a ridge penalty or `positive`, it is their number.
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
    _stored = (*LinearModel._stored, "coef_stderr_", "intercept_stderr_", "rank_")
    _is_ordinary = True

    coef_stderr_: Array
    intercept_stderr_: Any
    rank_: int

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        alpha: float = 0.0,
        positive: bool = False,
        copy_X: bool = True,
        tol: float = 1e-6,
        n_jobs: int | None = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.alpha = alpha
        self.positive = positive
        self.copy_X = copy_X
        self.tol = tol
        self.n_jobs = n_jobs
        self.partitions = partitions
        self.device = device
        self.verbose = verbose

    def _objective(self) -> Objective:
        parameters.non_negative("tol", self.tol)
        return Objective(*self._flags(), 0.0, parameters.non_negative("alpha", self.alpha))

    def _fit(self, X: Any, y: Any, sample_weight: Any, more: bool) -> Self:
        with parameters.threads(self.n_jobs):
            return super()._fit(X, y, sample_weight, more)

    def _own_attributes(self, fitted: Fitted, objective: Objective) -> dict[str, Any]:
        errors = {"coef_stderr_": fitted.coef_errors, "intercept_stderr_": fitted.intercept_errors}
        return {**errors, "rank_": fitted.rank}

    def _standard_errors(self) -> tuple[Array, Any]:
        return self.coef_stderr_, self.intercept_stderr_

    def _inference(self) -> tuple[bool, int | None]:
        """A model from release 0.1.0 has its number of rows only if it kept its moments."""
        if hasattr(self, "_has_intercept"):
            return super()._inference()
        intercept = bool(self.fit_intercept)
        if self.alpha:
            return intercept, None
        if not hasattr(self, "_summary"):
            raise InputError(
                "this model was fitted by gpugnok 0.1.0, which did not keep its degrees of "
                "freedom, so it has no p-values; fit it again, or read coef_ and coef_stderr_"
            )
        return intercept, self._summary.rows - self.rank_ - intercept
