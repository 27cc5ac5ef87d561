"""Reading a `Source` for a fit: into memory if it fits there, and else into a spool."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from gpugnok.arrays import Array
from gpugnok.data.columns import is_number, plain_values, read_columns
from gpugnok.data.sources import Source, count_rows, pieces_of, runs_of
from gpugnok.data.sources.matrices import matrix_type
from gpugnok.data.sources.spool import host_budget
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.host import HostTable
from gpugnok.data.tables.spooled import SpooledTable

# A label that is held takes about this much, while its classes are found and numbered.
_LABEL_BYTES = 32


@dataclass(frozen=True)
class LongColumn:
    """A column too long to hold. As a label it is spooled; any other use reads it whole."""

    source: Source

    def __len__(self) -> int:
        return count_rows(self.source)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(plain_values(self.source.to_arrow().column(0)), dtype)


def read_column(source: Source) -> pa.ChunkedArray | LongColumn:
    if count_rows(source) * _LABEL_BYTES > host_budget():
        return LongColumn(source)
    return source.to_arrow().column(0)


def read_table(source: Source, titles: Sequence[str], categorical: set[int] | None) -> Table:
    """Only numbers are taken if `categorical`, which has positions, is None."""
    schema, room = source.schema, host_budget()
    read_columns(schema.empty_table().columns, titles, categorical)  # refuse a type before reading
    if not categorical and all(map(is_number, schema.types)) and runs_of(source):
        # Passes read a row-major matrix in place, but must turn columns each time.
        if count_rows(source) * len(schema) * matrix_type(schema).itemsize <= room:
            return HostTable(source.to_numpy(), schema.names)
        room = 0

    with closing(pieces_of(source)) as pieces:
        held: deque[pa.RecordBatch] = deque()
        for piece in pieces:
            held.append(piece)
            if (room := room - piece.nbytes) < 0:
                return SpooledTable(_emptying(held, pieces), schema.names, titles, categorical)
    columns = read_columns(pa.Table.from_batches(held, schema).columns, titles, categorical)
    return HostTable.of(columns, schema.names, categorical or ())


def _emptying(
    held: deque[pa.RecordBatch], rest: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    while held:
        yield held.popleft()
    yield from rest
