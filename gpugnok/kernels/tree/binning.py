"""The launcher that turns values into bins."""

from functools import cache

import numpy as np

from gpugnok.arrays import DType, ceil_div
from gpugnok.kernels.runtime.kernel import WARP, Kernel, specialise
from gpugnok.kernels.runtime.launching import DevicePass, launch
from gpugnok.ops.tree.binning import BINS, WORD_BINS, Bin

_BATCH = 8


def _tile(width: int) -> int:
    return WARP if width > WORD_BINS else WORD_BINS


@cache
def bin_kernel(width: int, dtype: DType) -> Kernel:
    shared = BINS * _tile(width) * dtype.itemsize
    return specialise("bin_rows", dtype, threads=512, shared_bytes=shared, TILE=_tile(width))


@launch.register
def _(op: Bin, on: DevicePass) -> int:
    rows, (row_buffer,) = on.rows, op.writes
    kernel, tile = bin_kernel(rows.width, rows.dtype), _tile(rows.width)
    tiles = ceil_div(rows.width, tile)
    cuts = np.full((tiles * tile, BINS), np.inf, rows.dtype)
    cuts[: rows.width] = op.cuts_for(rows.dtype)
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, rows.count * tiles, kernel.threads // tile * _BATCH, tiles),
        *(rows.values, rows.count, rows.width, row_buffer.shape[0]),
        *(
            on.stream.send(cuts.reshape(tiles, tile, BINS).mT),
            on.row_buffers[row_buffer],
            on.accumulators,
        ),
    )
    return 1
