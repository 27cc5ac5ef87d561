"""The CPU kernel that turns values into bins."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from gpugnok.arrays import Array, DType
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, cpu_kernel
from gpugnok.fallback.runtime.jit import compiled
from gpugnok.fallback.runtime.scratch import padded
from gpugnok.fallback.runtime.simd import advance, broadcast, pointer_to, prefetch, typed_intrinsic
from gpugnok.ops.tree.binning import BINS, Bin

# A column's cuts are this many groups of this many. Two vector comparisons find a value's place:
# one with the last cut of each group, and one within its group. No gather is needed.
_GROUP = 16
# The cuts of this many columns stay in the first cache while a tile of rows passes.
_PANEL_COLUMNS, _TILE_ROWS = 16, 256


@cpu_kernel.register
def _(op: Bin, width: int, dtype: DType) -> CpuKernel:
    cuts, (row_buffer,) = op.cuts_for(dtype), op.writes
    table = padded(np.hstack([cuts[:, _GROUP - 1 :: _GROUP], cuts]), (width, _GROUP + BINS))

    def run(chunk: Chunk) -> int:
        _bin(chunk.values, table, chunk.row_buffers[row_buffer], chunk.accumulators)
        return 1

    return run


@typed_intrinsic
def _count_below(_: Any, cuts: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = ir.VectorType(values[1].type, _GROUP)
        group = builder.load(builder.bitcast(values[0], vector.as_pointer()), align=1, typ=vector)
        below = builder.fcmp_ordered("<", group, broadcast(builder, values[1], _GROUP))
        return builder.ctpop(
            builder.zext(builder.bitcast(below, ir.IntType(_GROUP)), ir.IntType(64))
        )

    return types.int64(cuts, cuts.dtype), emit


@compiled
def _bin(rows: Array, table: Array, bins: Array, accumulators: Array) -> None:
    (count, width), pitch, infinite = rows.shape, bins.shape[1], 0
    for top in range(0, count, _TILE_ROWS):
        stop = min(top + _TILE_ROWS, count)
        for first in range(0, width, _PANEL_COLUMNS):
            for row in range(top, stop):
                values = advance(pointer_to(rows), row * width)
                out = advance(pointer_to(bins), row * pitch)
                prefetch(values, 16 * width + first)
                for j in range(first, min(first + _PANEL_COLUMNS, width)):
                    value, cuts = values[j], advance(pointer_to(table), j * (_GROUP + BINS))
                    before = _GROUP * _count_below(cuts, value)
                    within = _count_below(advance(cuts, _GROUP + before), value)
                    out[j] = before + within + (value == value)
        cells = advance(pointer_to(rows), top * width)
        for i in range((stop - top) * width):
            infinite += abs(cells[i]) == np.inf
        for j in range(width, pitch):
            for row in range(top, stop):
                bins[row, j] = 0
    accumulators[0] += np.uint64(infinite)
