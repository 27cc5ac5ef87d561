"""Tables in host memory. Whatever their layout, they are read in place, a chunk at a time."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import Self

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.data.columns import Column
from gpugnok.data.tables.base import Table
from gpugnok.fallback.common.packing import pack_rows, turn_rows
from gpugnok.kernels.runtime.kernel import C_TYPES
from gpugnok.kernels.runtime.stream import Traffic

_LOADABLE = frozenset(map(np.dtype, C_TYPES))


def _readable(values: Array) -> Array:
    """Convert only what compiled code cannot load: half and extended floats, foreign byte order."""
    if values.dtype in _LOADABLE and values.flags.aligned:
        return values
    native = values.dtype.newbyteorder("=") if values.dtype.name in C_TYPES else np.dtype("f8")
    return np.require(values, native, "A")


def _runs_along_rows(matrix: Array) -> bool:
    return abs(matrix.strides[1]) <= abs(matrix.strides[0])


class HostTable(Table):
    def __init__(
        self, values: Array | Sequence[Sequence[Array]], names: Sequence[str] | None = None
    ) -> None:
        """Of a matrix, or of columns that are each a list of vectors of one type."""
        self._matrix: Array | None = None
        if isinstance(values, np.ndarray):
            self._matrix = _readable(values).view()
            self._matrix.flags.writeable = False
            count, types = len(values), [self._matrix.dtype] * values.shape[1]
        else:
            self._columns = [[_readable(chunk) for chunk in column] for column in values]
            count, types = sum(map(len, values[0])), [column[0].dtype for column in self._columns]
        super().__init__(count, types, names)

    @classmethod
    def of(
        cls, columns: Sequence[Column], names: Sequence[str] | None, declared: Iterable[int]
    ) -> Self:
        table = cls([column.chunks for column in columns], names)
        table.dictionaries = {
            at: c.dictionary for at, c in enumerate(columns) if c.dictionary is not None
        }
        table.times = tuple(at for at, column in enumerate(columns) if column.is_time)
        table.declared = frozenset(declared) | {at for at, c in enumerate(columns) if c.is_declared}
        numbers = {c.chunks[0].dtype for c in columns if c.dictionary is None}
        table.dtype = np.dtype("f4" if numbers == {np.dtype("f4")} else "f8")
        return table

    @property
    def in_place(self) -> Array | None:
        matrix = self._matrix
        ready = matrix is not None and matrix.flags.c_contiguous and matrix.dtype == self.dtype
        return matrix if ready and self.encoding is None else None

    def on_host(self, traffic: Traffic) -> Self:
        return self

    def column(self, column: int) -> Array:
        return np.concatenate(self._chunks(column), dtype=np.float64)

    def read_into(self, first: int, rows: Array) -> None:
        matrix = self._matrix
        if matrix is not None and self.encoding is None and _runs_along_rows(matrix):
            rows[:] = matrix[first : first + len(rows)]
            return
        cuts, by_type = self._pieces
        rules, done = self.rules, 0
        piece = bisect_right(cuts, first) - 1
        while done < len(rows):
            stop = min(cuts[piece + 1] - first, len(rows))
            if self.encoding is None and self._contiguous_type == rows.dtype.char:
                done += turn_rows(by_type[rows.dtype][piece], first + done, rows[done:stop])
            for dtype, addresses in by_type.items() if done < stop else ():
                pack_rows(dtype, addresses[piece], first + done, rules, rows[done:stop])
            piece, done = piece + 1, stop

    def _chunks(self, column: int) -> Sequence[Array]:
        return self._columns[column] if self._matrix is None else [self._matrix[:, column]]

    @cached_property
    def _contiguous_type(self) -> str | None:
        """The columns' type code, if all have the same and no gaps between their values."""
        (dtype, addresses), *others = self._pieces[1].items()
        return None if others or (addresses[..., 1] != dtype.itemsize).any() else dtype.char

    @cached_property
    def _pieces(self) -> tuple[list[int], dict[DType, Array]]:
        """The rows at which any column changes chunk, and the rows' addresses in between."""
        if (matrix := self._matrix) is not None:
            (down, across), targets = matrix.strides, np.arange(self.width)
            parts = matrix.ctypes.data + across * targets, np.full(self.width, down), targets
            return [0, self.count], {matrix.dtype: np.stack(parts, axis=1, dtype=np.int64)[None]}
        columns = self._columns
        starts = [list(accumulate(map(len, column), initial=0)) for column in columns]
        cuts = sorted(set(chain.from_iterable(starts)))
        addresses = np.empty((len(cuts) - 1, self.width, 3), np.int64)
        for target, (column, start) in enumerate(zip(columns, starts, strict=True)):
            # An address is where row 0 would be, so that global row numbers index every chunk.
            chunks = [
                (chunk.ctypes.data - at * chunk.strides[0], chunk.strides[0], target)
                for chunk, at in zip(column, start, strict=False)
            ]
            addresses[:, target] = [chunks[bisect_right(start, cut) - 1] for cut in cuts[:-1]]
        groups = self.columns_by_type().items()
        return cuts, {dtype: np.ascontiguousarray(addresses[:, at]) for dtype, at in groups}
