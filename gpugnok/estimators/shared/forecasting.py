"""Forecasting from the named columns of a table: fits, hold-outs, forecasts and their metrics."""

import json
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugnok.algos.metrics import evaluation
from gpugnok.algos.metrics.evaluation import Evaluation
from gpugnok.arrays import Array
from gpugnok.config import is_count
from gpugnok.data.series import arrange_known, row_numbers, series_title, stamp_title
from gpugnok.data.series_keys import find, key_names, key_values
from gpugnok.data.stamps import Stamps, in_own_zone
from gpugnok.data.targets import encode_labels
from gpugnok.data.time_axis import TimeAxis
from gpugnok.errors import DataWarning, InputError, warn
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.base import Estimator
from gpugnok.estimators.shared.table_model import with_label

MOST_FORECASTS = 5_000_000
_LEVEL = 0.95


class SeriesColumns(NamedTuple):
    #: Those that tell the series apart.
    keys: list[str]
    label: str | None
    #: Without one, the order of the rows is their order in time.
    time: str | None
    regressors: Sequence[str] = ()


class Forecasts(NamedTuple):
    """Each has a row for each series, and a column for each step ahead."""

    mean: Array
    lower: Array
    upper: Array


def last_rows(rows: pa.Table, columns: SeriesColumns, fraction: float) -> Array:
    """True for this share of each series, at its end."""
    series, stamps = _keys(rows, columns.keys)[1], _stamps(rows, columns)
    order = np.lexsort((stamps.encoded()[1] if stamps else np.arange(len(rows)), series))
    counts, held = np.bincount(series), np.empty(len(rows), bool)
    firsts = np.cumsum(counts) - np.rint(fraction * counts)
    held[order] = np.arange(len(rows)) >= firsts[series[order]]
    return held


def fit_arguments(
    rows: pa.Table, unlabelled: pa.Table, columns: SeriesColumns, frames: Iterable[Any]
) -> tuple[list[list[Any]], dict[str, Any]]:
    """The series' keys in the order of their labels, and the arguments of `ARIMA.fit`.

    A series that has only `unlabelled` rows keeps its last one, so that it is reported rather than
    lost. The time column takes its zone from the `frames` that the rows may have come from.
    """
    if columns.keys and len(unlabelled):
        rows = pa.concat_tables([rows, _unknown_series(rows, unlabelled, columns)])
    keys, series = _labelled(rows, columns.keys)
    stamps = _stamps(rows, columns)
    return keys, {
        "y": _numbers(rows, [columns.label])[:, 0],
        "series": series,
        "X": rows.select(columns.regressors) if columns.regressors else None,
        "time": stamps and in_own_zone(stamps, frames),
    }


def fit(
    estimator: Any,
    rows: pa.Table,
    unlabelled: pa.Table,
    columns: SeriesColumns,
    frames: Iterable[Any],
) -> int:
    """Fit an ARIMA or a search of one, as `fit_arguments` has it. Gives the number of gaps."""
    keys, given = fit_arguments(rows, unlabelled, columns, frames)
    y, series, time = given["y"], given["series"], given["time"]
    regressors = {"X" if isinstance(estimator, Estimator) else "regressors": given["X"]}
    estimator.fit(y, series=series, time=time, **regressors)
    estimator = getattr(estimator, "best_estimator_", estimator)
    if all(estimator.errors_):
        raise InputError(f"the series cannot be fitted: {estimator.errors_[0]}")
    axis = estimator._time_axis
    values, lengths, _, places, *_ = arrange_known(
        y, series, time, estimator.series_, axis, after=False
    )
    named = {"keys": json.dumps(keys, default=str), "key_names": json.dumps(columns.keys)}
    estimator._time_axis = axis | seasonal_naive(values, lengths, fitted_season(estimator)) | named
    return 0 if places is None else len(values) - int(np.count_nonzero(np.bincount(places)))


