"""Tables that keep only their non-zeros. Rows are expanded only as they are read."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from gpugnok.arrays import Array
from gpugnok.data.columns import is_sparse_column, read_columns
from gpugnok.data.encoding.schema import Encoding
from gpugnok.data.sparse_input import as_csr, is_device_sparse
from gpugnok.data.tables.base import Table
from gpugnok.engine.memory.sparse_rows import SparseRows
from gpugnok.engine.source import in_steps
from gpugnok.kernels.runtime.discovery import device_holding
from gpugnok.kernels.runtime.stream import Traffic
from gpugnok.ops.common.sparse import Csr


class SparseTable(Table):
    in_place = None

    def __init__(self, rows: Csr, width: int, names: Sequence[str] | None = None) -> None:
        super().__init__(rows.rows, [rows.values.dtype] * width, names)
        self._rows, self._shifts = rows, False
        #: The entries as they are encoded, unless the encoding shifts.
        self._scaled = SparseRows.whole(rows, width)

    @classmethod
    def of_matrix(cls, matrix: Any, names: Sequence[str] | None = None) -> Self:
        """A CuPy matrix is checked on the host. Its results still go back to its device."""
        rows = as_csr(matrix)
        values = rows.data if rows.dtype == np.float32 else rows.data.astype(np.float64, copy=False)
        table = cls(Csr.of(rows.indptr, rows.indices, values), rows.shape[1], names)
        if is_device_sparse(matrix) and matrix.data.size:
            table.home = device_holding(matrix.data.data.ptr)
        return table

    @classmethod
    def of_columns(
        cls,
        columns: Sequence[Any],
        titles: Sequence[str],
        names: Sequence[str] | None,
        declared: Iterable[int] | None,
    ) -> Self:
        """Of a frame's columns, of any kind. Only numbers are taken if `declared` is None."""
        from scipy import sparse

        listed = frozenset(declared or ())
        others = [at for at, c in enumerate(columns) if at in listed or not is_sparse_column(c)]
        places = None if declared is None else {i for i, at in enumerate(others) if at in listed}
        own = [columns[at] for at in others], [titles[at] for at in others]
        read = dict(zip(others, read_columns(*own, places) if others else (), strict=True))
        rows, values = [], []
        for at, column in enumerate(columns):
            if at in read:
                rows.append(np.flatnonzero(whole := np.concatenate(read[at].chunks)))
                values.append(whole[rows[-1]])
            else:
                rows.append(column.array.sp_index.to_int_index().indices)
                values.append(column.array.sp_values)
        coded = {at: c.dictionary for at, c in read.items() if c.dictionary is not None}
        single = all(v.dtype == np.float32 for at, v in enumerate(values) if at not in coded)
        entries = np.concatenate(values, dtype=np.float32 if single else np.float64)
        arrays = entries, np.concatenate(rows), np.cumsum([0, *map(len, rows)])
        table = cls.of_matrix(sparse.csc_array(arrays, (len(columns[0]), len(columns))), names)
        table.dictionaries = coded
        table.declared = listed | {at for at, column in read.items() if column.is_declared}
        table.times = tuple(at for at, column in read.items() if column.is_time)
        return table

    def with_categories(self, declared: Iterable[int]) -> Self:
        """The same rows, with the numbers of these columns as places in dictionaries."""
        starts, columns, values = self._rows
        values, dictionaries = values.copy(), {}
        for column in declared:
            own = np.flatnonzero(columns == column)
            levels, places = np.unique(values[own], return_inverse=True)
            # An absent entry reads as place 0, which must therefore be the level zero.
            dictionaries[column], values[own] = pa.array(np.append(0.0, levels)), places + 1
        table = type(self)(Csr.of(starts, columns, values), self.width, self.names)
        table.dictionaries, table.declared = dictionaries, frozenset(dictionaries)
        table.home = self.home
        return table

    @property
    def sparse(self) -> SparseRows | None:
        """None under an encoding that shifts a column, and so leaves it no zeros."""
        return None if self._shifts else self._scaled

    def encoded(self, encoding: Encoding | None) -> Self:
        table = super().encoded(encoding)
        if encoding is not None:
            (starts, columns, values), (fill, shift, factor) = self._rows, encoding.rules.T
            table._shifts = bool(shift.any())
            if not table._shifts:
                if not np.isnan(fill).all() or (factor != 1).any():
                    values = np.where(np.isnan(values), fill[columns], values) * factor[columns]
                with np.errstate(over="ignore"):  # a pass reports what is not finite
                    values = values.astype(encoding.dtype, copy=False)
            table._scaled = SparseRows.whole(Csr.of(starts, columns, values), self.width)
        return table

    def on_host(self, traffic: Traffic) -> Self:
        return self

    def read_into(self, first: int, rows: Array) -> None:
        if not self._shifts:
            self._scaled.read_into(first, rows)
            return
        self._scaled.read_into(first, plain := np.empty(rows.shape, self._scaled.dtype))
        fill, shift, factor = self.rules.T
        with np.errstate(over="ignore"):
            rows[:] = (np.where(np.isnan(plain), fill, plain) - shift) * factor

    def column(self, column: int) -> Array:
        own, values = np.flatnonzero(self._rows.columns == column), np.zeros(self.count)
        values[np.searchsorted(self._rows.starts, own, "right") - 1] = self._rows.values[own]
        return values

    def suspect_columns(self) -> Iterable[int]:
        _, columns, values = self._rows
        return np.unique(columns[np.abs(values) > np.finfo(self.dtype).max]).tolist()


def entries_of(table: Table) -> Csr:
    """Any table of numbers as sparse rows."""
    return compressed(table) if table.sparse is None else table.sparse[0 : table.count]


def compressed(table: Table) -> Csr:
    """The non-zeros of a table, which is read some megabytes at a time."""
    from scipy import sparse

    steps = in_steps(table.on_host(Traffic()), table, 0, table.count)
    parts = (sparse.csr_array(rows) for _, rows in steps)
    return Csr.stacked([Csr.of(part.indptr, part.indices, part.data) for part in parts])
