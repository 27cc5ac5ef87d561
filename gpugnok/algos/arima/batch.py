"""Series laid end to end in one table, and what is measured of each before a fit."""

from dataclasses import dataclass

import numpy as np

from gpugnok.arrays import Array

# The inverse of a smaller scale would overflow.
_LEAST_EXPONENT = -1000


@dataclass(frozen=True)
class Batch:
    """All arrays but `table` have an entry, or a row, for each series."""

    #: float32 or float64, and possibly the caller's own memory. Its first column has the values,
    #: with NaN for what is missing, and the others have the regressors.
    table: Array
    #: For each column, a power of two near the inverse of its largest magnitude, so that scaling
    #: rounds nothing.
    factors: Array
    #: For each column, whether it has more than one value.
    varies: Array
    #: The series' first row, and the row after its last.
    begins: Array
    ends: Array
    #: The first row whose value is present, the rows from there to the last such, and their count.
    starts: Array
    spans: Array
    present: Array
    #: The place in its series of the first row with an infinite value, or −1.
    infinite: Array

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def n_regressors(self) -> int:
        return self.table.shape[1] - 1

    def scaled(self, rows: Array, owners: Array, column: int) -> Array:
        """In float64. The last axis of `rows` runs over `owners`."""
        return self.table[rows, column] * self.factors[owners, column]

    def adjusted(self, rows: Array, owners: Array, slopes: Array) -> Array:
        """The scaled values, less the regressors' part. `slopes` has a row for each owner."""
        values = self.scaled(rows, owners, 0)
        for k in range(self.n_regressors):
            values -= slopes[:, k] * self.scaled(rows, owners, 1 + k)
        return values


def measure(table: Array, lengths: Array) -> Batch:
    """A row whose value is missing must have NaN for its regressors too. A series may be empty."""
    count, ends = len(lengths), np.cumsum(lengths)
    begins, filled = ends - lengths, lengths > 0
    low, high = np.full((2, count, table.shape[1]), np.nan)
    low[filled] = np.fmin.reduceat(table, begins[filled])
    high[filled] = np.fmax.reduceat(table, begins[filled])
    largest = np.maximum(-low, high)

    infinite = np.full(count, -1)
    for at in np.flatnonzero(np.isinf(largest).any(axis=1)):
        infinite[at] = np.argmax(np.isinf(table[begins[at] : ends[at]]).any(axis=1))
    exponents = np.frexp(np.nan_to_num(largest, posinf=0))[1]
    factors = np.ldexp(2.0, -np.maximum(exponents, _LEAST_EXPONENT))

    # Among a series' missing rows, those at either end keep step with their own numbering.
    gaps = np.flatnonzero(np.isnan(table[:, 0]))
    owners = np.searchsorted(ends, gaps, "right")
    missing = np.bincount(owners, minlength=count)
    gaps -= np.arange(len(gaps))
    gaps -= (begins - (np.cumsum(missing) - missing))[owners]  # the values before each gap
    present = lengths - missing
    leading = np.bincount(owners[gaps == 0], minlength=count) * (present > 0)
    trailing = np.bincount(owners[gaps == present[owners]], minlength=count)
    spans = lengths - leading - trailing
    starts = begins + leading
    return Batch(table, factors, low < high, begins, ends, starts, spans, present, infinite)
