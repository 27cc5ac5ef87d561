"""Generalised linear models for numbers: Poisson, gamma and Tweedie regression."""

import math
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from sklearn.exceptions import DataConversionWarning
from sklearn.metrics import d2_tweedie_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from gpugnok.algos.linear.objective import NullModel
from gpugnok.arrays import Array
from gpugnok.data.encoding.learning import Recipe
from gpugnok.data.inputs import as_host_array
from gpugnok.data.offsets import Offsets
from gpugnok.data.targets import as_quantities
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import InputError, warn
from gpugnok.estimators.inspection.linear import LinearInspection
from gpugnok.estimators.registry import SqlType
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.base import Training
from gpugnok.estimators.shared.glm_model import Settings, solve, warn_of
from gpugnok.estimators.shared.predicting import Regressor, taken
from gpugnok.estimators.shared.summary_table import linear_summary
from gpugnok.estimators.shared.supervised import (
    check_shapes,
    linear_recipe,
    linear_scores,
    truth_and_weights,
)
from gpugnok.estimators.shared.tasks import REGRESSION
from gpugnok.fixedpoint import AccumulatorOverflow
from gpugnok.ops.base import RowBuffer
from gpugnok.ops.linear.families import GAMMA, POISSON, Family, Link, tweedie
from gpugnok.ops.linear.logistic import InverseLink

_SOLVERS = ("lbfgs", "newton-cholesky")


