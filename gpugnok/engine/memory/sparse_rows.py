"""Sparse rows that the host keeps for a table, or for a worker's part of one."""

import zlib
from collections.abc import Iterator
from typing import Self

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.fallback.common.sparse import expand
from gpugnok.ops.common.sparse import Csr


class SparseRows:
    """Runs of rows, addressed by their global numbers. No slice may span two runs."""

    in_place = None

    def __init__(self, width: int, dtype: DType) -> None:
        self.shape, self.dtype = (width,), dtype
        #: Each with its first row. A later run hides the rows that it shares with an earlier one.
        self._runs: list[tuple[int, Csr]] = []

    @classmethod
    def whole(cls, rows: Csr, width: int) -> Self:
        table = cls(width, rows.values.dtype)
        table.add(0, rows)
        return table

    def add(self, first: int, rows: Csr) -> None:
        stop = first + rows.rows
        others = [(a, run) for a, run in self._runs if a < first or a + run.rows > stop]
        self._runs = [(first, rows), *others]

    def adopt(self, other: "SparseRows") -> None:
        for first, rows in other._runs:
            self.add(first, rows)

    def __getitem__(self, rows: slice) -> Csr:
        for first, run in self._runs:
            if first <= rows.start and rows.stop <= first + run.rows:
                return run.part(rows.start - first, rows.stop - first)
        raise IndexError(f"the rows from {rows.start} to {rows.stop} are not in one run")

    @property
    def row_bytes(self) -> int:
        """What a row takes on average."""
        return sum(run.nbytes for _, run in self._runs) // sum(run.rows for _, run in self._runs)

    def read_into(self, first: int, rows: Array) -> None:
        expand(self[first : first + len(rows)], rows)

    def steps(self, start: int, stop: int, nbytes: int) -> Iterator[tuple[int, Csr]]:
        """A range of rows, about so many bytes at a time: the first's number, and the rows."""
        step = max(nbytes // self.row_bytes, 1)
        for top in range(start, stop, step):
            yield top, self[top : min(top + step, stop)].trimmed()

    def checksum(self, start: int, stop: int) -> int:
        checksum = 0
        for array in self[start:stop].trimmed():
            checksum = zlib.crc32(array.view(np.uint8).data, checksum)
        return checksum