def evaluate(estimator: Any, rows: pa.Table, columns: SeriesColumns) -> Evaluation:
    """Forecasts against later rows. The baseline repeats the last season. It needs a time axis."""
    stored, rows = estimator._time_axis, with_label(rows, columns.label)
    series, steps, usable = _located(estimator, rows, columns)
    regressors = _numbers(rows, columns.regressors)
    usable &= np.array([error is None for error in estimator.errors_])[series]
    usable &= np.isfinite(regressors).all(axis=1)
    if not usable.any():
        raise InputError("no row lies after the end of a series that the model forecasts")
    if skipped := len(rows) - np.count_nonzero(usable):
        warn(
            f"{skipped:,} of {len(rows):,} rows have no forecast, and are not evaluated",
            DataWarning,
        )

    truth = _numbers(rows, [columns.label])[usable, 0]
    series, ahead = series[usable], steps[usable] - 1
    # A forecast depends on no other step's regressors, so the steps without a row may have any.
    future = np.zeros((*_checked_shape(estimator, h := int(ahead.max()) + 1), regressors.shape[1]))
    future[series, ahead] = regressors[usable]
    means, lower, upper = (f[series, ahead] for f in _forecast(estimator, h, _LEVEL, future))
    # A model that was fitted in Python has kept nothing for the baseline.
    unknown = np.full((len(future), 1), np.nan)
    recent, scales = stored.get("recent", unknown), stored.get("scales", unknown[:, 0])
    own, naive = (
        evaluation.forecasting(truth, f, series, scales)
        for f in (means, recent[series, ahead % recent.shape[1]])
    )
    own["coverage_95"] = float(np.mean((lower <= truth) & (truth <= upper)))
    return Evaluation(own, naive, len(truth))


def mean_of_fitted(estimator: Any, values: Any) -> float:
    """The mean of a figure over the series that have a model."""
    own = np.atleast_1d(values)[[error is None for error in estimator.errors_]]
    finite = own[np.isfinite(own)]  # a constant series has no finite likelihood
    return float(np.mean(finite if len(finite) else own))


def evaluate_in_sample(estimator: Any, rows: int) -> Evaluation:
    """Means over the series. The error of one step ahead is the model's own estimate of it."""
    mean = partial(mean_of_fitted, estimator)
    own = {"rmse": mean(estimator.sigma2_) ** 0.5, "log_likelihood": mean(estimator.loglik_)}
    baseline = {"rmse": mean(estimator._time_axis["squares"]) ** 0.5}
    return Evaluation(own | {"aicc": mean(estimator.aicc_)}, baseline, rows)


def forecast(
    estimator: Any, h: Any, level: Any, future: pa.Table | None, columns: SeriesColumns
) -> Forecasts:
    """`future` has the regressors, by key and time. Its rows outside the `h` steps are skipped."""
    shape = _checked_shape(estimator, h := parameters.count("h", h))
    values = np.full((*shape, len(columns.regressors)), np.nan)
    if future is not None:
        series, steps, usable = _located(estimator, future, columns)
        usable &= steps <= h
        cells = series[usable] * h + steps[usable] - 1
        if (repeats := np.bincount(cells) > 1).any():
            at, ahead = divmod(int(np.argmax(repeats)), h)
            when = stamp_title(estimator._time_axis, at, ahead + 1)
            raise InputError(
                f"future has two rows for {series_title(estimator.series_, at)} at {when}"
            )
        values[series[usable], steps[usable] - 1] = _numbers(future, columns.regressors)[usable]
    return _forecast(estimator, h, level, values)


def given_season(estimator: Any) -> int:
    """The season that an ARIMA's parameters state, valid or not; else 1."""
    order = estimator.seasonal_order
    stated = [*order[3:4]] if isinstance(order, tuple | list | np.ndarray) else []
    return next((int(n) for n in (*stated, estimator.season_length) if is_count(n)), 1)


def fitted_season(estimator: Any) -> int:
    return max(int(np.atleast_2d(estimator.seasonal_order_)[0, 3]), 1)


def time_axis(estimator: Any) -> TimeAxis | None:
    """None for a model that the first release fitted in Python."""
    return TimeAxis.restored(estimator._time_axis) if estimator._time_axis else None


def columns_of(estimator: Any) -> tuple[list[str], str | None]:
    """The names of the key's columns and of the time, for a model that was fitted in Python."""
    keys, axis = key_names(estimator.series_, estimator._time_axis), time_axis(estimator)
    is_timed = axis is not None and axis.name and not axis.kind.startswith("duration")
    return ["series"] if len(keys) == 1 else keys, axis.name if axis and is_timed else None


def series_keys(estimator: Any) -> list[list[Any]]:
    """For each of a model's series, the values of its key columns."""
    labels = estimator.series_
    return [[]] if labels is None else key_values(labels, estimator._time_axis)


def _checked_shape(estimator: Any, h: int) -> tuple[int, int]:
    if (count := h * len(estimator.errors_)) > MOST_FORECASTS:
        raise InputError(f"{h:,} steps make {count:,} forecasts; the limit is {MOST_FORECASTS:,}")
    return len(estimator.errors_), h


