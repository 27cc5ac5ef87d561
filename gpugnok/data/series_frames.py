"""Results about series as Arrow tables, led by the series' keys."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gpugnok.arrays import Array
from gpugnok.data.series_keys import key_names, key_values
from gpugnok.data.time_axis import TimeAxis


def forecast_frame(
    labels: Array | None,
    axis: Mapping[str, Any] | None,
    mean: Array,
    lower: Array,
    upper: Array,
    errors: Sequence[str | None],
) -> pa.Table:
    """A row for each series and step. The arrays have a row for each series."""
    series, ahead = np.divmod(np.arange(mean.size), mean.shape[-1])
    leading = key_columns(labels, axis, series)
    if axis and (own := TimeAxis.restored(axis)).name:
        leading.append((own.name, own.times(ahead + 1, series)))
    named = {"forecast": mean, "lower": lower, "upper": upper}
    results = {
        "step": pa.array(ahead + 1),
        **{name: pa.array(part.reshape(-1), from_pandas=True) for name, part in named.items()},
        "error": pa.array(errors, pa.string()).take(series),
    }
    return led_by(leading, results)


def key_columns(
    labels: Array | None, axis: Mapping[str, Any] | None, series: Array
) -> list[tuple[str, pa.Array]]:
    """The columns that name the series with these numbers."""
    if labels is None:
        return []
    columns = zip(*key_values(labels, axis), strict=True)
    pairs = zip(key_names(labels, axis), columns, strict=True)
    return [(name, pa.array(values).take(series)) for name, values in pairs]


def led_by(leading: list[tuple[str, pa.Array]], results: dict[str, pa.Array]) -> pa.Table:
    """A leading column whose name is taken gets an underscore after it."""
    columns: dict[str, pa.Array] = {}
    for name, column in leading:
        free = name
        while free in results or free in columns:
            free += "_"
        columns[free] = column
    return pa.table(columns | results)
