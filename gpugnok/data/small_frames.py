"""A few rows of a frame, or a few dicts, as a model's matrix, without making a table."""

from collections.abc import Sequence
from typing import Any, cast

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa

from gpugnok.arrays import Array
from gpugnok.data.binding import Binding
from gpugnok.data.encoding.schema import Level
from gpugnok.fallback.common.packing import expand_rows

_NO_LOOKUPS = np.empty(0)
_BEYOND_ARROW = {"Int128", "UInt128", "Object"}
# pandas' `tolist` converts all of a column's categories, which so few rows do not repay.
_MOST_INDEXED = 8


class SmallFrameReader:
    """Takes only what is plain: named columns of numbers, and levels that training saw.

    It gives the rows that `Binding.read` would, and leaves every error and warning to that.
    """

    def __init__(self, binding: Binding) -> None:
        self._encoding = encoding = binding.encoding
        self._names = None if encoding and encoding.times else binding.names
        self._codes: dict[int, dict[Level, int]] = {}
        self._plan = np.zeros((binding.width, 4), np.int64)
        if encoding is not None:
            origins = [column for column, _ in encoding.columns]
            self._plan[:, 0], self._plan[:, 1] = np.searchsorted(origins, range(binding.width)), -1
            for c in encoding.categories:
                self._codes[c.column] = c.codes
                self._plan[c.column, 2:] = c.indicators, len(c.levels) - c.indicators

    def read(self, frame: Any) -> Array | None:
        """Read-only, row-major and encoded; or None if the frame is not plain."""
        if self._names is None or (columns := _columns(frame, self._names)) is None:
            return None
        source, single = np.empty((len(frame), len(columns))), True
        for at, column in enumerate(columns):
            codes = self._codes.get(at)
            if (values := _numbers(column) if codes is None else _coded(column, codes)) is None:
                return None
            source[:, at] = values
            single = single and values.dtype == np.float32
        if (encoding := self._encoding) is None:
            rows = source.astype(np.float32) if single else source
        else:
            rows = np.empty((len(source), len(encoding.rules)), encoding.dtype)
            expand_rows(source, self._plan, _NO_LOOKUPS, encoding.rules, rows)
        rows.flags.writeable = False
        return rows


def _columns(frame: Any, names: Sequence[str]) -> list[Any] | None:
    if isinstance(frame, list):
        if not all(type(record) is dict and record.keys() >= {*names} for record in frame):
            return None
        return [[record[name] for record in frame] for name in names]
    if nw.dependencies.is_polars_dataframe(frame):
        if not _BEYOND_ARROW.isdisjoint(type(kind).__name__ for kind in frame.dtypes):
            return None
        frame = frame.to_arrow()
    if isinstance(frame, pa.Table | pa.RecordBatch):
        labels, take = frame.schema.names, frame.column
    elif nw.dependencies.is_pandas_dataframe(frame) and hasattr(frame, "_get_column_array"):
        # The public way makes a Series, which takes longer than scoring a row.
        labels, take = frame.columns.tolist(), frame._get_column_array
    else:
        return None
    places = {label: at for at, label in enumerate(labels)}
    if len(places) < len(labels) or not all(name in places for name in names):
        return None
    return [take(places[name]) for name in names]


def _numbers(column: Any) -> Array | None:
    if isinstance(column, list):
        plain = all(v is None or (type(v) in (int, float) and not abs(v) > 2**53) for v in column)
        return np.array(column, np.float64) if plain else None
    if isinstance(column, pa.Array | pa.ChunkedArray):
        if not (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
            return None
        column = column.to_numpy(zero_copy_only=False)
    return column if type(column) is np.ndarray and column.dtype.kind in "biuf" else None


def _coded(column: Any, codes: dict[Level, int]) -> Array | None:
    found = []
    for value in _listed(column):
        if value is None or (type(value) is float and value != value):
            found.append(np.nan)
        elif isinstance(value, (str, int, float, np.integer)) and value in codes:
            found.append(codes[cast(Level, value)])
        else:
            return None
    return np.array(found, np.float64)


def _listed(column: Any) -> list[Any]:
    if isinstance(column, list):
        return column
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column.to_pylist()
    if len(column) <= _MOST_INDEXED and hasattr(column, "categories"):
        return [None if code < 0 else column.categories[code] for code in column.codes.tolist()]
    return column.tolist()
