"""What a supervised model predicts: numbers or classes, as a table beside the features."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
from sklearn.exceptions import DataConversionWarning

from gpugnok.arrays import Array
from gpugnok.data.column_types import is_pandas
from gpugnok.data.columns import days_of, is_time_value, plain_values
from gpugnok.data.encoding.schema import Encoding
from gpugnok.data.frames import as_frame, is_cudf
from gpugnok.data.inputs import as_host_array, is_on_device, on_host, unwrapped
from gpugnok.data.offsets import Offsets
from gpugnok.data.sources import Source, count_rows, pieces_of
from gpugnok.data.statistics import Statistics, refuse_non_finite
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.device import DeviceArray, DeviceTable
from gpugnok.data.tables.host import HostTable
from gpugnok.data.tables.remote import computed
from gpugnok.data.tables.source import LongColumn
from gpugnok.data.tables.spooled import SpooledTable
from gpugnok.errors import InputError, warn

#: Numbers of classes and groups travel in the rows' float type, which must hold them exactly.
MOST_CLASSES = 1 << 24
# Labels that are spooled are numbered so many at a time, as text becomes Python objects for it.
_LABEL_ROWS = 1 << 16


@dataclass(eq=False)
class Targets:
    #: In the features' type.
    table: Table
    #: Whether y had one dimension, as predictions then have.
    flat: bool = True
    #: For classes: the labels in order, and each one's total weight. The table holds their numbers.
    classes: Array | None = None
    class_totals: Array | None = None
    #: For numbers; filled by the first fit.
    statistics: Statistics | None = None
    #: If there are any, they are also the table's last column.
    offsets: Offsets | None = None


def as_numbers(y: Any, features: Table) -> Targets:
    y, flat = (y.source, True) if isinstance(y, LongColumn) else (unwrapped(y), False)
    if (frame := as_frame(y)) is not None:
        table = frame.table(frame.labels)
    elif is_on_device(y):
        array = DeviceArray.adopt(y, "y")
        _check_dimensions(array.shape)
        table, flat = DeviceTable([array]), len(array.shape) == 1
    else:
        values = as_quantities(y)
        _check_dimensions(values.shape)
        flat = values.ndim == 1
        table = HostTable(values[:, None] if flat else values)
    _check_length(table.count, features)
    table.role = "y"
    if table.dtype != features.dtype:
        table = table.encoded(Encoding.identity(table.width, features.dtype))
    return Targets(table, flat)


def as_quantities(y: Any) -> Array:
    """A regression's targets on the host. Dates and durations count days, as features do."""
    y = _plain(unwrapped(y))
    if isinstance(y, np.ndarray) and y.ndim == 1 and len(y) and is_time_value(y[0]):
        return days_of(y, "y")
    return as_host_array(y, "y")


def as_given(y: Any) -> Array:
    """The labels or numbers on the host, in their own type."""
    y = _only_column(unwrapped(y))
    if (frame := as_frame(y)) is not None:
        return np.column_stack([as_given(frame.column(label)) for label in frame.labels])
    return np.asarray(_plain(on_host(y, "y")))


def with_offsets(targets: Targets, offsets: Offsets) -> Targets:
    table = targets.table
    if table.width > 1:
        raise InputError(f"y should be a 1d array, but it has {table.width} columns")
    refuse_non_finite("y", y := table.column(0), imputed=False)
    return Targets(
        offsets.table(table.dtype, y), True, targets.classes, targets.class_totals, offsets=offsets
    )


def as_classes(y: Any, features: Table, weights: Array | None) -> Targets:
    if isinstance(y := _only_column(y), LongColumn):
        return _spooled_classes(y.source, features, weights)
    classes, codes = encode_labels(y, "y")
    _check_length(len(codes), features)
    _check_classes(classes)
    if weights is None and len(classes) == 2:  # many times quicker than bincount
        totals = np.array([len(codes) - (ones := np.count_nonzero(codes)), ones], np.float64)
    else:
        totals = np.bincount(codes, weights, len(classes)).astype(np.float64)
    return Targets(HostTable(codes.astype(features.dtype)[:, None]), True, classes, totals)


