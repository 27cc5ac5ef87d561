"""Numbers that a cluster's workers read for themselves: Parquet files, or a Dask collection.

The client knows only the table's shape. It reads the rows if it must: to learn an encoding, to name
a bad value, or to finish without workers.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.data.columns import read_columns
from gpugnok.data.encoding.schema import Encoding
from gpugnok.data.sources import Source, count_rows, part, pieces_of
from gpugnok.data.sources.matrices import as_matrix, matrix_type
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.host import HostTable
from gpugnok.engine.source import HostSource, Portion
from gpugnok.errors import DeviceError, InputError
from gpugnok.kernels.runtime.stream import Traffic


class RemoteTable(Table):
    def __init__(
        self,
        count: int,
        types: Sequence[DType],
        names: Sequence[str] | None,
        read: Callable[[], Table],
    ) -> None:
        super().__init__(count, types, names)
        self._read, self._lock = cache(read), threading.Lock()

    def _here(self) -> Table:
        with self._lock:
            table = self._read()
        if (table.count, table.width) != (self.count, self.width):
            raise InputError("the rows were read again, and have not the shape they had")
        return table

    def column(self, column: int) -> Array:
        return self._here().column(column)

    def on_host(self, traffic: Traffic) -> HostSource:
        return self._here().encoded(self.encoding).on_host(traffic)


class FileTable(RemoteTable):
    def __init__(self, source: Source, read: Callable[[], Table]) -> None:
        schema, self._files = source.schema, source
        super().__init__(
            count_rows(source), [matrix_type(schema)] * len(schema), schema.names, read
        )

    def portions(self, start: int, stop: int) -> list[Portion]:
        read = partial(_from_files, part(self._files, start, stop), self.encoding)
        return [Portion(start, stop, read)]


def _from_files(source: Source, encoding: Encoding | None) -> Iterator[Table]:
    with closing(pieces_of(source)) as pieces:
        for piece in filter(len, pieces):
            yield HostTable(as_matrix(piece)).encoded(encoding)


class DaskTable(RemoteTable):
    def __init__(self, rows: Any, names: Sequence[str] | None) -> None:
        """Of a Dask matrix, or a Dask frame of numbers."""
        self.cluster = client_of(rows)
        if hasattr(rows, "columns"):
            types = [
                np.dtype("f4" if str(t).lower()[:7] == "float32" else "f8") for t in rows.dtypes
            ]
            self._chunks = rows.to_delayed()
            sizes = computed(rows.map_partitions(len, meta=(None, "int64"))).tolist()
        else:
            rows = rows.compute_chunk_sizes() if np.isnan(rows.shape).any() else rows
            types, rows = [rows.dtype] * rows.shape[1], rows.rechunk({1: -1})
            self._chunks, sizes = list(rows.to_delayed().ravel()), rows.chunks[0]
        self._starts = list(accumulate(sizes, initial=0))
        super().__init__(self._starts[-1], types, names, partial(_gathered, rows))

    def portions(self, start: int, stop: int) -> list[Portion]:
        portions = []
        for chunk, (first, end) in zip(self._chunks, pairwise(self._starts), strict=True):
            if (low := max(first, start)) < (high := min(end, stop)):
                own = slice(low - first, high - first)
                read = partial(_from_chunk, end - first, own, self.encoding)
                portions.append(Portion(low, high, read, chunk))
        return portions


def _from_chunk(count: int, rows: slice, encoding: Encoding | None, chunk: Any) -> Iterator[Table]:
    if len(chunk) == count:
        yield _as_table(getattr(chunk, "iloc", chunk)[rows]).encoded(encoding)


def _gathered(rows: Any) -> Table:
    if futures := _futures(rows):
        if any(f.status != "finished" or f.client.status != "running" for f in futures):
            raise DeviceError(
                "the only copy of the rows was on workers that are lost; pass a Dask collection "
                "that is not persisted to survive that"
            )
        return _as_table(computed(rows))
    return _as_table(rows.compute(scheduler="threads"))


def _as_table(chunk: Any) -> Table:
    """Chunks on a GPU pass through the host, whose copy outlives a fault of the device."""
    if not hasattr(chunk, "columns"):
        return HostTable(chunk.get() if hasattr(chunk, "get") else np.asarray(chunk))
    frame = chunk.to_pandas() if hasattr(chunk, "to_pandas") else chunk
    labels = list(frame.columns)
    titles = [f"column {label!r}" for label in labels]
    return HostTable.of(read_columns([frame[label] for label in labels], titles, None), None, ())


def is_dask(data: Any) -> bool:
    return "dask" in sys.modules and bool(sys.modules["dask"].is_dask_collection(data))


def _futures(collection: Any) -> list[Any]:
    distributed = sys.modules.get("distributed")
    return distributed.futures_of(collection) if distributed else []


def client_of(collection: Any) -> Any:
    """The client that has a collection's chunks, or else would compute them; or None."""
    if futures := _futures(collection):
        return futures[0].client
    try:
        return sys.modules["distributed"].Client.current()
    except (KeyError, ValueError):
        return None


def computed(data: Any) -> Any:
    """A Dask collection's values; anything else as it is."""
    return data.compute(scheduler=client_of(data)) if is_dask(data) else data


def settled(frame: Any) -> Any:
    """A Dask frame whose rows have one order, however often it is computed.

    A shuffle gives another each time, which would part labels from their features. So its result
    is kept on the workers; if there are none, this gives None.
    """
    shuffled = any(word in str(key) for key in frame.optimize().dask for word in ("shuffle", "p2p"))
    if not shuffled:
        return frame
    client = client_of(frame)
    return client.persist(frame) if client else None
