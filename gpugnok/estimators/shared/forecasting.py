"""Forecasting from tables: from rows in any order to evenly spaced series, and backtests."""

import json
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpugnok.algos.metrics import evaluation
from gpugnok.algos.metrics.evaluation import Evaluation
from gpugnok.arrays import Array
from gpugnok.config import is_count
from gpugnok.data.targets import encode_labels
from gpugnok.data.time_axis import TimeAxis, ticks_of
from gpugnok.errors import InputError, warn
from gpugnok.estimators.shared.table_model import with_label

MOST_FORECASTS = 5_000_000
# Past this many steps for each row, the stamps are irregular rather than a series with gaps.
_MOST_STEPS_A_ROW = 20
# Past this many, a stray stamp may have set the step. Working days alone make 7 / 5.
_USUAL_STEPS_A_ROW = 1.5
_LEVEL = 0.95


class SeriesColumns(NamedTuple):
    #: Those that tell the series apart.
    keys: list[str]
    label: str | None
    #: Without one, the order of the rows is their order in time.
    time: str | None


class Forecasts(NamedTuple):
    """Each has a row for each series, and a column for each step ahead."""

    mean: Array
    lower: Array
    upper: Array


class _SortedRows(NamedTuple):
    #: For each series: its label in the estimator, and the values of its key columns.
    labels: Array
    keys: list[list[Any]]
    #: For each row, in order of series and time: its series, and its index in the table.
    series: Array
    order: Array


def last_rows(rows: pa.Table, columns: SeriesColumns, fraction: float) -> Array:
    """True for this share of each series, at its end."""
    _, _, series, order = _sorted(rows, columns)
    counts, held = np.bincount(series), np.empty(len(rows), bool)
    held[order] = np.arange(len(rows)) >= (np.cumsum(counts) - np.rint(fraction * counts))[series]
    return held


def fit(estimator: Any, rows: pa.Table, columns: SeriesColumns) -> int:
    """Fit an ARIMA or a search of one, which keeps the time axis. Gives the number of gaps."""
    labels, keys, series, order = _sorted(rows, columns)
    times = rows[columns.time].take(order) if columns.time else pa.chunked_array([_places(series)])
    axis = TimeAxis.learn(times, series, columns.time)
    steps, _ = axis.steps(times, series, columns.time)
    inside = series[1:] == series[:-1]
    apart = np.where(inside, np.diff(steps), np.inf)
    at = int(np.argmin(apart)) if len(apart) else 0

    def closest() -> str:
        which = f" of series {labels.tolist()[series[at]]!r}" if columns.keys else ""
        return f"{columns.time} = {times[at].as_py()}{which}"

    if not apart.all():
        raise InputError(
            f"the series has two rows at {closest()}; add them up"
            " with GROUP BY, or name the column that tells them apart in OPTIONS (series = …)"
        )
    lengths = 1 - steps[np.append(True, ~inside)]
    if (grid := lengths.sum(dtype=float)) > _USUAL_STEPS_A_ROW * len(rows):
        uneven = (
            f"column {columns.time!r} is not evenly spaced: its {len(rows):,} rows lie on a grid of"
            f" {grid:,.0f} steps, and are closest from {closest()} to {times[at + 1].as_py()}"
        )
        if grid > _MOST_STEPS_A_ROW * len(rows):
            raise InputError(f"{uneven}; group them with date_trunc or time_bucket")
        warn(f"{uneven}. Seasons and forecasts count in the steps of that grid", UserWarning)
    values = np.full(lengths.sum(), np.nan)
    values[(np.cumsum(lengths) - 1)[series] + steps] = rows[columns.label].to_numpy()[order]
    estimator.fit(values, series=np.repeat(labels, lengths) if columns.keys else None)
    estimator = getattr(estimator, "best_estimator_", estimator)
    if all(estimator.errors_):
        raise InputError(f"the series cannot be fitted: {estimator.errors_[0]}")
    season = max(int(np.atleast_2d(estimator.seasonal_order_)[0, 3]), 1)
    naive = _naive(values, lengths, season)
    estimator._time_axis = vars(axis) | naive | {"keys": json.dumps(keys, default=str)}
    return len(values) - len(rows)


