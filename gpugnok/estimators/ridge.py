"""`gpugnok.Ridge`."""

from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.errors import InputError
from gpugnok.estimators.registry import SqlType
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.least_squares_model import Fitted, LinearModel, Objective
from gpugnok.estimators.shared.tasks import REGRESSION

_SOLVERS = ("auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs")


class Ridge(LinearModel):
    """Least squares with an L2 penalty.

    It minimises `sum(w * (y - X @ b)**2) + alpha * sum(b**2)`, as scikit-learn's `Ridge` does. A
    fit takes one pass over the rows, which all the candidates of a search share.

    Parameters
    ----------
    alpha : float or array-like of shape (n_targets,), default=1.0
        The strength of the penalty, for all targets or for each. 0 gives ordinary least squares.
    fit_intercept : bool, default=True
        Whether to fit an intercept. It is not penalised.
    copy_X : bool, default=True
        Accepted for scikit-learn's sake. `X` is never changed.
    max_iter : int or None, default=None
        The most iterations of a fit with `positive`, or to more than 2,500 sparse columns. None is
        1,000.
    tol : float, default=1e-4
        The tolerance of a fit to more than 2,500 sparse columns. Any other solution is exact.
    solver : str, default="auto"
        Any of scikit-learn's solvers is accepted. All give the same model.
    positive : bool, default=False
        Whether to keep every coefficient at or above zero.
    random_state : int, RandomState instance or None, default=None
        Accepted for scikit-learn's sake. The fit draws nothing.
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
        The coefficients.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept; 0 if `fit_intercept` is false.
    n_iter_ : ndarray of shape (n_targets,)
        The iterations for each target. There is one, except where `max_iter` applies.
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
    >>> model = gg.Ridge(alpha=2.0).fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> model.coef_.round(6)
    array([1.])
    >>> model.predict([[3.0]]).round(6)
    array([5.])
    """

    _algorithm = "ridge"
    _sql = SqlType(("ridge",), REGRESSION, standardize=True, weights="coefficients")
    _stored = (*LinearModel._stored, "n_iter_", "_errors")

    n_iter_: Array

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.max_iter = max_iter
        self.tol = tol
        self.solver = solver
        self.positive = positive
        self.random_state = random_state
        self.partitions = partitions
        self.device = device
        self.verbose = verbose

    def _objective(self) -> Objective:
        parameters.non_negative("tol", self.tol)
        parameters.choice("solver", self.solver, _SOLVERS)
        given = np.asarray(self.alpha, object)
        if given.ndim > 1 or not given.size:
            raise InputError(f"alpha must be a number, or one for each target; not {self.alpha!r}")
        alphas = [parameters.non_negative("alpha", alpha) for alpha in given.flat]
        l2 = alphas[0] if len(alphas) == 1 else np.array(alphas)
        objective = Objective(*self._flags(), 0.0, l2)
        if self.max_iter is None:
            return objective
        return objective._replace(max_iter=parameters.count("max_iter", self.max_iter))

    def _own_attributes(self, fitted: Fitted, objective: Objective) -> dict[str, Any]:
        iterations = np.atleast_1d(fitted.iterations)
        return {**super()._own_attributes(fitted, objective), "n_iter_": iterations}
