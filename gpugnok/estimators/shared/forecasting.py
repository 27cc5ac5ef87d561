"""Forecasting from the named columns of a table: fits, hold-outs, forecasts and their metrics."""

import json
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpugnok.algos.metrics import evaluation
from gpugnok.algos.metrics.evaluation import Evaluation
from gpugnok.arrays import Array
from gpugnok.config import is_count
from gpugnok.data.series import arrange, row_numbers
from gpugnok.data.series_keys import find, key_values
from gpugnok.data.stamps import Stamps
from gpugnok.data.targets import encode_labels
from gpugnok.data.time_axis import TimeAxis
from gpugnok.errors import InputError, warn
from gpugnok.estimators.shared.table_model import with_label

MOST_FORECASTS = 5_000_000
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


def last_rows(rows: pa.Table, columns: SeriesColumns, fraction: float) -> Array:
    """True for this share of each series, at its end."""
    series, stamps = _keys(rows, columns.keys)[1], _stamps(rows, columns)
    order = np.lexsort((stamps.encoded()[1] if stamps else np.arange(len(rows)), series))
    counts, held = np.bincount(series), np.empty(len(rows), bool)
    firsts = np.cumsum(counts) - np.rint(fraction * counts)
    held[order] = np.arange(len(rows)) >= firsts[series[order]]
    return held


def fit(estimator: Any, rows: pa.Table, columns: SeriesColumns) -> int:
    """Fit an ARIMA or a search of one, which keeps the time axis. Gives the number of gaps."""
    keys, series = _labelled(rows, columns.keys)
    y = rows[columns.label].to_numpy().astype(np.float64)
    values, lengths, labels, _, axis = arrange(y, series, _stamps(rows, columns))
    estimator.fit(values, series=None if labels is None else np.repeat(labels, lengths))
    estimator = getattr(estimator, "best_estimator_", estimator)
    if all(estimator.errors_):
        raise InputError(f"the series cannot be fitted: {estimator.errors_[0]}")
    season = max(int(np.atleast_2d(estimator.seasonal_order_)[0, 3]), 1)
    named = {"keys": json.dumps(keys, default=str), "key_names": json.dumps(columns.keys)}
    estimator._time_axis = axis | _naive(values, lengths, season) | named
    return len(values) - len(rows)


def evaluate(estimator: Any, rows: pa.Table, columns: SeriesColumns) -> Evaluation:
    """Forecasts against later rows. The baseline repeats the last season. It needs a time axis."""
    stored, rows = estimator._time_axis, with_label(rows, columns.label)
    axis = time_axis(estimator)
    assert axis is not None
    keys, series = _keys(rows, columns.keys)
    series = find(keys, series_keys(estimator))[series]
    if (stamps := _stamps(rows, columns)) is None:
        steps, usable = row_numbers(series) + 1, series >= 0
    else:
        steps, usable = axis.steps(stamps, series)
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
    """None for a model that the first release fitted in Python."""
    return TimeAxis.restored(estimator._time_axis) if estimator._time_axis else None


def series_keys(estimator: Any) -> list[list[Any]]:
    """For each of a model's series, the values of its key columns."""
    labels = estimator.series_
    return [[]] if labels is None else key_values(labels, estimator._time_axis)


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
