"""The steps that give each open node its histogram: by adding up its rows, or by subtraction."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.simd import advance, typed_intrinsic
from gpugnok.fallback.runtime.structs import Words, as_words, clear_words, copy_words
from gpugnok.fallback.runtime.team import PLAN, exchange, relax
from gpugnok.fallback.tree.routing import call, constant, load_vector, store_vector
from gpugnok.fallback.tree.state import (
    AHEAD,
    BUILT,
    COUNT_BITS,
    DERIVED,
    GROUP_PITCH,
    HESSIAN_MASK,
    SMALL,
    OpenNode,
    Panel,
    Tree,
    as_tree,
    node_sums,
    open_node,
    row_order,
    row_range,
)
from gpugnok.ops.tree.growth import COUNT, GRADIENT, HESSIAN, HESSIAN_BITS

#: The most groups that one pass over a run of rows adds to.
MOST_PASS_GROUPS = 16
# A run's bins and pairs stay in the second cache for all the passes of a panel.
_RUN_ROWS = 2048
# The states of a panel of a node's histogram.
_EMPTY, _LOCKED, _FILLED = range(3)
_COUNT_MASK = (1 << COUNT_BITS) - 1
_I32, _I64 = ir.IntType(32), ir.IntType(64)


@typed_intrinsic
def _add_rows(
    _: Any, cells: Any, class_pitch: Any, groups: Any, bins: Any, pitch: Any, pairs: Any,
    rows: Any, count: Any,
) -> Any:  # fmt: skip
    """Add the listed rows' pairs to their cells in this many groups, with a loop for each number.

    A cell is two words, which one instruction adds to: the gradient, and the hessian above the
    count. With a `class_pitch`, the pair's class chooses among several sets of cells.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        cells, class_pitch, groups, bins, pitch, pairs, rows, count = values
        vector, end = ir.VectorType(_I64, 2), builder.append_basic_block()
        switch = builder.switch(groups, end)

        def listed(at: Any) -> tuple[Any, Any]:
            row = builder.zext(builder.load(builder.gep(rows, [at])), _I64)
            return builder.gep(bins, [builder.mul(row, pitch)]), builder.gep(pairs, [row])

        for width in range(1, MOST_PASS_GROUPS + 1):
            switch.add_case(_I64(width), block := builder.append_basic_block())
            builder.position_at_end(block)
            with cgutils.for_range(builder, count) as loop:
                for coming in listed(builder.add(loop.index, _I64(AHEAD))):
                    raw = builder.bitcast(coming, cgutils.voidptr_t)
                    call(builder, "llvm.prefetch.p0", ir.VoidType(), raw, _I32(0), _I32(3), _I32(1))
                own, place = listed(loop.index)
                pair = builder.load(place)
                gradient = builder.ashr(pair, _I64(HESSIAN_BITS))
                hessian = builder.shl(builder.and_(pair, _I64(HESSIAN_MASK)), _I64(COUNT_BITS))
                addend = builder.insert_element(constant(_I64, [0, 0]), gradient, _I32(0))
                addend = builder.insert_element(addend, builder.or_(hessian, _I64(1)), _I32(1))
                first = builder.gep(cells, [builder.mul(gradient, class_pitch)])
                table = builder.bitcast(first, vector.as_pointer())
                # Several loads go before their stores, so that none waits to learn of an alias.
                for start in range(0, width, 4):
                    chosen = []
                    for group in range(start, min(start + 4, width)):
                        found = builder.zext(builder.load(builder.gep(own, [_I64(group)])), _I64)
                        chosen += [
                            builder.gep(table, [builder.add(found, _I64(group * GROUP_PITCH))])
                        ]
                    sums = [builder.add(builder.load(cell, align=16), addend) for cell in chosen]
                    for cell, total in zip(chosen, sums, strict=True):
                        builder.store(total, cell, align=16)
            builder.branch(end)
        builder.position_at_end(end)

    number = types.int64
    return types.void(cells, number, number, bins, number, pairs, rows, number), emit