class _GeneralisedLinear(Regressor, LinearInspection):
    _stored = (
        *("coef_", "intercept_", "coef_stderr_", "intercept_stderr_", "n_iter_"),
        *("_origin", "_training_mean", "_power", "_log_link", "_offset_column"),
    )
    _takes_offset = True
    _default_metric = None
    #: Whether the family fixes the dispersion at 1. Otherwise the residuals estimate it.
    _unit_dispersion: ClassVar[bool] = False

    coef_: Array
    intercept_: float
    coef_stderr_: Array
    intercept_stderr_: float
    #: Of the last fit, whatever the parameters have been set to since.
    _power: float
    _log_link: bool

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        solver: str = "lbfgs",
        max_iter: int = 100,
        tol: float = 1e-4,
        warm_start: bool = False,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.partitions = partitions
        self.device = device
        self.verbose = verbose

    def _family(self) -> Family:
        raise NotImplementedError

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, offset: Any = None) -> Self:
        """Fit the coefficients.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Training rows, of shape (n_samples, n_features), on the host or on a GPU. Numbers must
            be finite. A frame's text and categorical columns are one-hot encoded, and its dates
            count days.
        y : array-like of shape (n_samples,), default=None
            The targets, within the family's range. May be omitted if `X` is a `Dataset` with a
            label.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row; None weighs all rows equally. A `Dataset` carries
            its own weights.
        offset : array-like of shape (n_samples,), default=None
            A known part of each row's raw score, such as the logarithm of its exposure. A `Dataset`
            may carry its own.

        Returns
        -------
        self : object
            The fitted estimator.

        Warns
        -----
        ConvergenceWarning
            If the fit does not converge, or there is no penalty and no finite optimum.
        LinAlgWarning
            If the features lack full rank and there is no penalty.
        """
        family, alpha = self._family(), parameters.non_negative("alpha", self.alpha)
        settings = Settings.of(self, _SOLVERS, self.l1_ratio)
        if family.link == Link.IDENTITY and not settings.intercept and not settings.warm:
            raise InputError(
                f"link='identity' at power {family.power:g} needs fit_intercept=True, as every "
                "mean must start above zero"
            )
        with self._training(X, sample_weight, y, resume=settings.warm, offset=offset) as run:
            null, offsets = _null_model(family, run)
            try:
                found = solve(self, run, null, alpha, settings)
            except AccumulatorOverflow:
                _refuse_wide_offsets(offsets, family)
                raise
            report = run.rows.report(found.fit.history)

        separation = "the features set apart some rows whose y is zero or less"
        warn_of(found.fit, run, settings.max_iter, separation, "set alpha above 0")
        errors = found.std_errors[0]
        if found.fit.inference is not None and not self._unit_dispersion:
            freedom = run.columns.rows - run.table.width - settings.intercept
            errors *= math.sqrt(found.fit.inference.pearson / freedom) if freedom > 0 else np.nan
        self._adopt(
            run.table,
            coef_=found.coef[0],
            intercept_=float(found.intercept[0]),
            coef_stderr_=errors[:-1],
            intercept_stderr_=float(errors[-1]) if settings.intercept else math.nan,
            n_iter_=len(found.fit.history.loss),
            _origin=found.origin,
            _training_mean=found.mean,
            _power=family.power,
            _log_link=family.link == Link.LOG,
            _offset_column=offsets and offsets.column,
            report_=report,
        )
        return self

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """Predict each row's mean.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.
        offset : array-like of shape (n_samples,), default=None
            Added to each row's raw score. By default it is that of a `Dataset`, or the column that
            held it in training, or else zero.

        Returns
        -------
        predictions : ndarray of shape (n_samples,)
            The inverse link of the raw scores. For rows on a GPU, it is a CuPy array on that GPU.
        """
        return self._predicted(X, self._offset_means, taken, offset)

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, offset: Any = None
    ) -> float:
        """Compute D², the share of the deviance that the predictions for `X` explain.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.
        y : array-like of shape (n_samples,), default=None
            The true values. May be omitted if `X` is a `Dataset` with a label.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row; None weighs all rows equally. A `Dataset` carries
            its own weights.
        offset : array-like of shape (n_samples,), default=None
            Added to each row's raw score. By default it is that of a `Dataset`, or the column that
            held it in training, or else zero.

        Returns
        -------
        score : float
            1 for a perfect fit, 0 for a model that predicts the mean of `y`, and negative for a
            worse one.
        """
        truth, weights = truth_and_weights(X, y, sample_weight)
        means = as_host_array(self.predict(X, offset=offset), "the predictions").astype(float)
        if self._log_link:  # an exponential that underflows stands for a positive number
            means = np.maximum(means, np.finfo(float).tiny)
        truth = as_quantities(truth).astype(float)
        return float(d2_tweedie_score(truth, means, sample_weight=weights, power=self._power))

    def summary(self, level: float = 0.95) -> pa.Table:
        """Tabulate the coefficients, with Wald tests and confidence intervals.

        Parameters
        ----------
        level : float, default=0.95
            The confidence level of the intervals, between 0 and 1.

        Returns
        -------
        table : pyarrow.Table
            The columns `term`, `coefficient`, `std_error`, `statistic`, `p_value`, `lower` and
            `upper`. The intercept's term is "intercept".
            All but the coefficients are null under a penalty, or without a unique optimum.
        """
        check_is_fitted(self)
        errors = self.coef_stderr_, self.intercept_stderr_
        return linear_summary(self, *errors, level, intercept=bool(self.fit_intercept))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        power = getattr(self, "power", 1)
        tags.target_tags.positive_only = isinstance(power, Real) and float(power) > 0
        return tags

    def _standard_errors(self) -> tuple[Array, float] | None:
        known = not np.isnan(self.coef_stderr_).all()
        return (self.coef_stderr_, self.intercept_stderr_) if known else None

    def _recipe(self) -> Recipe:
        return linear_recipe(self.fit_intercept, penalised=self.alpha != 0)

    def _raw_scores(self, rows: Partitions) -> RowBuffer:
        return self._means(rows, offset=False)

    def _offset_means(self, rows: Partitions) -> RowBuffer:
        return self._means(rows, offset=rows.placement.targets is not None)

    def _means(self, rows: Partitions, offset: bool) -> RowBuffer:
        op = InverseLink(linear_scores(self, rows, flat=True), self._log_link, offset)
        rows.reduce(op).fetch()
        return op.output

    def _check_restored(self) -> None:
        check_shapes(self)
        if self.coef_.ndim != 1 or self.coef_stderr_.shape != self.coef_.shape:
            raise ValueError(f"coef_ has shape {self.coef_.shape}")
        if not (isinstance(self._log_link, bool) and math.isfinite(self._power)):
            raise ValueError("the link or the power is not valid")


