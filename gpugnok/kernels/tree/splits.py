"""The launcher that finds splits."""

from functools import cache

import numpy as np

from gpugnok.kernels.runtime.kernel import WARP, Kernel
from gpugnok.kernels.runtime.launching import DevicePass, launch
from gpugnok.kernels.tree.ensemble import ANY_TYPE, tree_kernel
from gpugnok.ops.tree.binning import BINS
from gpugnok.ops.tree.splits import MASK_CELL, SMOOTHING_ROWS, SUMS_OFFSET, FindSplits

_WARPS = 4
# `WarpRoom` in column_scan.cuh, and a score.
_WARP_BYTES = 8 * (BINS + WARP) + 12 * BINS + 8


@cache
def splits_kernel() -> Kernel:
    return tree_kernel(
        "find_splits",
        ANY_TYPE,
        threads=_WARPS * WARP,
        shared_bytes=_WARPS * _WARP_BYTES,
        resident_blocks=2,
        MASK_CELL=MASK_CELL,
        SUMS_OFFSET=SUMS_OFFSET,
        SMOOTHING_ROWS=SMOOTHING_ROWS,
    )


@launch.register
def _(op: FindSplits, on: DevicePass) -> int:
    assert on.accumulators is not None
    stream, split, layout, kernel = (
        on.stream,
        op.parameters,
        op.parameters.layout,
        splits_kernel(),
    )
    built, derived, results = (cells.view(np.int64) for cells in (*on.given, on.accumulators))
    stream.launch(
        kernel,
        stream.grid(kernel, len(op.jobs)),
        *(built, built.size, derived, stream.send(op.jobs), len(op.jobs)),
        *(layout.width, layout.bins, layout.classes, stream.send(split.categorical)),
        *(split.min_rows, split.min_hessian, split.penalty, split.features),
        *(split.key is not None, split.key or 0, results),
    )
    return 0
