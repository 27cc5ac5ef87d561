"""Columns out of pandas, Polars, Arrow and cuDF frames, without a copy where their type allows."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa

from gpugnok.arrays import Array
from gpugnok.data.device_table import DeviceArray, DeviceTable
from gpugnok.data.host_table import HostTable
from gpugnok.data.table import Table
from gpugnok.errors import InputError


class Frame:
    def __init__(self, native: Any, labels: Sequence[Any], on_device: bool) -> None:
        self._native, self._on_device = native, on_device
        self.labels = list(labels)
        #: False where labels are mere positions, as in a frame made from an array.
        self.has_names = any(isinstance(label, str) for label in self.labels)

    def column(self, label: Any) -> Any:
        """In the frame's own library."""
        self._check([label])
        return self._native[label]

    def _check(self, labels: Sequence[Any]) -> None:
        counts = Counter(self.labels)
        if absent := [label for label in labels if label not in counts]:
            raise InputError(
                f"the frame has no column {_listed(absent)}; it has {_listed(self.labels)}"
            )
        if repeated := [label for label in labels if counts[label] > 1]:
            raise InputError(f"the frame has more than one column {repeated[0]!r}; rename them")

    def table(self, labels: Sequence[Any]) -> Table:
        if not labels:
            raise InputError("the frame has no feature columns")
        self._check(labels)
        # As in scikit-learn, a model's columns have names only when all their labels are text.
        names = labels if all(isinstance(label, str) for label in labels) else None
        columns = [(self._native[label], f"column {label!r}") for label in labels]
        if self._on_device:
            return DeviceTable([_device_vector(*column) for column in columns], names)
        return HostTable([_host_vectors(*column) for column in columns], names)


def as_frame(data: Any) -> Frame | None:
    """`data` as a frame, or None if it is not one."""
    if isinstance(data, np.ndarray):
        return None
    if nw.dependencies.is_pandas_dataframe(data):
        return Frame(data, data.columns, on_device=False)
    if hasattr(data, "to_cupy") and hasattr(data, "columns"):
        return Frame(data, data.columns, on_device=True)
    if isinstance(data, pa.Table | pa.RecordBatch):
        return Frame(data, data.schema.names, on_device=False)
    if isinstance(data, pa.RecordBatchReader):
        return as_frame(data.read_all())
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise InputError(f"a {type(data).__name__} is lazy; collect its rows first")
    return as_frame(frame.to_arrow()) if isinstance(frame, nw.DataFrame) else None


def _listed(labels: Sequence[Any], most: int = 10) -> str:
    more = f" and {len(labels) - most} more" if len(labels) > most else ""
    return ", ".join(map(repr, labels[:most])) + more


def _not_numbers(title: str, kind: object) -> InputError:
    return InputError(f"{title} has type {kind}, not numbers; convert it or leave it out")


def _host_vectors(column: Any, title: str) -> list[Array]:
    if not isinstance(column, pa.Array | pa.ChunkedArray):  # a pandas Series
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
            return [column.to_numpy()]
        try:
            column = pa.array(column)
        except (pa.ArrowException, TypeError, OverflowError):
            raise _not_numbers(title, column.dtype) from None
    kind, is_a = column.type, pa.types
    if not (is_a.is_integer(kind) or is_a.is_floating(kind) or is_a.is_boolean(kind)):
        if not (is_a.is_decimal(kind) or is_a.is_null(kind)):
            raise _not_numbers(title, kind)
        column = column.cast(pa.float64())
    if column.null_count and not is_a.is_float32(kind):
        column = column.cast(pa.float64(), safe=False)  # so that every chunk can hold a NaN
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    return [chunk.to_numpy(zero_copy_only=False) for chunk in chunks] or [np.empty(0)]


def _device_vector(column: Any, title: str) -> DeviceArray:
    if getattr(column.dtype, "kind", "O") not in "biuf":
        raise _not_numbers(title, column.dtype)
    if column.has_nulls:
        kind = "float32" if column.dtype == np.float32 else "float64"
        column = column.astype(kind).to_cupy(na_value=np.nan)
    return DeviceArray.adopt(column, title)
