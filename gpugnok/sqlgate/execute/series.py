"""Forecasting models' results as SQL columns."""

from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.estimators.shared import forecasting
from gpugnok.sqlgate.catalog.listings import Column
from gpugnok.sqlgate.execute.scoring import StoredModel


def forecast(model: StoredModel, h: Any, level: Any) -> list[Column]:
    definition, errors = model.definition, model.estimator.errors_
    forecasts = forecasting.forecast(model.estimator, h, level)
    series, steps = np.divmod(np.arange(forecasts.mean.size), h)
    columns = key_columns(model, series.tolist())
    if definition.time is not None and (axis := forecasting.time_axis(model.estimator)):
        times = axis.times(steps + 1, series)
        columns.append(_time_column(definition.time, definition.time_type, times, axis.zone))
    named = zip(("forecast", "lower", "upper"), forecasts, strict=True)
    return [
        *columns,
        ("step", "BIGINT", (steps + 1).tolist()),
        *((name, "DOUBLE", values.reshape(-1).tolist()) for name, values in named),
        ("error", "VARCHAR", [errors[at] for at in series.tolist()]),
    ]


def key_columns(model: StoredModel, series: list[int]) -> list[Column]:
    """The columns that name these series."""
    if model.estimator.series_ is None:
        return []
    keys = forecasting.series_keys(model.estimator)
    return [
        (name, sql_type, [keys[number][at] for number in series])
        for at, (name, sql_type) in enumerate(model.definition.features.items())
    ]


def _time_column(name: str, sql_type: str, times: Array, zone: str) -> Column:
    if times.dtype.kind == "i":
        return name, "BIGINT", times.tolist()
    texts = np.datetime_as_string(times, "D" if sql_type == "DATE" else "us")
    suffix = f" {zone or 'UTC'}" if sql_type.endswith("ZONE") else ""
    return name, sql_type, [text + suffix for text in texts.tolist()]