def among_classes(targets: Targets, classes: Array) -> Targets:
    """The same labels, numbered by their places in `classes`, which may have more."""
    assert targets.classes is not None
    numbers = {label: at for at, label in enumerate(classes.tolist())}
    if unknown := [label for label in targets.classes.tolist() if label not in numbers]:
        raise InputError(f"y has {unknown[0]!r}, which is not among the classes {classes}")
    places = np.array([numbers[label] for label in targets.classes.tolist()])
    codes = places.astype(targets.table.dtype)[targets.table.column(0).astype(np.intp)]
    totals = np.bincount(places, targets.class_totals, len(classes)).astype(np.float64)
    return Targets(HostTable(codes[:, None]), True, classes, totals)


def _spooled_classes(y: Source, features: Table, weights: Array | None) -> Targets:
    """One reading finds the classes, and a second numbers the rows."""
    _check_length(count_rows(y), features)

    def encoded() -> Iterator[tuple[int, Array, Array]]:
        first = 0
        with closing(pieces_of(y)) as pieces:
            for piece in pieces:
                for top in range(0, len(piece), _LABEL_ROWS):
                    labels = piece.column(0)[top : top + _LABEL_ROWS]
                    yield first, *encode_labels(labels, "y", first)
                    first += len(labels)

    classes = np.empty(0)
    for first, own, _ in encoded():
        _check_classes(own)
        classes = encode_labels(np.concatenate([classes, own]), "y")[0] if first else own
    totals = np.zeros(len(classes))

    def numbered() -> Iterator[pa.RecordBatch]:
        for first, own, places in encoded():
            codes = np.searchsorted(classes, own)[places]
            # Weights add in row order, as they do in bincount.
            part = 1.0 if weights is None else weights[first : first + len(codes)].astype(float)
            np.add.at(totals, codes, part)
            yield pa.record_batch({"y": codes.astype(features.dtype)})

    return Targets(SpooledTable(numbered(), ["y"], ["y"], None), True, classes, totals)


def _check_classes(classes: Array) -> None:
    first = classes[0]
    is_known = isinstance(first, str) or is_time_value(first) or is_pandas(first, "Interval")
    if not is_known and classes.dtype.kind not in "biuf":
        raise InputError(
            f"Unknown label type: {type(first).__name__}; use numbers, text, booleans or dates"
        )
    if classes.dtype.kind == "f" and not np.all(classes == np.rint(classes)):
        example = classes[classes != np.rint(classes)][0]
        raise InputError(f"Unknown label type: continuous. y holds {example}, which is no class")


def encode_labels(labels: Any, title: str, first_row: int = 0) -> tuple[Array, Array]:
    """The distinct labels in order, in the type they came in, and each row's place among them."""
    values = as_labels(labels, title)
    if len(values) == 0:
        raise InputError(f"{title} is empty")
    if values.dtype.kind in "biu":
        low, high = int(values.min()), int(values.max())
        if high - low < 1 << 16 and high < 1 << 63:  # counting is many times quicker than sorting
            codes = values.astype(np.intp, copy=False)
            codes = codes - low if low else codes
            present = np.bincount(codes) > 0 if high - low > 1 else np.ones(high - low + 1, bool)
            classes = (np.flatnonzero(present) + low).astype(values.dtype)
            return classes, codes if present.all() else (np.cumsum(present) - 1)[codes]

    # `pd.cut` makes NaN of a value that is in no interval.
    known = (v for v in values if not isinstance(v, float))
    if values.dtype.kind == "O" and is_pandas(next(known, None), "Interval", "Period"):
        return _encode_spans(values, title)

    try:
        column = pa.array(values + 0.0 if values.dtype.kind == "f" else values, from_pandas=True)
        whole = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        encoded = whole.dictionary_encode()
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(
            f"Unknown label type: {title} must hold values of one kind ({error})"
        ) from None
    bad = encoded.is_null().to_numpy(zero_copy_only=False)
    if values.dtype.kind == "f":
        bad = ~np.isfinite(values)
    if bad.any():
        row = first_row + np.argmax(bad)
        raise InputError(f"{title} is NaN, missing or infinite in row {row}; drop such rows")
    distinct = encoded.dictionary.to_numpy(zero_copy_only=False)
    if len(distinct) > MOST_CLASSES:
        raise InputError(
            f"{title} has {len(distinct):,} distinct values; the limit is {MOST_CLASSES:,}"
        )
    order = np.argsort(distinct)
    classes = distinct[order] if values.dtype.kind == "O" else distinct[order].astype(values.dtype)
    return classes, np.argsort(order)[encoded.indices.to_numpy()]


