"""Values that the host keeps for some of a table's rows."""

from collections.abc import Iterable
from typing import Self

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.engine.memory.capacity import HostArray


class HostRows:
    """Runs of rows, addressed by their global numbers. No slice may span two runs."""

    def __init__(
        self, shape: tuple[int, ...], dtype: DType, runs: Iterable[tuple[int, int]] = ()
    ) -> None:
        """`shape` is that of one row's value."""
        self.shape, self.dtype = shape, dtype
        self.spilled = False
        #: Each with its first row. A later run hides the rows that it shares with an earlier one.
        self._runs: list[tuple[int, HostArray]] = []
        for start, stop in runs:
            self.make(start, stop)

    def make(self, start: int, stop: int) -> None:
        self._add(start, HostArray((stop - start, *self.shape), self.dtype))

    def adopt(self, other: "HostRows") -> None:
        """Take on another's runs, which must not change again."""
        for start, array in other._runs:
            array.values.flags.writeable = False
            self._add(start, array)

    def _add(self, start: int, array: HostArray) -> None:
        stop = start + len(array.values)
        others = [(a, run) for a, run in self._runs if a < start or a + len(run.values) > stop]
        self._runs = [(start, array), *others]
        self.spilled |= array.spilled

    def __getitem__(self, rows: slice) -> Array:
        start, array = self._holding(rows.start, rows.stop)
        return array.values[rows.start - start : rows.stop - start]

    def page_out(self, start: int, stop: int) -> None:
        """Say that these rows will not be used for a while."""
        if self.spilled:
            first, array = self._holding(start, stop)
            array.page_out(start - first, stop - first)

    @property
    def in_place(self) -> Self | None:
        return None if self.spilled else self

    def read_into(self, first: int, rows: Array) -> None:
        np.copyto(rows, self[first : first + len(rows)].reshape(rows.shape))
        self.page_out(first, first + len(rows))

    def _holding(self, start: int, stop: int) -> tuple[int, HostArray]:
        for first, array in self._runs:
            if first <= start and stop <= first + len(array.values):
                return first, array
        raise IndexError(f"the rows from {start} to {stop} are not in one run")
