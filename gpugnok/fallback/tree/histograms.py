"""CPU kernels for a level's histograms: add up each node's list of rows."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from gpugnok.arrays import Array, DType
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, Whole, cpu_kernel
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.shares import cut, each
from gpugnok.fallback.runtime.simd import advance, pointer_at, pointer_to, prefetch, typed_intrinsic
from gpugnok.fallback.tree.row_lists import AHEAD, list_rows
from gpugnok.ops.tree.binning import BINS, WORD_BINS
from gpugnok.ops.tree.gradients import COUNT_BITS
from gpugnok.ops.tree.histograms import COUNT, GRADIENTS, HESSIAN, Histograms, Siblings

Pointer = Any

# Rows are gathered a run at a time, for a panel of columns. Then one word of bins after another is
# added up, so that its cells stay in the first cache.
_RUN_ROWS, _PANEL_WORDS = 2048, 4
# While a run is added up, the next is fetched: some of it after each of these steps.
_STEP_ROWS = 16
# A count shares its word with a hessian for this many rows.
_PACKED_ROWS = 1 << COUNT_BITS - 1
_COUNT_MASK = (1 << COUNT_BITS) - 1


@cpu_kernel.register
def _(op: Histograms, width: int, dtype: DType) -> CpuKernel:
    def run(chunk: Chunk) -> int:
        bins, pairs, nodes = (chunk.row_buffers[row_buffer] for row_buffer in op.reads)
        order, ends = list_rows(op, bins, nodes)
        words, accumulators = bins.view(np.int64), chunk.accumulators.view(np.int64)
        if op.full:
            _build_full(op, words, pairs, order, ends, accumulators)
        if sparse := len(op.rows) - op.full:
            made = accumulators[op.starts[-1] + chunk.rank * sparse - op.full :]

            def copy(_: int, first: int, stop: int) -> None:
                slots = op.full + first, op.full + stop
                copy_entries(
                    words,
                    pairs,
                    order,
                    ends,
                    *slots,
                    op.starts,
                    op.rows,
                    chunk.rank,
                    made,
                    accumulators,
                )

            each(cut(sparse, (ends[-1] - ends[op.full]) * (8 + width / 8)), copy)
        return 1

    return Whole(run)


@compiled
def copy_entries(
    words: Array, pairs: Array, order: Array, ends: Array, first: int, stop: int, starts: Array,
    room: Array, rank: int, made: Array, accumulators: Array,
) -> None:  # fmt: skip
    size, source, paired = words.shape[1], pointer_to(words), pointer_to(pairs)
    for slot in range(first, stop):
        out = advance(pointer_to(accumulators), starts[slot] + rank * room[slot] * (2 + size))
        out = advance(out, made[slot] * (2 + size))  # by this rank's earlier rows
        made[slot] += ends[slot + 1] - ends[slot]
        for at in range(ends[slot], ends[slot + 1]):
            row, coming = np.int64(order[at]), np.int64(order[at + AHEAD])
            prefetch(source, coming * size)
            prefetch(paired, 2 * coming)
            out[0], out[1] = paired[2 * row], paired[2 * row + 1]
            for word in range(size):
                out[2 + word] = source[row * size + word]
            out = advance(out, 2 + size)


def _build_full(
    op: Histograms, words: Array, pairs: Array, order: Array, ends: Array, accumulators: Array
) -> None:
    """Threads share the list evenly. One that begins inside a node builds that part aside."""
    layout, listed = op.layout, int(ends[op.full])
    pieces = cut(listed, listed * (5 + layout.width / 2))
    histograms = accumulators[: op.full * layout.full_cells].reshape(op.full, -1)
    shape, asides = (layout.width, layout.bins, layout.classes), []

    def build(_: int, start: int, stop: int) -> None:
        slot = int(ends.searchsorted(start, "right")) - 1 if start else 0
        aside = np.zeros(layout.full_cells * (start > ends[slot]), np.int64)
        accumulate(words, pairs, order, ends, slot, start, stop, *shape, aside, histograms)
        if aside.size:
            asides.append((slot, aside))

    each(pieces, build)
    for slot, aside in asides:
        histograms[slot] += aside


@compiled
def accumulate(
    words: Array, pairs: Array, order: Array, ends: Array, slot: int, start: int, stop: int,
    width: int, bins: int, classes: int, aside: Array, histograms: Array,
) -> None:  # fmt: skip
    size, channels = words.shape[1], GRADIENTS + max(classes, 1)
    # A scratch cell is a pair, or a packed hessian for each class.
    cell, stride = (classes, bins) if classes else (2, BINS)
    panel_words = min(size, _PANEL_WORDS)
    scratch = np.zeros(panel_words * WORD_BINS * stride * cell, np.int64)
    gathered = np.empty((2 + panel_words) * _RUN_ROWS, np.int64)
    cells, run_pairs = pointer_to(scratch), pointer_to(gathered)
    run_words, like = advance(run_pairs, 2 * _RUN_ROWS), np.empty(0, np.uint8)

    while start < stop:
        end = min(ends[slot + 1], stop, start + _PACKED_ROWS)
        out = pointer_to(aside) if aside.size else pointer_to(histograms[slot])
        for panel in range(0, size, _PANEL_WORDS):
            count = min(_PANEL_WORDS, size - panel)
            share = -(-_STEP_ROWS // count)
            for top in range(start, end, _RUN_ROWS):
                rows = min(_RUN_ROWS, end - top)
                source, listed = advance(pointer_to(words), panel), advance(pointer_to(order), top)
                _gather(source, size, count, pointer_to(pairs), listed, rows, run_words, run_pairs)
                fetched, last = top + rows, min(top + rows + _RUN_ROWS, stop)
                for word in range(count):
                    found = pointer_at(gathered.ctypes.data + 8 * (2 + word) * _RUN_ROWS, like)
                    own = advance(cells, word * WORD_BINS * stride * cell)
                    columns = min(width - (panel + word) * WORD_BINS, WORD_BINS)
                    for i in range(0, rows, _STEP_ROWS):
                        until = min(fetched + share, last)
                        for at in range(fetched, until):
                            _fetch(source, size, count, pointer_to(pairs), pointer_to(order)[at])
                        fetched, step = until, min(_STEP_ROWS, rows - i)
                        own_bins, paired = advance(found, WORD_BINS * i), advance(run_pairs, 2 * i)
                        if classes:
                            _add_classes(own_bins, paired, step, columns, bins, classes, own)
                        else:
                            _add_pairs(own_bins, paired, step, columns, own)
            for j in range(min(width - panel * WORD_BINS, count * WORD_BINS)):
                column = advance(out, (panel * WORD_BINS + j) * bins * channels)
                _unpack(advance(cells, j * stride * cell), bins, classes, column)
        start = end
        if end == ends[slot + 1]:
            slot, aside = slot + 1, aside[:0]
    gathered[0] = scratch[0]  # keeps both alive until here


@typed_intrinsic
def _prefetch_far(_: Any, pointer: Any, at: Any) -> Any:
    """Into the second cache, which leaves the first to the cells."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        word, address = ir.IntType(32), builder.gep(values[0], [values[1]])
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(address, kind.args[0]), word(0), word(2), word(1)])

    return types.void(pointer, types.int64), emit


