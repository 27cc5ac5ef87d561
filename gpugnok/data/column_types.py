"""A column of any ordinary type, as Arrow numbers, text or times, or a dictionary of those."""

import sys
from enum import Enum
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from gpugnok.arrays import Array
from gpugnok.errors import InputError

_NOT_CONVERTED = (pa.ArrowException, TypeError, OverflowError, UnicodeError)
_is = pa.types


def as_arrow(values: Any, title: str, categorical: bool = False) -> pa.ChunkedArray:
    """From Arrow, pandas or NumPy. A period becomes its start; intervals and bytes become text."""
    try:
        is_arrow = isinstance(values, pa.Array | pa.ChunkedArray)
        column = values if is_arrow else _converted(values, categorical)
        if not _is_exotic(column.type):
            return pa.chunked_array([column]) if isinstance(column, pa.Array) else column
        chunks = [column] if isinstance(column, pa.Array) else column.chunks
        return pa.chunked_array([_simplified(chunk) for chunk in chunks] or [pa.nulls(0)])
    except _NOT_CONVERTED as error:
        kind = getattr(values, "dtype", None) or values.type
        raise InputError(
            f"{title} has type {kind}, and its values are not of one kind ({error})"
        ) from None


def objects(values: list[Any]) -> Array:
    """A vector, even if the values are lists."""
    return np.fromiter(values, object, len(values))


def is_pandas(value: Any, *types: str) -> bool:
    """Whoever has such a value has imported pandas, so this need not."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, tuple(getattr(pandas, name) for name in types))


def _converted(values: Any, categorical: bool) -> pa.Array | pa.ChunkedArray:
    kind = values.dtype
    if isinstance(kind, np.dtype) and kind.kind in "biuf":
        values = np.asarray(values, kind.newbyteorder("="))
    elif isinstance(values, np.ndarray) and kind.kind in "UT":
        values = values.astype(object)  # Arrow would end fixed-width text at its first NUL
    try:
        return pa.array(values, from_pandas=True)
    except _NOT_CONVERTED:
        if not is_pandas(kind, "CategoricalDtype"):
            plain = [_plain_object(value, categorical) for value in values]
            return pa.array(objects(plain), from_pandas=True)
    codes, levels = values.array.codes, _converted(kind.categories, True)
    return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), levels)


def _plain_object(value: Any, categorical: bool = False) -> Any:
    if is_pandas(value, "Period"):
        return value.start_time
    if isinstance(value, Enum | UUID) or is_pandas(value, "Interval"):
        return str(value)
    if categorical and isinstance(value, int | float) and value == value:
        return str(value)  # as among the levels 1, 2 and "3 or more"
    return float(value) if type(value) is int else value  # it may be too large for Arrow


def _is_bytes(kind: pa.DataType) -> bool:
    tests = _is.is_binary, _is.is_large_binary, _is.is_binary_view, _is.is_fixed_size_binary
    return any(test(kind) for test in tests)


def _is_exotic(kind: pa.DataType) -> bool:
    if _is.is_primitive(kind):
        return False
    if _is.is_dictionary(kind):
        return _is_exotic(kind.value_type)
    return isinstance(kind, pa.BaseExtensionType) or _is_bytes(kind)


def _simplified(chunk: pa.Array) -> pa.Array:
    kind = chunk.type
    if _is.is_dictionary(kind):
        levels = _simplified(chunk.dictionary)
        if _is.is_dictionary(levels.type):
            levels = levels.dictionary_decode()
        return pa.DictionaryArray.from_arrays(chunk.indices, levels)
    if _is_bytes(kind):
        return chunk.cast(pa.large_binary()).cast(pa.large_string())
    match kind.extension_name:
        case "pandas.period":
            return pa.array(chunk.to_pandas().dt.start_time)
        case "pandas.interval":
            return pa.array(chunk.to_pandas().astype("category").cat.rename_categories(str))
        case "arrow.uuid":
            return pa.array([*map(_plain_object, chunk.to_pylist())], pa.string())
        case "arrow.bool8":
            return chunk.storage.cast(pa.bool_())
    return chunk
