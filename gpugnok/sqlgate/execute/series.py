"""Forecasting models in SQL: from rows in any order to even series, and on past their ends."""

import json
from dataclasses import fields
from typing import Any

import numpy as np
import pyarrow as pa

from gpugnok.algos.metrics import evaluation
from gpugnok.algos.metrics.evaluation import Metrics
from gpugnok.arrays import Array
from gpugnok.config import is_count
from gpugnok.data.targets import encode_labels
from gpugnok.errors import InputError, warn
from gpugnok.sqlgate.catalog.listings import Column
from gpugnok.sqlgate.execute.columns import Roles
from gpugnok.sqlgate.execute.scoring import StoredModel
from gpugnok.sqlgate.execute.time_axis import Axis, ticks_of

MOST_FORECASTS = 5_000_000
# Past this many steps for each row, the stamps are irregular rather than a series with gaps.
_MOST_STEPS_A_ROW = 20
# Past this many, a stray stamp may have set the step. Working days alone make 7 / 5.
_USUAL_STEPS_A_ROW = 1.5
_LEVEL = 0.95


def last_rows(rows: pa.Table, roles: Roles, fraction: float) -> Array:
    """True for this share of each series, at its end."""
    _, _, series, order = _ordered(rows, roles)
    counts, held = np.bincount(series), np.empty(len(rows), bool)
    held[order] = np.arange(len(rows)) >= (np.cumsum(counts) - np.rint(fraction * counts))[series]
    return held


def fit(estimator: Any, rows: pa.Table, roles: Roles) -> int:
    """Gives the number of gaps, which are missing values."""
    labels, keys, series, order = _ordered(rows, roles)
    times = rows[roles.time].take(order) if roles.time else pa.chunked_array([_places(series)])
    axis = Axis.learn(times, series, roles.time)
    steps, _ = axis.steps(times, series, roles.time)
    inside = series[1:] == series[:-1]
    apart = np.where(inside, np.diff(steps), np.inf)
    at = int(np.argmin(apart)) if len(apart) else 0

    def closest() -> str:
        which = f" of series {labels.tolist()[series[at]]!r}" if roles.features else ""
        return f"{roles.time} = {times[at].as_py()}{which}"

    if not apart.all():
        raise InputError(
            f"the series has two rows at {closest()}; add them up"
            " with GROUP BY, or name the column that tells them apart in OPTIONS (series = …)"
        )
    lengths = 1 - steps[np.append(True, ~inside)]
    if (grid := lengths.sum(dtype=float)) > _USUAL_STEPS_A_ROW * len(rows):
        uneven = (
            f"column {roles.time!r} is not evenly spaced: its {len(rows):,} rows lie on a grid of"
            f" {grid:,.0f} steps, and are closest from {closest()} to {times[at + 1].as_py()}"
        )
        if grid > _MOST_STEPS_A_ROW * len(rows):
            raise InputError(f"{uneven}; group them with date_trunc or time_bucket")
        warn(f"{uneven}. Seasons and forecasts count in the steps of that grid", UserWarning)
    values = np.full(lengths.sum(), np.nan)
    values[(np.cumsum(lengths) - 1)[series] + steps] = rows[roles.label].to_numpy()[order]
    estimator.fit(values, series=np.repeat(labels, lengths) if roles.features else None)
    estimator = getattr(estimator, "best_estimator_", estimator)
    if all(estimator.errors_):
        raise InputError(f"the series cannot be fitted: {estimator.errors_[0]}")
    season = max(int(np.atleast_2d(estimator.seasonal_order_)[0, 3]), 1)
    naive = _naive(values, lengths, season)
    estimator._time_axis = vars(axis) | naive | {"keys": json.dumps(keys, default=str)}
    return len(values) - len(rows)


def forecast(model: StoredModel, h: Any, level: Any) -> list[Column]:
    definition, errors = model.definition, model.estimator.errors_
    means, lower, upper = _forecasts(model, h, level)
    series, steps = np.divmod(np.arange(means.size), h)
    columns = key_columns(model, series.tolist())
    if definition.time is not None:
        times = _axis(model).times(steps + 1, series, definition.time_type)
        is_number = _axis(model).unit == "number"
        columns.append((definition.time, "BIGINT" if is_number else definition.time_type, times))
    return [
        *columns,
        ("step", "BIGINT", (steps + 1).tolist()),
        *(
            (name, "DOUBLE", values.reshape(-1).tolist())
            for name, values in (("forecast", means), ("lower", lower), ("upper", upper))
        ),
        ("error", "VARCHAR", [errors[at] for at in series.tolist()]),
    ]


