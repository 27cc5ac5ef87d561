"""Columns out of pandas, Polars, Arrow and cuDF frames, without a copy where their type allows."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import compress
from numbers import Integral
from typing import Any, cast

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa

from gpugnok.arrays import Array
from gpugnok.config import current_config
from gpugnok.data.column_types import objects
from gpugnok.data.columns import is_number, is_sparse_column, read_columns
from gpugnok.data.sources import Source, runs_of
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.device import DeviceArray, DeviceTable
from gpugnok.data.tables.host import HostTable
from gpugnok.data.tables.remote import DaskTable, FileTable, computed, is_dask, settled
from gpugnok.data.tables.source import read_column, read_table
from gpugnok.data.tables.sparse import SparseTable
from gpugnok.errors import DataWarning, InputError, warn
from gpugnok.kernels.runtime.stream import Traffic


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

    def _block(self) -> Array | None:
        """The one matrix of floats behind a pandas frame, if there is one. It spares making a
        Series of each column. No public call tells whether `to_numpy` would copy."""
        frame = self._native
        if not nw.dependencies.is_pandas_dataframe(frame):
            return None
        single = getattr(getattr(frame, "_mgr", None), "is_single_block", False)
        if not single or len(self.labels) == 1:  # a lone column may be of any extension type
            return None
        block = frame.to_numpy()
        return block if block.dtype.char in "fd" else None

    def _check(self, labels: Sequence[Any]) -> None:
        counts = Counter(self.labels)
        if absent := [label for label in labels if label not in counts]:
            raise InputError(
                f"the frame has no column {_listed(absent)}; it has {_listed(self.labels)}"
            )
        if repeated := [label for label in labels if counts[label] > 1]:
            raise InputError(f"the frame has more than one column {repeated[0]!r}; rename them")

    def _check_features(self, labels: Sequence[Any]) -> None:
        if not labels:
            raise InputError("the frame has no feature columns")
        self._check(labels)

    def bound(self, names: Sequence[str] | None, labels: Sequence[str] | None) -> Sequence[Any]:
        """Its own labels for the columns that a model knows by `names`, or else by `labels`."""
        if names is not None and self.has_names:
            return names
        if (wanted := names or labels) is None:
            return self.labels
        own = {str(label): label for label in self.labels}
        is_same_width = len(wanted) == len(self.labels)
        has_all = len(own) == len(self.labels) and own.keys() >= set(wanted)
        # Labels 0, 1, 2… may be mere positions, which cannot tell which column is the extra one.
        if has_all and (is_same_width or not count_up(wanted)):
            return [own[text] for text in wanted]
        if labels and is_same_width and not count_up(labels) and not count_up(list(own)):
            warn(
                f"the frame's columns are {_listed(self.labels)}, but in training they were "
                f"{_listed(labels)}; they are matched by position",
                DataWarning,
            )
        return self.labels

    def table(self, labels: Sequence[Any], categorical: Sequence[Any] | None = None) -> Table:
        """Only numbers are taken, unless `categorical` is a list, which may be empty."""
        self._check_features(labels)
        table = self._table(labels, categorical)
        if table.names is None and len(set(texts := tuple(map(str, labels)))) == len(texts):
            table.labels = texts
        return table

    def _table(self, labels: Sequence[Any], categorical: Sequence[Any] | None) -> Table:
        # As in scikit-learn, a model's columns have names only when all their labels are text.
        names = labels if all(isinstance(label, str) for label in labels) else None
        declared = positions(categorical or (), names, len(labels))
        if not declared and list(labels) == self.labels and (block := self._block()) is not None:
            return HostTable(block, names)
        columns, titles = [self._native[label] for label in labels], titled(labels)
        if any(map(is_sparse_column, columns)):
            listed = None if categorical is None else declared
            return SparseTable.of_columns(columns, titles, names, listed)
        home = None
        if self._on_device:
            numeric = [getattr(column.dtype, "kind", "O") in "biuf" for column in columns]
            pairs = compress(zip(columns, titles, strict=True), numeric)
            vectors = [_device_vector(*pair) for pair in pairs]
            if all(numeric) and not declared:
                return DeviceTable(vectors, names)
            home = vectors[0].memory.device if vectors else None
            copies = (vector.download(Traffic()) for vector in vectors)
            columns = [
                next(copies) if n else c.to_arrow() for c, n in zip(columns, numeric, strict=True)
            ]
        table = HostTable.of(
            read_columns(columns, titles, None if categorical is None else declared),
            names,
            declared,
        )
        table.home = home
        return table


class SourceFrame(Frame):
    """Only the columns that are asked for are read, and to a file if they outgrow memory."""

    def __init__(self, source: Source) -> None:
        super().__init__(source, source.schema.names, on_device=False)

    def column(self, label: Any) -> Any:
        self._check([label])
        return read_column(self._native.select([label]))

    def _table(self, labels: Sequence[Any], categorical: Sequence[Any] | None) -> Table:
        source = self._native.select(labels)
        declared = positions(categorical or (), labels, len(labels))
        read = partial(
            read_table, source, titled(labels), None if categorical is None else declared
        )
        numbers = not declared and all(map(is_number, source.schema.types))
        on_workers = current_config().cluster is not None and numbers and runs_of(source)
        return FileTable(source, read) if on_workers else read()


class DaskFrame(Frame):
    """Workers keep columns of numbers. With any other kind, the rows come to this process."""

    def __init__(self, frame: Any) -> None:
        super().__init__(frame, frame.columns, on_device=False)

    def column(self, label: Any) -> Any:
        self._check([label])
        return computed(self._native[label])

    def _table(self, labels: Sequence[Any], categorical: Sequence[Any] | None) -> Table:
        rows = self._native[list(labels)]
        if categorical or any(getattr(kind, "kind", "O") not in "biuf" for kind in rows.dtypes):
            return cast(Frame, as_frame(computed(rows))).table(labels, categorical)
        return DaskTable(rows, labels if all(isinstance(label, str) for label in labels) else None)


def titled(labels: Iterable[Any]) -> list[str]:
    return [f"column {label!r}" for label in labels]


def positions(columns: Iterable[Any], names: Sequence[str] | None, width: int) -> set[int]:
    """Of categorical columns, which are given by name or by position."""
    found = set()
    for column in columns:
        if isinstance(column, str) and names is not None and column in names:
            found.add(names.index(column))
        elif isinstance(column, Integral) and 0 <= int(column) < width:
            found.add(int(column))
        else:
            features = f"are {_listed(names)}" if names else f"have no names, and number {width}"
            raise InputError(f"categorical column {column!r} is not a feature; those {features}")
    return found


def is_cudf(data: Any) -> bool:
    """A frame, a series or an index."""
    return hasattr(data, "to_cupy") and not isinstance(data, Source)


def as_frame(data: Any) -> Frame | None:
    """`data` as a frame, or None if it is not one."""
    if isinstance(data, list | tuple | np.ndarray):
        is_vector = getattr(data, "ndim", 1) == 1 and len(data)
        return _of_records(data) if is_vector and isinstance(data[0], Mapping) else None
    if isinstance(data, Source):
        return SourceFrame(data)
    if is_dask(data):
        if not hasattr(data, "columns"):
            return None
        return as_frame(computed(data)) if (frame := settled(data)) is None else DaskFrame(frame)
    if nw.dependencies.is_pandas_dataframe(data):
        return Frame(data, data.columns.tolist(), on_device=False)
    if is_cudf(data) and hasattr(data, "columns"):
        return Frame(data, data.columns, on_device=True)
    if isinstance(data, pa.Table | pa.RecordBatch):
        return Frame(data, data.schema.names, on_device=False)
    if isinstance(data, pa.RecordBatchReader):
        return as_frame(data.read_all())
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise InputError(f"a {type(data).__name__} is lazy; collect its rows first")
    if not isinstance(frame, nw.DataFrame):
        return None
    beyond_arrow = [n for n, k in frame.schema.items() if k in (nw.Int128, nw.UInt128, nw.Object)]
    if not beyond_arrow:
        return as_frame(frame.to_arrow())
    columns = {
        name: objects(frame[name].to_list()) if name in beyond_arrow else frame[name].to_arrow()
        for name in frame.columns
    }
    return Frame(columns, frame.columns, on_device=False)


def _of_records(records: Any) -> Frame:
    """A key that a record lacks is a missing value."""
    for row, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise InputError(f"row 0 is a dict, but row {row} is a {type(record).__name__}")
    keys = dict.fromkeys(key for record in records for key in record)
    columns = {key: objects([record.get(key) for record in records]) for key in keys}
    return Frame(columns, list(keys), on_device=False)


def count_up(labels: Sequence[str]) -> bool:
    """Whether they are 0, 1, 2…, as in a frame that was made from an array."""
    return all(label == str(at) for at, label in enumerate(labels))


def _listed(labels: Sequence[Any], most: int = 10) -> str:
    more = f" and {len(labels) - most} more" if len(labels) > most else ""
    return ", ".join(map(repr, labels[:most])) + more


def _device_vector(column: Any, title: str) -> DeviceArray:
    if column.has_nulls:
        kind = "float32" if column.dtype == np.float32 else "float64"
        column = column.astype(kind).to_cupy(na_value=np.nan)
    return DeviceArray.adopt(column, title)
