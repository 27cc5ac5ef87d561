"""Sparse rows on a device, expanded some blocks at a time for an op with no sparse launcher."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from gpugnok.arrays import BLOCK_ROWS, Array
from gpugnok.engine.progress import stop_if_cancelled
from gpugnok.kernels.common.sparse import expand
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.launching import DeviceRows
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.base import Op, RowBuffer


def expanded_pieces(
    op: Op, stream: Stream, rows: DeviceRows, row_buffers: Mapping[RowBuffer, Buffer], nbytes: int
) -> Iterator[tuple[DeviceRows, Mapping[RowBuffer, Buffer]]]:
    """Dense pieces of about `nbytes`, or of one block. Launch on each before taking the next."""
    assert rows.sparse is not None
    step = max(nbytes // (BLOCK_ROWS * rows.width * rows.dtype.itemsize), 1) * BLOCK_ROWS
    for start in range(0, rows.count, step):
        stop = min(start + step, rows.count)
        if not op.touches(rows.first_row + start, rows.first_row + stop):
            continue
        if start:
            stop_if_cancelled()
            stream.wait()  # so that earlier pieces' memory serves again
        values = stream.zeros((stop - start) * rows.width, rows.dtype)
        expand(stream, rows.sparse.part(start, stop), rows.width, values)
        weights, targets = (b and _part(b, rows, start, stop) for b in (rows.weights, rows.targets))
        piece = DeviceRows(
            values,
            weights,
            rows.first_row + start,
            stop - start,
            rows.width,
            rows.table_rows,
            targets,
        )
        yield piece, {b: _part(row_buffers[b], rows, start, stop) for b in (*op.reads, *op.writes)}


def expanded_blocks(stream: Stream, rows: DeviceRows, blocks: Array) -> DeviceRows:
    """The blocks with these global numbers, end to end, as `DevicePass.page` gives them."""
    assert rows.sparse is not None
    stream.wait()  # so that earlier windows' memory serves again
    count = len(blocks) * BLOCK_ROWS
    weights, targets = (
        b and stream.scratch(b.size // rows.count * count, b.dtype)
        for b in (rows.weights, rows.targets)
    )
    values = stream.zeros(count * rows.width, rows.dtype)
    window = replace(
        rows, values=values, weights=weights, targets=targets, first_row=0, count=count, sparse=None
    )
    for place, block in enumerate(blocks.tolist()):
        start, top = block * BLOCK_ROWS - rows.first_row, place * BLOCK_ROWS
        stop = min(start + BLOCK_ROWS, rows.count)
        there = window, top, top + stop - start
        expand(stream, rows.sparse.part(start, stop), rows.width, _part(values, *there))
        for target, source in ((weights, rows.weights), (targets, rows.targets)):
            if target and source:
                stream.copy(_part(target, *there), _part(source, rows, start, stop))
    return window


def _part(buffer: Buffer, rows: DeviceRows, start: int, stop: int) -> Buffer:
    size = buffer.size // rows.count
    return buffer.part(start * size, stop * size)
