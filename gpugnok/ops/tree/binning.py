"""Rows as one byte a cell, which is all that trees ever read of them."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from gpugnok.arrays import Array, DType, round_up
from gpugnok.fixedpoint import check_overflow
from gpugnok.ops.base import Reduction, RowBuffer

#: Bin 0 holds the missing values, and bins 1 to 255 the others, in order.
BINS = 256
#: A row of bins is whole 64-bit words.
WORD_BINS = 8


@cache
def bins_row_buffer(width: int) -> RowBuffer:
    return RowBuffer("bins", "uint8", (round_up(width, WORD_BINS),))


@dataclass(frozen=True, eq=False)
class Bin(Reduction[None]):
    """A value's bin is one more than the number of its column's cuts below it.

    The only accumulator counts infinities.
    """

    #: For each column, `BINS` ascending float64 values. At least the last two are infinite.
    cuts: Array

    def cuts_for(self, dtype: DType) -> Array:
        """Rounded down, so that a value compares with them as it would in float64."""
        with np.errstate(over="ignore"):
            rounded = self.cuts.astype(dtype)
        return np.where(rounded > self.cuts, np.nextafter(rounded, dtype.type(-np.inf)), rounded)

    @property
    def writes(self) -> tuple[RowBuffer, ...]:
        return (bins_row_buffer(len(self.cuts)),)

    @property
    def n_accumulators(self) -> int:
        return 1

    def decode(self, accumulators: Array) -> None:
        check_overflow(accumulators)
