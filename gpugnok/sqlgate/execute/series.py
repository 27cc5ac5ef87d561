"""Forecasting models' results as SQL columns."""

from typing import Any

import numpy as np
import pyarrow as pa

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
        columns.append(_time_column(definition.time, definition.time_type, times))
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


def _time_column(name: str, sql_type: str, times: pa.Array) -> Column:
    if pa.types.is_integer(times.type):
        return name, "BIGINT", times.to_pylist()
    unit: Any = "D" if sql_type == "DATE" else "us"
    texts = np.datetime_as_string(times.to_numpy(zero_copy_only=False), unit)
    return name, sql_type, [text + "Z" * sql_type.endswith("ZONE") for text in texts.tolist()]