@inner
def _fetch(source: Pointer, size: int, count: int, pairs: Pointer, row: int) -> None:
    _prefetch_far(source, np.int64(row) * size)
    _prefetch_far(source, np.int64(row) * size + count - 1)
    _prefetch_far(pairs, 2 * np.int64(row))


@inner
def _gather(
    source: Pointer, size: int, count: int, pairs: Pointer, listed: Pointer, rows: int,
    run_words: Pointer, run_pairs: Pointer,
) -> None:  # fmt: skip
    for i in range(rows):
        row = np.int64(listed[i])
        prefetch(source, np.int64(listed[i + AHEAD]) * size)
        prefetch(pairs, 2 * np.int64(listed[i + AHEAD]))
        run_pairs[2 * i], run_pairs[2 * i + 1] = pairs[2 * row], pairs[2 * row + 1]
        for word in range(_PANEL_WORDS):
            if word < count:
                run_words[word * _RUN_ROWS + i] = source[row * size + word]


@typed_intrinsic
def _add_to_columns(_: Any, cells: Any, found: Any, pair: Any, columns: Any) -> Any:
    """Add a pair, as one vector, to its bin in each of the first `columns` columns, or in all."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        first, bins, source, wanted = values
        index, vector = ir.IntType(64), ir.VectorType(ir.IntType(64), 2)
        addend = builder.load(builder.bitcast(source, vector.as_pointer()), align=8, typ=vector)
        table = builder.bitcast(first, vector.as_pointer())

        def cell(j: int) -> Any:
            at = builder.zext(builder.load(builder.gep(bins, [index(j)])), index)
            return builder.gep(table, [builder.add(at, index(j * BINS))])

        if isinstance(columns, types.NoneType):  # all loads first, so none waits on a store
            every = [cell(j) for j in range(WORD_BINS)]
            sums = [builder.add(builder.load(own, align=8), addend) for own in every]
            for own, total in zip(every, sums, strict=True):
                builder.store(total, own, align=8)
            return
        for j in range(WORD_BINS):
            with builder.if_then(builder.icmp_signed("<", index(j), wanted)):
                own = cell(j)
                builder.store(builder.add(builder.load(own, align=8), addend), own, align=8)

    return types.void(cells, found, pair, columns), emit


@inner
def _add_pairs(found: Pointer, pairs: Pointer, rows: int, columns: int, cells: Pointer) -> None:
    if columns == WORD_BINS:
        for i in range(rows):
            _add_to_columns(cells, advance(found, WORD_BINS * i), advance(pairs, 2 * i), None)
    else:
        for i in range(rows):
            _add_to_columns(cells, advance(found, WORD_BINS * i), advance(pairs, 2 * i), columns)


@inner
def _add_classes(
    found: Pointer, pairs: Pointer, rows: int, columns: int, bins: int, classes: int, cells: Pointer
) -> None:
    for i in range(rows):
        own, hessian = advance(cells, pairs[2 * i]), pairs[2 * i + 1]
        for j in range(WORD_BINS):
            if j < columns:
                own[(j * bins + found[WORD_BINS * i + j]) * classes] += hessian


@inner
def _unpack(cells: Pointer, bins: int, classes: int, out: Pointer) -> None:
    """Add one column's scratch cells to its histogram, and clear them."""
    if not classes:
        for b in range(bins):
            out[3 * b + COUNT] += cells[2 * b + 1] & _COUNT_MASK
            out[3 * b + HESSIAN] += cells[2 * b + 1] >> COUNT_BITS
            out[3 * b + GRADIENTS] += cells[2 * b]
            cells[2 * b] = cells[2 * b + 1] = 0
        return
    for b in range(bins):
        own, packed = advance(out, b * (GRADIENTS + classes)), 0
        for c in range(classes):
            packed += cells[b * classes + c]
            own[GRADIENTS + c] += cells[b * classes + c] >> COUNT_BITS
            cells[b * classes + c] = 0
        own[COUNT] += packed & _COUNT_MASK
        own[HESSIAN] += packed >> COUNT_BITS


@cpu_kernel.register
def _(op: Siblings, width: int, dtype: DType) -> CpuKernel:
    def run(chunk: Chunk) -> int:
        out = chunk.accumulators.view(np.int64).reshape(len(op.parents), -1)
        given = [accumulators.view(np.int64) for accumulators in chunk.given]

        def work(_: int, first: int, stop: int) -> None:
            subtract(*given, op.parents, op.others, first, stop, out)

        each(cut(len(out), out.size), work)
        return 0

    return Whole(run)


@compiled
def subtract(
    built: Array, above: Array, derived_above: Array, parents: Array, others: Array, first: int,
    stop: int, out: Array,
) -> None:  # fmt: skip
    for k in range(first, stop):
        start, other, own = parents[k], pointer_to(built[others[k] :]), pointer_to(out[k])
        parent = pointer_to(
            above[start:] if start < len(above) else derived_above[start - len(above) :]
        )
        for i in range(out.shape[1]):
            own[i] = parent[i] - other[i]