def evaluate(model: StoredModel, rows: pa.Table) -> tuple[Metrics, Metrics, int]:
    """Forecasts against later rows, beside the forecast that repeats the last season."""
    definition, stored = model.definition, model.estimator._time_axis
    if stored is None:
        raise InputError(f"model {definition.name!r} was fitted in Python, and has no time stamps")
    rows = model.labelled(rows)
    keys, series = _keys(rows, list(definition.features))
    known = {json.dumps(key): at for at, key in enumerate(json.loads(stored["keys"]))}
    series = np.array([known.get(json.dumps(key, default=str), -1) for key in keys], int)[series]
    if definition.time is None:
        steps, usable = _places(series) + 1, series >= 0
    else:
        steps, usable = _axis(model).steps(rows[definition.time], series, definition.time)
    fitted = np.array([error is None for error in model.estimator.errors_])
    usable &= (series >= 0) & (steps > 0) & fitted[series]
    if not usable.any():
        raise InputError("no row lies after the end of a series that the model forecasts")
    if skipped := len(rows) - np.count_nonzero(usable):
        warn(
            f"{skipped:,} of {len(rows):,} rows have no forecast, and are not evaluated",
            UserWarning,
        )

    truth = rows[definition.label].to_numpy().astype(np.float64)[usable]
    series, ahead = series[usable], steps[usable] - 1
    means, lower, upper = (f[series, ahead] for f in _forecasts(model, ahead.max() + 1, _LEVEL))
    repeated = stored["recent"][series, ahead % stored["recent"].shape[1]]
    own, naive = (
        evaluation.forecasting(truth, f, series, stored["scales"]) for f in (means, repeated)
    )
    return (
        own | {"coverage_95": float(np.mean((lower <= truth) & (truth <= upper)))},
        naive,
        len(truth),
    )


def in_sample(model: StoredModel) -> tuple[Metrics, Metrics]:
    """Means over the series. The error of one step ahead is the model's own estimate of it."""
    estimator = model.estimator
    fitted = [error is None for error in estimator.errors_]

    def mean(values: Any) -> float:
        own = np.atleast_1d(values)[fitted]
        finite = own[np.isfinite(own)]  # a constant series has no finite likelihood
        return float(np.mean(finite if len(finite) else own))

    own = {"rmse": mean(estimator.sigma2_) ** 0.5, "log_likelihood": mean(estimator.loglik_)}
    stored = estimator._time_axis
    return own | {"aicc": mean(estimator.aicc_)}, {
        "rmse": mean(stored["squares"]) ** 0.5
    } if stored else {}


def key_columns(model: StoredModel, series: list[int]) -> list[Column]:
    """The columns that name these series."""
    labels, stored = model.estimator.series_, model.estimator._time_axis
    if labels is None:
        return []
    keys = json.loads(stored["keys"]) if stored else [[label] for label in labels.tolist()]
    return [
        (name, sql_type, [keys[number][at] for number in series])
        for at, (name, sql_type) in enumerate(model.definition.features.items())
    ]


def _forecasts(model: StoredModel, h: Any, level: Any) -> list[Array]:
    estimator = model.estimator
    if is_count(h) and (count := int(h) * len(estimator.errors_)) > MOST_FORECASTS:
        raise InputError(f"{h:,} steps make {count:,} forecasts; the limit is {MOST_FORECASTS:,}")
    return [*map(np.atleast_2d, (estimator.forecast(h), *estimator.forecast_interval(h, level)))]


def _axis(model: StoredModel) -> Axis:
    return Axis(**{item.name: model.estimator._time_axis[item.name] for item in fields(Axis)})


def _ordered(rows: pa.Table, roles: Roles) -> tuple[Array, list[Any], Array, Array]:
    """The estimator's label and the key of each series; then the rows' series, and their order."""
    keys, series = _keys(rows, roles.features)
    if all(len(key) == 1 and type(key[0]) in (str, int) for key in keys):
        names = [key[0] for key in keys]
    else:
        names = [json.dumps(key, default=str, ensure_ascii=False) for key in keys]
    labels, ranks = encode_labels(np.array(names, object), "series")
    series = ranks[series]
    # Without a time column, the query's order is the order in time.
    ticks = ticks_of(rows[roles.time], roles.time) if roles.time else np.arange(len(rows))
    order = np.lexsort((ticks, series))
    return labels, [keys[at] for at in np.argsort(ranks)], series[order], order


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
