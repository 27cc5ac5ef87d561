"""Launchers for the leaves whose values do not follow from their sums."""

from functools import cache

import numpy as np

from gpugnok.arrays import DType
from gpugnok.kernels.runtime.kernel import Kernel
from gpugnok.kernels.runtime.launching import DevicePass, launch
from gpugnok.kernels.runtime.stream import Argument
from gpugnok.kernels.tree.ensemble import ANY_TYPE, tree_kernel
from gpugnok.kernels.tree.gradients import packed_objective
from gpugnok.ops.tree import leaves
from gpugnok.ops.tree.gradients import Quantization
from gpugnok.ops.tree.leaves import (
    LEAVES,
    AssignLeaves,
    ClippedGradients,
    HuberGradients,
    ResidualDigits,
)

_SHARED_LEAVES = 256


@cache
def leaves_kernel(name: str, dtype: DType) -> Kernel:
    bits = {n: getattr(leaves, n) for n in ("DRAW_BITS", "LIMBS", "LIMB_BITS", "EXCESS_BITS")}
    if name == "huber_gradients":
        bits |= {"SHARED_LEAVES": _SHARED_LEAVES, "shared_bytes": 8 * _SHARED_LEAVES}
    return tree_kernel(name, dtype, resident_blocks=4, **bits)


@launch.register
def _(op: AssignLeaves, on: DevicePass) -> int:
    rows, stream, kernel = on.rows, on.stream, leaves_kernel("assign_leaves", ANY_TYPE)
    (bins, pairs), thresholds = op.reads, op.draw_thresholds.astype(np.uint64)
    stream.launch(
        kernel,
        stream.grid(kernel, rows.count, kernel.threads),
        *(on.row_buffers[bins], bins.shape[0], on.row_buffers[pairs], rows.count, rows.first_row),
        *(stream.send(op.nodes.view(np.int64)), op.nodes["sums"].shape[1]),
        *(stream.send(thresholds) if len(thresholds) else None, len(thresholds), op.row_key),
        on.row_buffers[LEAVES],
    )
    return 0


def _sum_by_leaf(
    name: str,
    op: ResidualDigits | ClippedGradients | HuberGradients,
    quantization: Quantization | None,
    on: DevicePass,
    *arguments: Argument,
) -> int:
    rows, stream, kernel = on.rows, on.stream, leaves_kernel(name, on.rows.dtype)
    stream.launch(
        kernel,
        stream.grid(kernel, rows.count, kernel.threads),
        *(stream.send(packed_objective(op.objective, quantization)), rows.targets),
        *(on.row_buffers[row_buffer] for row_buffer in op.reads),
        *(rows.count, stream.send(op.leaves.astype(np.int32)), *arguments, on.accumulators),
    )
    return 0


@launch.register
def _(op: ResidualDigits, on: DevicePass) -> int:
    return _sum_by_leaf("residual_digits", op, None, on, on.stream.send(op.prefixes), op.shift)


@launch.register
def _(op: ClippedGradients, on: DevicePass) -> int:
    return _sum_by_leaf("clipped_gradients", op, op.quantization, on)


@launch.register
def _(op: HuberGradients, on: DevicePass) -> int:
    return _sum_by_leaf("huber_gradients", op, op.quantization, on, on.stream.send(op.centres))
