"""A query's batches, kept for later passes: in memory, or past that in a file."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from gpugnok.arrays import Array
from gpugnok.data.sources import Source, count_rows, pieces_of, spooled
from gpugnok.draws import host_generator
from gpugnok.engine.progress import stop_if_cancelled

# A batch is large enough to keep a device busy, and bounded whatever the rows' width.
_BATCH_CELLS = 1 << 22
_LEAST_BATCH_ROWS, _MOST_BATCH_ROWS = 2048, 1 << 18


def batch_rows(columns: int) -> int:
    return min(max(_BATCH_CELLS // columns, _LEAST_BATCH_ROWS), _MOST_BATCH_ROWS)


def spool(schema: pa.Schema, parts: Iterable[pa.Table]) -> Source:
    batches = (batch for part in parts for batch in part.to_batches() if len(batch))
    return spooled(pa.RecordBatchReader.from_batches(schema, batches))


def tables(source: Source, rows: int | None = None) -> Iterator[pa.Table]:
    """Of this many rows each, or else as they were spooled, which copies none."""
    for batch in pieces_of(source) if rows is None else source.batches(rows):
        stop_if_cancelled()
        yield pa.Table.from_batches([batch])


def filtered(source: Source, wanted: Array) -> Source:
    parts = (rows.filter(wanted[top : top + len(rows)]) for top, rows in _numbered(source))
    return spool(source.schema, parts)


def sample(source: Source, count: int) -> Source:
    """One row at random from each of `count` equal stretches."""
    edges = np.linspace(0, count_rows(source), count + 1).astype(np.int64)
    chosen = host_generator(0, "sampled rows").integers(edges[:-1], edges[1:])
    parts = (
        rows.take(chosen[slice(*np.searchsorted(chosen, [top, top + len(rows)]))] - top)
        for top, rows in _numbered(source)
    )
    return spool(source.schema, parts)


def _numbered(source: Source) -> Iterator[tuple[int, pa.Table]]:
    top = 0
    for rows in tables(source):
        yield top, rows
        top += len(rows)
