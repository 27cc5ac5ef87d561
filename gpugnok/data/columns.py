"""One column of a frame, as vectors that compiled code can read."""

from collections.abc import Container, Iterator, Sequence
from datetime import date, time, timedelta
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugnok.arrays import Array
from gpugnok.config import current_config
from gpugnok.data.column_types import as_arrow, is_pandas
from gpugnok.errors import InputError
from gpugnok.fallback.runtime.pool import share_out

_TICKS_A_DAY = {"s": 86_400, "ms": 86_400e3, "us": 86_400e6, "ns": 86_400e9}
_INLINE_ROWS = 50_000
_is = pa.types


class Column(NamedTuple):
    #: Numbers with NaN for what is missing; or places in `dictionary`, with −1.
    chunks: list[Array]
    #: Text or numbers. As in Arrow, an entry may be NULL, repeated or unused.
    dictionary: pa.Array | None = None
    is_time: bool = False
    #: Whether its type says that it is categorical, as text does not.
    is_declared: bool = False


def is_text(kind: pa.DataType) -> bool:
    return _is.is_string(kind) or _is.is_large_string(kind) or _is.is_string_view(kind)


def is_number(kind: pa.DataType) -> bool:
    tests = _is.is_integer, _is.is_floating, _is.is_boolean, _is.is_decimal, _is.is_null
    return any(test(kind) for test in tests)


def is_sparse_column(values: Any) -> bool:
    """Whether it is one of pandas' sparse columns, of numbers, whose absent entries are zeros."""
    dtype: Any = getattr(values, "dtype", None)
    fill = getattr(dtype, "fill_value", None)
    return isinstance(fill, int | float | np.generic) and fill == 0 and dtype.kind in "biuf"


def read_columns(
    columns: Sequence[Any], titles: Sequence[str], categorical: Container[int] | None
) -> list[Column]:
    """Only numbers are taken if `categorical`, which has positions, is None."""
    read: dict[int, Column | InputError] = {}

    def work(tasks: Iterator[int]) -> None:
        for at in tasks:
            try:
                declared = categorical is not None and at in categorical
                read[at] = _read(columns[at], titles[at], categorical is not None, declared)
            except InputError as error:
                read[at] = error

    threads = current_config().thread_count if len(columns[0]) > _INLINE_ROWS else 1
    share_out(range(len(columns)), work, threads)
    # The error is that of the first bad column, whichever thread was quicker.
    return [_raised(read[at]) for at in range(len(columns))]


def numbers_of(column: pa.Array) -> Array:
    """Of a column for which `is_number` holds."""
    return _as_numbers(column, "").to_numpy(zero_copy_only=False)


def days_of(values: Array, title: str) -> Array:
    """Of a vector of dates, times, durations or periods."""
    return np.concatenate(_vectors(_as_numbers(as_arrow(values, title), title)))


def is_time_value(value: Any) -> bool:
    kinds = date, time, timedelta, np.datetime64, np.timedelta64
    return isinstance(value, kinds) or is_pandas(value, "Period")


def plain_values(column: pa.Array | pa.ChunkedArray) -> Array:
    """Of any type, with None or NaN for what is missing."""
    if _is.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if _is.is_decimal(column.type):
        column = column.cast(pa.float64())
    return column.to_numpy(zero_copy_only=False)


def _raised(outcome: Column | InputError) -> Column:
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


def _read(values: Any, title: str, any_type: bool, categorical: bool) -> Column:
    """From Arrow, pandas or NumPy. Numbers stay in place where they can."""
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        if hasattr(values.dtype, "fill_value"):  # one of pandas' sparse columns
            values = np.asarray(values)
        plain = isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf"
        if plain and not categorical:
            return Column([np.asarray(values)])
    column = as_arrow(values, title, categorical)
    kind = column.type
    if not any_type and not is_number(kind):
        raise InputError(f"{title} has type {kind}, not numbers; convert it or leave it out")
    if _is.is_dictionary(kind) or is_text(kind) or categorical:
        return _coded(column, title)._replace(is_declared=_is.is_dictionary(kind))
    return Column(_vectors(_as_numbers(column, title)), is_time=_is.is_temporal(kind))


def _coded(column: pa.ChunkedArray, title: str) -> Column:
    if _is.is_null(column.type) or not len(column):
        return Column([np.full(len(column), -1, np.int8)], pa.array([], pa.null()))
    if not _is.is_dictionary(column.type):
        plain = is_text(column.type) or _is.is_integer(column.type) or _is.is_boolean(column.type)
        column = (column if plain else _as_numbers(column, title)).dictionary_encode()
    elif column.num_chunks > 1:
        first = column.chunk(0).dictionary
        if not all(chunk.dictionary.equals(first) for chunk in column.chunks):
            return _coded(pa.chunked_array([c.dictionary_decode() for c in column.chunks]), title)
    dictionary = column.chunk(0).dictionary
    if is_text(dictionary.type):
        dictionary = dictionary.cast(pa.large_string())
    elif not (_is.is_integer(dictionary.type) or _is.is_boolean(dictionary.type)):
        dictionary = _as_numbers(dictionary, title)
    places = pa.chunked_array([chunk.indices for chunk in column.chunks])
    if places.null_count:
        places = places.cast(pa.int32()).fill_null(-1)
    return Column(_vectors(places), dictionary)


def _as_numbers(column: Any, title: str) -> Any:
    kind = column.type
    if _is.is_float32(kind) or _is.is_float64(kind):
        return column
    if _is.is_temporal(kind) and not _is.is_interval(kind):
        ticks = column.cast(pa.int32() if kind.bit_width == 32 else pa.int64())
        a_day = 1 if _is.is_date32(kind) else _TICKS_A_DAY[getattr(kind, "unit", "ms")]
        # Whole days first: that makes an instant the same number whatever its unit.
        days = pc.divide(ticks, int(a_day))
        rest = pc.subtract(ticks, pc.multiply(days, int(a_day))).cast(pa.float64())
        return pc.add(days.cast(pa.float64()), pc.divide(rest, float(a_day)))
    if not is_number(kind):
        raise InputError(
            f"{title} has type {kind}, which no model takes; convert it or leave it out"
        )
    whole = (_is.is_integer(kind) or _is.is_boolean(kind)) and not column.null_count
    return column if whole else column.cast(pa.float64(), safe=False)


def _vectors(column: pa.ChunkedArray) -> list[Array]:
    return [chunk.to_numpy(zero_copy_only=False) for chunk in column.chunks] or [np.empty(0)]