def _forecast(estimator: Any, h: int, level: Any, future: Array) -> Forecasts:
    X = future.reshape(-1, future.shape[2]) if future.size else None
    parts = estimator.forecast(h, X=X), *estimator.forecast_interval(h, level, X=X)
    return Forecasts(*map(np.atleast_2d, parts))


def _located(estimator: Any, rows: pa.Table, columns: SeriesColumns) -> tuple[Array, Array, Array]:
    """Each row's series and its steps after that series' end, and whether it has such a place."""
    keys, series = _keys(rows, columns.keys)
    series = find(keys, series_keys(estimator))[series]
    if (stamps := _stamps(rows, columns)) is None:
        return series, row_numbers(series) + 1, series >= 0
    steps, on_grid = TimeAxis.restored(estimator._time_axis).steps(stamps, series)
    return series, steps, on_grid & (series >= 0) & (steps > 0)


def _unknown_series(rows: pa.Table, others: pa.Table, columns: SeriesColumns) -> pa.Table:
    """The last of the other rows in each series that `rows` lack."""
    others = others.select(rows.column_names)
    if columns.time is not None:
        times = others[columns.time].fill_null(pc.max(rows[columns.time]))
        others = others.set_column(rows.column_names.index(columns.time), columns.time, times)
        others = others.sort_by([(columns.time, "descending")])
    keys, series = _keys(others, columns.keys)
    lasts = np.unique(series, return_index=True)[1]
    return others.take(lasts[find(keys, _keys(rows, columns.keys)[0]) < 0]).cast(rows.schema)


def _numbers(rows: pa.Table, names: Sequence[Any]) -> Array:
    columns = [rows[name].cast(pa.float64(), safe=False).to_numpy() for name in names]
    return np.column_stack(columns) if columns else np.empty((len(rows), 0))


def _stamps(rows: pa.Table, columns: SeriesColumns) -> Stamps | None:
    return None if columns.time is None else Stamps(rows[columns.time], columns.time, "sql")


def _labelled(rows: pa.Table, names: list[str]) -> tuple[list[list[Any]], pa.Array | None]:
    """The keys in the order of their labels, and each row's label. A key may have NULL in it, which
    a label may not, so all but the plainest are labelled by their JSON."""
    keys, series = _keys(rows, names)
    if not names:
        return keys, None
    if all(len(key) == 1 and type(key[0]) in (str, int) for key in keys):
        titles = [key[0] for key in keys]
    else:
        titles = [json.dumps(key, default=str, ensure_ascii=False) for key in keys]
    labels, ranks = encode_labels(np.array(titles, object), "series")
    column = pa.DictionaryArray.from_arrays(ranks.astype(np.int32)[series], pa.array(labels))
    return [keys[at] for at in np.argsort(ranks)], column


def _keys(rows: pa.Table, names: list[str]) -> tuple[list[list[Any]], Array]:
    """The distinct values of these columns, NULL included, and each row's place among them."""
    series, firsts = np.zeros(len(rows), np.int64), np.zeros(1, np.int64)
    for name in names:
        coded = rows[name].combine_chunks().dictionary_encode("encode")
        pairs = series * len(coded.dictionary) + coded.indices.to_numpy()
        _, firsts, series = np.unique(pairs, return_index=True, return_inverse=True)
    columns = [rows[name].take(firsts).to_pylist() for name in names]
    return [[column[at] for column in columns] for at in range(len(firsts))], series


def seasonal_naive(values: Array, lengths: Array, season: int) -> dict[str, Array]:
    """For each series: its last season, and the errors of repeating a season in training."""
    values = np.where(np.isfinite(values), values, np.nan).astype(np.float64, copy=False)
    ends, series = np.cumsum(lengths), np.repeat(np.arange(len(lengths)), lengths)
    errors = np.abs(values[season:] - values[:-season])
    usable = (series[season:] == series[:-season]) & np.isfinite(errors)
    owners, errors = series[season:][usable], errors[usable]
    counts = np.maximum(np.bincount(owners, None, len(ends)), 1)
    latest = np.maximum.accumulate(np.where(np.isnan(values), 0, np.arange(len(values))))
    places = np.maximum(ends[:, None] + np.arange(-season, 0), (ends - lengths)[:, None])
    return {
        "recent": values[latest[places]],
        "scales": np.bincount(owners, errors, len(ends)) / counts,
        "squares": np.bincount(owners, errors**2, len(ends)) / counts,
    }