def _encode_spans(values: Array, title: str) -> tuple[Array, Array]:
    """pandas' intervals and periods stay as they are, so that predictions compare with them."""
    import pandas as pd

    codes, distinct = pd.factorize(values)
    if codes.min() < 0:
        raise InputError(f"{title} is missing in row {codes.argmin()}; drop such rows")
    try:
        order = np.argsort(distinct)
    except (TypeError, ValueError):
        raise InputError(f"Unknown label type: {title} must hold values of one kind") from None
    return distinct[order], np.argsort(order)[codes]


def as_labels(labels: Any, title: str) -> Array:
    """A vector on the host, of any type."""
    labels = unwrapped(_only_column(labels))
    if isinstance(labels, Source) or (is_cudf(labels) and not is_on_device(labels)):
        labels = labels.to_arrow()
    try:
        values = (
            as_host_array(labels, title) if is_on_device(labels) else np.asarray(_plain(labels))
        )
    except ValueError as error:
        raise InputError(f"{title} is not a vector of labels: {error}") from None
    if values.ndim == 2 and values.shape[1] == 1:
        warn(
            "A column-vector y was passed when a 1d array was expected; it is read as one",
            DataConversionWarning,
        )
        values = values[:, 0]
    if values.ndim != 1:
        raise InputError(f"{title} should be a 1d array, but its shape is {values.shape}")
    is_decimal = len(values) and isinstance(values[0], Decimal)
    return as_host_array(values, title) if is_decimal else values


def joined_targets(earlier: Any, new: Any) -> Array:
    """Of two tables end to end. They may be numbers in several columns, or labels."""

    def values(y: Any) -> Array:
        if (frame := as_frame(y := unwrapped(y))) is not None:
            return np.column_stack([as_labels(frame.column(label), "y") for label in frame.labels])
        if len(getattr(y, "shape", ())) == 1:
            return as_labels(y, "y")
        return as_host_array(y, "y") if is_on_device(y) else np.asarray(_plain(y))

    first, second = values(earlier), values(new)
    if first.ndim not in (1, 2) or second.ndim not in (1, 2) or first[:1].size != second[:1].size:
        raise InputError(f"y has shape {second.shape} in the new rows, but had {first.shape}")
    if isinstance(first.flat[0], str) != isinstance(second.flat[0], str):
        raise InputError("y is text in some rows and not in others; convert it")
    return np.concatenate([first, second.reshape(-1, *first.shape[1:])])


def _only_column(labels: Any) -> Any:
    frame = as_frame(labels)
    return frame.column(frame.labels[0]) if frame and len(frame.labels) == 1 else labels


def _plain(column: Any) -> Any:
    """A column of Arrow, pandas or Polars as NumPy, with None or NaN for what is missing."""
    column = computed(column)
    if hasattr(getattr(column, "dtype", None), "fill_value"):  # one of pandas' sparse columns
        return np.asarray(column)
    if nw.dependencies.is_polars_series(column):
        if nw.from_native(column, series_only=True).dtype in (nw.Int128, nw.UInt128):
            return np.array(column.to_list())
        return column.to_numpy()
    if hasattr(column, "isna") and (kind := getattr(column, "dtype", None)) is not None:
        own = getattr(getattr(kind, "categories", None), "dtype", kind)
        if isinstance(kind, np.dtype) or is_pandas(own, "IntervalDtype", "PeriodDtype"):
            return np.asarray(column)
        try:
            column = pa.array(column)
        except pa.ArrowException:  # the categories are of several kinds, which the caller refuses
            return np.asarray(column)
    return plain_values(column) if isinstance(column, pa.Array | pa.ChunkedArray) else column


def _check_dimensions(shape: tuple[int, ...]) -> None:
    if len(shape) not in (1, 2):
        raise InputError(f"y must have one or two dimensions, but its shape is {shape}")


def _check_length(count: int, features: Table) -> None:
    if count != features.count:
        raise InputError(f"y has {count} rows, but X has {features.count}")
