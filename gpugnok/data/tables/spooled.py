"""A table too large for memory: row-major in a temporary file, and read a chunk at a time."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from gpugnok.arrays import Array
from gpugnok.data.columns import Column, read_columns
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.host import HostTable
from gpugnok.engine.memory.temporary import SpoolFile
from gpugnok.errors import InputError
from gpugnok.fallback.common.packing import pack_rows
from gpugnok.kernels.runtime.stream import Traffic

# Dictionaries stay in memory, and their places must be exact in float32.
MOST_ENTRIES = 1 << 20
# Rows wait in the second cache to be encoded.
_STEP_BYTES = 256 << 10


class _Dictionary:
    """One column's values in all pieces, each of which has a dictionary of its own."""

    def __init__(self, title: str) -> None:
        self._title, self._type = title, pa.null()
        self._places: dict[Any, int] = {}

    def placed(self, column: Column) -> Column:
        own, places = column.dictionary, self._places
        assert own is not None
        self._type = own.type
        known = [
            -1 if value is None or value != value else places.setdefault(value, len(places))
            for value in own.to_pylist()
        ]
        if len(places) > MOST_ENTRIES:
            raise InputError(
                f"{self._title} looks like an identifier: it has more than {MOST_ENTRIES:,} "
                "distinct values; leave it out"
            )
        lookup = np.array([*known, -1], np.int32)
        return column._replace(chunks=[lookup[chunk] for chunk in column.chunks])

    def values(self) -> pa.Array:
        return pa.array(list(self._places), self._type)


class SpooledTable(Table):
    """It gives the same rows as a `HostTable` of the same columns."""

    def __init__(
        self,
        pieces: Iterable[pa.RecordBatch],
        names: Sequence[str],
        titles: Sequence[str],
        categorical: set[int] | None,
    ) -> None:
        """There must be a piece, and each must have rows."""
        self._file, count = SpoolFile(), 0
        dictionaries: dict[int, _Dictionary] = {}
        for piece in pieces:
            columns = read_columns(piece.columns, titles, categorical)
            for at, column in enumerate(columns):
                if column.dictionary is not None:
                    if at not in dictionaries:
                        dictionaries[at] = _Dictionary(titles[at])
                    columns[at] = dictionaries[at].placed(column)
            part = HostTable.of(columns, names, categorical or ())
            part.read_into(0, rows := np.empty((part.count, part.width), part.dtype))
            self._file.append(rows)
            count += part.count
        super().__init__(count, [part.dtype] * part.width, names)
        self.dictionaries = {at: dictionary.values() for at, dictionary in dictionaries.items()}
        self.times, self.declared = part.times, part.declared
        self._stored, self._row_bytes = part.dtype, part.width * part.dtype.itemsize
        self._step = max(_STEP_BYTES // self._row_bytes, 1)

    @property
    def in_place(self) -> None:
        return None

    def on_host(self, traffic: Traffic) -> Self:
        return self

    def read_into(self, first: int, rows: Array) -> None:
        if self.encoding is None and rows.dtype == self._stored:
            self._file.read_into(first * self._row_bytes, rows)
            return
        room = np.empty((min(self._step, len(rows)), self.width), self._stored)
        addresses, columns = np.empty((self.width, 3), np.int64), np.arange(self.width)
        addresses[:, 0] = room.ctypes.data + columns * room.itemsize
        addresses[:, 1], addresses[:, 2] = self._row_bytes, columns
        for top in range(0, len(rows), self._step):
            self._file.read_into((first + top) * self._row_bytes, room[: len(rows) - top])
            pack_rows(self._stored, addresses, 0, self.rules, rows[top : top + self._step])

    def column(self, column: int) -> Array:
        values, room = np.empty(self.count), np.empty((self._step, self.width), self._stored)
        for top in range(0, self.count, self._step):
            self._file.read_into(top * self._row_bytes, rows := room[: self.count - top])
            values[top : top + self._step] = rows[:, column]
        return values
