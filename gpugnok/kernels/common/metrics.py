"""Launchers for the sums behind a model's quality."""

from functools import cache
from typing import Any

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, DType
from gpugnok.fixedpoint import EXACT_DIGITS
from gpugnok.kernels.runtime.kernel import WARP, Kernel, specialise
from gpugnok.kernels.runtime.launching import DevicePass, launch
from gpugnok.ops.common.metrics import LOSS_BOUND, ClassTallies, ResidualSums, ScoreRanks

# This many classes are summed in shared memory. The rest go straight to global memory.
_SHARED_CLASSES = 341


@cache
def residuals_kernel(dtype: DType) -> Kernel:
    return specialise("residual_sums", dtype, EXACT_DIGITS=EXACT_DIGITS)


@cache
def tallies_kernel(dtype: DType) -> Kernel:
    count = 1 + 3 * _SHARED_CLASSES
    return specialise(
        "class_tallies", dtype, shared_bytes=8 * count, SHARED_SUMS=count, LOSS_BOUND=LOSS_BOUND
    )


@cache
def ranks_kernel(dtype: DType) -> Kernel:
    return specialise("score_ranks", dtype, resident_blocks=4)


def _launch(
    kernel: Kernel, block_rows: int, op: ResidualSums | ClassTallies | ScoreRanks, on: DevicePass,
    *more: Any,
) -> int:  # fmt: skip
    rows = on.rows
    truth = [on.row_buffers[own] for own in op.truth] if op.truth else [rows.targets, rows.weights]
    inputs = on.row_buffers[op.scores], *truth, rows.count, op.columns
    blocks = on.stream.grid(kernel, rows.count, block_rows)
    on.stream.launch(kernel, blocks, *inputs, *more, on.accumulators)
    return 0


@launch.register
def _(op: ResidualSums, on: DevicePass) -> int:
    kernel = residuals_kernel(on.rows.dtype)
    return _launch(kernel, kernel.threads // WARP * BLOCK_ROWS, op, on)


@launch.register
def _(op: ClassTallies, on: DevicePass) -> int:
    kernel, least = tallies_kernel(on.rows.dtype), float(np.finfo(on.rows.dtype).eps)
    return _launch(kernel, kernel.threads, op, on, op.logits, op.scale, least)


@launch.register
def _(op: ScoreRanks, on: DevicePass) -> int:
    kernel, marks = ranks_kernel(on.rows.dtype), on.stream.send(op.marks.astype(on.rows.dtype))
    return _launch(kernel, kernel.threads, op, on, marks, len(op.marks), op.scale)