def _null_model(family: Family, run: Training) -> tuple[NullModel, Offsets | None]:
    """Refuses targets that the family cannot have."""
    targets = run.targets
    assert targets is not None and targets.statistics is not None
    seen = targets.statistics
    if targets.table.width - (targets.offsets is not None) > 1:
        raise InputError(f"y should be a 1d array, but it has {targets.table.width} columns")
    if not targets.flat and targets.table.names is None:
        message = "A column-vector y was passed when a 1d array was expected; it is read as one"
        warn(message, DataConversionWarning)
    if not family.allows(seen.low[0]):
        least = "0 or more" if family.allows(0) else "above 0"
        raise InputError(
            f"y holds {seen.low[0]:g}, but with a variance power of {family.power:g} every value "
            f"must be {least}"
        )
    if family.link != Link.LINEAR and seen.high[0] <= 0:
        raise InputError("y has no value above 0, but this model's means are all positive")
    epsilon = float(np.finfo(run.rows.dtype).eps)
    return NullModel.of_numbers(family, seen, epsilon), targets.offsets


def _refuse_wide_offsets(offsets: Offsets | None, family: Family) -> None:
    if offsets is not None and family.link == Link.LOG:
        raise InputError(
            f"the means overflow with offsets from {offsets.values.min():g} to "
            f"{offsets.values.max():g}; an offset is on the log scale, such as log(exposure)"
        ) from None


class PoissonRegressor(_GeneralisedLinear):
    """Poisson regression with a log link and an elastic-net penalty, for counts and rates.

    Parameters
    ----------
    alpha : float, default=1.0
        The strength of the penalty, as in scikit-learn. It is added to half the mean deviance, and
        0 means no penalty.
    l1_ratio : float, default=0.0
        The share of the penalty that is L1, from 0 to 1; the rest is L2. Above 0, coefficients can
        be exactly zero.
    fit_intercept : bool, default=True
        Whether to fit an intercept. It is not penalised.
    solver : {"lbfgs", "newton-cholesky"}, default="lbfgs"
        It has no effect, as both of scikit-learn's have one optimum.
    max_iter : int, default=100
        The maximum number of iterations.
    tol : float, default=1e-4
        The mean deviance ends within about a share tol² of its minimum, whatever the units of the
        columns and of y.
    warm_start : bool, default=False
        Whether a further `fit` starts from the coefficients of the last one.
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
    coef_ : ndarray of shape (n_features,)
        The coefficients of the raw score.
    intercept_ : float
        Its intercept; zero if `fit_intercept` is false.
    coef_stderr_ : ndarray of shape (n_features,)
        The coefficients' standard errors. NaN under a penalty, or without a unique optimum.
    intercept_stderr_ : float
        The intercept's standard error, likewise.
    n_iter_ : int
        The number of iterations that were run.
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
    >>> young, claims, years = [[0], [0], [1], [1]], [1, 3, 4, 8], [10, 30, 10, 20]
    >>> model = gg.PoissonRegressor(alpha=0).fit(young, claims, offset=np.log(years))
    >>> model.predict([[0], [1]]).round(3)
    array([0.1, 0.4])
    """

    _algorithm = "poisson_regression"
    _sql = SqlType((_algorithm,), REGRESSION, standardize=True, weights="coefficients")
    _unit_dispersion = True

    def _family(self) -> Family:
        return POISSON


