"""The Gram matrix of a one-hot table, in float64, without the products of its zeros.

A vector comparison finds the few cells of a row's sparse columns that differ from their shift. The
other columns, the targets and the 1 are gathered into a short dense row. Each cell that was found
adds a multiple of that row to its own line of sums, and meets the other cells one by one.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy import uint64

from gpugnok.arrays import BLOCK_ROWS, Array, DType, round_up
from gpugnok.fallback.common.accumulators import Pointer, add_scaled
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.scratch import aligned_zeros, padded
from gpugnok.ops.linear.gram import Gram, triangle

# The dense rows of a panel stay in the first cache while they are multiplied.
_PANEL_ROWS = 64
# One integer has a bit for each of this many columns.
_WORD = 64
# How far ahead the rows are fetched, in values.
_AHEAD = 1024


class OneHotScratch(NamedTuple):
    shift: Array
    shrink: Array
    #: The shift in the rows' type, or NaN where that cannot hold it.
    usual: Array
    #: A bit for each sparse column.
    masks: Array
    #: The places in z of the dense columns; the first `gathered` are the row's own.
    dense: Array
    gathered: int
    #: √w·z of the dense columns, for each row of a panel.
    panel: Array
    #: One row's cells: their columns, and their √w·z.
    places: Array
    cells: Array
    #: A block's sums: of each column of z with the dense ones, and the whole triangle.
    lines: Array
    sums: Array
    factors: Array


def prepare(op: Gram, width: int, dtype: DType) -> OneHotScratch:
    assert op.sparse is not None
    is_sparse = padded(op.sparse[:width], (round_up(width, _WORD),))
    dense = np.append(np.flatnonzero(~is_sparse[:width]), np.arange(width, op.size))
    pitch = round_up(len(dense), simd.REGISTER_BYTES // 8)
    with np.errstate(over="ignore"):
        usual = op.shift[:width].astype(dtype)
    usual[usual != op.shift[:width]] = np.nan
    return OneHotScratch(
        op.shift.copy(),
        op.shrink.copy(),
        padded(usual, is_sparse.shape),
        np.packbits(is_sparse, bitorder="little").view("<u8"),
        dense,
        int(np.count_nonzero(dense < width)),
        aligned_zeros((_PANEL_ROWS, pitch), np.float64),
        np.zeros(width, np.int64),
        np.zeros(width),
        aligned_zeros((op.size, pitch), np.float64),
        np.zeros(triangle(op.size)),
        np.full(op.size, op.scale.factors[0]),
    )


@simd.typed_intrinsic
def _unequal(_: Any, a: Any, b: Any) -> Any:
    """A bit for each lane in which two vectors differ."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_unordered("!=", *values), ir.IntType(a.count))
        return builder.zext(bits, ir.IntType(64))

    return types.uint64(a, a), emit


@simd.typed_intrinsic
def _lowest_bit(_: Any, bits: Any) -> Any:
    return types.int64(types.uint64), lambda c, builder, s, v: builder.cttz(v[0], ir.IntType(1)(1))


@inner
def _cell(i: int, j: int, size: int) -> int:
    """Where row i and column j ≥ i lie in the triangle."""
    return (i * (2 * size - i - 1) >> 1) + j


@inner
def _find_cells(x: Pointer, width: int, root: float, scratch: OneHotScratch) -> int:
    usual, masks = simd.pointer_to(scratch.usual), simd.pointer_to(scratch.masks)
    shift, shrink = simd.pointer_to(scratch.shift), simd.pointer_to(scratch.shrink)
    places, cells, count = simd.pointer_to(scratch.places), simd.pointer_to(scratch.cells), 0
    for word in range(scratch.masks.size):
        first, bits = word * _WORD, uint64(0)
        for j in range(first, min(first + _WORD, width), simd.lanes(x)):
            simd.prefetch(x, j + _AHEAD)
            differing = _unequal(simd.load_first(x, j, width - j), simd.load(usual, j))
            bits |= differing << uint64(j - first)
        bits &= masks[word]
        while bits:
            j = first + _lowest_bit(bits)
            places[count], cells[count] = j, (x[j] - shift[j]) * shrink[j] * root
            count += 1
            bits &= bits - uint64(1)
    return count


