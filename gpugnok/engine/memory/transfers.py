"""Moving large arrays between the host and devices, through pinned buffers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, Array, ceil_div
from gpugnok.config import current_config
from gpugnok.engine.memory.host_rows import HostRows
from gpugnok.engine.shards import Shard
from gpugnok.engine.source import ArraySource, HostSource
from gpugnok.fallback.runtime.pool import share_out
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.launching import DeviceCsr
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.common.sparse import Csr

_STAGING_BYTES = 32 << 20

# One thread cannot keep up with the bus, so several share each pinned buffer, in pieces this large.
_PIECE_BYTES = 2 << 20


def upload_rows(
    host: HostSource,
    width: int,
    streams: Sequence[Stream],
    shards: Sequence[Shard],
    buffers: Sequence[Buffer],
) -> None:
    """Queue each shard's rows for its buffer. Devices take turns, so all their buses stay busy."""

    def fill(first: int, staged: Array) -> None:
        rows = staged.reshape(-1, width)
        _in_pieces(rows, lambda piece: host.read_into(first + piece.start, rows[piece]))

    step = max(_STAGING_BYTES // (width * buffers[0].dtype.itemsize), 1)
    for tops in zip_longest(*(range(0, shard.rows, step) for shard in shards)):
        for stream, shard, buffer, top in zip(streams, shards, buffers, tops, strict=True):
            if top is not None:
                target = buffer.part(top * width, min(top + step, shard.rows) * width)
                stream.send_staged(target, partial(fill, shard.start + top))


def upload_sparse(rows: Csr, stream: Stream) -> DeviceCsr:
    """Queue sparse rows for new buffers."""
    buffers = []
    for array in rows.trimmed():
        buffers.append(stream.device.allocate(max(len(array), 1), array.dtype))
        whole = Shard(0, len(array), stream.device.name)
        upload_rows(ArraySource(array, len(array), 1), 1, [stream], [whole], buffers[-1:])
    return DeviceCsr(*buffers)


def upload_blocks(
    host: HostSource, width: int, stream: Stream, blocks: Array, stop: int, buffer: Buffer
) -> None:
    """Queue the blocks with these global numbers, end to end. The table's rows end at `stop`."""

    def fill(numbers: list[int], staged: Array) -> None:
        def read(places: Iterator[int]) -> None:
            for place in places:
                first = numbers[place] * BLOCK_ROWS
                host.read_into(first, room[place, : stop - first])

        room = staged.reshape(-1, BLOCK_ROWS, width)
        share_out(range(len(numbers)), read, current_config().thread_count)

    size = BLOCK_ROWS * width
    step = max(_STAGING_BYTES // (size * buffer.dtype.itemsize), 1)
    for top in range(0, len(blocks), step):
        numbers = blocks[top : top + step].tolist()
        target = buffer.part(top * size, (top + len(numbers)) * size)
        stream.send_staged(target, partial(fill, numbers))


def download_rows(stream: Stream, source: Buffer, into: HostRows, start: int, stop: int) -> None:
    download(stream, source, into[start:stop].reshape(-1))
    into.page_out(start, stop)


def download(stream: Stream, source: Buffer, values: Array) -> None:
    """Wait for the stream, and copy a buffer into a vector of the same length."""
    if source.nbytes <= _PIECE_BYTES:
        stream.fetch(source, into=values)
        return
    step = min(_STAGING_BYTES // values.itemsize, source.size)
    pinned = stream.device.pinned(step * values.itemsize).view(values.dtype)
    for start in range(0, source.size, step):
        part = values[start : start + step]
        stream.fetch(source.part(start, start + len(part)), into=pinned[: len(part)])
        _in_pieces(part, partial(_copy, part, pinned[: len(part)]))


def _copy(target: Array, source: Array, piece: slice) -> None:
    np.copyto(target[piece], source[piece])


def _in_pieces(array: Array, work: Callable[[slice], None]) -> None:
    def run(pieces: Iterator[slice]) -> None:
        for piece in pieces:
            work(piece)

    step = ceil_div(_PIECE_BYTES, array[0].nbytes)
    pieces = (slice(top, top + step) for top in range(0, len(array), step))
    share_out(pieces, run, current_config().thread_count)
