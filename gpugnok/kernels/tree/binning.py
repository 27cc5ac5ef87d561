"""The launcher that turns values into bins."""

from functools import cache

import numpy as np

from gpugnok.arrays import DType, ceil_div
from gpugnok.kernels.runtime.kernel import WARP, Kernel
from gpugnok.kernels.runtime.launching import DevicePass, launch
from gpugnok.kernels.tree.ensemble import tree_kernel
from gpugnok.ops.tree.binning import BINS, WORD_BINS, Bin

_BATCH = 8


def _tile(n_groups: int) -> int:
    return WARP if n_groups > WORD_BINS else WORD_BINS


@cache
def bin_kernel(n_groups: int, dtype: DType) -> Kernel:
    shared = BINS * _tile(n_groups) * dtype.itemsize
    return tree_kernel("bin_rows", dtype, threads=512, shared_bytes=shared, TILE=_tile(n_groups))


@launch.register
def _(op: Bin, on: DevicePass) -> int:
    rows, layout, stream = on.rows, op.layout, on.stream
    kernel, tile = bin_kernel(layout.n_groups, rows.dtype), _tile(layout.n_groups)
    n_tiles = ceil_div(layout.n_groups, tile)
    arrays = layout.features.view(np.int32), *layout.members, op.cuts_for(rows.dtype)
    stream.launch(
        kernel,
        stream.grid(kernel, rows.count * n_tiles, kernel.threads // tile * _BATCH, n_tiles),
        *(rows.values, rows.count, rows.width, layout.n_groups, layout.bins.shape[0]),
        *map(stream.send, arrays),
        on.row_buffers[layout.bins],
        on.row_buffers[layout.tiles] if op.tiled else None,
        on.accumulators,
    )
    return 1
