"""`gpugnok.backtest`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.base import clone

from gpugnok.arrays import Array
from gpugnok.data.series_frames import key_columns, led_by
from gpugnok.errors import InputError
from gpugnok.estimators.arima import ARIMA
from gpugnok.estimators.shared import forecasting, parameters
from gpugnok.estimators.shared.table_model import with_label
from gpugnok.search.rolling import RollingOrigins

METRICS = ("mae", "rmse", "mase", "coverage")


def backtest(
    model: ARIMA,
    y: Any,
    series: Any = None,
    *,
    X: Any = None,
    time: Any = None,
    horizon: int,
    windows: int = 3,
) -> pa.Table:
    """Measure how well a model would have forecast the last values of each series.

    The end of each series is cut into `windows` stretches of `horizon` steps. For each of them, a
    copy of the model is fitted to all earlier values, and its forecasts are scored.

    Parameters
    ----------
    model : ARIMA
        Only its parameters are used, and it is not changed. Orders or a season that are "auto" are
        chosen anew for each window.
    y : array-like of shape (n_values,)
        The values, as `ARIMA.fit` takes them.
    series : array-like or DataFrame of shape (n_values,) or (n_values, n_keys), default=None
        The key of the series that each value belongs to. None means that `y` is one series.
    X : array-like or DataFrame of shape (n_values, n_regressors), default=None
        The regressors. A window's forecasts use their true values.
    time : array-like of shape (n_values,), default=None
        Each value's time. By default it is the pandas index of `y`, if that holds dates or periods,
        and otherwise the order of the rows.
    horizon : int
        The number of steps in a window.
    windows : int, default=3
        The number of windows.

    Returns
    -------
    results : pyarrow.Table
        A row for each series and window. `series` has the label, or null without one; a key of
        several columns keeps its columns instead. `window` counts from 1, the earliest. `mae` and
        `rmse` measure the errors. `mase` is `mae` over that of repeating the last season, or
        without one the last value, in the training values. `coverage` is the share of values
        inside the 95% intervals. Where these are null for want of a model or of values, `error`
        gives the reason.

    Raises
    ------
    InputError
        If the input or a parameter is invalid, or no series is longer than the windows.

    Examples
    --------
    >>> import numpy as np
    >>> import gpugnok as gg
    >>> y = np.arange(40.0) + np.random.default_rng(0).normal(0, 0.01, 40)
    >>> results = gg.backtest(gg.ARIMA((0, 1, 0)), y, horizon=3, windows=2)
    >>> results["window"].to_pylist(), results["mae"].to_numpy().round(1)
    ([1, 2], array([2., 2.]))
    """
    if not isinstance(model, ARIMA):
        raise InputError(f"model must be a gpugnok.ARIMA, not {type(model).__name__}")
    horizon, windows = parameters.count("horizon", horizon), parameters.count("windows", windows)
    rolling = RollingOrigins(model, y, series, X, time)
    lengths = rolling.lengths
    if horizon * windows >= (longest := int(lengths.max())):
        raise InputError(
            f"{windows:,} windows with a horizon of {horizon:,} leave nothing to fit: the longest"
            f" series has {longest:,} steps; lower one of them"
        )
    figures = np.empty((len(METRICS), len(lengths), windows))
    errors = np.empty((len(lengths), windows), object)
    for window in range(windows):
        origins = np.maximum(lengths - horizon * (windows - window), 0)
        figures[..., window], errors[:, window] = _window(rolling, clone(model), origins, horizon)

    owners, numbers = np.divmod(np.arange(errors.size), windows)
    keys = key_columns(rolling.arranged.labels, rolling.arranged.axis, owners)
    if len(keys) < 2:
        keys = [("series", keys[0][1] if keys else pa.nulls(len(owners), pa.string()))]
    columns = (pa.array(part.reshape(-1), from_pandas=True) for part in figures)
    results = {"window": pa.array(numbers + 1), **dict(zip(METRICS, columns, strict=True))}
    return led_by(keys, results | {"error": pa.array(errors.reshape(-1), pa.string())})


def backtest_table(
    model: ARIMA,
    rows: pa.Table,
    columns: forecasting.SeriesColumns,
    frames: Iterable[object],
    settings: dict[str, Any],
) -> tuple[list[list[Any]], dict[str, list[Any]]]:
    """`backtest` on a table's named columns: the key of each result's series, and the results."""
    if not len(labelled := with_label(rows, columns.label)):
        raise InputError(f"none of the rows has a value in column {columns.label!r}")
    unlabelled = rows.filter(rows[columns.label].is_null(nan_is_null=True))
    keys, arguments = forecasting.fit_arguments(labelled, unlabelled, columns, frames)
    results = backtest(model, **arguments, **settings).to_pydict()
    return [key for key in keys for _ in range(max(results["window"]))], results


def _window(
    rolling: RollingOrigins, model: ARIMA, origins: Array, horizon: int
) -> tuple[Array | float, list[str | None]]:
    """Each metric of each series, and the reasons for those that have none."""
    try:
        rolling.fit(model, origins)
    except InputError as error:
        if not rolling.is_about_series(error, origins):
            raise
        return np.nan, [reason or str(error) for reason in rolling.without_history(origins)]
    truth, (mean, lower, upper), reasons = rolling.forecast(model, origins, horizon * (origins > 0))
    misses = np.abs(truth - mean)
    counts = np.count_nonzero(~np.isnan(misses), axis=1)
    scales = rolling.naive_errors(model, origins)
    with np.errstate(divide="ignore", invalid="ignore"):
        mae = np.nansum(misses, axis=1) / counts
        rmse = np.sqrt(np.nansum(misses**2, axis=1) / counts)
        coverage = np.count_nonzero((lower <= truth) & (truth <= upper), axis=1) / counts
        figures = np.array([mae, rmse, np.where(scales > 0, mae / scales, np.nan), coverage])
    empty = "this window has no value to compare with a forecast"
    return figures, [own or (None if n else empty) for own, n in zip(reasons, counts, strict=True)]
