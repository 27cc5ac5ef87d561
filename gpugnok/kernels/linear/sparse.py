"""Launchers for linear models on sparse rows."""

from functools import cache

import numpy as np

from gpugnok.arrays import DType, round_up
from gpugnok.kernels.common.sparse import (
    COLUMN_SUMS_BYTES,
    launch_on_rows,
    launch_sparse,
    sparse_kernel,
)
from gpugnok.kernels.linear.logistic import residuals_kernel
from gpugnok.kernels.runtime.arguments import Argument
from gpugnok.kernels.runtime.kernel import WARP, Kernel, specialise
from gpugnok.kernels.runtime.launching import DevicePass
from gpugnok.ops.linear.logistic import GRADIENT_OFFSET
from gpugnok.ops.linear.sparse import SparseGram, SparseLossAndGradient


@cache
def gradient_kernel(dtype: DType) -> Kernel:
    return specialise(
        "sparse_gradient", dtype, shared_bytes=COLUMN_SUMS_BYTES, GRADIENT_OFFSET=GRADIENT_OFFSET
    )


@launch_sparse.register
def _(op: SparseLossAndGradient, on: DevicePass) -> int:
    """Scores, then residuals by the kernel that dense rows use, then the gradient."""
    rows, stream, dense, scored = on.rows, on.stream, op.dense, len(op.offsets)
    count = round_up(rows.count, WARP)
    scores = stream.zeros(count * scored, rows.dtype)
    # A score that overflows shows in the loss, unless its row has no weight and so does not matter.
    ignored = stream.zeros(1, np.uint64)
    launch_on_rows(
        *(sparse_kernel("sparse_score", rows.dtype), stream, rows.sparse, rows.count),
        *(stream.send(op.slopes), stream.send(op.offsets), scored, scores, ignored),
    )
    kernel = residuals_kernel(dense.classes, rows.dtype, dense.family.link, dense.offset)
    stream.launch(
        kernel,
        stream.grid(kernel, count, kernel.threads),
        *(scores, 0, count, rows.targets, rows.weights, rows.count, stream.send(dense.constants)),
        *(on.row_buffers[op.writes[0]] if op.writes else None, on.accumulators),
    )
    launch_on_rows(
        *(gradient_kernel(rows.dtype), stream, rows.sparse, rows.count, rows.width, scores, scored),
        *(stream.send(op.factors), dense.scale.row_limit, on.accumulators),
    )
    return 2


@launch_sparse.register
def _(op: SparseGram, on: DevicePass) -> int:
    rows, stream, gram = on.rows, on.stream, op.stored
    weights: tuple[Argument, ...] = rows.weights, None, 1
    if gram.pair is not None:
        values = on.row_buffers[gram.pair.row_buffer]
        parts = (values.part(at, values.size) for at in (gram.pair.first, gram.pair.second))
        weights = (*parts, *gram.pair.row_buffer.shape)
    launch_on_rows(
        *(sparse_kernel("sparse_gram", rows.dtype), stream, rows.sparse, rows.count, rows.width),
        *(rows.targets, gram.size, *weights, stream.send(gram.shift), stream.send(gram.shrink)),
        *(float(gram.scale.factors[0]), gram.scale.row_limit, on.accumulators),
    )
    return 1
