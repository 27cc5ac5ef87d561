"""Launchers that send rows down grown trees, and what all the trees' kernels are built with."""

from functools import cache
from typing import Any

import numpy as np

from gpugnok.arrays import DType
from gpugnok.kernels.runtime.kernel import Kernel, specialise
from gpugnok.kernels.runtime.launching import DevicePass, launch
from gpugnok.ops.tree.binning import WORD_BINS
from gpugnok.ops.tree.ensemble import AddTrees, ScaleSums
from gpugnok.ops.tree.growth import HESSIAN_BITS

#: For kernels that read no floats, so that one build serves both types.
ANY_TYPE = np.dtype(np.float32)

_THREADS = 256
_MOST_STAGED_WORDS = 16


def tree_kernel(source: str, dtype: DType, **settings: Any) -> Kernel:
    return specialise(source, dtype, HESSIAN_BITS=HESSIAN_BITS, **settings)


@cache
def add_kernel(pitch: int, dtype: DType) -> Kernel:
    words = pitch // WORD_BINS if pitch <= WORD_BINS * _MOST_STAGED_WORDS else 0
    shared = _THREADS * max(8 * words, 4)
    return tree_kernel(
        "add_trees", dtype, shared_bytes=shared, resident_blocks=4, STAGED_WORDS=words
    )


@cache
def scale_kernel(dtype: DType) -> Kernel:
    return specialise("scale_sums", dtype)


@launch.register
def _(op: AddTrees, on: DevicePass) -> int:
    if not len(op.trees):
        if op.fresh:
            on.stream.zero(on.row_buffers[op.writes[0]])
        return 0
    rows, trees, bins = on.rows, op.trees, op.reads[0]
    kernel, values = (
        add_kernel(bins.shape[0], rows.dtype),
        trees.values.astype(rows.dtype, copy=False),
    )
    arrays = trees.nodes, trees.every_mask(), values, trees.starts, trees.depths
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, rows.count, kernel.threads),
        *(on.row_buffers[bins], rows.count, bins.shape[0]),
        *(on.stream.send(array) if array.size else None for array in arrays),
        *(len(trees), values.shape[1], op.outputs, op.fresh),
        None if op.out_of_bag is None else on.stream.send(op.out_of_bag),
        *(rows.first_row, on.row_buffers[op.writes[0]]),
    )
    return 1


@launch.register
def _(op: ScaleSums, on: DevicePass) -> int:
    kernel, sums = scale_kernel(on.rows.dtype), on.row_buffers[op.reads[0]]
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, sums.size, kernel.threads),
        *(sums, sums.size, on.stream.send(op.base), len(op.base)),
        *(float(op.divisor), op.exponential),
        *((on.rows.targets, on.rows.of_targets().width) if op.offset else (None, 0)),
        on.row_buffers[op.output],
    )
    return 0