def evaluate(estimator: Any, rows: pa.Table, columns: SeriesColumns) -> Evaluation:
    """Forecasts against later rows. The baseline repeats the last season. It needs a time axis."""
    stored, rows = estimator._time_axis, with_label(rows, columns.label)
    axis = time_axis(estimator)
    assert axis is not None
    keys, series = _keys(rows, columns.keys)
    known = {json.dumps(key): at for at, key in enumerate(series_keys(estimator))}
    series = np.array([known.get(json.dumps(key, default=str), -1) for key in keys], int)[series]
    if columns.time is None:
        steps, usable = _places(series) + 1, series >= 0
    else:
        steps, usable = axis.steps(rows[columns.time], series, columns.time)
    fitted = np.array([error is None for error in estimator.errors_])
    usable &= (series >= 0) & (steps > 0) & fitted[series]
    if not usable.any():
        raise InputError("no row lies after the end of a series that the model forecasts")
    if skipped := len(rows) - np.count_nonzero(usable):
        warn(
            f"{skipped:,} of {len(rows):,} rows have no forecast, and are not evaluated",
            UserWarning,
        )

    truth = rows[columns.label].to_numpy().astype(np.float64)[usable]
    series, ahead = series[usable], steps[usable] - 1
    means, lower, upper = (f[series, ahead] for f in forecast(estimator, ahead.max() + 1, _LEVEL))
    repeated = stored["recent"][series, ahead % stored["recent"].shape[1]]
    own, naive = (
        evaluation.forecasting(truth, f, series, stored["scales"]) for f in (means, repeated)
    )
    own["coverage_95"] = float(np.mean((lower <= truth) & (truth <= upper)))
    return Evaluation(own, naive, len(truth))


def evaluate_in_sample(estimator: Any, rows: int) -> Evaluation:
    """Means over the series. The error of one step ahead is the model's own estimate of it."""
    fitted = [error is None for error in estimator.errors_]

    def mean(values: Any) -> float:
        own = np.atleast_1d(values)[fitted]
        finite = own[np.isfinite(own)]  # a constant series has no finite likelihood
        return float(np.mean(finite if len(finite) else own))

    own = {"rmse": mean(estimator.sigma2_) ** 0.5, "log_likelihood": mean(estimator.loglik_)}
    baseline = {"rmse": mean(estimator._time_axis["squares"]) ** 0.5}
    return Evaluation(own | {"aicc": mean(estimator.aicc_)}, baseline, rows)


def forecast(estimator: Any, h: Any, level: Any) -> Forecasts:
    if is_count(h) and (count := int(h) * len(estimator.errors_)) > MOST_FORECASTS:
        raise InputError(f"{h:,} steps make {count:,} forecasts; the limit is {MOST_FORECASTS:,}")
    parts = estimator.forecast(h), *estimator.forecast_interval(h, level)
    return Forecasts(*map(np.atleast_2d, parts))


def time_axis(estimator: Any) -> TimeAxis | None:
    """None unless `fit` made the model. Model files store the names of the axis's fields."""
    stored = estimator._time_axis
    return TimeAxis(**{f.name: stored[f.name] for f in fields(TimeAxis)}) if stored else None


def series_keys(estimator: Any) -> list[list[Any]]:
    """For each of a model's several series, the values of its key columns."""
    if stored := estimator._time_axis:
        return json.loads(stored["keys"])
    return [[label] for label in estimator.series_.tolist()]


def _sorted(rows: pa.Table, columns: SeriesColumns) -> _SortedRows:
    keys, series = _keys(rows, columns.keys)
    if all(len(key) == 1 and type(key[0]) in (str, int) for key in keys):
        names = [key[0] for key in keys]
    else:
        names = [json.dumps(key, default=str, ensure_ascii=False) for key in keys]
    labels, ranks = encode_labels(np.array(names, object), "series")
    series = ranks[series]
    ticks = ticks_of(rows[columns.time], columns.time) if columns.time else np.arange(len(rows))
    order = np.lexsort((ticks, series))
    return _SortedRows(labels, [keys[at] for at in np.argsort(ranks)], series[order], order)


def _keys(rows: pa.Table, names: list[str]) -> tuple[list[list[Any]], Array]:
    """The distinct values of these columns, NULL included, and each row's place among them."""
    series, firsts = np.zeros(len(rows), np.int64), np.zeros(1, np.int64)
    for name in names:
        coded = rows[name].combine_chunks().dictionary_encode("encode")
        pairs = series * len(coded.dictionary) + coded.indices.to_numpy()
        _, firsts, series = np.unique(pairs, return_index=True, return_inverse=True)
    columns = [rows[name].take(firsts).to_pylist() for name in names]
    return [[column[at] for column in columns] for at in range(len(firsts))], series


def _places(series: Array) -> Array:
    """Each row's number among the rows of its series."""
    order, places = np.argsort(series, kind="stable"), np.empty(len(series), np.int64)
    places[order] = np.arange(len(series)) - np.searchsorted(series[order], series[order])
    return places


def _naive(values: Array, lengths: Array, season: int) -> dict[str, Array]:
    """For each series: its last season, and the errors of repeating a season in training."""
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
