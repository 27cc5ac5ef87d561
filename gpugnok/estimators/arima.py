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
from gpugnok.estimators.registry import (
    FORECASTING,
    SqlType,
)
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.arima_parameters import as_request
from gpugnok.estimators.shared.base import Estimator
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

    Parameters
    ----------
    order : (p, d, q) or "auto"
        "auto" chooses for each series: d by the KPSS test, then p and q by AICc.
    seasonal_order : (P, D, Q, s), optional
    season_length : int, optional
        The steps in a season. Without `seasonal_order`, P, D and Q are chosen for each series.
    fit_intercept : bool or "auto"
        Whether to fit a mean, or after one difference a drift. With "auto", given orders get a
        mean but no drift, and a search decides by AICc.
    max_iter : int
        The most evaluations of the likelihood and its gradient for any one model.
    tol : float
        Stop when no derivative of the log-likelihood of one value is above this.
    warm_start : bool
        Start a further `fit` from the last models, for the series that have the same labels.
    partitions : 1
        A series cannot be split. Speed comes from fitting many together.
    device : str
        "auto", "cpu", "cuda", a card such as "cuda:1", or "emulated".
    verbose : bool
        Draw a progress bar on standard error.

    Attributes
    ----------
    series_ : array or None
        The sorted labels. With labels, each attribute below has a first axis over the series.
    order_, seasonal_order_
        (p, d, q) and (P, D, Q, s), as fitted.
    ar_, ma_, seasonal_ar_, seasonal_ma_
        Coefficients by lag, with statsmodels' and R's signs. Zeros pad the lower orders.
    intercept_, sigma2_
        The mean, or the drift a step; and the variance of the shocks.
    loglik_, aicc_, converged_
    errors_ : list
        For each series None, or why it has no model. Such a series forecasts NaN.
    report_
        Where the run went and what it cost. Print it, or call its `to_dict`.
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
        """Fit a model to `y`, or one to the values of each label in `series`.

        A series' values are in time order and evenly spaced, with NaN for any that is missing.
        Series may differ in length, and their rows may be interleaved. One that cannot be fitted
        is noted in `errors_`, with one warning for all; only a lone series raises.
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
        """Each series' next `h` values, from its own end: of shape (h,) or (n_series, h)."""
        return self._each(forecast(self._fitted, parameters.count("h", h), False)[0])

    def forecast_interval(self, h: int, level: float = 0.95) -> tuple[Array, Array]:
        """Bounds that hold each of the next `h` values with this probability, if the model is
        right and its shocks are Gaussian. Both are shaped like `forecast(h)`."""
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
