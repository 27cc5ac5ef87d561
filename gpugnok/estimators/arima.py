"""`gpugnok.ARIMA`."""

from contextlib import nullcontext
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from scipy.special import ndtri
from sklearn.exceptions import ConvergenceWarning, FitFailedWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from gpugnok.algos.arima import filtering, plan
from gpugnok.algos.arima import fitting as arima
from gpugnok.algos.arima.batch import Batch, measure
from gpugnok.algos.arima.forecasts import FittedSeries, forecast
from gpugnok.algos.arima.season import choose_season
from gpugnok.arrays import Array
from gpugnok.config import is_count
from gpugnok.data import series_frames, series_keys
from gpugnok.data.series import (
    Arranged,
    arrange,
    arrange_known,
    series_title,
    stamp_title,
    warn_of_other_dates,
)
from gpugnok.data.tables.host import HostTable
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.progress import progress_bar
from gpugnok.engine.report import History
from gpugnok.errors import DataWarning, InputError, warn
from gpugnok.estimators.registry import SqlType
from gpugnok.estimators.shared import arima_inputs as inputs
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.arima_parameters import as_request, chooses_season
from gpugnok.estimators.shared.arima_terms import intercepts, terms_of
from gpugnok.estimators.shared.base import Estimator
from gpugnok.estimators.shared.summary_table import summary_table
from gpugnok.estimators.shared.tasks import FORECASTING
from gpugnok.estimators.storage.bundles import bundle, unbundle
from gpugnok.ops.arima import kalman as ops

# Over all series. A forecast with its interval takes about 40 bytes for each.
_MOST_FORECASTS = 50_000_000
# The steps of one series follow one another, at some microseconds each.
_MOST_STEPS = 5_000_000
_BROKEN = "has no finite likelihood under this model; difference it, or lower the orders"


class Term(NamedTuple):
    #: The series' place in `series_`.
    series: int
    name: str
    value: float


