"""Offsets: a known part of each row's raw score. They are placed as the last of its targets."""

from typing import Any, NamedTuple

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.data.frames import as_frame
from gpugnok.data.inputs import as_host_array
from gpugnok.data.tables.host import HostTable
from gpugnok.errors import InputError


class Offsets(NamedTuple):
    values: Array
    #: The column that they came from. A model reads it again from the rows that it predicts.
    column: str | None = None

    def table(self, dtype: DType, *before: Array) -> HostTable:
        with np.errstate(over="ignore"):  # the pass that reads them reports it
            values = np.stack([*before, self.values], axis=1, dtype=dtype)
        table = HostTable(values)
        table.role = "y and offset" if before else "offset"
        return table


def column_offsets(X: Any, name: str) -> Offsets:
    frame = as_frame(X)
    if frame is None or name not in frame.labels:
        raise InputError(f"the offset is column {name!r}, which X does not have")
    table = frame.table([name])
    if table.dictionaries or table.times:
        raise InputError(f"column {name!r}, the offset, must hold numbers")
    return Offsets(_finite(table.column(0), f"column {name!r}, the offset,"), name)


def as_offsets(given: Any, count: int) -> Offsets | None:
    """A checked, private copy on the host."""
    if given is None or isinstance(given, Offsets):
        return given
    if isinstance(given, str):
        raise InputError(
            f"to take the offset from a column, pass gpugnok.Dataset(X, offset={given!r})"
        )
    values = np.array(as_host_array(given, "offset"), np.float64)
    if values.shape not in ((), (count,)):
        raise InputError(f"offset has shape {values.shape}, but there are {count} rows")
    return Offsets(_finite(np.broadcast_to(values, count), "offset"))


def _finite(values: Array, title: str) -> Array:
    if not (finite := np.isfinite(values)).all():
        row = int(np.argmin(finite))
        found = "missing" if np.isnan(values[row]) else values[row]
        raise InputError(f"{title} is {found} in row {row}; offsets must be present and finite")
    return values
