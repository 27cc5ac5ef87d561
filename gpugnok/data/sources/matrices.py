"""A source's numbers as row-major matrices. Each piece is turned straight into its place."""

from collections.abc import Callable, Iterator
from contextlib import closing
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from gpugnok.arrays import Array, DType
from gpugnok.config import current_config
from gpugnok.data.columns import is_number, numbers_of
from gpugnok.data.host_table import HostTable
from gpugnok.data.sources.scan import Run
from gpugnok.errors import InputError
from gpugnok.fallback.pool import share_out

if TYPE_CHECKING:
    from gpugnok.data.sources.source import Source


def matrix_type(schema: pa.Schema) -> DType:
    for field in schema:
        if not is_number(field.type):
            raise InputError(
                f"column {field.name!r} has type {field.type}, not numbers; leave it out with "
                "select(…), or read the rows with to_arrow() or to_pandas()"
            )
    return np.dtype("f4" if all(map(pa.types.is_float32, schema.types)) else "f8")


def as_matrix(piece: pa.RecordBatch, rows: Array | None = None) -> Array:
    if rows is None:
        rows = np.empty((len(piece), piece.num_columns), matrix_type(piece.schema))
    HostTable([numbers_of(column) for column in piece.columns]).read_into(0, rows)
    return rows


def whole_matrix(source: "Source") -> Array:
    from gpugnok.data.sources.source import count_rows

    dtype = matrix_type(source.schema)
    if (runs := source._runs()) is None:
        runs, count = _held(list(source._pieces()))
    else:
        count = count_rows(source)
    matrix, context = np.empty((count, len(source.schema)), dtype), copy_context()

    def work(tasks: Iterator[Run]) -> None:
        for first, read in tasks:
            with closing(read()) as pieces:
                for piece in pieces:
                    as_matrix(piece, matrix[first : first + len(piece)])
                    first += len(piece)

    share_out(runs, lambda tasks: context.copy().run(work, tasks), current_config().thread_count)
    return matrix


def _held(pieces: list[pa.RecordBatch]) -> tuple[list[Run], int]:
    """Each piece is let go once it is read, so the rows are never in memory twice."""

    def reader(holder: list[pa.RecordBatch]) -> Callable[[], Any]:
        return lambda: (holder.pop() for _ in range(1))

    starts = np.cumsum([0, *map(len, pieces)]).tolist()
    return [(at, reader([piece])) for at, piece in zip(starts, pieces, strict=False)], starts[-1]


def device_matrix(source: "Source", cupy: Any) -> Any:
    from gpugnok.data.sources.source import count_rows

    dtype = matrix_type(source.schema)
    matrix, first = cupy.empty((count_rows(source), len(source.schema)), dtype), 0
    with closing(source._pieces()) as pieces:
        for piece in pieces:
            matrix[first : first + len(piece)].set(as_matrix(piece))
            first += len(piece)
    return matrix
