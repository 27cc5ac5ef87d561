"""Time series: one column of values, gathered by their labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpugnok.arrays import Array, ceil_div
from gpugnok.data.dataset import Dataset
from gpugnok.data.frames import as_frame
from gpugnok.data.inputs import as_host_array
from gpugnok.data.targets import as_labels, encode_labels
from gpugnok.errors import InputError, NoRows

# Series are scaled a group at a time, as a scale for every row would double the memory.
_SCALING_GROUPS = 16


@dataclass(frozen=True)
class Series:
    """Series laid end to end. All arrays but `values` have an entry for each series."""

    #: In float64, with NaN for what is missing, each over its series' scale.
    values: Array
    #: A power of two near the largest magnitude, so that scaling rounds nothing.
    scales: Array
    #: The first row whose value is present; the rows from there to the last such; and to the end.
    starts: Array
    spans: Array
    lengths: Array
    present: Array
    constant: Array
    #: The place in its series of the first infinite value, or −1.
    infinite: Array

    def __len__(self) -> int:
        return len(self.starts)


def as_series(y: Any, labels: Any) -> tuple[Series, Array | None]:
    """The series in the order of their labels, and those labels."""
    given = _vector(y)
    if labels is None:
        return _measured(given.astype(np.float64), np.array([len(given)])), None
    names, counts, order = _gathered(labels, len(given))
    values = given.astype(np.float64) if order is None else given[order]
    del order
    return _measured(values.astype(np.float64, copy=False), counts), names


def as_values(y: Any) -> Array:
    """A private copy."""
    return _vector(y).astype(np.float64)


def _gathered(labels: Any, count: int) -> tuple[Array, Array, Array | None]:
    """The distinct labels, the rows of each, and the order that sorts the rows, unless they are.

    The rows' codes take as much room as the values, so they are gone before those are copied.
    """
    names, codes = encode_labels(labels, "series")
    if len(codes) != count:
        raise InputError(f"series has {len(codes)} rows, but y has {count}")
    if np.all(codes[1:] >= codes[:-1]):
        return names, np.bincount(codes), None
    counts, codes = np.bincount(codes), codes.astype(np.min_scalar_type(len(names)))
    return names, counts, np.argsort(codes, kind="stable")  # narrow codes sort in linear time


def _vector(y: Any) -> Array:
    if isinstance(y, Dataset):
        raise InputError("y must be a vector of values, not a Dataset")
    frame = as_frame(y)
    if frame is not None and len(frame.labels) > 1:
        raise InputError(
            f"y has {len(frame.labels)} columns; pass one, with each row's label in `series`"
        )
    if frame is not None or hasattr(y, "to_numpy"):  # these may mark what is missing otherwise
        y = as_labels(y, "y")
    values = as_host_array(y, "y")
    if values.ndim == 0 or values.shape[1:] not in ((), (1,)):
        raise InputError(
            f"y must be a vector, but its shape is {values.shape}; to fit many series, "
            "put their values in one vector and each value's label in `series`"
        )
    if len(values) == 0:
        raise NoRows("y is empty")
    return values.reshape(-1)


def _measured(values: Array, counts: Array) -> Series:
    ends = np.cumsum(counts)
    begins, infinite = ends - counts, np.full(len(counts), -1)
    rows = np.flatnonzero(np.isinf(values))
    owners, first = np.unique(np.searchsorted(ends, rows, "right"), return_index=True)
    infinite[owners] = rows[first] - begins[owners]
    values[rows] = np.nan

    starts, spans, present = begins, counts, counts
    if (missing := np.isnan(values)).any():
        rows = np.append(np.flatnonzero(~missing), len(values))
        first, stop = np.searchsorted(rows, begins), np.searchsorted(rows, ends)
        present = stop - first
        starts = np.where(present > 0, rows[first], begins)
        spans = np.where(present > 0, rows[stop - 1] + 1 - starts, 0)
    low, high = np.fmin.reduceat(values, begins), np.fmax.reduceat(values, begins)
    scales = np.ldexp(0.5, np.frexp(np.nan_to_num(np.maximum(-low, high)))[1])
    for top in range(0, len(counts), group := ceil_div(len(counts), _SCALING_GROUPS)):
        some = slice(top, top + group)
        values[begins[some][0] : ends[some][-1]] /= np.repeat(scales[some], counts[some])
    return Series(values, scales, starts, spans, ends - starts, present, low == high, infinite)
