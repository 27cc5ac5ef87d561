"""A device that cannot hold its rows: it keeps what fits, and the rest passes through in pieces.

Every table and row buffer has its first rows on the device and the rest on the host. While a kernel
works on one piece, the next is uploaded and the last is written back, each on a stream of its own.
Pieces are whole blocks and add to the same integer accumulators, so the result has the same bits.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from gpugnok.arrays import BLOCK_ROWS, Array, DType, round_up
from gpugnok.engine.executors.contexts import DeviceContext, Paged
from gpugnok.engine.memory.capacity import device_room
from gpugnok.engine.memory.host_rows import HostRows
from gpugnok.engine.memory.sparse_rows import SparseRows
from gpugnok.engine.memory.transfers import download_rows, upload_blocks, upload_rows, upload_sparse
from gpugnok.engine.placement import Placement
from gpugnok.engine.progress import stop_if_cancelled
from gpugnok.engine.shards import Shard
from gpugnok.engine.source import HostSource
from gpugnok.errors import DeviceFault
from gpugnok.kernels.runtime.device import Buffer, Event
from gpugnok.kernels.runtime.launching import DeviceRows, Piece, Stored
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.base import Op, RowBuffer

# Memory reserved for two pieces, the accumulators and the kernels' scratch: this many bytes or this
# share of a large card, but at most half of a small one.
_RESERVE_BYTES, _RESERVE_SHARE = 512 << 20, 1 / 32
_PIECES_A_RESERVE, _MOST_PIECE_BYTES = 4, 128 << 20
# How much smaller pieces get when even the reserve was too little.
_MINIMAL_DIVISOR = 4


@dataclass(eq=False)
class _StreamedArray:
    """A table or a row buffer. Its first `kept_rows` are in `kept`, and the rest in `host`."""

    size: int
    dtype: DType
    host: HostSource
    #: Sparse rows travel as they are, and none are kept.
    sparse: SparseRows | None = None
    kept: Buffer | None = None
    kept_rows: int = 0

    @property
    def row_bytes(self) -> int:
        return self.sparse.row_bytes if self.sparse else self.size * self.dtype.itemsize


@dataclass(frozen=True)
class _Launched:
    """A piece that is under way, and the row buffers to take back when it is done."""

    start: int
    stop: int
    arrived: Event
    done: Event
    written: Sequence[tuple[Buffer, HostRows]]


class StreamedContext(DeviceContext):
    def __init__(
        self, stream: Stream, placement: Placement, hosts: dict[str, HostSource], minimal: bool
    ) -> None:
        """A `minimal` device context keeps nothing, and takes smaller pieces."""
        super().__init__(stream, placement)
        room = device_room(stream.device)
        reserve = min(max(_RESERVE_BYTES, int(room * _RESERVE_SHARE)), room // 2)
        self._spare = 0 if minimal else room - reserve
        self._piece_bytes = min(reserve // _PIECES_A_RESERVE, _MOST_PIECE_BYTES)
        self._piece_bytes //= _MINIMAL_DIVISOR if minimal else 1
        self._up, self._down = (Stream(stream.device, stream.traffic) for _ in range(2))
        self._tables = {
            name: _StreamedArray(table.width, table.dtype, hosts[name], table.sparse)
            for name, table in placement.tables.items()
        }
        self._row_buffers: dict[RowBuffer, tuple[_StreamedArray, HostRows]] = {}
        #: When the last page had arrived, and when the steps before it were done.
        self._paging: tuple[Event, Event] | None = None

    def pieces(self, op: Op) -> Iterator[Piece]:
        if not op.divisible:
            raise DeviceFault("oom", self.stream.device.name, "these rows cannot be streamed")
        for row_buffer in op.writes:
            if row_buffer not in self._row_buffers:
                self._add(row_buffer)
        tables = {n: t for n, t in self._tables.items() if n != "rows" or op.scans_rows}
        for table in reversed(tables.values()):  # the rows last, as they take all that is left
            if table.sparse is None:
                self._keep_more(table)
        arrays = {buffer: self._row_buffers[buffer][0] for buffer in (*op.reads, *op.writes)}

        last = None
        for start, stop, offset in self._cuts(op, [*tables.values(), *arrays.values()]):
            stop_if_cancelled()
            bring = partial(self._bring, start, stop, offset)
            stored: dict[str, Stored] = {
                name: upload_sparse(t.sparse[start:stop], self._up) if t.sparse else bring(t, True)
                for name, t in tables.items()
            }
            rows = self.rows(start, stop, stored)
            parts = {buffer: bring(array, buffer in op.reads) for buffer, array in arrays.items()}
            began, arrived = self.stream.timestamp(), self._up.mark()
            self.stream.queue.after(arrived)
            yield rows, parts
            self.spans.append((began, done := self.stream.mark()))
            away = [buffer for buffer in op.writes if offset >= arrays[buffer].kept_rows]
            written = [(parts[buffer], self._row_buffers[buffer][1]) for buffer in away]
            self._retire(last)
            last = _Launched(start, stop, arrived, done, written)
        self._retire(last)

    def paged(self) -> list[Paged]:
        for table in self._tables.values():
            self._release(table)  # a window's blocks lie all over the table, and need the room
        return [(self.rows(r.start, r.stop, {}), partial(self._page, r)) for r in self.runs]

    def fetch_row_buffer(self, row_buffer: RowBuffer, into: HostRows) -> None:
        array, host = self._row_buffers[row_buffer]
        self.stream.wait()
        for start, stop, offset in self._cuts(Op(), [array]):
            if offset < array.kept_rows:
                kept = self._kept(array, offset, stop - start)
                download_rows(self._down, kept, into, start, stop)
            else:
                host.read_into(start, into[start:stop])
                into.page_out(start, stop)

    def forget(self, row_buffer: RowBuffer) -> None:
        if row_buffer in self._row_buffers:
            self._release(self._row_buffers.pop(row_buffer)[0])

    def close(self) -> None:
        for stream in (self._up, self._down, self.stream):
            stream.close()
        self._tables.clear()
        self._row_buffers.clear()

    def _add(self, row_buffer: RowBuffer) -> None:
        """Row buffers are kept before rows: they travel both ways, and trees read only them."""
        host = HostRows(row_buffer.shape, row_buffer.dtype_beside(self._source.dtype))
        array = _StreamedArray(math.prod(row_buffer.shape), host.dtype, host)
        if self.count * array.row_bytes > self._spare:
            self._release(self._tables["rows"])
        self._allocate(array, self._fitting(array))
        for run, offset in zip(self.runs, self._offsets, strict=True):
            if (start := run.start + max(array.kept_rows - offset, 0)) < run.stop:
                host.make(start, run.stop)
        self._row_buffers[row_buffer] = array, host

    def _keep_more(self, table: _StreamedArray) -> None:
        """Keep more of a table. That uploads it again, so it must gain at least a quarter."""
        if (rows := self._fitting(table)) > 1.25 * table.kept_rows:
            self._release(table)
            self._allocate(table, rows)
            for run, offset in zip(self.runs, self._offsets, strict=True):
                if (count := min(rows - offset, run.rows)) > 0:
                    kept = self._kept(table, offset, count)
                    self._upload(table, run.start, run.start + count, kept)

    def _fitting(self, array: _StreamedArray) -> int:
        rows = array.kept_rows + self._spare // array.row_bytes
        return self.count if rows >= self.count else rows - rows % BLOCK_ROWS

    def _allocate(self, array: _StreamedArray, rows: int) -> None:
        if rows:
            array.kept = self.stream.device.allocate(rows * array.size, array.dtype)
            array.kept_rows = rows
            self._spare -= array.kept.nbytes

    def _release(self, array: _StreamedArray) -> None:
        if array.kept is not None:
            self._spare += array.kept.nbytes
            array.kept, array.kept_rows = None, 0

    def _cuts(self, op: Op, arrays: Sequence[_StreamedArray]) -> Iterator[tuple[int, int, int]]:
        """Each piece's start, stop and offset on the device. It is wholly kept or wholly not."""
        for run, offset in zip(self.runs, self._offsets, strict=True):
            ends = (array.kept_rows - offset for array in arrays)
            bounds = sorted({0, run.rows, *(end for end in ends if 0 < end < run.rows)})
            for low, high in pairwise(bounds):
                moving = sum(a.row_bytes for a in arrays if a.kept_rows <= offset + low)
                step = self._step(op, moving, high - low)
                for top in range(low, high, step):
                    start, stop = run.start + top, run.start + min(top + step, high)
                    if op.touches(start, stop):
                        yield start, stop, offset + top

    def _step(self, op: Op, row_bytes: int, rows: int) -> int:
        most = self._piece_bytes // (row_bytes or 1)
        blocks = min(round_up(rows, BLOCK_ROWS), most) // BLOCK_ROWS
        while blocks > 1:
            rows = blocks * BLOCK_ROWS
            if rows * row_bytes + op.scratch_bytes(rows) <= self._piece_bytes:
                return rows
            blocks = blocks * 3 // 4
        return BLOCK_ROWS

    def _bring(
        self, start: int, stop: int, offset: int, array: _StreamedArray, read: bool
    ) -> Buffer:
        if offset < array.kept_rows:
            return self._kept(array, offset, stop - start)
        buffer = self.stream.device.allocate((stop - start) * array.size, array.dtype)
        if read:
            self._upload(array, start, stop, buffer)
        return buffer

    def _kept(self, array: _StreamedArray, offset: int, count: int) -> Buffer:
        assert array.kept is not None
        return array.kept.part(offset * array.size, (offset + count) * array.size)

    def _upload(self, array: _StreamedArray, start: int, stop: int, buffer: Buffer) -> None:
        rows = Shard(start, stop, self.stream.device.name)
        upload_rows(array.host, array.size, [self._up], [rows], [buffer])

    def _retire(self, piece: _Launched | None) -> None:
        if piece is not None:
            self.stream.reach(piece.done)
            self._up.reach(piece.arrived)
            for buffer, host in piece.written:
                download_rows(self._down, buffer, host, piece.start, piece.stop)

    def _page(self, run: Shard, blocks: Array) -> DeviceRows:
        """The last window's steps are queued, and run while this one is uploaded."""
        if self._paging is not None:
            self._up.reach(self._paging[0])
            self.stream.reach(self._paging[1])
        queued, buffers = self.stream.mark(), {}
        for name, table in self._tables.items():
            size = len(blocks) * BLOCK_ROWS * table.size
            buffers[name] = self.stream.device.allocate(size, table.dtype)
            upload_blocks(table.host, table.size, self._up, blocks, run.stop, buffers[name])
        self._paging = self._up.mark(), queued
        self.stream.queue.after(self._paging[0])
        return self.rows(0, len(blocks) * BLOCK_ROWS, buffers)
