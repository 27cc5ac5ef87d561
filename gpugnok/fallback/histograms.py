"""Twins for a level's histograms: move the rows, list them by node, and add each list up."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from gpugnok.arrays import Array, DType
from gpugnok.fallback.jit import compiled, inner
from gpugnok.fallback.shares import cut, each
from gpugnok.fallback.simd import advance, pointer_at, pointer_to, prefetch, typed_intrinsic
from gpugnok.fallback.twins import Chunk, Twin, Whole, twin
from gpugnok.ops.binning import BINS, WORD_BINS
from gpugnok.ops.gradients import COUNT_BITS
from gpugnok.ops.histograms import COUNT, VALUES, WEIGHT, Histograms, Siblings

Pointer = Any

# Rows are gathered a run at a time, for a panel of columns. Then one word of bins after another is
# added up, so that its cells stay in the first cache.
_RUN_ROWS, _PANEL_WORDS = 4096, 4
_AHEAD = 24
# A count shares its word with a weight for this many rows.
_PACKED_ROWS = 1 << COUNT_BITS - 1
_COUNT_MASK = (1 << COUNT_BITS) - 1
# The pieces' scraps lie a cache line apart.
_SCRAP_STEP = 16


@twin.register
def _(op: Histograms, width: int, dtype: DType) -> Twin:
    def run(chunk: Chunk) -> int:
        bins, pairs, nodes = (chunk.fields[field] for field in op.reads)
        order, ends = _list_rows(op, bins, nodes)
        words, totals = bins.view(np.int64), chunk.totals.view(np.int64)
        if op.full:
            _build_full(op, words, pairs, order, ends, totals)
        if sparse := len(op.rows) - op.full:

            def copy(_: int, first: int, stop: int) -> None:
                slots = op.full + first, op.full + stop
                _copy(words, pairs, order, ends, *slots, op.starts, op.rows, chunk.rank, totals)

            each(cut(sparse, (ends[-1] - ends[op.full]) * (8 + width / 8)), copy)
        return 1

    return Whole(run)


def _list_rows(op: Histograms, bins: Array, nodes: Array) -> tuple[Array, Array]:
    """Row numbers grouped by histogram, and where each group ends, after a zero."""
    pieces = cut(len(nodes), 2 * len(nodes))
    counts = np.zeros((len(pieces) - 1, len(op.rows) + _SCRAP_STEP), np.int64)
    lookup = _lookup(op.slots, len(op.rows))
    plan = op.moves.first, op.moves.table, op.first, lookup
    each(pieces, lambda piece, *part: _move(bins, nodes, *part, *plan, counts[piece]))

    ends = _to_cursors(counts, len(op.rows))
    kind = np.uint32 if len(nodes) < 2**32 else np.int64
    order = np.empty(ends[-1] + len(counts) * _SCRAP_STEP + _AHEAD, kind)
    order[ends[-1] :] = 0
    if ends[-1]:
        each(pieces, lambda p, *part: _scatter(nodes, *part, op.first, lookup, counts[p], order))
    return order, ends


@compiled
def _lookup(slots: Array, scrap: int) -> Array:
    """The histogram for each tag from that of the first node on; the last serves all others."""
    lookup = np.full(2 * len(slots) + 1, scrap, np.int32)
    for node in range(len(slots)):
        if slots[node] >= 0:
            lookup[2 * node] = slots[node]
    return lookup


@compiled
def _move(
    bins: Array, nodes: Array, start: int, stop: int, first_moved: int, moves: Array, first: int,
    lookup: Array, counts: Array,
) -> None:  # fmt: skip
    rows, tags, table = pointer_to(bins), pointer_to(nodes), pointer_to(moves)
    slots, tally, pitch, last = (
        pointer_to(lookup),
        pointer_to(counts),
        bins.shape[1],
        len(lookup) - 1,
    )
    for i in range(start, stop):
        tag = np.int64(tags[i])
        if np.uint64((tag >> 1) - first_moved) < np.uint64(len(moves)):
            move = advance(table, ((tag >> 1) - first_moved) * 10)
            prefetch(rows, (i + 2 * _AHEAD) * pitch + move[0])
            found = rows[i * pitch + move[0]]
            tag = 2 * (move[1] + (move[2 + (found >> 5)] >> (found & 31) & 1)) + (tag & 1)
            tags[i] = tag
        tally[slots[min(np.uint64(tag - 2 * first), np.uint64(last))]] += 1


@compiled
def _to_cursors(counts: Array, scrap: int) -> Array:
    ends, at = np.zeros(scrap + 1, np.int64), 0
    for slot in range(scrap):
        for piece in range(len(counts)):
            counts[piece, slot], at = at, at + counts[piece, slot]
        ends[slot + 1] = at
    for piece in range(len(counts)):
        counts[piece, scrap] = at + piece * _SCRAP_STEP
    return ends


@compiled
def _scatter(
    nodes: Array, start: int, stop: int, first: int, lookup: Array, cursors: Array, order: Array
) -> None:
    """Rows that no histogram wants overwrite a scrap, which spares a branch."""
    tags, slots, at, out = (
        pointer_to(nodes),
        pointer_to(lookup),
        pointer_to(cursors),
        pointer_to(order),
    )
    last, scrap = len(lookup) - 1, lookup[-1]
    for i in range(start, stop):
        slot = slots[min(np.uint64(tags[i] - 2 * first), np.uint64(last))]
        place = at[slot]
        out[place] = i
        at[slot] = place + (slot != scrap)


@compiled
def _copy(
    words: Array, pairs: Array, order: Array, ends: Array, first: int, stop: int, starts: Array,
    room: Array, rank: int, totals: Array,
) -> None:  # fmt: skip
    size, source, paired = words.shape[1], pointer_to(words), pointer_to(pairs)
    for slot in range(first, stop):
        out = advance(pointer_to(totals), starts[slot] + rank * room[slot] * (2 + size))
        for at in range(ends[slot], ends[slot + 1]):
            row, coming = np.int64(order[at]), np.int64(order[at + _AHEAD])
            prefetch(source, coming * size)
            prefetch(paired, 2 * coming)
            out[0], out[1] = paired[2 * row], paired[2 * row + 1]
            for word in range(size):
                out[2 + word] = source[row * size + word]
            out = advance(out, 2 + size)


def _build_full(
    op: Histograms, words: Array, pairs: Array, order: Array, ends: Array, totals: Array
) -> None:
    """Threads share the list evenly. One that begins inside a node builds that part aside."""
    layout, listed = op.layout, int(ends[op.full])
    pieces = cut(listed, listed * (5 + layout.width / 2))
    histograms = totals[: op.full * layout.full_cells].reshape(op.full, -1)
    shape, asides = (layout.width, layout.bins, layout.classes), []

    def build(_: int, start: int, stop: int) -> None:
        slot = int(ends.searchsorted(start, "right")) - 1 if start else 0
        aside = np.zeros(layout.full_cells * (start > ends[slot]), np.int64)
        _accumulate(words, pairs, order, ends, slot, start, stop, *shape, aside, histograms)
        if aside.size:
            asides.append((slot, aside))

    each(pieces, build)
    for slot, aside in asides:
        histograms[slot] += aside


@compiled
def _accumulate(
    words: Array, pairs: Array, order: Array, ends: Array, slot: int, start: int, stop: int,
    width: int, bins: int, classes: int, aside: Array, histograms: Array,
) -> None:  # fmt: skip
    size, channels = words.shape[1], VALUES + max(classes, 1)
    # A scratch cell is a pair, or a packed weight for each class.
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
            for top in range(start, end, _RUN_ROWS):
                rows = min(_RUN_ROWS, end - top)
                source, listed = advance(pointer_to(words), panel), advance(pointer_to(order), top)
                _gather(source, size, count, pointer_to(pairs), listed, rows, run_words, run_pairs)
                for word in range(count):
                    found = pointer_at(gathered.ctypes.data + 8 * (2 + word) * _RUN_ROWS, like)
                    own = advance(cells, word * WORD_BINS * stride * cell)
                    columns = min(width - (panel + word) * WORD_BINS, WORD_BINS)
                    if classes:
                        _add_classes(found, run_pairs, rows, columns, bins, classes, own)
                    else:
                        _add_pairs(found, run_pairs, rows, columns, own)
            for j in range(min(width - panel * WORD_BINS, count * WORD_BINS)):
                column = advance(out, (panel * WORD_BINS + j) * bins * channels)
                _unpack(advance(cells, j * stride * cell), bins, classes, column)
        start = end
        if end == ends[slot + 1]:
            slot, aside = slot + 1, aside[:0]
    gathered[0] = scratch[0]  # keeps both alive until here


@inner
def _gather(
    source: Pointer, size: int, count: int, pairs: Pointer, listed: Pointer, rows: int,
    run_words: Pointer, run_pairs: Pointer,
) -> None:  # fmt: skip
    for i in range(rows):
        row, coming = np.int64(listed[i]), np.int64(listed[i + _AHEAD])
        prefetch(source, coming * size)
        prefetch(source, coming * size + count - 1)
        prefetch(pairs, 2 * coming)
        run_pairs[2 * i], run_pairs[2 * i + 1] = pairs[2 * row], pairs[2 * row + 1]
        for word in range(_PANEL_WORDS):
            if word < count:
                run_words[word * _RUN_ROWS + i] = source[row * size + word]


@typed_intrinsic
def _add_to_columns(_: Any, cells: Any, found: Any, pair: Any, columns: Any) -> Any:
    """Add a pair, as one vector, to its bin in each of the first `columns` columns."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        first, bins, source, wanted = values
        index, vector = ir.IntType(64), ir.VectorType(ir.IntType(64), 2)
        addend = builder.load(builder.bitcast(source, vector.as_pointer()), align=8, typ=vector)
        table = builder.bitcast(first, vector.as_pointer())
        for j in range(WORD_BINS):
            with builder.if_then(builder.icmp_signed("<", index(j), wanted)):
                at = builder.zext(builder.load(builder.gep(bins, [index(j)])), index)
                cell = builder.gep(table, [builder.add(at, index(j * BINS))])
                builder.store(builder.add(builder.load(cell, align=8), addend), cell, align=8)

    return types.void(cells, found, pair, types.int64), emit