class ARIMA(Estimator):
    """Seasonal ARIMA by exact maximum likelihood, for one series or thousands at once.

    Every fitted model is stationary and invertible, and its coefficients have the signs that
    statsmodels and R use. With regressors, the model is a linear regression whose errors follow
    ARIMA. If `fit` is given `series`, the fitted attributes have a first axis over `series_`, and
    zeros pad the coefficients of the series with lower orders.

    Parameters
    ----------
    order : tuple of (p, d, q) or "auto", default="auto"
        The autoregressive order, the number of differences (at most 2) and the moving-average
        order. "auto" chooses them for each series: d by KPSS tests, and then p and q by a stepwise
        search on AICc.
    seasonal_order : tuple of (P, D, Q, s) or None, default=None
        The seasonal orders, with D at most 2, and the number of steps in a season. It may be (P, D,
        Q) if `season_length` is given. A model may reach back at most 2,048 steps.
    season_length : int, "auto" or None, default=None
        The number of steps in a season. Without `seasonal_order`, P, D and Q are then chosen for
        each series. With neither, there is no season. "auto" chooses one length for all the series,
        from their time step and their values.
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
        are "cpu", "cuda" for every GPU, some such as "cuda:0,2", and "emulated", which runs the
        CUDA kernels slowly on the CPU, for tests. Whole series are spread over the GPUs, or over
        the workers if a cluster is set.
    verbose : bool or int, default=False
        Whether to draw a progress bar on standard error.

    Attributes
    ----------
    series_ : ndarray of shape (n_series,) or None
        The labels of the series, sorted; None if `fit` was given no `series`. Those of a key with
        several columns are tuples.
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
    coef_ : ndarray of shape (n_regressors,) or (n_series, n_regressors)
        The regressors' coefficients. That of one which a series dropped is 0.
    regressor_names_ : list of str
        The names of the columns of `X`, or "x0", "x1" and so on if it had none.
    sigma2_ : float or ndarray of shape (n_series,)
        The variance of the innovations.
    loglik_ : float or ndarray of shape (n_series,)
        The maximised log-likelihood.
    aicc_ : float or ndarray of shape (n_series,)
        Akaike's information criterion, corrected for small samples.
    ljung_box_p_ : float or ndarray of shape (n_series,)
        The p-value of the Ljung–Box test on the fit's standardised residuals. A small one says
        that the model leaves autocorrelation unexplained.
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
    _stored = ("_models", "_errors", "_series_bundle", "_time_axis_bundle", "_regressors")

    series_: Array | None
    _models: FittedSeries
    _errors: dict[int, str]
    _regressors = inputs.Regressors()
    #: What continues the time stamps: arrays and scalars by name.
    _time_axis: dict[str, Any] | None = None

    def __init__(
        self,
        order: Any = "auto",
        seasonal_order: Any = None,
        *,
        season_length: int | str | None = None,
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

    def fit(self, y: Any, series: Any = None, *, X: Any = None, time: Any = None) -> Self:
        """Fit a model to one series, or one model to each of many.

        Parameters
        ----------
        y : array-like of shape (n_values,)
            The values, with NaN for any that is missing. Without times, those of each series are
            in time order and evenly spaced.
        series : array-like of shape (n_values,) or (n_values, n_keys), default=None
            The label of the series that each value belongs to, in one column or several. Series
            may differ in length, and their values may be interleaved. None means that `y` is one
            series.
        X : array-like of shape (n_values, n_regressors), default=None
            Regressors, which are numbers or booleans; a vector is one regressor. Each series gets
            its own coefficients. A value whose row lacks a regressor counts as missing.
        time : array-like of shape (n_values,), default=None
            Each value's time. The rows may then come in any order, and absent steps count as
            missing. By default it is the index of a pandas `y`, if that holds dates or periods.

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
        DataWarning
            Once, if some series drop a regressor that is constant or collinear there.
        """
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

        arranged, request = self._arranged(y, series, time)
        labels, (regressors, columns) = arranged.labels, inputs.training_regressors(X)
        inputs.check_aligned(X, y)
        batch = inputs.as_batch(arranged, regressors, columns.names)
        reasons, history = {**plan.refusals(batch, request), **arranged.misfits}, History()
        axis = arranged.axis
        del arranged  # the rows' places are as large as the values
        owners = np.delete(np.arange(len(batch)), list(reasons))
        places = _places(labels, self.series_) if warm else np.full(len(batch), -1)
        earlier = plan.starts_from(self._models if warm else None, places)
        slopes = np.zeros((len(batch), batch.n_regressors))
        with Partitions(inputs.place_series(batch, self.device), self._algorithm) as rows, bar:
            given = request.season, max_iter, tol, earlier, slopes.astype(bool), slopes
            models = plan.fit(arima.ArimaProblem(rows, batch, *given), request, owners, history)
            report = rows.report(history)

        failed = np.flatnonzero(np.isnan(models.sigma)).tolist()
        errors = {at: f"{series_title(labels, at)} {reasons.get(at, _BROKEN)}" for at in failed}
        if errors and len(batch) == 1:
            raise InputError(errors[0])
        self._adopt(
            HostTable(batch.table[:, :1]),
            series_=labels,
            _models=models,
            _errors=errors,
            _regressors=columns,
            _time_axis=axis,
            report_=report,
        )
        self._warn_of_dropped(batch)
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

    def update(self, y: Any, series: Any = None, *, X: Any = None, time: Any = None) -> Self:
        """Take in the values that follow those seen so far, without estimating again.

        Forecasts then start after them. The coefficients and the fit's statistics do not change,
        and a series without new values stays as it was.

        Parameters
        ----------
        y : array-like of shape (n_values,)
            The new values, with NaN for any that is missing.
        series : array-like of shape (n_values,) or (n_values, n_keys), default=None
            Each value's series, which must be among `series_`. None if the model has one series.
        X : array-like of shape (n_values, n_regressors), default=None
            The regressors, if the model has any.
        time : array-like of shape (n_values,), default=None
            Each value's time, as in `fit`.

        Returns
        -------
        self : object
            The updated estimator.
        """
        models = self._fitted
        arranged, batch = self._known_rows(y, series, X, time, after=True)
        with Partitions(inputs.place_series(batch, self.device)) as rows:
            models, passed = filtering.update(rows, batch, models)
        self._models, self._time_axis = models, arranged.axis
        if passed.any():
            warn(
                f"{passed.sum():,} values were passed over, as they fall on steps of the season "
                f"that {series_title(self.series_, int(np.argmax(passed > 0)))} never had in the "
                "fit; fit again to use them",
                DataWarning,
            )
        return self

    def residuals(self, y: Any, series: Any = None, *, X: Any = None, time: Any = None) -> Array:
        """Compute each value's error when it is predicted from the earlier ones of its series.

        The model does not keep its training values, so they are passed again. Each series is
        filtered from the first of its rows here, under the fitted coefficients.

        Parameters
        ----------
        y : array-like of shape (n_values,)
            The values, with NaN for any that is missing.
        series : array-like of shape (n_values,) or (n_values, n_keys), default=None
            Each value's series, which must be among `series_`. None if the model has one series.
        X : array-like of shape (n_values, n_regressors), default=None
            The regressors, if the model has any.
        time : array-like of shape (n_values,), default=None
            Each value's time, as in `fit`.

        Returns
        -------
        residuals : ndarray of shape (n_values,)
            In the order of the rows. They are NaN for missing values, for the first values of a
            differenced series, which nothing predicts, and for a series without a model.
        """
        models = self._fitted
        arranged, batch = self._known_rows(y, series, X, time, after=False)
        with Partitions(inputs.place_series(batch, self.device)) as rows:
            errors = filtering.residuals(rows, batch, models)
        return errors if arranged.places is None else errors[arranged.places]

    def forecast(self, h: int, *, X: Any = None) -> Array:
        """Forecast the next values of each series, from its own end.

        Parameters
        ----------
        h : int
            The number of steps to forecast, at least 1.
        X : array-like of shape (n_series * h, n_regressors), default=None
            The regressors' future values, if the model has any: `h` rows in time order for each
            series, in the order of `series_`. A frame's columns are matched by name.

        Returns
        -------
        forecasts : ndarray of shape (h,) or (n_series, h)
            The expected values; with `series`, one row for each label in `series_`.
        """
        return self._each(self._forecast(h, X, False)[0])

    def forecast_interval(
        self, h: int, level: float = 0.95, *, X: Any = None
    ) -> tuple[Array, Array]:
        """Compute prediction intervals for the next values of each series.

        The intervals take the fitted coefficients as known and the innovations as Gaussian.

        Parameters
        ----------
        h : int
            The number of steps to forecast, at least 1.
        level : float, default=0.95
            The probability that an interval holds its value, between 0 and 1.
        X : array-like of shape (n_series * h, n_regressors), default=None
            The regressors' future values, if the model has any: `h` rows in time order for each
            series, in the order of `series_`. A frame's columns are matched by name.

        Returns
        -------
        lower : ndarray of shape (h,) or (n_series, h)
            The lower bounds.
        upper : ndarray of shape (h,) or (n_series, h)
            The upper bounds.
        """
        _, lower, upper = self._interval(h, level, X)
        return self._each(lower), self._each(upper)

    def forecast_frame(self, h: int, *, X: Any = None, level: float = 0.95) -> pa.Table:
        """Forecast each series as a table, with time stamps and prediction intervals.

        Parameters
        ----------
        h : int
            The number of steps to forecast, at least 1.
        X : array-like of shape (n_series * h, n_regressors), default=None
            The regressors' future values, if the model has any: `h` rows in time order for each
            series, in the order of `series_`. A frame's columns are matched by name.
        level : float, default=0.95
            The probability that an interval holds its value, between 0 and 1.

        Returns
        -------
        forecasts : pyarrow.Table
            A row for each series and step, with the columns of SQL's `forecast`.
        """
        parts = self._interval(h, level, X)
        return series_frames.forecast_frame(self.series_, self._time_axis, *parts, self.errors_)

    def summary(self, level: float = 0.95) -> pa.Table:
        """Tabulate the coefficients, with their standard errors, z tests and intervals.

        The standard errors come from the observed information: the Hessian of the log-likelihood.

        Parameters
        ----------
        level : float, default=0.95
            The confidence level of the intervals, between 0 and 1.

        Returns
        -------
        summary : pyarrow.Table
            The columns are `series` if the model has several, then `term`, `coefficient`,
            `std_error`, `statistic`, `p_value`, `lower` and `upper`. The terms are `intercept`, the
            regressors, and `ar1`, `ma1`, `seasonal_ar1`, `seasonal_ma1` and so on, as far as each
            series has them. Where the likelihood has no strict peak, the inference is NULL.
            A key of several columns is a struct.
        """
        terms, keys = terms_of(self._fitted, self._regressors.names), []
        if self.series_ is not None:
            named = series_frames.key_columns(self.series_, self._time_axis, terms.series)
            names, columns = zip(*named, strict=True)
            key = pa.StructArray.from_arrays(columns, names) if names[1:] else columns[0]
            keys.append(("series", key))
        return summary_table(terms.names.tolist(), terms.values, terms.std_errors, level, keys=keys)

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
        return self._each(intercepts(self._fitted))

    @property
    def coef_(self) -> Array:
        return self._each(self._fitted.coef)

    @property
    def regressor_names_(self) -> list[str]:
        check_is_fitted(self)
        return list(self._regressors.names)

    @property
    def ljung_box_p_(self) -> Any:
        return self._each(self._fitted.ljung_box_p)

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
        scores = arima.aicc(-models.loglik, models.orders, models.used, models.count)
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

    def _arranged(self, y: Any, series: Any, time: Any) -> tuple[Arranged, plan.Request]:
        """A given season helps to tell the calendar, and the calendar helps to choose a season."""
        orders = self.order, self.seasonal_order
        if not chooses_season(self.seasonal_order, self.season_length):
            request = as_request(*orders, self.season_length, self.fit_intercept)
            return arrange(y, series, time, request.season), request
        arranged = arrange(y, series, time)
        season = choose_season(arranged.values, arranged.lengths, arranged.axis)
        if season < 2 and self.seasonal_order is not None and np.any(self.seasonal_order):
            raise InputError("season_length='auto' found no season for seasonal_order; give one")
        return arranged, as_request(*orders, season, self.fit_intercept)

    def _known_rows(
        self, y: Any, series: Any, X: Any, time: Any, after: bool
    ) -> tuple[Arranged, Batch]:
        """Rows of the model's series. Among several series, an infinite value counts as missing."""
        arranged = arrange_known(y, series, time, self.series_, self._time_axis, after=after)
        regressors = inputs.bound_regressors(X, self._regressors)
        inputs.check_aligned(X, y)
        batch = inputs.as_batch(arranged, regressors, self._regressors.names)
        if (batch.infinite >= 0).any():
            at = int(np.argmax(batch.infinite >= 0))
            title = series_title(self.series_, at)
            found = f"{title} has an infinite value at position {batch.infinite[at]}"
            if len(batch) == 1:
                raise InputError(f"{found}; mark it missing or drop it")
            warn(f"{found}; such values count as missing", DataWarning)
            finite = np.isfinite(batch.table).all(axis=1, keepdims=True)
            batch = measure(np.where(finite, batch.table, np.nan), arranged.lengths)
        return arranged, batch

    def _forecast(self, h: Any, X: Any, with_errors: bool) -> tuple[Array, Array]:
        models, steps = self._fitted, parameters.count("h", h)
        if (count := steps * len(models)) > _MOST_FORECASTS or steps > _MOST_STEPS:
            raise InputError(
                f"h = {steps:,} makes {count:,} forecasts; the limit is {_MOST_STEPS:,} for a "
                f"series, and {_MOST_FORECASTS:,} in all"
            )
        regressors = inputs.bound_regressors(X, self._regressors)
        future = inputs.future_values(regressors, len(models), steps)
        inputs.check_future_order(X, steps)
        if X is not None:
            warn_of_other_dates(X, self._time_axis, steps, models.used)
        lacking = ~np.isfinite(future) & models.used[:, None]
        if lacking.any():
            at, step, k = map(int, np.unravel_index(np.argmax(lacking), lacking.shape))
            state = "missing" if np.isnan(future[at, step, k]) else "infinite"
            raise InputError(
                f"the future value of regressor {self._regressors.names[k]!r} is {state} for "
                f"{series_title(self.series_, at)} at {stamp_title(self._time_axis, at, step + 1)}"
            )
        return forecast(models, steps, future, with_errors)

    def _interval(self, h: Any, level: Any, X: Any) -> tuple[Array, Array, Array]:
        """The forecasts, and their lower and upper bounds."""
        if not isinstance(level, Real) or not 0 < float(level) < 1:
            raise InputError(f"level must be between 0 and 1, such as 0.95; not {level!r}")
        means, margins = self._forecast(h, X, True)
        margins *= -ndtri((1 - float(level)) / 2)
        return means, means - margins, means + margins

    def _warn_of_dropped(self, batch: Batch) -> None:
        """A constant series needs no regressor, so nothing is said of it."""
        models = self._models
        dropped = ~models.used & (batch.varies[:, 0] & ~np.isnan(models.sigma))[:, None]
        if dropped.any():
            names = np.array(self._regressors.names)[dropped.any(axis=0)].tolist()
            some = np.flatnonzero(dropped.any(axis=1))
            where = series_title(self.series_, int(some[0]))
            if len(some) > 1:
                where = f"{len(some):,} of {len(models):,} series, such as {where}"
            warn(
                f"regressors that are constant or collinear, after any differencing, are dropped "
                f"and get a coefficient of 0: {', '.join(map(repr, names))} in {where}",
                DataWarning,
            )

    def _coefficient_table(self) -> list[Term]:
        """A row for each term of each series that has a model. SQL names them so."""
        models = self._fitted
        terms, fitted = terms_of(models, self._regressors.names), ~np.isnan(models.sigma)
        differenced = ops.rows_lost(models.orders, models.season)[terms.series] > 0
        names = np.where(terms.is_intercept, np.where(differenced, "drift", "mean"), terms.names)
        order = np.argsort(terms.is_intercept, kind="stable")
        columns = (part[order].tolist() for part in (terms.series, names, terms.values))
        table = [Term(*row) for row in zip(*columns, strict=True)]
        variances = np.atleast_1d(self.sigma2_).tolist()
        table += [Term(at, "sigma2", variances[at]) for at in np.flatnonzero(fitted).tolist()]
        return sorted(table, key=lambda term: term.series)

    @property
    def _series_bundle(self) -> Array | None:
        return None if self.series_ is None else bundle(series_keys.to_entries(self.series_))

    @property
    def _time_axis_bundle(self) -> Array | None:
        return None if self._time_axis is None else bundle(self._time_axis)

    def _check_restored(self) -> None:
        stored = self.__dict__
        labels, axis = stored.pop("_series_bundle"), stored.pop("_time_axis_bundle")
        self.series_ = None if labels is None else series_keys.from_entries(unbundle(labels))
        self._time_axis = None if axis is None else unbundle(axis)
        self._models = FittedSeries.restored(stored["_models"])
        self._models.check()
        self._regressors = inputs.Regressors(*self._regressors)
        if len(self._regressors.names) != self._models.coef.shape[1]:
            raise ValueError("the regressors' names do not fit their coefficients")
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
