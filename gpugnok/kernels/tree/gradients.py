"""Launchers for the trees' losses and pairs."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, DType
from gpugnok.fixedpoint import EXACT_DIGITS
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.kernel import WARP, Kernel
from gpugnok.kernels.runtime.launching import DevicePass, DeviceRows, launch, upcoming
from gpugnok.kernels.tree.ensemble import tree_kernel
from gpugnok.kernels.tree.histograms import list_kernel, siblings_kernel
from gpugnok.kernels.tree.splits import splits_kernel
from gpugnok.ops.tree.ensemble import NODES
from gpugnok.ops.tree.gradients import (
    GRADIENT_PAIRS,
    LOSS_SUMS,
    NORMALISERS,
    GradientPairs,
    ResidualDigits,
    TreeLoss,
    TreeObjective,
)


@cache
def loss_kernel(dtype: DType) -> Kernel:
    return tree_kernel(
        "tree_loss", dtype, resident_blocks=3, LOSS_SUMS=LOSS_SUMS, EXACT_DIGITS=EXACT_DIGITS
    )


@cache
def pairs_kernel(dtype: DType) -> Kernel:
    return tree_kernel("tree_pairs", dtype, resident_blocks=3)


@cache
def digits_kernel(dtype: DType) -> Kernel:
    return tree_kernel("residual_digits", dtype, resident_blocks=4)


def _inputs(objective: TreeObjective, on: DevicePass) -> tuple[Buffer | None, ...]:
    """The objective as objective.cuh reads it, the targets and the weights."""
    head = [objective.kind, len(objective.base), objective.unit, objective.quantile]
    head += [*divmod(objective.held_key, 2**32), objective.held_below]
    head.append(len(objective.class_weights))
    packed = np.concatenate([head, objective.base, objective.class_weights], dtype=np.float64)
    return on.stream.send(packed), on.rows.targets, on.rows.weights


@launch.register
def _(op: TreeLoss, on: DevicePass) -> int:
    rows, kernel = on.rows, loss_kernel(on.rows.dtype)
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, rows.count, kernel.threads // WARP * BLOCK_ROWS),
        *(
            *_inputs(op.objective, on),
            on.row_buffers[op.objective.sums],
            rows.count,
            rows.first_row,
        ),
        *(on.row_buffers.get(NORMALISERS), on.accumulators),
    )
    return 0


@launch.register
def _(op: GradientPairs, on: DevicePass) -> int:
    rows, kernel = on.rows, pairs_kernel(on.rows.dtype)
    read = [on.row_buffers[f] if f in op.reads else None for f in (op.objective.sums, NORMALISERS)]
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, rows.count, kernel.threads),
        *(*_inputs(op.objective, on), *read, rows.count, rows.first_row),
        *(op.output or 0, op.gradient_scale, op.hessian_scale),
        on.stream.send(op.thresholds) if len(op.thresholds) else None,
        *(len(op.thresholds), op.key),
        *(on.row_buffers[GRADIENT_PAIRS], on.row_buffers[NODES]),
    )
    return 0


@launch.register
def _(op: ResidualDigits, on: DevicePass) -> int:
    rows, kernel, objective = on.rows, digits_kernel(on.rows.dtype), op.objective
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, rows.count, kernel.threads),
        *(rows.targets, *(on.row_buffers[row_buffer] for row_buffer in op.reads), rows.count),
        *(float(objective.base[0]), objective.unit),
        *(on.stream.send(op.leaves), on.stream.send(op.prefixes), op.shift, on.accumulators),
    )
    return 0


@upcoming.register
def _(op: TreeLoss, rows: DeviceRows) -> Iterator[Kernel]:
    yield from (pairs_kernel(rows.dtype), list_kernel(), splits_kernel(), siblings_kernel())


@upcoming.register
def _(op: GradientPairs, rows: DeviceRows) -> Iterator[Kernel]:
    yield from (list_kernel(), splits_kernel(), siblings_kernel())
