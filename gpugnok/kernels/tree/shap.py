"""The launcher for trees' SHAP values."""

from functools import cache

import numpy as np

from gpugnok.kernels.runtime.kernel import Kernel, specialise
from gpugnok.kernels.runtime.launching import DevicePass, launch
from gpugnok.kernels.tree.ensemble import ANY_TYPE
from gpugnok.ops.tree.shap import POINT_GROUP, THREADS, TILE_ROWS, AddShapValues

# The edges of a path with at most this many distinct columns are kept in shared memory.
_SHARED_SLOTS = 32


@cache
def shap_kernel() -> Kernel:
    return specialise(
        "add_shap_values",
        ANY_TYPE,
        threads=THREADS,
        shared_bytes=4 * _SHARED_SLOTS * THREADS,
        resident_blocks=4,
        SHARED_SLOTS=_SHARED_SLOTS,
        POINT_GROUP=POINT_GROUP,
    )


@launch.register
def _(op: AddShapValues, on: DevicePass) -> int:
    paths, stream, out = op.paths, on.stream, on.row_buffers[op.output]
    if op.fresh:
        stream.zero(out)
    if not len(paths.leaves):
        return 0
    kernel, count, bins = shap_kernel(), on.rows.count, op.reads[0]
    blocks = min(stream.grid(kernel, count, TILE_ROWS), op.most_blocks(count))
    sums = stream.scratch(blocks * THREADS * len(paths.columns) * op.outputs, np.float64)
    deep = paths.most_slots > _SHARED_SLOTS
    long_paths = stream.scratch(blocks * THREADS * paths.most_slots, np.int32) if deep else None
    model = paths.edges, paths.shares, paths.masks, paths.leaves, paths.values, paths.points
    stream.launch(
        kernel,
        blocks,
        *(on.row_buffers[bins], count, bins.shape[0]),
        *(stream.send(array) for array in (*model, paths.columns)),
        *(*paths.values.shape, len(paths.columns), op.outputs, op.width, paths.most_slots),
        *(long_paths, sums, out),
    )
    return 1
