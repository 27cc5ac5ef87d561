"""Moving rows down a level of a tree, and listing them by the histogram that wants them."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from gpugnok.arrays import Array
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.shares import cut, each
from gpugnok.fallback.runtime.simd import advance, pointer_to, prefetch, typed_intrinsic
from gpugnok.ops.tree.histograms import NO_MOVES, Histograms

#: A list ends with this many zeros, so that its readers may look ahead.
AHEAD = 24

_TILE_ROWS = 1024
_MOVE_WORDS = NO_MOVES.table.shape[1]
# The pieces' counters lie a cache line apart.
_GAP = 8


def list_rows(op: Histograms, bins: Array, nodes: Array) -> tuple[Array, Array]:
    """Row numbers grouped by histogram, and where each group ends, after a zero."""
    pieces = cut(len(nodes), 2 * len(nodes))
    counts = np.zeros((len(pieces) - 1, len(op.rows) + _GAP), np.int64)
    picked = np.empty(len(nodes), np.uint32 if len(nodes) < 2**32 else np.int64)
    steps, slots = _tables(op.moves.first, op.moves.table, op.slots)

    def pick(piece: int, start: int, stop: int) -> None:
        moves = op.moves.first, steps
        _pick(bins, nodes, start, stop, *moves, op.first, slots, picked, counts[piece])

    def scatter(piece: int, start: int, _: int) -> None:
        own = picked[start : start + sizes[piece]]
        _scatter(nodes, own, op.first, slots, counts[piece], order)

    each(pieces, pick)
    sizes, ends = _to_cursors(counts, len(op.rows))
    order = np.empty(ends[-1] + AHEAD, picked.dtype)
    order[ends[-1] :] = 0
    each(pieces, scatter)
    return order, ends


@compiled
def _tables(first: int, moves: Array, slots: Array) -> tuple[Array, Array]:
    """The moves, with what each adds to a tag in place of its child, and each tag's histogram.

    Both begin with an entry for rows that they do not concern.
    """
    steps = np.zeros((len(moves) + 1, _MOVE_WORDS), np.uint32)
    for k in range(len(moves)):
        for word in range(_MOVE_WORDS):
            steps[k + 1, word] = moves[k, word]
        steps[k + 1, 1] = 2 * (moves[k, 1] - first - k)
    by_tag = np.full(2 * len(slots) + 1, -1, np.int32)
    for node in range(len(slots)):
        by_tag[2 * node + 1] = slots[node]
    return steps, by_tag


@typed_intrinsic
def _opaque(_: Any, value: Any) -> Any:
    """The value, of which LLVM then knows nothing."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        same = ir.InlineAsm(ir.FunctionType(values[0].type, [values[0].type]), "", "=r,0")
        return builder.call(same, values)

    return types.int64(types.int64), emit


@inner
def _entry(number: int, count: int) -> int:
    """One more than a number from 0 below `count`, else 0. A select would become a branch, and
    no processor could predict it."""
    return (number + 1) & _opaque(-np.int64(np.uint64(number) < np.uint64(count)))


@compiled
def _pick(
    bins: Array, nodes: Array, start: int, stop: int, first_moved: int, steps: Array, first: int,
    slots: Array, picked: Array, counts: Array,
) -> None:  # fmt: skip
    """Move the rows, and put those that are wanted at the start of their own part of `picked`."""
    rows, tags, table = pointer_to(bins), pointer_to(nodes), pointer_to(steps)
    lookup, out, tally = pointer_to(slots), pointer_to(picked), pointer_to(counts)
    pitch, moved, known, at = bins.shape[1], len(steps) - 1, len(slots) - 1, start
    for top in range(start, stop, _TILE_ROWS):
        end, before = min(top + _TILE_ROWS, stop), at
        for i in range(top, end if moved else top):
            tag = np.int64(tags[i])
            step = advance(table, _entry((tag >> 1) - first_moved, moved) * _MOVE_WORDS)
            prefetch(rows, (i + 4 * AHEAD) * pitch + step[0])
            found = np.int64(rows[i * pitch + step[0]])
            tags[i] = tag + step[1] + 2 * (step[2 + (found >> 5)] >> (found & 31) & 1)
        for i in range(top, end):
            out[at] = i
            at += lookup[_entry(tags[i] - 2 * first, known)] >= 0
        if known == 2:
            tally[0] += at - before
            continue
        for k in range(before, at):
            tally[lookup[tags[out[k]] - 2 * first + 1]] += 1


@compiled
def _to_cursors(counts: Array, slots: int) -> tuple[Array, Array]:
    sizes, ends, at = np.zeros(len(counts), np.int64), np.zeros(slots + 1, np.int64), 0
    for slot in range(slots):
        for piece in range(len(counts)):
            sizes[piece] += counts[piece, slot]
            counts[piece, slot], at = at, at + counts[piece, slot]
        ends[slot + 1] = at
    return sizes, ends


@compiled
def _scatter(
    nodes: Array, picked: Array, first: int, slots: Array, cursors: Array, order: Array
) -> None:
    tags, lookup = pointer_to(nodes), advance(pointer_to(slots), 1 - 2 * first)
    rows, at, out = pointer_to(picked), pointer_to(cursors), pointer_to(order)
    if len(cursors) == 1 + _GAP:
        out = advance(out, at[0])
        for k in range(len(picked)):
            out[k] = rows[k]
        return
    for k in range(len(picked)):
        row = rows[k]
        slot = lookup[tags[row]]
        place = at[slot]
        out[place], at[slot] = row, place + 1