class GammaRegressor(_GeneralisedLinear):
    """Gamma regression with a log link and an elastic-net penalty, for positive amounts.

    Parameters
    ----------
    alpha : float, default=1.0
        The strength of the penalty, as in scikit-learn. It is added to half the mean deviance, and
        0 means no penalty.
    l1_ratio : float, default=0.0
        The share of the penalty that is L1, from 0 to 1; the rest is L2. Above 0, coefficients can
        be exactly zero.
    fit_intercept : bool, default=True
        Whether to fit an intercept. It is not penalised.
    solver : {"lbfgs", "newton-cholesky"}, default="lbfgs"
        It has no effect, as both of scikit-learn's have one optimum.
    max_iter : int, default=100
        The maximum number of iterations.
    tol : float, default=1e-4
        The mean deviance ends within about a share tol² of its minimum, whatever the units of the
        columns and of y.
    warm_start : bool, default=False
        Whether a further `fit` starts from the coefficients of the last one.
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
    coef_ : ndarray of shape (n_features,)
        The coefficients of the raw score.
    intercept_ : float
        Its intercept; zero if `fit_intercept` is false.
    coef_stderr_ : ndarray of shape (n_features,)
        The coefficients' standard errors. NaN under a penalty, or without a unique optimum.
    intercept_stderr_ : float
        The intercept's standard error, likewise.
    n_iter_ : int
        The number of iterations that were run.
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
    >>> model = gg.GammaRegressor(alpha=0).fit([[0], [0], [1], [1]], [1.0, 3.0, 4.0, 8.0])
    >>> model.predict([[0], [1]]).round(3)
    array([2., 6.])
    """

    _algorithm = "gamma_regression"
    _sql = SqlType((_algorithm,), REGRESSION, standardize=True, weights="coefficients")

    def _family(self) -> Family:
        return GAMMA


class TweedieRegressor(_GeneralisedLinear):
    """Regression whose variance is a power of the mean, with an elastic-net penalty.

    Parameters
    ----------
    power : float, default=0.0
        0 is the Gaussian family, 1 Poisson, 2 gamma and 3 inverse Gaussian. Between 1 and 2 it
        suits amounts that are often exactly zero. No distribution lies between 0 and 1.
    alpha : float, default=1.0
        The strength of the penalty, as in scikit-learn. It is added to half the mean deviance, and
        0 means no penalty.
    l1_ratio : float, default=0.0
        The share of the penalty that is L1, from 0 to 1; the rest is L2. Above 0, coefficients can
        be exactly zero.
    fit_intercept : bool, default=True
        Whether to fit an intercept. It is not penalised.
    link : {"auto", "identity", "log"}, default="auto"
        The function of the mean that the raw score gives. "auto" is "log" for a power above 0, and
        otherwise "identity".
    solver : {"lbfgs", "newton-cholesky"}, default="lbfgs"
        It has no effect, as both of scikit-learn's have one optimum.
    max_iter : int, default=100
        The maximum number of iterations.
    tol : float, default=1e-4
        The mean deviance ends within about a share tol² of its minimum, whatever the units of the
        columns and of y.
    warm_start : bool, default=False
        Whether a further `fit` starts from the coefficients of the last one.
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
    coef_ : ndarray of shape (n_features,)
        The coefficients of the raw score.
    intercept_ : float
        Its intercept; zero if `fit_intercept` is false.
    coef_stderr_ : ndarray of shape (n_features,)
        The coefficients' standard errors. NaN under a penalty, or without a unique optimum.
    intercept_stderr_ : float
        The intercept's standard error, likewise.
    n_iter_ : int
        The number of iterations that were run.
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
    >>> model = gg.TweedieRegressor(power=1.5, alpha=0).fit([[0], [0], [1], [1]], [0, 4, 0, 12])
    >>> model.predict([[0], [1]]).round(3)
    array([2., 6.])
    """

    _algorithm = "tweedie_regression"
    _sql = SqlType((_algorithm,), REGRESSION, standardize=True, weights="coefficients")

    def __init__(
        self,
        *,
        power: float = 0.0,
        alpha: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        link: str = "auto",
        solver: str = "lbfgs",
        max_iter: int = 100,
        tol: float = 1e-4,
        warm_start: bool = False,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
    ) -> None:
        self.power = power
        self.link = link
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.partitions = partitions
        self.device = device
        self.verbose = verbose

    def _family(self) -> Family:
        power, link = self.power, self.link
        if isinstance(power, bool) or not isinstance(power, Real) or not math.isfinite(power):
            raise InputError(f"power must be a finite number, not {power!r}")
        if 0 < power < 1:
            raise InputError(f"power must be 0 or less, or 1 or more, not {power!r}")
        if not isinstance(link, str) or link not in ("auto", "identity", "log"):
            raise InputError(f"link must be 'auto', 'identity' or 'log', not {link!r}")
        return tweedie(float(power), link == "log" or (link == "auto" and power > 0))
