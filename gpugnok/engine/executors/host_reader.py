"""A table's rows for passes on the CPU: in place if they are row-major, or else converted."""

import threading

import numpy as np

from gpugnok.arrays import Array
from gpugnok.engine.memory.capacity import HostArray, has_room
from gpugnok.engine.source import HostSource, RowSource, table_bytes

#: Rows are converted this much at a time. Less would fit the second cache, but would push the
#: interpreter out of it so often that the Python around a piece cost more than the piece.
PIECE_BYTES = 1 << 20

# Only a table this small is ever copied whole.
_MOST_KEPT_BYTES = 4 << 20
# The copy is optional, so the table must fit this many times into the memory that is left.
_ROOM_TO_SPARE = 4


class HostReader:
    """Converts rows into a buffer of each thread's own, unless a converted copy is kept."""

    def __init__(self, source: RowSource, host: HostSource) -> None:
        self._source, self._host, self._in_place = source, host, host.in_place
        self._own = threading.local()
        self._kept: HostArray | None = None

    @property
    def in_place(self) -> bool:
        return self._in_place is not None

    def converts(self) -> bool:
        return not self.in_place and self._kept is None

    def __call__(self, start: int, stop: int) -> Array:
        if self._in_place is not None:
            return self._in_place[start:stop]
        if self._kept is not None:
            return self._kept.values[start:stop]
        buffer, shape = getattr(self._own, "buffer", None), (stop - start, self._source.width)
        if buffer is None or len(buffer) < stop - start:
            buffer = self._own.buffer = np.empty(shape, self._source.dtype)
            self._own.span = None
        rows = buffer[: stop - start]
        if self._own.span != (start, stop):  # every round of boosting asks for the same targets
            self._own.span = None
            self._host.read_into(start, rows)
            self._own.span = start, stop
        rows.flags.writeable = False
        return rows

    def release(self) -> None:
        """Free this thread's buffer, since another thread of the pool may take the next pass."""
        self._own.buffer = None

    def before_scan(self) -> None:
        """Say that all the rows are about to be read. Those of a small table are kept."""
        source, nbytes = self._source, table_bytes(self._source)
        if nbytes > _MOST_KEPT_BYTES or not self.converts():
            return
        if not has_room(_ROOM_TO_SPARE * nbytes):
            return
        kept = HostArray((source.count, source.width), source.dtype)
        self._host.read_into(0, kept.values)
        kept.values.flags.writeable = False
        self._kept = kept

    def close(self) -> None:
        self._kept = None
