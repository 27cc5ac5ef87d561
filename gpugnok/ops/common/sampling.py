"""Choosing rows, and bringing the chosen ones to the host."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from gpugnok.arrays import Array, round_up
from gpugnok.ops.base import Merge, OnRowBuffers, Reduction, RowBuffer

#: The number of slots is a multiple of this, so that a grid of thread blocks covers them evenly.
SLOT_UNIT = 256


def slots_for(count: int, rows: int) -> int:
    """Enough slots that two of the `count` best rows seldom meet in one."""
    return round_up(min(max(4096, 8 * count), rows), SLOT_UNIT)


@dataclass(frozen=True, eq=False)
class DrawRows(OnRowBuffers, Reduction[Array]):
    """The numbers of up to `count` rows of highest priority, best first.

    With a `key`, a row's priority is weight × size / u, for a hashed u in (0, 1]: a sample
    without replacement, in proportion to weight × size (Ohlsson's sequential Poisson sampling).
    Without one it is the size alone. Rows of zero weight or size are never drawn.

    Row r competes in slot r % slots, and only each slot's winner is seen. A slot's accumulator
    holds the winner's priority (the upper half of a float64) above r // slots.
    """

    count: int
    slots: int
    size: RowBuffer | None
    key: int | None
    merge: ClassVar[Merge] = "max"

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return () if self.size is None else (self.size,)

    @property
    def n_accumulators(self) -> int:
        return self.slots

    def decode(self, accumulators: Array) -> Array:
        last = max(len(accumulators) - self.count, 0)  # only the best need sorting
        filled = np.flatnonzero(accumulators >= max(np.partition(accumulators, last)[last], 1))
        best = filled[np.argsort(~accumulators[filled], kind="stable")[: self.count]]
        return (accumulators[best] & np.uint64(0xFFFFFFFF)).astype(np.int64) * self.slots + best


class TakenRows(NamedTuple):
    values: Array
    weights: Array


@dataclass(frozen=True, eq=False)
class TakeRows(Reduction[TakenRows]):
    """The rows with the given global numbers, and their weights, in float64.

    The shard that owns a row writes its bits and the others leave zeros, so a sum collects them.
    """

    numbers: Array
    width: int
    #: Take this row buffer, of `width` floats, in place of the rows' values.
    row_buffer: RowBuffer | None = None

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return () if self.row_buffer is None else (self.row_buffer,)

    @property
    def scans_rows(self) -> bool:
        return self.row_buffer is None

    def touches(self, start: int, stop: int) -> bool:
        return bool(((start <= self.numbers) & (self.numbers < stop)).any())

    @property
    def n_accumulators(self) -> int:
        return len(self.numbers) * (self.width + 1)

    def decode(self, accumulators: Array) -> TakenRows:
        table = accumulators.view(np.float64).reshape(-1, self.width + 1)
        return TakenRows(table[:, :-1].copy(), table[:, -1].copy())
