"""The Gram matrix of many columns, tiled like a matrix product.

Here lanes hold different columns, so rows are not transposed. A tile of twelve registers of sums
takes seven loads for its twelve multiply-adds. All of them come from the first cache.
"""

from typing import Any, NamedTuple

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, Array, round_up
from gpugnok.fallback.common.accumulators import Pointer, add_scaled
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.scratch import aligned_zeros

# A tile is this many columns by the registers of one panel.
_TILE_COLUMNS, _PANEL_REGISTERS = 4, 3
# Two panels of this many rows fit the first cache. It also bounds each chain of roundings.
_PANEL_ROWS = 4096 // simd.REGISTER_BYTES


class TileScratch(NamedTuple):
    shift: Array
    shrink: Array
    #: One row of √w·z, and zeros to the end of its last panel.
    line: Array
    #: By panel, row and column.
    panels: Array
    sums: Array
    factors: Array


def prepare(shift: Array, shrink: Array, factor: float) -> TileScratch:
    dtype, size = shift.dtype, len(shift) + 1
    across = _PANEL_REGISTERS * simd.REGISTER_BYTES // dtype.itemsize
    most = round_up(size, across)
    return TileScratch(
        shift.copy(),
        shrink.copy(),
        aligned_zeros((most,), dtype),
        aligned_zeros((most // across, _PANEL_ROWS, across), dtype),
        aligned_zeros((most, most), dtype),
        np.full(size, factor),
    )


@inner
def _write_row(
    values: Array, targets: Array, roots: Array, scratch: TileScratch, row: int, at: int
) -> None:
    width, columns, across = values.shape[1], scratch.shift.size, scratch.panels.shape[2]
    shift, shrink = simd.pointer_to(scratch.shift), simd.pointer_to(scratch.shrink)
    line, x = simd.pointer_to(scratch.line), simd.advance(simd.pointer_to(values), row * width)
    line[columns] = roots[row] if roots.size else 1
    root = line[columns]
    if root > 0:
        for j in range(width):
            line[j] = (x[j] - shift[j]) * shrink[j] * root
        for j in range(width, columns):
            line[j] = (targets[row, j - width] - shift[j]) * shrink[j] * root
    else:  # its values may overflow
        for j in range(columns):
            line[j] = 0
    for panel in range(len(scratch.panels)):
        out = simd.advance(simd.pointer_to(scratch.panels), (panel * _PANEL_ROWS + at) * across)
        for j in range(0, _PANEL_REGISTERS * simd.lanes(line), simd.lanes(line)):
            simd.store(out, j, simd.load(line, panel * across + j))


@inner
def _plus(sums: tuple[Any, ...], factor: float, right: tuple[Any, ...]) -> tuple[Any, ...]:
    left = simd.splat(factor, right[0])
    return (
        simd.fma(left, right[0], sums[0]),
        simd.fma(left, right[1], sums[1]),
        simd.fma(left, right[2], sums[2]),
    )


@inner
def _load(line: Pointer) -> tuple[Any, ...]:
    lanes = simd.lanes(line)
    return simd.load(line, 0), simd.load(line, lanes), simd.load(line, 2 * lanes)


@inner
def _add_to(line: Pointer, sums: tuple[Any, ...]) -> None:
    lanes, old = simd.lanes(line), _load(line)
    simd.store(line, 0, simd.add(old[0], sums[0]))
    simd.store(line, lanes, simd.add(old[1], sums[1]))
    simd.store(line, 2 * lanes, simd.add(old[2], sums[2]))


@inner
def _add_tile(left: Pointer, right: Pointer, count: int, out: Pointer, pitch: int) -> None:
    across, zero = _PANEL_REGISTERS * simd.lanes(left), simd.splat(0, simd.load(right, 0))
    for i in range(_TILE_COLUMNS):
        simd.prefetch(out, i * pitch)
        simd.prefetch(out, i * pitch + across // 2)
        simd.prefetch(out, i * pitch + across - 1)
    s0 = s1 = s2 = s3 = (zero, zero, zero)
    for r in range(count):
        a, b = simd.advance(left, r * across), _load(simd.advance(right, r * across))
        s0, s1 = _plus(s0, a[0], b), _plus(s1, a[1], b)
        s2, s3 = _plus(s2, a[2], b), _plus(s3, a[3], b)
    _add_to(out, s0)
    _add_to(simd.advance(out, pitch), s1)
    _add_to(simd.advance(out, 2 * pitch), s2)
    _add_to(simd.advance(out, 3 * pitch), s3)


@compiled
def add_gram(
    values: Array, targets: Array, roots: Array, scratch: TileScratch, row_limit: float,
    result: Array,
) -> None:  # fmt: skip
    size, pitch, across = scratch.factors.size, scratch.line.size, scratch.panels.shape[2]
    panels, sums = simd.pointer_to(scratch.panels), simd.pointer_to(scratch.sums)
    accumulators, factors = simd.pointer_to(result), simd.pointer_to(scratch.factors)
    for start in range(0, len(values), BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, len(values))
        for top in range(start, stop, _PANEL_ROWS):
            count = min(_PANEL_ROWS, stop - top)
            for r in range(count):
                _write_row(values, targets, roots, scratch, top + r, r)
            for first in range(0, size, across):
                for j in range(first, size, across):
                    right = simd.advance(panels, j * _PANEL_ROWS)
                    for i in range(first, min(first + across, size), _TILE_COLUMNS):
                        left = simd.advance(panels, first * _PANEL_ROWS + i - first)
                        _add_tile(left, right, count, simd.advance(sums, i * pitch + j), pitch)

        offset, low = 1, size * (size + 1) // 2
        for i in range(size):
            line = simd.advance(sums, i * pitch + i)
            add_scaled(
                accumulators, offset, low, line, factors, size - i, (stop - start) * row_limit
            )
            offset += size - i
