"""A source's numbers as row-major matrices. Each piece is turned straight into its place."""

from collections.abc import Iterator
from contextlib import closing
from contextvars import copy_context
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from gpugnok.arrays import Array, DType
from gpugnok.config import current_config
from gpugnok.data.columns import is_number, numbers_of
from gpugnok.data.encoding.schema import Encoding
from gpugnok.data.sources.scan import Pieces, Run
from gpugnok.errors import InputError
from gpugnok.fallback.common.packing import pack_rows
from gpugnok.fallback.runtime.pool import share_out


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
    # A HostTable would do this too, but holds the interpreter's lock many times as long.
    vectors, rules = (
        list(map(numbers_of, piece.columns)),
        Encoding.identity(rows.shape[1], rows.dtype).rules,
    )
    for dtype in {vector.dtype for vector in vectors}:
        addresses = [
            (v.ctypes.data, v.strides[0], c) for c, v in enumerate(vectors) if v.dtype == dtype
        ]
        pack_rows(dtype, np.array(addresses), 0, rules, rows)
    return rows


def whole_matrix(schema: pa.Schema, runs: list[Run], count: int) -> Array:
    matrix, context = np.empty((count, len(schema)), matrix_type(schema)), copy_context()

    def work(tasks: Iterator[Run]) -> None:
        for first, read in tasks:
            with closing(read()) as pieces:
                for piece in pieces:
                    as_matrix(piece, matrix[first : first + len(piece)])
                    first += len(piece)

    share_out(runs, lambda tasks: context.copy().run(work, tasks), current_config().thread_count)
    return matrix


def held(pieces: Pieces) -> tuple[list[Run], int]:
    """Runs that can be read once, and their rows. Each lets its piece go when it is read."""

    def once(holder: list[pa.RecordBatch]) -> Pieces:
        yield holder.pop()

    runs: list[Run] = []
    count = 0
    for piece in pieces:
        runs.append((count, partial(once, [piece])))
        count += len(piece)
    return runs, count


def fill_on_device(matrix: Any, pieces: Pieces) -> Any:
    first = 0
    with closing(pieces):
        for piece in pieces:
            matrix[first : first + len(piece)].set(as_matrix(piece))
            first += len(piece)
    return matrix
