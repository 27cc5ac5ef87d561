"""The CPU kernel that turns values into bins."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from llvmlite import ir
from numba import from_dtype, types

from gpugnok.arrays import BLOCK_ROWS, Array, DType
from gpugnok.fallback.runtime import shares
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, cpu_kernel
from gpugnok.fallback.runtime.jit import compiled
from gpugnok.fallback.runtime.scratch import aligned_zeros
from gpugnok.fallback.runtime.simd import advance, broadcast, pointer_to, prefetch, typed_intrinsic
from gpugnok.fallback.runtime.structs import clear_words
from gpugnok.ops.tree.binning import BINS, FEATURE_INFO, Bin

# A feature's cuts are this many runs of this many. Two vector comparisons find a value's place:
# one with the last cut of each run, and one within its run. No gather is needed.
_RUN = 16
# The values of this many rows stay in the first cache while one feature after another reads them.
_STRIP_ROWS = 128
# The cuts of this many features are converted at a time, within the second cache.
_STRIP_FEATURES = 128
_COLUMN, _N_BINS, _GROUP, _FIRST_BYTE, _DEFAULT_BIN = map(
    (FEATURE_INFO.names or ()).index, ("column", "n_bins", "group", "first_byte", "default_bin")
)
_NO_TILES = np.empty((0, 0), np.uint8)

#: A model uses one op for all its predictions, and every thread of a pass needs the same table.
_tables: WeakKeyDictionary[Bin, dict[DType, Array]] = WeakKeyDictionary()


@cpu_kernel.register
def _(op: Bin, width: int, dtype: DType) -> CpuKernel:
    tables, layout = _tables.setdefault(op, {}), op.layout
    if dtype not in tables:
        table = aligned_zeros((len(op.cuts), _RUN + BINS), dtype)

        def convert(_: int, start: int, stop: int) -> None:
            for first in range(start, stop, _STRIP_FEATURES):
                part = slice(first, min(first + _STRIP_FEATURES, stop))
                cuts = table[part, _RUN:] = op.cuts_for(dtype, part)
                table[part, :_RUN] = cuts[:, _RUN - 1 :: _RUN]

        shares.each(shares.cut(len(table), nanoseconds=table.size), convert)
        tables[dtype] = table
    features = layout.features.view(np.int32).reshape(len(op.cuts), -1)

    def run(chunk: Chunk) -> int:
        out = chunk.row_buffers[layout.bins], chunk.row_buffers.get(layout.tiles, _NO_TILES)
        _bin(chunk.values, tables[dtype], features, *out, chunk.accumulators)
        return 1

    return run


@typed_intrinsic
def _count_below(_: Any, cuts: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = ir.VectorType(values[1].type, _RUN)
        group = builder.load(builder.bitcast(values[0], vector.as_pointer()), align=1, typ=vector)
        below = builder.fcmp_ordered("<", group, broadcast(builder, values[1], _RUN))
        return builder.ctpop(builder.zext(builder.bitcast(below, ir.IntType(_RUN)), ir.IntType(64)))

    return types.int64(cuts, cuts.dtype), emit


def signature(dtype: DType) -> tuple[Any, ...]:
    """That of `_bin`, for compiling it ahead."""
    real, bins = from_dtype(dtype), types.uint8[:, ::1]
    rows = types.Array(real, 2, "C", readonly=True)
    return rows, real[:, ::1], types.int32[:, ::1], bins, bins, types.uint64[::1]


@compiled
def _bin(
    rows: Array, table: Array, features: Array, bins: Array, tiles: Array, accumulators: Array
) -> None:
    (count, width), pitch, n_groups = rows.shape, bins.shape[1], tiles.shape[1]
    for top in range(0, count, _STRIP_ROWS):
        strip, infinite = min(_STRIP_ROWS, count - top), 0
        cells, own_bins = (
            advance(pointer_to(rows), top * width),
            advance(pointer_to(bins), top * pitch),
        )
        clear_words(own_bins, strip * pitch // 8)
        for i in range(strip * width):
            infinite += abs(cells[i]) == np.inf
        accumulators[0] += np.uint64(infinite)
        for number in range(len(features)):
            info, cuts = features[number], advance(pointer_to(table), number * (_RUN + BINS))
            values, out = advance(cells, info[_COLUMN]), advance(own_bins, info[_GROUP])
            first_byte, default, conflicts = info[_FIRST_BYTE], info[_DEFAULT_BIN], 0
            few, coming = info[_N_BINS] <= _RUN + 2, advance(cells, strip * (width + info[_COLUMN]))
            for i in range(0, strip, 8):
                prefetch(coming, i)
            for i in range(0, _RUN + BINS if len(features) > _STRIP_FEATURES else 0, _RUN):
                prefetch(cuts, 2 * (_RUN + BINS) + i)  # so many cuts do not stay in the caches
            for i in range(strip):
                value = values[i * width]
                before = 0 if few else _RUN * _count_below(cuts, value)
                found = (
                    before + _count_below(advance(cuts, _RUN + before), value) + (value == value)
                )
                if default < 0:
                    out[i * pitch] = found
                else:
                    taken, outside = out[i * pitch], found != default
                    conflicts += outside & (taken != 0)
                    out[i * pitch] = taken | (first_byte + found) * (outside & (taken == 0))
            accumulators[1 + number] += np.uint64(conflicts)
        block = top - top % BLOCK_ROWS
        for group in range(n_groups):
            at = block * n_groups + group * min(BLOCK_ROWS, count - block) + top - block
            column = advance(pointer_to(tiles), at)
            for i in range(strip):
                column[i] = own_bins[i * pitch + group]
