"""A table's rows for passes on the CPU: in place if they are row-major, or else converted."""

import threading
from collections.abc import Iterator

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, Array, round_up
from gpugnok.config import current_config
from gpugnok.engine.memory import HostArray, has_room
from gpugnok.engine.source import HostSource, RowSource, table_bytes
from gpugnok.fallback.pool import share_out

#: Rows are converted this much at a time. Less would fit the second cache, but would push the
#: interpreter out of it so often that the Python around a piece cost more than the piece.
PIECE_BYTES = 2 << 20

# Fresh memory costs about two conversions, so rows are kept only by a run that goes on reading.
_SCANS_BEFORE_KEEPING = 3
_MOST_KEPT_BYTES = 64 << 20
# Keeping is a luxury: the table must fit this many times into the memory that is left.
_ROOM_TO_SPARE = 4


class HostReader:
    """Converts into room that each thread has for itself, unless the rows have been kept."""

    def __init__(self, source: RowSource, host: HostSource) -> None:
        self._source, self._host, self._in_place = source, host, host.in_place
        self._own = threading.local()
        self._kept: HostArray | None = None
        self._scans = 0

    @property
    def in_place(self) -> bool:
        return self._in_place is not None

    def converts(self) -> bool:
        whole = self._kept is not None and len(self._kept.values) == self._source.count
        return not (self.in_place or whole)

    def __call__(self, start: int, stop: int) -> Array:
        if self._in_place is not None:
            return self._in_place[start:stop]
        if self._kept is not None and stop <= len(self._kept.values):
            return self._kept.values[start:stop]
        room = getattr(self._own, "room", None)
        if room is None or len(room) < stop - start:
            room = self._own.room = np.empty((stop - start, self._source.width), self._source.dtype)
        rows = room[: stop - start]
        self._host.read_into(start, rows)
        rows.flags.writeable = False
        return rows

    def release(self) -> None:
        """Any thread of the pool may take the next pass, so an idle one must not keep its room."""
        self._own.room = None

    def before_scan(self) -> None:
        """Say that all the rows are about to be read. The first of them may be kept from now on."""
        if self.in_place:
            return
        source, nbytes = self._source, table_bytes(self._source)
        if nbytes <= 2 * PIECE_BYTES:
            due = self._scans == 0
        else:
            due = self._scans == _SCANS_BEFORE_KEEPING and not source.expands
        self._scans += 1
        if not due or not has_room(_ROOM_TO_SPARE * nbytes):
            return
        row_bytes = nbytes // source.count
        count = min(_MOST_KEPT_BYTES // row_bytes, source.count)
        kept = HostArray((count, source.width), source.dtype)
        step = round_up(max(PIECE_BYTES // row_bytes, 1), BLOCK_ROWS)

        def convert(tops: Iterator[int]) -> None:
            for top in tops:
                self._host.read_into(top, kept.values[top : top + step])

        share_out(range(0, count, step), convert, current_config().thread_count)
        kept.values.flags.writeable = False
        self._kept = kept

    def close(self) -> None:
        self._kept = None
