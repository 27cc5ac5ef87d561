"""The twin of kernels/cuda/pack_rows.cu: columns of any type and stride, into row-major rows."""

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.fallback import simd
from gpugnok.fallback.jit import compiled

# Few enough rows that their part of the output stays in the first cache while columns fill it.
_STRIP_ROWS = 64


def pack_rows(source: DType, layout: Array, first: int, encoding: Array, rows: Array) -> None:
    """Fill some columns of `rows` from source row `first` on. The caller keeps the source alive.

    `layout` has an address, a stride in bytes and a target column for each source column.
    `encoding` has a fill for NaN, a shift and a factor for each target column.
    """
    _pack(np.empty(0, source), layout, first, encoding, rows)


@compiled
def _pack(like: Array, layout: Array, first: int, encoding: Array, rows: Array) -> None:
    count, width = rows.shape
    out = simd.pointer_to(rows)
    for top in range(0, count, _STRIP_ROWS):
        for column in range(len(layout)):
            stride, target = layout[column, 1], layout[column, 2]
            address = layout[column, 0] + first * stride
            fill, shift, factor = encoding[target, 0], encoding[target, 1], encoding[target, 2]
            for row in range(top, min(top + _STRIP_ROWS, count)):
                value = np.float64(simd.pointer_at(address + row * stride, like)[0])
                out[row * width + target] = ((fill if value != value else value) - shift) * factor