@inner
def _add_pairs(found: Pointer, pairs: Pointer, rows: int, columns: int, cells: Pointer) -> None:
    if columns == WORD_BINS:
        for i in range(rows):
            _add_to_columns(cells, advance(found, WORD_BINS * i), advance(pairs, 2 * i), WORD_BINS)
    else:
        for i in range(rows):
            _add_to_columns(cells, advance(found, WORD_BINS * i), advance(pairs, 2 * i), columns)


@inner
def _add_classes(
    found: Pointer, pairs: Pointer, rows: int, columns: int, bins: int, classes: int, cells: Pointer
) -> None:
    for i in range(rows):
        own, weight = advance(cells, pairs[2 * i]), pairs[2 * i + 1]
        for j in range(WORD_BINS):
            if j < columns:
                own[(j * bins + found[WORD_BINS * i + j]) * classes] += weight


@inner
def _unpack(cells: Pointer, bins: int, classes: int, out: Pointer) -> None:
    """Add one column's scratch cells to its histogram, and clear them."""
    if not classes:
        for b in range(bins):
            out[3 * b + COUNT] += cells[2 * b + 1] & _COUNT_MASK
            out[3 * b + WEIGHT] += cells[2 * b + 1] >> COUNT_BITS
            out[3 * b + VALUES] += cells[2 * b]
            cells[2 * b] = cells[2 * b + 1] = 0
        return
    for b in range(bins):
        own, packed = advance(out, b * (VALUES + classes)), 0
        for c in range(classes):
            packed += cells[b * classes + c]
            own[VALUES + c] += cells[b * classes + c] >> COUNT_BITS
            cells[b * classes + c] = 0
        own[COUNT] += packed & _COUNT_MASK
        own[WEIGHT] += packed >> COUNT_BITS


@twin.register
def _(op: Siblings, width: int, dtype: DType) -> Twin:
    def run(chunk: Chunk) -> int:
        out = chunk.totals.reshape(len(op.parents), -1)

        def subtract(_: int, first: int, stop: int) -> None:
            _subtract(*chunk.given, op.parents, op.others, first, stop, out)

        each(cut(len(out), out.size), subtract)
        return 0

    return Whole(run)


@compiled
def _subtract(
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