@compiled
def build_histograms(state: int, task: int, thread: int) -> int:
    """A task adds one slice's rows of one node to one panel, in its thread's scratch cells."""
    tree = as_tree(state)
    if task == PLAN:
        if tree.shared:
            clear_words(tree.exchange, tree.exchange_words)
        for at in range(tree.n_open):
            node = open_node(tree, tree.open, at)
            if node.kind == BUILT:
                tree.cycles += node_sums(tree, node.number)[COUNT] * (4 + tree.n_groups)
                tree.cycles += tree.n_cells * tree.channels
            elif node.kind == SMALL and tree.shared:
                _copy_entries(tree, node)
        return tree.n_slices * tree.n_panels * tree.n_open if tree.cycles else 0

    node, rest = open_node(tree, tree.open, task % tree.n_open), task // tree.n_open
    at, panel_number = rest // tree.n_panels, rest % tree.n_panels
    piece, panel, cells = (
        tree.slices[at],
        tree.panels[panel_number],
        tree.scratch[thread].build_cells,
    )
    start, stop = row_range(node, at)[0], row_range(node, at)[1]
    if node.kind != BUILT or (at and start == stop):
        return 0
    rows = row_order(piece, node.depth)
    for top in range(start, stop, _RUN_ROWS):
        for group in range(panel.first_group, panel.stop_group, panel.pass_groups):
            own = advance(cells, 2 * GROUP_PITCH * (group - panel.first_group))
            groups, bins = (
                min(panel.pass_groups, panel.stop_group - group),
                advance(piece.bins, group),
            )
            run, count = advance(rows, top), min(_RUN_ROWS, stop - top)
            _add_rows(own, tree.class_pitch, groups, bins, tree.row_bytes, piece.drawn, run, count)

    lock, looks = advance(row_range(node, tree.n_slices), panel_number), 0
    before = _LOCKED
    while before == _LOCKED:
        before, looks = exchange(lock, _LOCKED), looks + 1
        if before == _LOCKED:
            relax(looks)
    _unpack(tree, panel, cells, as_words(node.histogram), before == _EMPTY)
    exchange(lock, _FILLED)
    return 0


@inner
def _unpack(tree: Tree, panel: Panel, cells: Words, histogram: Words, fresh: bool) -> None:
    """Add a panel's scratch cells to a histogram, and clear them."""
    n_cells, starts = tree.n_cells, tree.group_cells
    for channel in range(tree.channels if fresh else 0):
        first = starts[panel.first_group]
        clear_words(advance(histogram, channel * n_cells + first), starts[panel.stop_group] - first)
    for channel in range(GRADIENT, tree.channels):
        of_class = advance(cells, (channel - GRADIENT) * tree.class_pitch)
        for group in range(panel.first_group, panel.stop_group):
            own = advance(of_class, 2 * GROUP_PITCH * (group - panel.first_group))
            counts, size = advance(histogram, starts[group]), starts[group + 1] - starts[group]
            hessians, out = advance(counts, HESSIAN * n_cells), advance(counts, channel * n_cells)
            _unpack_group(own, size, counts, hessians, out, tree.n_classes)


@typed_intrinsic
def _unpack_group(
    _: Any, cells: Any, size: Any, counts: Any, hessians: Any, out: Any, classes: Any
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        cells, size, counts, hessians, out, classes = values
        by_class, whole = builder.icmp_signed("!=", classes, _I64(0)), builder.and_(size, _I64(-4))
        for start, stop, lanes in ((_I64(0), whole, 4), (whole, size, 1)):
            with cgutils.for_range_slice(builder, start, stop, _I64(lanes)) as (at, _):
                twice = builder.shl(at, _I64(1))
                both = load_vector(builder, cells, twice, _I64, 2 * lanes)
                store_vector(builder, cells, twice, both.type(None))
                gradient, packed = (
                    builder.shuffle_vector(both, both, constant(_I32, range(side, 2 * lanes, 2)))
                    for side in (0, 1)
                )
                hessian = builder.lshr(packed, constant(_I64, [COUNT_BITS] * lanes))
                count = builder.and_(packed, constant(_I64, [_COUNT_MASK] * lanes))
                own = builder.select(by_class, hessian, gradient)
                for target, addend in ((counts, count), (hessians, hessian), (out, own)):
                    before = load_vector(builder, target, at, _I64, lanes)
                    store_vector(builder, target, at, builder.add(before, addend))

    return types.void(cells, types.int64, counts, hessians, out, types.int64), emit


@inner
def _copy_entries(tree: Tree, node: OpenNode) -> None:
    words = tree.row_bytes // 8
    out = advance(as_words(node.histogram), tree.rank * node.room * (1 + words))
    for at in range(tree.n_slices):
        piece = tree.slices[at]
        rows = row_order(piece, node.depth)
        for k in range(row_range(node, at)[0], row_range(node, at)[1]):
            out[0] = piece.drawn[rows[k]]
            copy_words(advance(out, 1), advance(piece.bins, rows[k] * tree.row_bytes), words)
            out = advance(out, 1 + words)


@compiled
def subtract_histograms(state: int, task: int, thread: int) -> int:
    """A derived node has inherited its parent's histogram, which is changed in place."""
    tree = as_tree(state)
    n_cells = tree.n_cells
    if task == PLAN:
        for at in range(tree.n_open):
            tree.cycles += (
                (open_node(tree, tree.open, at).kind == DERIVED) * n_cells * tree.channels
            )
        return tree.n_parts * tree.n_open if tree.cycles else 0

    at, part = task % tree.n_open, task // tree.n_open
    node = open_node(tree, tree.open, at)
    if node.kind == DERIVED:
        first, stop = n_cells * part // tree.n_parts, n_cells * (part + 1) // tree.n_parts
        larger, smaller = (
            as_words(node.histogram),
            as_words(open_node(tree, tree.open, at ^ 1).histogram),
        )
        for channel in range(tree.channels):
            for cell in range(channel * n_cells + first, channel * n_cells + stop):
                larger[cell] -= smaller[cell]
    return 0
