"""Packing columns of any type and stride into rows, as kernels/common/pack_rows.cu does."""

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.fallback.common.accumulators import Pointer
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.jit import compiled, inner

# Rows converted at a time: their lines stay in the first cache until they are transposed.
_LINE = 256
# Rows expanded at a time: they are cleared, and still in the first cache when they are set.
_TILE = 16
# Rows transposed at a time, one panel of columns after another: they stay in the second cache.
_TURNED_ROWS = 1024
_AHEAD_BYTES = 512


def pack_rows(source: DType, layout: Array, first: int, encoding: Array, rows: Array) -> None:
    """Fill some columns of `rows` from source row `first` on. The caller keeps the source alive.

    `layout` has an address, a stride in bytes and a target column for each source column, in the
    order of their targets. `encoding` has a fill for NaN, a shift and a factor for each target.
    """
    lines = np.empty(_LINE * simd.REGISTER_BYTES // rows.itemsize, rows.dtype)
    _pack(np.empty(0, source), layout, first, encoding, lines, rows)


def turn_rows(layout: Array, first: int, rows: Array) -> int:
    """`pack_rows` for all the columns, where they are contiguous, of the rows' type and not
    encoded. It fills the first rows only, perhaps none, and gives their number."""
    side = simd.REGISTER_BYTES // rows.itemsize
    count = len(rows) - len(rows) % (2 * side) if len(layout) >= side else 0
    if count:
        _turn(layout, first, np.empty(2 * side * side, rows.dtype), rows[:count])
    return count


@compiled
def _turn(layout: Array, first: int, room: Array, rows: Array) -> None:
    """A panel's columns are read abreast, so that memory always has many requests in hand."""
    (n, width), lines, plan = rows.shape, simd.pointer_to(room), simd.pointer_to(layout)
    side, zeros = simd.lanes(lines), simd.load_first(lines, 0, 0)
    for top in range(0, n, _TURNED_ROWS):
        for left in range(0, width, side):
            left = min(left, width - side)
            for r in range(top, min(top + _TURNED_ROWS, n), 2 * side):
                for c in range(side):
                    source = simd.advance(simd.pointer_at(plan[3 * (left + c)], rows), first + r)
                    simd.prefetch(source, _AHEAD_BYTES * side // simd.REGISTER_BYTES)
                    simd.store(lines, 2 * c * side, simd.load(source, 0))
                    simd.store(lines, (2 * c + 1) * side, simd.load(source, side))
                for half in range(2):
                    out = simd.advance(simd.pointer_to(rows), (r + half * side) * width + left)
                    simd.transpose(
                        simd.advance(lines, half * side), 2 * side, side, zeros, out, width
                    )


@inner
def _convert(
    like: Array, address: int, stride: int, count: int, rule: Pointer, line: Pointer
) -> None:
    fill, shift, factor = rule[0], rule[1], rule[2]
    if stride == like.itemsize:  # apart, so that it vectorises
        source = simd.pointer_at(address, like)
        for ahead in range(_LINE, 2 * _LINE, simd.CACHE_LINE_BYTES // like.itemsize):
            simd.prefetch(source, ahead)
        if fill != fill and shift == 0 and factor == 1:  # the same values, without the widening
            for r in range(count):
                line[r] = source[r]
            return
        for r in range(count):
            value = np.float64(source[r])
            line[r] = ((fill if value != value else value) - shift) * factor
    else:
        for r in range(count):
            value = np.float64(simd.pointer_at(address + r * stride, like)[0])
            line[r] = ((fill if value != value else value) - shift) * factor


@compiled
def _pack(
    like: Array, layout: Array, first: int, encoding: Array, room: Array, rows: Array
) -> None:
    (n, width), lines, rules = rows.shape, simd.pointer_to(room), simd.pointer_to(encoding)
    side, zeros = simd.lanes(lines), simd.load_first(lines, 0, 0)
    for top in range(0, n, _LINE):
        count, out = min(_LINE, n - top), simd.advance(simd.pointer_to(rows), top * width)
        for left in range(0, len(layout), side):
            # A last, short panel reaches back over columns that are done, to be a whole one.
            left = max(min(left, len(layout) - side), 0)
            panel = min(side, len(layout) - left)
            for c in range(panel):
                stride, rule = layout[left + c, 1], simd.advance(rules, 3 * layout[left + c, 2])
                address = layout[left + c, 0] + (first + top) * stride
                _convert(like, address, stride, count, rule, simd.advance(lines, c * _LINE))

            target, turned = layout[left, 2], 0
            if panel == side and layout[left + side - 1, 2] == target + side - 1:
                turned = count - count % side
            for r in range(0, turned, side):
                square = simd.advance(out, r * width + target)
                simd.transpose(simd.advance(lines, r), _LINE, side, zeros, square, width)
            for c in range(panel):
                column = simd.advance(out, layout[left + c, 2])
                for r in range(turned, count):
                    column[r * width] = lines[c * _LINE + r]


@compiled
def expand_rows(source: Array, plan: Array, lookups: Array, encoding: Array, rows: Array) -> None:
    """Encode float64 rows, some of whose columns hold places in a dictionary.

    `plan` has, for each source column: its first target; where place 0 is in `lookups`, or −1 for
    a column of numbers; how many indicators it has; and the code that the first of them indicates.
    """
    flat = rows.reshape(-1)
    for top in range(0, len(rows), _TILE):
        bottom = min(top + _TILE, len(rows))
        flat[top * rows.shape[1] : bottom * rows.shape[1]] = 0
        for c in range(len(plan)):
            target, start, indicators, first = plan[c, 0], plan[c, 1], plan[c, 2], plan[c, 3]
            fill, shift, factor = encoding[target, 0], encoding[target, 1], encoding[target, 2]
            for r in range(top, bottom):
                value = source[r, c] if start < 0 else lookups[start + np.int64(source[r, c])]
                if indicators == 0:
                    rows[r, target] = ((fill if value != value else value) - shift) * factor
                elif value != value:
                    for j in range(target, target + indicators):
                        rows[r, j] = encoding[j, 0]
                elif value >= first:
                    rows[r, target + np.int64(value) - first] = 1
