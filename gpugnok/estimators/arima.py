"""`gpugnok.ARIMA`."""

from contextlib import nullcontext
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtri
from sklearn.exceptions import ConvergenceWarning, FitFailedWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from gpugnok.algos.arima import fitting as arima
from gpugnok.algos.arima import plan
from gpugnok.algos.arima.forecasts import FittedSeries, forecast
from gpugnok.arrays import Array
from gpugnok.config import is_count
from gpugnok.data.series import as_series
from gpugnok.data.tables.host import HostTable
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.placement import Placement
from gpugnok.engine.progress import progress_bar
from gpugnok.engine.report import History
from gpugnok.errors import InputError, warn
from gpugnok.estimators.registry import SqlType
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.arima_parameters import as_request
from gpugnok.estimators.shared.base import Estimator
from gpugnok.estimators.shared.tasks import FORECASTING
from gpugnok.estimators.storage.bundles import bundle, unbundle
from gpugnok.ops.arima import kalman as ops

_TERM_NAMES = ("ar", "ma", "seasonal_ar", "seasonal_ma")
_BROKEN = "has no finite likelihood under this model; difference it, or lower the orders"


class Term(NamedTuple):
    #: The series' place in `series_`.
    series: int
    name: str
    value: float


class ARIMA(Estimator):
    """Seasonal ARIMA by exact maximum likelihood, for one series or thousands at once.

    Every fitted model is stationary and invertible, and its coefficients have the signs that
    statsmodels and R use. There are no exogenous regressors. If `fit` is given `series`, the fitted
    attributes have a first axis over `series_`, and zeros pad the coefficients of the series with
    lower orders.

    Parameters
    ----------
    order : tuple of (p, d, q) or "auto", default="auto"
        The autoregressive order, the number of differences (at most 2) and the moving-average
        order. "auto" chooses them for each series: d by KPSS tests, and then p and q by a stepwise
        search on AICc.
    seasonal_order : tuple of (P, D, Q, s) or None, default=None
        The seasonal orders, with D at most 2, and the number of steps in a season. It may be (P, D,
        Q) if `season_length` is given. A model may reach back at most 2,048 steps.
    season_length : int or None, default=None
        The number of steps in a season. Without `seasonal_order`, P, D and Q are then chosen for
        each series. With neither, there is no season.
    fit_intercept : bool or "auto", default="auto"
        Whether to fit a mean or, after one difference, a drift. True needs d + D of at most 1. With
        "auto", given orders get a mean but no drift, and a search of orders decides by AICc.
    max_iter : int, default=300
        The maximum number of evaluations of the likelihood and its gradient for any one model.
    tol : float, default=1e-6
        A model has converged when no component of the gradient of its log-likelihood per value
        exceeds this.
    warm_start : bool, default=False
        Whether a further `fit` starts from the last models, for the series that have the same
        labels.
    partitions : int, default=1
        Must be 1, because a series cannot be split. Speed comes from fitting many series together.
    device : str, default="auto"
        Where to run. "auto" takes a GPU if there is one, and otherwise the CPU. The other values
        are "cpu", "cuda", one GPU such as "cuda:1", and "emulated", which runs the CUDA kernels
        slowly on the CPU, for tests.
    verbose : bool or int, default=False
        Whether to draw a progress bar on standard error.

    Attributes
    ----------
    series_ : ndarray of shape (n_series,) or None
        The labels of the series, sorted; None if `fit` was given no `series`.
    order_ : tuple or ndarray of shape (n_series, 3)
        The fitted (p, d, q).
    seasonal_order_ : tuple or ndarray of shape (n_series, 4)
        The fitted (P, D, Q, s). Without a season, all are 0.
    ar_ : ndarray of shape (p,) or (n_series, max_p)
        The autoregressive coefficients, by lag.
    ma_ : ndarray of shape (q,) or (n_series, max_q)
        The moving-average coefficients, by lag.
    seasonal_ar_ : ndarray of shape (P,) or (n_series, max_P)
        The seasonal autoregressive coefficients, by lag.
    seasonal_ma_ : ndarray of shape (Q,) or (n_series, max_Q)
        The seasonal moving-average coefficients, by lag.
    intercept_ : float or ndarray of shape (n_series,)
        The mean or, for a differenced series, the drift per step.
    sigma2_ : float or ndarray of shape (n_series,)
        The variance of the innovations.
    loglik_ : float or ndarray of shape (n_series,)
        The maximised log-likelihood.
    aicc_ : float or ndarray of shape (n_series,)
        Akaike's information criterion, corrected for small samples.
    converged_ : bool or ndarray of shape (n_series,)
        Whether the optimiser converged.
    errors_ : list of str or None
        For each series, None or the reason why it has no model. Such a series forecasts NaN.
    n_features_in_ : int
        Always 1: the column of values.
    encoded_features_ : list of str
        Always ["x0"]: a name for that column.
    report_ : Report
        Where the fit ran and what it cost. Print it, or call its `to_dict`.

    Examples
    --------
    >>> import numpy as np
    >>> import gpugnok as gg
    >>> y = 2.0 * np.arange(50) + np.random.default_rng(0).normal(0, 0.1, 50)
    >>> model = gg.ARIMA(order=(1, 1, 0), fit_intercept=True).fit(y)
    >>> model.forecast(3).round()
    array([100., 102., 104.])
    >>> lower, upper = model.forecast_interval(3, level=0.9)
    >>> bool(np.all(lower < upper))
    True
    """

    _algorithm = "arima"
    _sql = SqlType(("arima", "sarima"), FORECASTING)
    _stored = ("_models", "_errors", "_series_bundle", "_time_axis_bundle")

    series_: Array | None
    _models: FittedSeries
    _errors: dict[int, str]
    #: What the SQL gate needs to continue the time stamps: arrays and scalars by name.
    _time_axis: dict[str, Any] | None = None

    def __init__(
        self,
        order: Any = "auto",
        seasonal_order: Any = None,
        *,
        season_length: int | None = None,
        fit_intercept: bool | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-6,
        warm_start: bool = False,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
    ) -> None:
        self.order = order
        self.seasonal_order = seasonal_order
        self.season_length = season_length
        self.fit_intercept = fit_intercept
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.partitions = partitions
        self.device = device
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array, tags.input_tags.two_d_array = True, False
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, y: Any, series: Any = None) -> Self:
        """Fit a model to one series, or one model to each of many.

        Parameters
        ----------
        y : array-like of shape (n_values,)
            The values. Those of each series are in time order and evenly spaced, with NaN for any
            that is missing.
        series : array-like of shape (n_values,), default=None
            The label of the series that each value belongs to. Series may differ in length, and
            their values may be interleaved. None means that `y` is one series.

        Returns
        -------
        self : object
            The fitted estimator.

        Raises
        ------
        InputError
            If the input or a parameter is invalid, or there is only one series and it cannot be
            fitted.

        Warns
        -----
        FitFailedWarning
            Once, if some of several series cannot be fitted. `errors_` has the reasons.
        ConvergenceWarning
            Once, if any series did not converge.
        """
        request = as_request(
            self.order, self.seasonal_order, self.season_length, self.fit_intercept
        )
        max_iter = parameters.count("max_iter", self.max_iter)
        tol = parameters.non_negative("tol", self.tol)
        warm = parameters.flag("warm_start", self.warm_start) and hasattr(self, "_models")
        bar = progress_bar(self._algorithm) if parameters.verbosity(self.verbose) else nullcontext()
        if not is_count(self.partitions) or self.partitions != 1:
            raise InputError(
                f"ARIMA takes partitions=1 only, not {self.partitions!r}: each value depends on "
                "those before it, so a series cannot be split. Train a model for each series "
                "instead, by naming them in `series`; they are fitted together"
            )

        batch, labels = as_series(y, series)
        reasons, history = plan.refusals(batch, request), History()
        owners = np.delete(np.arange(len(batch)), list(reasons))
        places = _places(labels, self.series_) if warm else np.full(len(batch), -1)
        earlier = plan.starts_from(self._models if warm else None, places)
        table = HostTable(batch.values[:, None])
        with Partitions(Placement.plan(table, None, 1, self.device), self._algorithm) as rows, bar:
            problem = arima.ArimaProblem(rows, batch, request.season, max_iter, tol, earlier)
            models = plan.fit(problem, request, owners, history)
            report = rows.report(history)

        failed = np.flatnonzero(np.isnan(models.sigma)).tolist()
        errors = {at: f"{_title(labels, at)} {reasons.get(at, _BROKEN)}" for at in failed}
        if errors and len(batch) == 1:
            raise InputError(errors[0])
        self.__dict__.pop("_time_axis", None)
        self._adopt(table, series_=labels, _models=models, _errors=errors, report_=report)
        if errors:
            summary = f"{len(errors):,} of {len(batch):,} series have no model, and forecast NaN"
            warn(f"{summary}: {errors[failed[0]]}. `errors_` has them all", FitFailedWarning)
        if slow := np.count_nonzero(~models.converged) - len(errors):
            warn(
                f"{slow:,} of {len(batch):,} series did not converge in {max_iter} iterations; "
                "raise max_iter, or lower the orders",
                ConvergenceWarning,
            )
        return self

    def forecast(self, h: int) -> Array:
        """Forecast the next values of each series, from its own end.

        Parameters
        ----------
        h : int
            The number of steps to forecast, at least 1.

        Returns
        -------
        forecasts : ndarray of shape (h,) or (n_series, h)
            The expected values; with `series`, one row for each label in `series_`.
        """
        return self._each(forecast(self._fitted, parameters.count("h", h), False)[0])

    def forecast_interval(self, h: int, level: float = 0.95) -> tuple[Array, Array]:
        """Compute prediction intervals for the next values of each series.

        The intervals take the fitted coefficients as known and the innovations as Gaussian.

        Parameters
        ----------
        h : int
            The number of steps to forecast, at least 1.
        level : float, default=0.95
            The probability that an interval holds its value, between 0 and 1.

        Returns
        -------
        lower : ndarray of shape (h,) or (n_series, h)
            The lower bounds.
        upper : ndarray of shape (h,) or (n_series, h)
            The upper bounds.
        """
        if not isinstance(level, Real) or not 0 < float(level) < 1:
            raise InputError(f"level must be between 0 and 1, such as 0.95; not {level!r}")
        means, errors = forecast(self._fitted, parameters.count("h", h), True)
        margins = errors * -ndtri((1 - float(level)) / 2)
        return self._each(means - margins), self._each(means + margins)

    @property
    def errors_(self) -> list[str | None]:
        return [self._errors.get(at) for at in range(len(self._fitted))]

    @property
    def order_(self) -> Any:
        orders = self._fitted.orders[:, [ops.AR, ops.DIFFERENCES, ops.MA]]
        return tuple(orders[0].tolist()) if self.series_ is None else orders

    @property
    def seasonal_order_(self) -> Any:
        models = self._fitted
        orders = models.orders[:, [ops.SEASONAL_AR, ops.SEASONAL_DIFFERENCES, ops.SEASONAL_MA]]
        orders = np.column_stack(
            [orders, np.full(len(models), models.season * (models.season > 1))]
        )
        return tuple(orders[0].tolist()) if self.series_ is None else orders

    @property
    def ar_(self) -> Array:
        return self._each(self._fitted.ar)

    @property
    def ma_(self) -> Array:
        return self._each(self._fitted.ma)

    @property
    def seasonal_ar_(self) -> Array:
        return self._each(self._fitted.seasonal_ar)

    @property
    def seasonal_ma_(self) -> Array:
        return self._each(self._fitted.seasonal_ma)

    @property
    def intercept_(self) -> Any:
        models = self._fitted
        differenced = ops.rows_lost(models.orders, models.season) > 0
        return self._each(np.where(differenced, models.drift, models.level))

    @property
    def sigma2_(self) -> Any:
        with np.errstate(over="ignore"):
            return self._each(self._fitted.sigma**2)

    @property
    def loglik_(self) -> Any:
        return self._each(self._fitted.loglik)

    @property
    def aicc_(self) -> Any:
        models = self._fitted
        scores = arima.aicc(-models.loglik, models.orders, models.count)
        return self._each(np.where(np.isnan(models.loglik), np.nan, scores))

    @property
    def converged_(self) -> Any:
        return self._each(self._fitted.converged)

    @property
    def _fitted(self) -> FittedSeries:
        check_is_fitted(self)
        return self._models

    def _each(self, values: Array) -> Any:
        if self.series_ is not None:
            return values
        return values[0] if values.ndim > 1 else values[0].item()

    def _coefficient_table(self) -> list[Term]:
        """A row for each term of each series that has a model."""
        models, table = self._fitted, []
        terms = [part.tolist() for part in models.terms]
        intercepts, variances = np.atleast_1d(self.intercept_), np.atleast_1d(self.sigma2_)
        for at, order in enumerate(models.orders.tolist()):
            for name, part, degree in zip(_TERM_NAMES, terms, order, strict=False):
                table += [(at, f"{name}{lag + 1}", part[at][lag]) for lag in range(degree)]
            if order[ops.INTERCEPT]:
                differenced = order[ops.DIFFERENCES] or order[ops.SEASONAL_DIFFERENCES]
                table.append((at, "drift" if differenced else "mean", float(intercepts[at])))
            if at not in self._errors:
                table.append((at, "sigma2", float(variances[at])))
        return [Term(*row) for row in table]

    @property
    def _series_bundle(self) -> Array | None:
        return None if self.series_ is None else bundle({"labels": self.series_})

    @property
    def _time_axis_bundle(self) -> Array | None:
        return None if self._time_axis is None else bundle(self._time_axis)

    def _check_restored(self) -> None:
        stored = self.__dict__
        labels, axis = stored.pop("_series_bundle"), stored.pop("_time_axis_bundle")
        self.series_ = None if labels is None else unbundle(labels)["labels"]
        self._time_axis = None if axis is None else unbundle(axis)
        self._models = FittedSeries(**stored["_models"])
        self._models.check()
        if len(self._models) != (1 if self.series_ is None else len(self.series_)):
            raise ValueError("the labels do not fit the count of series")
        if not set(self._errors) <= set(range(len(self._models))):
            raise ValueError("an error belongs to no series")
        for name in ("order", "seasonal_order"):
            if isinstance(stored[name], np.ndarray | list):
                stored[name] = tuple(map(int, stored[name]))


def _places(labels: Array | None, among: Array | None) -> Array:
    """Where each label is among others, or −1. A series without one matches only another such."""
    wanted, known = ([None] if names is None else list(names) for names in (labels, among))
    places = {label: at for at, label in enumerate(known)}
    return np.array([places.get(label, -1) for label in wanted])


def _title(labels: Array | None, at: int) -> str:
    if labels is None:
        return "the series"
    return f"series {str(labels[at])!r}" if isinstance(labels[at], str) else f"series {labels[at]}"
