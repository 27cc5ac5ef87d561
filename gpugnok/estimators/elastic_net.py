"""`gpugnok.ElasticNet` and `gpugnok.Lasso`."""

from typing import Any

import numpy as np
from scipy import sparse

from gpugnok.errors import InputError
from gpugnok.estimators.registry import SqlType
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.least_squares_model import Fitted, LinearModel, Objective
from gpugnok.estimators.shared.tasks import REGRESSION


class ElasticNet(LinearModel):
    """Least squares with both an L1 and an L2 penalty.

    As in scikit-learn, it minimises half the weighted mean of the squared residuals, plus
    `alpha * (l1_ratio * sum(abs(b)) + (1 - l1_ratio) * sum(b**2) / 2)`. A fit takes one pass over
    the rows, which all the candidates of a search share.

    Parameters
    ----------
    alpha : float, default=1.0
        The strength of the penalty. 0 gives ordinary least squares.
    l1_ratio : float, default=0.5
        The L1 penalty's share, from 0 (ridge regression) to 1 (the lasso).
    fit_intercept : bool, default=True
        Whether to fit an intercept. It is not penalised.
    precompute : bool, "auto" or array-like, default=False
        Accepted for scikit-learn's sake. The Gram matrix is always computed from the rows.
    max_iter : int, default=1000
        The most iterations. Each is a round of coordinate descent and Newton steps, which reads no
        rows. A few are usually enough.
    copy_X : bool, default=True
        Accepted for scikit-learn's sake. `X` is never changed.
    tol : float, default=1e-4
        The tolerance of a fit to more than 2,500 sparse columns. Any other goes on until the
        optimality conditions hold to rounding.
    warm_start : bool, default=False
        Whether to start from the last fit's coefficients.
    positive : bool, default=False
        Whether to keep every coefficient at or above zero.
    random_state : int, RandomState instance or None, default=None
        Accepted for scikit-learn's sake. The fit draws nothing.
    selection : {"cyclic", "random"}, default="cyclic"
        Accepted for scikit-learn's sake. Both give the same model.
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
        The coefficients. Those that the penalty removes are exactly zero.
    sparse_coef_ : sparse matrix of shape (1, n_features) or (n_targets, n_features)
        `coef_` in CSR format.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept; 0 if `fit_intercept` is false.
    n_iter_ : int or list of int
        The iterations, for each target if there are several.
    dual_gap_ : float or ndarray of shape (n_targets,)
        A bound on how far the objective is above its minimum.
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
    >>> import gpugnok as gg
    >>> X = [[-1.0, -1.0], [-1.0, 1.0], [1.0, -1.0], [1.0, 1.0]]
    >>> gg.ElasticNet(alpha=1.0).fit(X, [-2.1, -1.9, 1.9, 2.1]).coef_.round(6)
    array([1., 0.])
    """

    _algorithm = "elastic_net"
    _sql = SqlType(("elastic_net",), REGRESSION, standardize=True, weights="coefficients")
    _stored = (*LinearModel._stored, "n_iter_", "dual_gap_", "_errors")

    n_iter_: int | list[int]
    dual_gap_: Any

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        precompute: Any = False,
        max_iter: int = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.copy_X = copy_X
        self.tol = tol
        self.warm_start = warm_start
        self.positive = positive
        self.random_state = random_state
        self.selection = selection
        self.partitions = partitions
        self.device = device
        self.verbose = verbose

    @property
    def sparse_coef_(self) -> Any:
        """`coef_` in CSR format."""
        return sparse.csr_matrix(np.atleast_2d(self.coef_))

    def _objective(self) -> Objective:
        alpha = parameters.non_negative("alpha", self.alpha)
        ratio = parameters.non_negative("l1_ratio", self.l1_ratio)
        if ratio > 1:
            raise InputError(f"l1_ratio must be from 0 to 1, not {self.l1_ratio!r}")
        parameters.non_negative("tol", self.tol)
        parameters.choice("selection", self.selection, ("cyclic", "random"))
        return Objective(
            *self._flags(),
            l1=alpha * ratio,
            l2=alpha * (1 - ratio),
            averaged=True,
            max_iter=parameters.count("max_iter", self.max_iter),
            warm_start=parameters.flag("warm_start", self.warm_start),
        )

    def _own_attributes(self, fitted: Fitted, objective: Objective) -> dict[str, Any]:
        progress = {"n_iter_": fitted.iterations.tolist(), "dual_gap_": fitted.duality_gaps}
        return super()._own_attributes(fitted, objective) | progress


class Lasso(ElasticNet):
    """Least squares with an L1 penalty, which sets some coefficients to zero.

    As in scikit-learn, it minimises half the weighted mean of the squared residuals, plus
    `alpha * sum(abs(b))`. A fit takes one pass over the rows, which all the candidates of a search
    share.

    Parameters
    ----------
    alpha : float, default=1.0
        The strength of the penalty. 0 gives ordinary least squares.
    fit_intercept : bool, default=True
        Whether to fit an intercept. It is not penalised.
    precompute : bool, "auto" or array-like, default=False
        Accepted for scikit-learn's sake. The Gram matrix is always computed from the rows.
    max_iter : int, default=1000
        The most iterations. Each is a round of coordinate descent and Newton steps, which reads no
        rows. A few are usually enough.
    copy_X : bool, default=True
        Accepted for scikit-learn's sake. `X` is never changed.
    tol : float, default=1e-4
        The tolerance of a fit to more than 2,500 sparse columns. Any other goes on until the
        optimality conditions hold to rounding.
    warm_start : bool, default=False
        Whether to start from the last fit's coefficients.
    positive : bool, default=False
        Whether to keep every coefficient at or above zero.
    random_state : int, RandomState instance or None, default=None
        Accepted for scikit-learn's sake. The fit draws nothing.
    selection : {"cyclic", "random"}, default="cyclic"
        Accepted for scikit-learn's sake. Both give the same model.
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
        The coefficients. Those that the penalty removes are exactly zero.
    sparse_coef_ : sparse matrix of shape (1, n_features) or (n_targets, n_features)
        `coef_` in CSR format.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept; 0 if `fit_intercept` is false.
    n_iter_ : int or list of int
        The iterations, for each target if there are several.
    dual_gap_ : float or ndarray of shape (n_targets,)
        A bound on how far the objective is above its minimum.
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
    >>> import gpugnok as gg
    >>> X = [[-1.0, -1.0], [-1.0, 1.0], [1.0, -1.0], [1.0, 1.0]]
    >>> gg.Lasso(alpha=0.5).fit(X, [-2.1, -1.9, 1.9, 2.1]).coef_.round(6)
    array([1.5, 0. ])
    """

    _algorithm = "lasso"
    _sql = SqlType(("lasso",), REGRESSION, standardize=True, weights="coefficients")

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        precompute: Any = False,
        max_iter: int = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
    ) -> None:
        super().__init__(
            alpha,
            l1_ratio=1.0,
            fit_intercept=fit_intercept,
            precompute=precompute,
            max_iter=max_iter,
            copy_X=copy_X,
            tol=tol,
            warm_start=warm_start,
            positive=positive,
            random_state=random_state,
            selection=selection,
            partitions=partitions,
            device=device,
            verbose=verbose,
        )
