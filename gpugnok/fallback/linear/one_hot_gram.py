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
# So many of a word's bits are listed with no branch.
_AT_ONCE = 3
# A block's sums become integers in runs of this many.
_RUN = 32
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
    #: Their shifts and their shrinks.
    dense_basis: Array
    #: √w·z of the dense columns, for each row of a panel.
    panel: Array
    #: For each of those rows, its number in the chunk and where its cells end in `places`.
    sources: Array
    ends: Array
    #: The columns of the panel's sparse cells, and the √w·z of one row's.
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
    shift, shrink = op.shift.astype(np.float64), op.shrink.astype(np.float64)
    return OneHotScratch(
        shift,
        shrink,
        padded(usual, is_sparse.shape),
        np.packbits(is_sparse, bitorder="little").view("<u8"),
        dense,
        int(np.count_nonzero(dense < width)),
        padded(np.stack([shift, shrink])[:, dense[:-1]], (2, pitch)),
        aligned_zeros((_PANEL_ROWS, pitch), np.float64),
        np.zeros(_PANEL_ROWS, np.int64),
        np.zeros(_PANEL_ROWS, np.int64),
        np.zeros(_PANEL_ROWS * width + 1, np.int64),
        np.zeros(width),
        aligned_zeros((op.size, pitch), np.float64),
        aligned_zeros((round_up(triangle(op.size), _RUN),), np.float64),
        np.full(_RUN, op.scale.factors[0]),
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
    return types.int64(types.uint64), lambda c, builder, s, v: builder.cttz(v[0], ir.IntType(1)(0))


@inner
def _cell(i: int, j: int, size: int) -> int:
    """Where row i and column j ≥ i lie in the triangle."""
    return (i * (2 * size - i - 1) >> 1) + j


@inner
def _find_cells(x: Pointer, width: int, usual: Pointer, masks: Pointer, places: Pointer) -> int:
    """List the columns of a row's sparse cells, and count them."""
    count, lanes = 0, simd.lanes(x)
    for first in range(0, width, _WORD):
        bits = uint64(0)
        if first + _WORD <= width:
            for j in range(0, _WORD, lanes):
                simd.prefetch(x, first + j + _AHEAD)
                differing = _unequal(simd.load(x, first + j), simd.load(usual, first + j))
                bits |= differing << uint64(j)
        else:
            for j in range(first, width, lanes):
                simd.prefetch(x, j + _AHEAD)
                differing = _unequal(simd.load_first(x, j, width - j), simd.load(usual, j))
                bits |= differing << uint64(j - first)
        bits &= masks[first // _WORD]
        # A loop of varying length is mispredicted, so a few places are written whether they
        # exist or not.
        while True:
            for _ in range(_AT_ONCE):
                places[count] = first + _lowest_bit(bits)
                count += bits != 0
                bits &= bits - uint64(1)
            if not bits:
                break
    return count


@inner
def _read_panel(
    values: Array, targets: Array, roots: Array, top: int, stop: int, scratch: OneHotScratch
) -> int:
    """Write the dense rows and list the sparse cells, of the rows of positive weight."""
    width, pitch, last = values.shape[1], scratch.panel.shape[1], scratch.dense.size - 1
    usual, masks = simd.pointer_to(scratch.usual), simd.pointer_to(scratch.masks)
    dense, ends = simd.pointer_to(scratch.dense), simd.pointer_to(scratch.ends)
    places, sources = simd.pointer_to(scratch.places), simd.pointer_to(scratch.sources)
    count, cells = 0, 0
    for row in range(top, stop):
        root = roots[row] if roots.size else 1.0
        if root > 0:
            x = simd.advance(simd.pointer_to(values), row * width)
            y = simd.advance(simd.pointer_to(targets), row * targets.shape[1])
            z = simd.advance(simd.pointer_to(scratch.panel), count * pitch)
            cells += _find_cells(x, width, usual, masks, simd.advance(places, cells))
            for i in range(scratch.gathered):
                z[i] = x[dense[i]]
            for i in range(scratch.gathered, last):
                z[i] = y[i - scratch.gathered]
            ends[count], sources[count] = cells, row
            count += 1

    # This loop is apart from the first, because a vector is slow to load straight after its
    # elements were stored one by one.
    origin, factors = simd.pointer_to(scratch.dense_basis), scratch.dense_basis.shape[1]
    for r in range(count):
        root = roots[sources[r]] if roots.size else 1.0
        z = simd.advance(simd.pointer_to(scratch.panel), r * pitch)
        for i in range(0, pitch, simd.lanes(z)):
            centred = simd.subtract(simd.load(z, i), simd.load(origin, i))
            scaled = simd.multiply(centred, simd.load(origin, factors + i))
            simd.store(z, i, simd.multiply(scaled, simd.splat(root, scaled)))
        z[last] = root
    return count


@inner
def _add_cells(values: Array, count: int, scratch: OneHotScratch) -> None:
    """Add every product of a panel that has a sparse cell in it."""
    width, size, pitch = values.shape[1], scratch.shift.size + 1, scratch.panel.shape[1]
    shift, shrink = simd.pointer_to(scratch.shift), simd.pointer_to(scratch.shrink)
    places, cells = simd.pointer_to(scratch.places), simd.pointer_to(scratch.cells)
    ends, sources = simd.pointer_to(scratch.ends), simd.pointer_to(scratch.sources)
    sums, first = simd.pointer_to(scratch.sums), 0
    for r in range(count):
        x = simd.advance(simd.pointer_to(values), sources[r] * width)
        z = simd.advance(simd.pointer_to(scratch.panel), r * pitch)
        root = z[scratch.dense.size - 1]
        for a in range(ends[r] - first):
            j = places[first + a]
            cells[a] = cell = (x[j] - shift[j]) * shrink[j] * root
            line = simd.advance(simd.pointer_to(scratch.lines), j * pitch)
            for i in range(0, pitch, simd.lanes(z)):
                part = simd.load(z, i)
                simd.store(line, i, simd.fma(simd.splat(cell, part), part, simd.load(line, i)))
            for b in range(a + 1):
                sums[_cell(places[first + b], j, size)] += cells[b] * cell
        first = ends[r]


@inner
def _plus(sums: tuple[Any, ...], left: Pointer, right: Any) -> tuple[Any, ...]:
    return (
        simd.fma(simd.splat(left[0], right), right, sums[0]),
        simd.fma(simd.splat(left[1], right), right, sums[1]),
        simd.fma(simd.splat(left[2], right), right, sums[2]),
        simd.fma(simd.splat(left[3], right), right, sums[3]),
    )


@inner
def _add_to_line(scratch: OneHotScratch, i: int, j: int, sums: Any) -> None:
    """Add to the products of dense column i, if there is one, from dense column j on."""
    if i < scratch.dense.size:
        lines, at = simd.pointer_to(scratch.lines), scratch.dense[i] * scratch.lines.shape[1] + j
        simd.store(lines, at, simd.add(simd.load(lines, at), sums))


@inner
def _add_panel(scratch: OneHotScratch, count: int) -> None:
    """The dense columns' own products, four columns by one register at a time.

    Even and odd rows have their own sums, so that no multiply-add waits for the one before.
    """
    panel = simd.pointer_to(scratch.panel)
    columns, pitch, lanes = scratch.dense.size, scratch.panel.shape[1], simd.lanes(panel)
    for i in range(count * pitch, (count + count % 2) * pitch):
        panel[i] = 0
    zero = simd.splat(0, simd.load(panel, 0))
    for i in range(0, columns, 4):
        for j in range(i // lanes * lanes, pitch, lanes):
            even = odd = (zero, zero, zero, zero)
            for r in range(0, count, 2):
                z, after = simd.advance(panel, r * pitch), simd.advance(panel, (r + 1) * pitch)
                even = _plus(even, simd.advance(z, i), simd.load(z, j))
                odd = _plus(odd, simd.advance(after, i), simd.load(after, j))
            # Indexing a tuple by a variable could raise, and Numba would then count references.
            _add_to_line(scratch, i, j, simd.add(even[0], odd[0]))
            _add_to_line(scratch, i + 1, j, simd.add(even[1], odd[1]))
            _add_to_line(scratch, i + 2, j, simd.add(even[2], odd[2]))
            _add_to_line(scratch, i + 3, j, simd.add(even[3], odd[3]))


@inner
def _move_lines(scratch: OneHotScratch) -> None:
    """Move the lines into the triangle. A dense column's line counts only from its diagonal on."""
    size, pitch, columns = scratch.shift.size + 1, scratch.panel.shape[1], scratch.dense.size
    dense, sums, passed = simd.pointer_to(scratch.dense), simd.pointer_to(scratch.sums), 0
    for i in range(size):
        line, is_dense = simd.advance(simd.pointer_to(scratch.lines), i * pitch), dense[passed] == i
        for k in range(0 if is_dense else passed):
            sums[_cell(dense[k], i, size)] = line[k]
        for k in range(passed, columns):
            sums[_cell(i, dense[k], size)] = line[k]
        for k in range(0, pitch, simd.lanes(line)):
            simd.store(line, k, simd.splat(0, simd.load(line, k)))
        passed += is_dense


@inner
def _flush(scratch: OneHotScratch, limit: float, accumulators: Pointer) -> None:
    """Two levels of one category never meet, so long runs of the triangle are zero."""
    size, factors = scratch.shift.size + 1, simd.pointer_to(scratch.factors)
    total = size * (size + 1) // 2
    for at in range(0, total, _RUN):
        sums, bits = simd.advance(simd.pointer_to(scratch.sums), at), uint64(0)
        for i in range(0, _RUN, simd.lanes(sums)):
            bits |= _unequal(simd.load(sums, i), simd.splat(0, simd.load(sums, i)))
        if bits:
            add_scaled(accumulators, 1 + at, total, sums, factors, min(_RUN, total - at), limit)


@compiled
def add_gram(
    values: Array, targets: Array, roots: Array, scratch: OneHotScratch, row_limit: float,
    result: Array,
) -> None:  # fmt: skip
    n = len(values)
    for start in range(0, n, BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, n)
        for top in range(start, stop, _PANEL_ROWS):
            count = _read_panel(values, targets, roots, top, min(top + _PANEL_ROWS, stop), scratch)
            _add_cells(values, count, scratch)
            _add_panel(scratch, count)

        _move_lines(scratch)
        _flush(scratch, (stop - start) * row_limit, simd.pointer_to(result))
