"""The range of each numeric column in training, and a warning for rows that mostly leave it.

That is the usual sign of a column in other units, or of preprocessing that was not repeated.
"""

import numpy as np

from gpugnok.arrays import Array
from gpugnok.data.encoding.profile import ColumnProfile
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.host import HostTable
from gpugnok.errors import DataWarning, warn

# A few rows may well be questions about extremes.
_LEAST_VALUES = 10
# Evenly spaced runs of rows stand for a large table.
_RUNS, _RUN_ROWS = 8, 64


def training_ranges(table: Table, seen: ColumnProfile) -> Array:
    """A row of least values and a row of greatest. NaN for categories, and for dates, since later
    rows are expected to have later ones."""
    ranges = np.array([seen.low, seen.high], np.float64)
    ranges[:, [*table.dictionaries, *table.times]] = np.nan
    return ranges


def warn_outside(ranges: Array, table: Table) -> None:
    """Only rows in host memory are looked at, so that none is moved for a warning."""
    if not isinstance(table, HostTable) or table.count < _LEAST_VALUES:
        return
    runs = _RUNS if table.count > _RUNS * _RUN_ROWS else 1
    rows = np.empty((runs, _RUN_ROWS if runs > 1 else table.count, table.width))
    host = table.doubles()
    for at, run in enumerate(rows):
        host.read_into(at * table.count // runs, run)
    low, high = ranges
    known = np.count_nonzero(~np.isnan(rows), axis=(0, 1))
    outside = np.count_nonzero((rows < low) | (rows > high), axis=(0, 1))
    for column in np.flatnonzero((known >= _LEAST_VALUES) & (2 * outside > known) & (low <= high)):
        warn(
            f"most values of {table.title(int(column))} lie outside its training range,"
            f" {low[column]:.6g} to {high[column]:.6g}. If the training query converted it, convert"
            " it here too, or store the expression with the model in TRANSFORM (…)",
            DataWarning,
        )
