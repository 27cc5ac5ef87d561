"""Keeping rows for later passes: in memory while they fit, and then in a temporary file."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from gpugnok.engine.memory.capacity import host_room
from gpugnok.engine.memory.temporary import SpoolFile, temp_directory, writing_under

# A source leaves room for a second copy of its rows and for a fit's own state.
_SHARE_OF_FREE_MEMORY = 1 / 3


def host_budget() -> int:
    """The bytes of rows that a source may hold in memory."""
    return host_room(_SHARE_OF_FREE_MEMORY)


class Scratch:
    """A private folder, which goes when this does."""

    def __init__(self) -> None:
        with writing_under(directory := temp_directory()):
            self.path = Path(tempfile.mkdtemp(prefix="gpugnok-", dir=directory)).absolute()
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child shares the folder
        shutil.rmtree(folder, ignore_errors=True)


class Spool:
    """A list of batches that one thread adds to while others read.

    Once they outgrow the budget all go to the file, which leaves the memory to their readers.
    """

    def __init__(self, schema: pa.Schema) -> None:
        self.schema, self._room = schema, host_budget()
        #: The first row of each batch, and then the count of all.
        self.starts = [0]
        self._batches: list[pa.RecordBatch | list[tuple[int, int]]] = []
        self._file: SpoolFile | None = None

    def __len__(self) -> int:
        return len(self.starts) - 1

    def append(self, batch: pa.RecordBatch) -> None:
        self._room -= batch.get_total_buffer_size()
        if self._file is None and self._room < 0:
            self._file = SpoolFile()
            for at, held in enumerate(self._batches):
                self._batches[at] = self._written(held, self._file)
        self._batches.append(batch if self._file is None else self._written(batch, self._file))
        self.starts.append(self.starts[-1] + len(batch))

    def batch(self, at: int, columns: Sequence[int]) -> pa.RecordBatch:
        if isinstance(held := self._batches[at], pa.RecordBatch):
            return held.select(columns)
        assert self._file is not None
        arrays = []
        for offset, length in (held[column] for column in columns):
            self._file.read_into(offset, room := pa.allocate_buffer(length))
            arrays.append(pa.ipc.open_stream(room).read_next_batch().column(0))
        return pa.record_batch(arrays, schema=pa.schema([self.schema[c] for c in columns]))

    @staticmethod
    def _written(batch: pa.RecordBatch, file: SpoolFile) -> list[tuple[int, int]]:
        """Each column is a stream of its own, so that it can be read alone."""
        places = []
        for column in range(batch.num_columns):
            alone, sink = batch.select([column]), pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, alone.schema) as writer:
                writer.write_batch(alone)
            places.append(file.append(sink.getvalue()))
        return places
