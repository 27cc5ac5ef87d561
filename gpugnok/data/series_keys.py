"""The keys that tell series apart: one column of labels, or several."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugnok.arrays import Array
from gpugnok.data.frames import as_frame
from gpugnok.data.selection import take
from gpugnok.data.targets import as_labels, encode_labels
from gpugnok.errors import InputError

# Rows that are out of order are worked on in so many parts, which bounds the temporary arrays.
_PARTS, _LEAST_PART_ROWS = 32, 1 << 12


class Groups(NamedTuple):
    #: Sorted; tuples for a key of several columns. None for a lone series without a label.
    labels: Array | None
    #: The key's columns.
    names: list[str]
    #: The rows of each series.
    counts: Array
    #: Each row's series; None where the rows come series by series, in the labels' order.
    codes: Array | None

    def owners(self) -> Array:
        if self.codes is not None:
            return self.codes
        numbers = np.arange(len(self.counts), dtype=np.min_scalar_type(len(self.counts)))
        return np.repeat(numbers, self.counts)


def group(series: Any, count: int) -> Groups:
    """The series of `count` rows. Rows that come in runs cost no more than a byte each."""
    if series is None:
        return Groups(None, [], np.array([count]), None)
    columns = _columns(series, count)
    changes = np.zeros(count, bool)
    changes[0] = True
    for column in columns.values():
        if len(column) != count:
            raise InputError(f"series has {len(column)} rows, but y has {count}")
        changes[1:] |= _changes(column)
    if 4 * np.count_nonzero(changes) >= count:
        del changes
        return _interleaved(columns, count)
    firsts = np.flatnonzero(changes)
    del changes
    labels, codes = _encoded([_labels(column, firsts) for column in columns.values()])
    runs = np.diff(firsts, append=count)
    counts = np.bincount(codes, runs).astype(np.int64)
    if np.all(codes[1:] >= codes[:-1]):
        return Groups(labels, list(columns), counts, None)
    codes = codes.astype(np.min_scalar_type(len(labels)))  # narrow codes sort in linear time
    return Groups(labels, list(columns), counts, np.repeat(codes, runs))


def row_parts(count: int) -> list[slice]:
    size = max(count // _PARTS + 1, _LEAST_PART_ROWS)
    return [slice(top, min(top + size, count)) for top in range(0, count, size)]


def _interleaved(columns: dict[str, Any], count: int) -> Groups:
    """Each part of the rows is encoded alone. One row for each of its keys then stands for it."""
    examples, parts = [], []
    for part in row_parts(count):
        rows = np.arange(part.start, part.stop)
        own = _joint_codes([_labels(column, rows) for column in columns.values()])
        examples.append(np.empty(own.max() + 1, np.int64))
        examples[-1][own] = rows
        parts.append(own.astype(np.min_scalar_type(own.max())))
    cuts, rows = np.cumsum(list(map(len, examples))), np.concatenate(examples)
    del examples
    labels, merged = _encoded([_labels(column, rows) for column in columns.values()])
    tables = np.split(merged.astype(np.min_scalar_type(len(labels))), cuts[:-1])
    parts = [table[own] for table, own in zip(tables, parts, strict=True)]
    counts = np.zeros(len(labels), np.int64)
    for own in parts:
        counts += np.bincount(own, minlength=len(labels))
    codes = np.concatenate(parts)
    return Groups(labels, list(columns), counts, None if np.all(codes[1:] >= codes[:-1]) else codes)


def series_title(labels: Array | None, at: int) -> str:
    if labels is None:
        return "the series"
    return f"series {str(labels[at])!r}" if isinstance(labels[at], str) else f"series {labels[at]}"


def key_values(labels: Array, axis: Mapping[str, Any] | None = None) -> list[list[Any]]:
    """For each series, its value in each key column. A model from SQL has them in its axis."""
    if axis and "keys" in axis:
        return json.loads(axis["keys"])
    values = pa.array(labels).to_pylist() if labels.dtype.kind in "mM" else labels.tolist()
    return [list(value) if isinstance(value, tuple) else [value] for value in values]


def key_names(labels: Array | None, axis: Mapping[str, Any] | None) -> list[str]:
    if labels is None:
        return []
    if axis and "key_names" in axis:
        return json.loads(axis["key_names"])
    return _numbered(len(key_values(labels, axis)[0]))


def find(keys: Iterable[Sequence[Any]], among: Iterable[Sequence[Any]]) -> Array:
    """The place of each key among others, or −1. They compare as stored, where a date is text."""

    def stored(lists: Iterable[Sequence[Any]]) -> Iterable[tuple[Any, ...]]:
        return map(tuple, json.loads(json.dumps(list(lists), default=str), parse_constant=str))

    places = {key: at for at, key in enumerate(stored(among))}
    return np.array([places.get(key, -1) for key in stored(keys)], np.int64)


def to_entries(labels: Array) -> dict[str, Array]:
    """The labels as arrays of one type each, for a model file."""
    if not isinstance(labels[0], tuple):
        return {"labels": labels}
    columns = zip(*labels.tolist(), strict=True)
    return {f"column{at}": np.array(column, object) for at, column in enumerate(columns)}


def from_entries(entries: Mapping[str, Array]) -> Array:
    return entries["labels"] if "labels" in entries else _tuples(list(entries.values()))


def _columns(series: Any, count: int) -> dict[str, Any]:
    if hasattr(series, "nlevels") and series.nlevels > 1:
        series = series.to_frame()
    names: list[Any]
    if (frame := as_frame(series)) is not None:
        names, columns = frame.labels, [frame.column(label) for label in frame.labels]
    elif isinstance(series, Mapping):
        names, columns = list(series), list(series.values())
    else:
        is_nested = isinstance(series, list | tuple) and len(series) and np.ndim(series[0]) == 1
        if is_nested and (len(series) != count or not isinstance(series[0], list | tuple)):
            columns = list(series)
        elif is_nested or _holds_tuples(series):
            if len(set(map(len, series))) > 1:
                raise InputError("series has keys of different lengths")
            columns = [np.array(column, object) for column in zip(*series, strict=True)]
        elif len(getattr(series, "shape", ())) == 2 and series.shape[1] > 1:
            columns = list(series.T)
        else:
            columns = [series]
        names = [getattr(column, "name", None) for column in columns]
    if not columns:
        raise InputError("series has no columns")
    if not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
        names = _numbered(len(columns))
    return dict(zip(names, map(_comparable, columns), strict=True))


def _holds_tuples(series: Any) -> bool:
    is_vector = getattr(series, "dtype", None) == np.dtype(object) and series.ndim == 1
    return is_vector and isinstance(next(iter(series), None), tuple)


def _numbered(count: int) -> list[str]:
    return ["series"] if count == 1 else [f"series{at + 1}" for at in range(count)]


def _comparable(column: Any) -> Any:
    """Text and categories stay in Arrow, where they are no Python object for each row."""
    kind = str(getattr(column, "dtype", getattr(column, "type", ""))).lower()
    in_arrow = kind.startswith(("str", "large_str", "categor", "dictionary", "enum"))
    if in_arrow and not isinstance(column, np.ndarray) and not hasattr(column, "compute"):
        with suppress(pa.ArrowException):
            if not isinstance(column, pa.Array | pa.ChunkedArray):
                column = column.to_arrow() if hasattr(column, "to_arrow") else pa.array(column)
            return column.cast(pa.large_string()) if column.type == pa.string_view() else column
    return as_labels(column, "series")


def _changes(column: Any) -> Array:
    """Whether each row but the first differs from the one before it."""
    if isinstance(column, np.ndarray):
        try:
            return column[1:] != column[:-1]
        except (TypeError, ValueError):  # encoding the labels then names the fault
            return np.ones(len(column) - 1, bool)
    if pa.types.is_dictionary(column.type):
        column = (column.combine_chunks() if hasattr(column, "chunks") else column).indices
    differs = pc.not_equal(column[1:], column[:-1]).fill_null(True)
    return differs.to_numpy(zero_copy_only=False)


def _labels(column: Any, rows: Array) -> tuple[Array, Array]:
    try:
        return encode_labels(take(column, rows), "series")
    except InputError:
        encode_labels(column, "series")  # the whole column gives the error its row's true number
        raise


def _joint_codes(columns: list[tuple[Array, Array]]) -> Array:
    codes = columns[0][1]
    for own, places in columns[1:]:
        codes = np.unique(codes * len(own) + places, return_inverse=True)[1]
    return codes


def _encoded(columns: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    if len(columns) == 1:
        return columns[0]
    codes = _joint_codes(columns)
    firsts = np.unique(codes, return_index=True)[1]
    return _tuples([own[places[firsts]] for own, places in columns]), codes


def _tuples(columns: list[Array]) -> Array:
    lists = [[value for (value,) in key_values(column)] for column in columns]
    return np.fromiter(zip(*lists, strict=True), object, len(columns[0]))
