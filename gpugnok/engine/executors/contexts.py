"""A device context is one fit's state on one device. Usually all of it is resident there."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate

from gpugnok.arrays import Array
from gpugnok.engine.executors.expansion import expanded_blocks, expanded_pieces
from gpugnok.engine.memory.host_rows import HostRows
from gpugnok.engine.memory.transfers import download_rows
from gpugnok.engine.placement import Placement
from gpugnok.engine.shards import Shard
from gpugnok.kernels.common.sparse import has_sparse_launcher
from gpugnok.kernels.runtime.device import Buffer, Event
from gpugnok.kernels.runtime.launching import DeviceCsr, DeviceRows, Piece, Stored
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.base import Op, RowBuffer

#: A run's rows, and what brings a window of them if they are not resident.
Paged = tuple[DeviceRows, Callable[[Array], DeviceRows] | None]


class DeviceContext(ABC):
    #: Sparse rows are expanded this much at a time.
    _piece_bytes = 128 << 20

    def __init__(self, stream: Stream, placement: Placement) -> None:
        self.stream, self._source = stream, placement.source
        self._table_names = list(placement.tables)
        self.runs = [run for run in placement.runs if run.device == stream.device.name]
        #: A row buffer holds the runs end to end. Only the table's last block can be short, so each
        #: run begins at a whole block there too.
        *self._offsets, self.count = accumulate((run.rows for run in self.runs), initial=0)
        #: The start and end of each launch whose time is not yet recorded.
        self.spans: list[tuple[Event, Event]] = []

    @abstractmethod
    def pieces(self, op: Op) -> Iterator[Piece]:
        """The rows that an op needs. Launch on each piece before asking for the next."""

    def readable_pieces(self, op: Op) -> Iterator[Piece]:
        """As `pieces`, but sparse rows are expanded for an op that has no launcher for them."""
        kind: type = type(op)
        for rows, row_buffers in self.pieces(op):
            if rows.sparse is None or not op.scans_rows or has_sparse_launcher(kind):
                yield rows, row_buffers
            else:
                yield from expanded_pieces(op, self.stream, rows, row_buffers, self._piece_bytes)

    @abstractmethod
    def paged(self) -> list[Paged]:
        """Each run, for an op of rounds."""

    @abstractmethod
    def fetch_row_buffer(self, row_buffer: RowBuffer, into: HostRows) -> None: ...

    @abstractmethod
    def forget(self, row_buffer: RowBuffer) -> None: ...

    def close(self) -> None:
        self.stream.close()

    def rows(self, start: int, stop: int, stored: Mapping[str, Stored]) -> DeviceRows:
        """A range of rows. Without a buffer named "rows", a kernel must not read their values."""
        source, device = self._source, self.stream.device
        buffers = {name: own for name, own in stored.items() if isinstance(own, Buffer)}
        sparse = own if isinstance(own := stored.get("rows"), DeviceCsr) else None
        values = buffers.get("rows") or Buffer(device, 0, 0, source.dtype, None)
        shape = start, stop - start, source.width, source.count
        return DeviceRows(values, buffers.get("weights"), *shape, buffers.get("targets"), sparse)

    def outline(self) -> DeviceRows:
        """No rows, but with the width, type and tables by which kernels are chosen."""
        nothing = Buffer(self.stream.device, 0, 0, self._source.dtype, None)
        return self.rows(0, 0, dict.fromkeys(self._table_names, nothing))

    def busy_seconds(self) -> float:
        """The time in launches since the last call. The stream must have been waited for."""
        seconds = sum(self.stream.queue.seconds_between(*span) for span in self.spans)
        self.spans.clear()
        return seconds


class ResidentContext(DeviceContext):
    def __init__(
        self, stream: Stream, placement: Placement, resident: Mapping[str, Sequence[Stored]]
    ) -> None:
        super().__init__(stream, placement)
        self.row_buffers: dict[RowBuffer, Buffer] = {}
        self._resident = resident  # other fits find evicted buffers for as long as these live
        self._rows = [
            self._rows_of(run, placement, {name: own[at] for name, own in resident.items()})
            for at, run in enumerate(placement.runs)
            if run.device == stream.device.name
        ]

    def _rows_of(self, run: Shard, placement: Placement, own: Mapping[str, Stored]) -> DeviceRows:
        sizes = {n: run.rows * (1 if t.sparse else t.width) for n, t in placement.tables.items()}
        return self.rows(run.start, run.stop, {n: b.part(0, sizes[n]) for n, b in own.items()})

    def pieces(self, op: Op) -> Iterator[Piece]:
        self.make_row_buffers(op)
        began = self.stream.timestamp()
        if len(self._rows) == 1:
            yield self._rows[0], self.row_buffers
        else:
            for at, rows in enumerate(self._rows):
                yield rows, {buffer: self._part(buffer, at) for buffer in (*op.reads, *op.writes)}
        self.spans.append((began, self.stream.timestamp()))

    @property
    def whole(self) -> DeviceRows:
        """The rows of a device context that has one run."""
        return self._rows[0]

    def make_row_buffers(self, op: Op) -> None:
        for written in op.writes:
            if written not in self.row_buffers:
                size = self.count * math.prod(written.shape)
                dtype = written.dtype_beside(self._source.dtype)
                self.row_buffers[written] = self.stream.device.allocate(size, dtype)

    def paged(self) -> list[Paged]:
        return [
            (r, partial(expanded_blocks, self.stream, r) if r.sparse else None) for r in self._rows
        ]

    def fetch_row_buffer(self, row_buffer: RowBuffer, into: HostRows) -> None:
        for at, run in enumerate(self.runs):
            download_rows(self.stream, self._part(row_buffer, at), into, run.start, run.stop)

    def forget(self, row_buffer: RowBuffer) -> None:
        if self.row_buffers.pop(row_buffer, None) is not None:
            self.stream.forget_recordings()

    def close(self) -> None:
        self.row_buffers.clear()
        self._rows, self._resident = [], {}
        super().close()

    def _part(self, row_buffer: RowBuffer, at: int) -> Buffer:
        size, first = math.prod(row_buffer.shape), self._offsets[at]
        return self.row_buffers[row_buffer].part(first * size, (first + self.runs[at].rows) * size)
