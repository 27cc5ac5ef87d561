"""Launchers for a level's histograms."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from gpugnok.arrays import Array, ceil_div
from gpugnok.errors import DeviceFault
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.kernel import MAX_SHARED_BYTES, Kernel, specialise
from gpugnok.kernels.runtime.launching import DevicePass, DeviceRows, launch, upcoming
from gpugnok.kernels.tree.ensemble import ANY_TYPE, ITEM_ROWS, add_kernel, tree_kernel
from gpugnok.kernels.tree.splits import splits_kernel
from gpugnok.ops.tree.binning import BINS, WORD_BINS
from gpugnok.ops.tree.histograms import MOST_FULL, Histograms, Siblings

_LIST_BATCH = 8
# Shared bytes for one word of bins: four limbs in each bin of each column.
_WORD_BYTES = BINS * WORD_BINS * 16


@cache
def list_kernel() -> Kernel:
    shared = 4 * MOST_FULL
    return tree_kernel(
        "list_rows", ANY_TYPE, shared_bytes=shared, resident_blocks=3, MOST_FULL=MOST_FULL
    )


@cache
def pairs_kernel(tile_words: int) -> Kernel:
    shared = tile_words * _WORD_BYTES
    return tree_kernel(
        "pair_histograms", ANY_TYPE, threads=512, shared_bytes=shared, TILE_WORDS=tile_words
    )


@cache
def classes_kernel() -> Kernel:
    return tree_kernel("class_histograms", ANY_TYPE, threads=512, shared_bytes=MAX_SHARED_BYTES)


@cache
def siblings_kernel() -> Kernel:
    return specialise("sibling_histograms", ANY_TYPE, resident_blocks=4)


@launch.register
def _(op: Histograms, on: DevicePass) -> int:
    stream, count, accumulators, kernel = on.stream, on.rows.count, on.accumulators, list_kernel()
    assert accumulators is not None
    if count >= 2**32:
        raise DeviceFault("oom", stream.device.name, "a device lists fewer than 2^32 rows")
    bins, pairs, nodes = (on.row_buffers[row_buffer] for row_buffer in op.reads)

    # The nodes' sizes are known from their parents' splits, so the lists need no counting pass.
    room, sparse = np.minimum(op.rows[: op.full], count), len(op.rows) - op.full
    lists = np.cumsum(room) - room
    own_rooms = op.starts[op.full : -1] + on.rank * op.layout.entry_cells * op.rows[op.full :]
    order = stream.scratch(int(room.sum()), np.uint32) if op.full else None
    lengths = stream.zeros(op.full, np.uint32) if op.full else None
    counters = int(op.starts[-1]) + on.rank * sparse

    def send(values: Array) -> Buffer | None:
        return stream.send(values) if values.size else None

    stream.launch(
        kernel,
        stream.grid(kernel, count, kernel.threads * _LIST_BATCH),
        *(bins, pairs, nodes, count, bins.size // count),
        *(send(op.moves.table), op.moves.first, len(op.moves.table)),
        *(send(op.slots.astype(np.int32)), op.first, len(op.slots)),
        *(send(np.concatenate([lists, own_rooms])), op.full, order, lengths),
        *(accumulators, accumulators.part(counters, counters + sparse) if sparse else None),
    )
    if op.full:
        layout, items = op.layout, _items(room, lists)
        if layout.classes:
            tile = min(MAX_SHARED_BYTES // (8 * layout.bins * layout.classes), layout.width)
            kernel, more, tile = classes_kernel(), [layout.classes, tile], tile or layout.width
        else:
            words = _tile_words(layout.width)
            kernel, more, tile = pairs_kernel(words), [], words * WORD_BINS
        stream.launch(
            kernel,
            stream.grid(kernel, len(items) * ceil_div(layout.width, tile)),
            *(bins, pairs, layout.width, layout.bins, stream.send(items), len(items)),
            *(order, lengths, accumulators, *more),
        )
    return 1


def _tile_words(width: int) -> int:
    return min(ceil_div(width, WORD_BINS), MAX_SHARED_BYTES // _WORD_BYTES)


def _items(room: Array, lists: Array) -> Array:
    """As `load_item` in trees.cuh takes them."""
    counts = np.maximum(-(-room // ITEM_ROWS), 1)
    slots = np.repeat(np.arange(len(room)), counts)
    places = np.arange(len(slots)) - (np.cumsum(counts) - counts)[slots]
    return np.stack([slots, lists[slots], places * ITEM_ROWS], axis=1)


@launch.register
def _(op: Siblings, on: DevicePass) -> int:
    (built, above, derived_above), kernel = on.given, siblings_kernel()
    starts = on.stream.send(np.concatenate([op.parents, op.others]))
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, op.n_accumulators, kernel.threads),
        *(built, above, above.size, derived_above),
        *(starts, len(op.parents), op.layout.full_cells, on.accumulators),
    )
    return 0


@upcoming.register
def _(op: Histograms, rows: DeviceRows) -> Iterator[Kernel]:
    yield classes_kernel() if op.layout.classes else pairs_kernel(_tile_words(op.layout.width))
    yield from (splits_kernel(), siblings_kernel(), add_kernel(op.reads[0].shape[0], rows.dtype))