@inner
def _add_row(
    x: Pointer, width: int, y: Pointer, root: float, z: Pointer, scratch: OneHotScratch
) -> None:
    """Write the dense row `z`, and add every product that has a sparse cell in it."""
    shift, shrink = simd.pointer_to(scratch.shift), simd.pointer_to(scratch.shrink)
    dense, last, size = simd.pointer_to(scratch.dense), scratch.dense.size - 1, scratch.factors.size
    for i in range(scratch.gathered):
        j = dense[i]
        z[i] = (x[j] - shift[j]) * shrink[j] * root
    for i in range(scratch.gathered, last):
        j = dense[i]
        z[i] = (y[j - width] - shift[j]) * shrink[j] * root
    z[last] = root

    count, pitch = _find_cells(x, width, root, scratch), scratch.panel.shape[1]
    places, cells = simd.pointer_to(scratch.places), simd.pointer_to(scratch.cells)
    for a in range(count):
        sums = simd.advance(simd.pointer_to(scratch.sums), _cell(places[a], 0, size))
        for b in range(a, count):
            sums[places[b]] += cells[a] * cells[b]
        line = simd.advance(simd.pointer_to(scratch.lines), places[a] * pitch)
        for i in range(0, pitch, simd.lanes(z)):
            part = simd.load(z, i)
            simd.store(line, i, simd.fma(simd.splat(cells[a], part), part, simd.load(line, i)))


@inner
def _add_panel(scratch: OneHotScratch, count: int) -> None:
    """The dense columns' own products, four columns by one register at a time."""
    panel, lines = simd.pointer_to(scratch.panel), simd.pointer_to(scratch.lines)
    columns, pitch, lanes = scratch.dense.size, scratch.panel.shape[1], simd.lanes(panel)
    for i in range(0, columns, 4):
        for j in range(i // lanes * lanes, pitch, lanes):
            s0 = s1 = s2 = s3 = simd.splat(0, simd.load(panel, 0))
            for r in range(count):
                left, right = simd.advance(panel, r * pitch + i), simd.load(panel, r * pitch + j)
                s0 = simd.fma(simd.splat(left[0], right), right, s0)
                s1 = simd.fma(simd.splat(left[1], right), right, s1)
                s2 = simd.fma(simd.splat(left[2], right), right, s2)
                s3 = simd.fma(simd.splat(left[3], right), right, s3)
            for k, sums in enumerate((s0, s1, s2, s3)):
                if i + k < columns:
                    at = scratch.dense[i + k] * pitch + j
                    simd.store(lines, at, simd.add(simd.load(lines, at), sums))


@inner
def _move_lines(scratch: OneHotScratch) -> None:
    """Move the lines into the triangle. A dense column's line counts only from its diagonal on."""
    size, pitch, columns = scratch.factors.size, scratch.panel.shape[1], scratch.dense.size
    dense, sums, passed = simd.pointer_to(scratch.dense), simd.pointer_to(scratch.sums), 0
    for i in range(size):
        line, is_dense = simd.advance(simd.pointer_to(scratch.lines), i * pitch), dense[passed] == i
        for k in range(passed if is_dense else 0, columns):
            sums[_cell(min(i, dense[k]), max(i, dense[k]), size)] = line[k]
        for k in range(pitch):
            line[k] = 0
        passed += is_dense


@compiled
def add_gram(
    values: Array, targets: Array, roots: Array, scratch: OneHotScratch, row_limit: float,
    result: Array,
) -> None:  # fmt: skip
    (n, width), size, pitch = values.shape, scratch.factors.size, scratch.panel.shape[1]
    accumulators, factors = simd.pointer_to(result), simd.pointer_to(scratch.factors)
    for start in range(0, n, BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, n)
        for top in range(start, stop, _PANEL_ROWS):
            count = 0
            for row in range(top, min(top + _PANEL_ROWS, stop)):
                root = roots[row] if roots.size else 1.0
                if root > 0:
                    x = simd.advance(simd.pointer_to(values), row * width)
                    y = simd.advance(simd.pointer_to(targets), row * targets.shape[1])
                    z = simd.advance(simd.pointer_to(scratch.panel), count * pitch)
                    _add_row(x, width, y, root, z, scratch)
                    count += 1
            _add_panel(scratch, count)

        _move_lines(scratch)
        for i in range(size):
            at, limit = _cell(i, i, size), (stop - start) * row_limit
            sums = simd.advance(simd.pointer_to(scratch.sums), at)
            add_scaled(accumulators, 1 + at, scratch.sums.size, sums, factors, size - i, limit)
