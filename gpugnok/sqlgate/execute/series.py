"""Forecasting models' results as SQL columns."""

from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from gpugnok.data.sql_text import Column, literal, select
from gpugnok.errors import InputError
from gpugnok.estimators.shared import forecasting
from gpugnok.estimators.shared.tasks import FORECASTING
from gpugnok.search.backtesting import METRICS, backtest_table
from gpugnok.sqlgate.execute.database import Database
from gpugnok.sqlgate.execute.scoring import StoredModel
from gpugnok.sqlgate.execute.streaming import model_rows
from gpugnok.sqlgate.parse.statements import Forwarded


def query(
    database: Database, model: StoredModel, function: str, source: Forwarded, given: dict[str, Any]
) -> str:
    """For `forecast('name', h, future := rows)` and `backtest('name', rows, …)`."""
    _require_forecasts(model)
    is_backtest, columns = function == "backtest", model.series_columns()
    if not is_backtest and not columns.regressors:
        raise InputError(f"model {model.definition.name!r} has no regressors; leave future out")
    rows = pa.concat_tables(model_rows(database, model, source, labelled=is_backtest))
    if not is_backtest:
        return select(forecast(model, future=rows, **given))
    keys, results = backtest_table(model.estimator, rows, columns, database.frames.values(), given)
    typed = {"window": "BIGINT", **dict.fromkeys(METRICS, "DOUBLE"), "error": "VARCHAR"}
    return select([*_keyed(model, keys), *((n, kind, results[n]) for n, kind in typed.items())])


def forecast(
    model: StoredModel, h: Any, level: Any = 0.95, future: pa.Table | None = None
) -> list[Column]:
    _require_forecasts(model)
    definition, errors, named = model.definition, model.estimator.errors_, model.series_columns()
    if named.regressors and future is None:
        raise InputError(
            f"model {definition.name!r} needs the future values of {', '.join(named.regressors)}:"
            f" forecast({literal(definition.name)}, h, future := rows)"
        )
    level = float(level) if isinstance(level, Decimal) else level
    forecasts = forecasting.forecast(model.estimator, h, level, future, named)
    series, steps = np.divmod(np.arange(forecasts.mean.size), h)
    columns = key_columns(model, series.tolist())
    if definition.time is not None and (axis := forecasting.time_axis(model.estimator)):
        times = axis.times(steps + 1, series)
        columns.append(_time_column(definition.time, definition.time_type, times))
    parts = zip(("forecast", "lower", "upper"), forecasts, strict=True)
    return [
        *columns,
        ("step", "BIGINT", (steps + 1).tolist()),
        *((name, "DOUBLE", values.reshape(-1).tolist()) for name, values in parts),
        ("error", "VARCHAR", [errors[at] for at in series.tolist()]),
    ]


def key_columns(model: StoredModel, series: list[int]) -> list[Column]:
    """The columns that name these series."""
    keys = forecasting.series_keys(model.estimator)
    return _keyed(model, [keys[number] for number in series])


def time_type(estimator: Any) -> str:
    """For a model that was fitted in Python."""
    axis = forecasting.time_axis(estimator)
    assert axis is not None
    stamp = "TIMESTAMP WITH TIME ZONE" if axis.shown_zone else "TIMESTAMP"
    return {"int64": "BIGINT", "date32": "DATE"}.get(axis.kind, stamp)


def _keyed(model: StoredModel, keys: list[list[Any]]) -> list[Column]:
    features = enumerate(model.definition.features.items())
    return [(name, sql_type, [key[at] for key in keys]) for at, (name, sql_type) in features]


def _require_forecasts(model: StoredModel) -> None:
    if model.task != FORECASTING:
        cause = f"model {model.definition.name!r} is of type {model.definition.type!r}"
        raise InputError(f"{cause}, which does not forecast; use predict('name', rows)")


def _time_column(name: str, sql_type: str, times: pa.Array) -> Column:
    if pa.types.is_integer(times.type):
        return name, "BIGINT", times.to_pylist()
    unit: Any = "D" if sql_type == "DATE" else "us"
    texts = np.datetime_as_string(times.to_numpy(zero_copy_only=False), unit)
    return name, sql_type, [text + "Z" * sql_type.endswith("ZONE") for text in texts.tolist()]
