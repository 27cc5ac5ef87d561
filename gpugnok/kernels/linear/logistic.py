"""Launchers for generalised linear models: a fused kernel where the gradient fits, else cuBLAS."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, DType, ceil_div, round_up
from gpugnok.kernels.common.scores import pack_coefficients
from gpugnok.kernels.linear.batches import BlasBatches, collect_kernel
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.kernel import (
    MAX_SHARED_BYTES,
    WARP,
    Kernel,
    pack_length,
    shared_size,
    specialise,
)
from gpugnok.kernels.runtime.launching import (
    DevicePass,
    DeviceRows,
    Parameters,
    launch,
    parameters,
    upcoming,
)
from gpugnok.ops.linear.families import Link
from gpugnok.ops.linear.logistic import GRADIENT_OFFSET, LOSS_OFFSET, InverseLink, LossAndGradient

_specialise = partial(specialise, LOSS_OFFSET=LOSS_OFFSET, GRADIENT_OFFSET=GRADIENT_OFFSET)

#: What a thread may spend on scores and sums, of its 255 registers.
_REGISTER_BYTES = 4 * 192


@cache
def fused_kernel(
    classes: int,
    width: int,
    dtype: DType,
    weighted: bool,
    link: Link = Link.LOGIT,
    offset: bool = False,
) -> Kernel | None:
    """The sizes mirror `Shared` in logistic_gradient.cu, whose build fails if they fall short."""
    scored, pack = 1 if classes == 2 else classes, pack_length(width, dtype)
    packs, residual_pack = width // pack, 1 if scored == 1 else 16 // dtype.itemsize
    pitches = (packs | 1) * pack, (ceil_div(scored, residual_pack) | 1) * residual_pack
    common = shared_size(dtype, (scored + 1) * width + scored)
    common += 8 * (GRADIENT_OFFSET + 2 * scored * (width + 1))
    for warps, lane_rows in ((4, 2), (4, 1), (2, 1), (1, 1)):
        held = scored * (ceil_div(packs, WARP) * pack + lane_rows + 1) * dtype.itemsize
        own = shared_size(dtype, *(WARP * lane_rows * pitch for pitch in pitches))
        shared = round_up(common + warps * own, 16)
        if shared <= MAX_SHARED_BYTES and held <= _REGISTER_BYTES and scored <= 32:
            return _specialise(
                "logistic_gradient",
                dtype,
                threads=WARP * warps,
                shared_bytes=shared,
                resident_blocks=3 if held <= _REGISTER_BYTES // 2 else 2,
                WIDTH=width,
                CLASSES=classes,
                LANE_ROWS=lane_rows,
                WEIGHTED=int(weighted),
                LINK=int(link),
                OFFSET=int(offset),
            )
    return None


@cache
def residuals_kernel(
    classes: int, dtype: DType, link: Link = Link.LOGIT, offset: bool = False
) -> Kernel:
    return _specialise(
        "logistic_residuals", dtype, CLASSES=classes, LINK=int(link), OFFSET=int(offset)
    )


@cache
def inverse_link_kernel(dtype: DType) -> Kernel:
    return specialise("inverse_link", dtype)


def _fused(op: LossAndGradient, rows: DeviceRows) -> Kernel | None:
    shape = op.classes, rows.width, rows.values.dtype, rows.weights is not None
    return fused_kernel(*shape, op.family.link, op.offset)


def _residuals(op: LossAndGradient, rows: DeviceRows) -> Kernel:
    return residuals_kernel(op.classes, rows.dtype, op.family.link, op.offset)


@parameters.register
def _(op: LossAndGradient, rows: DeviceRows) -> Parameters:
    if (kernel := _fused(op, rows)) is None:
        return None, (op.constants,)
    arrays = pack_coefficients(op.coefficients, tiled=False), op.constants, op.scale.factors
    return (id(kernel), op.keep_probabilities, op.scale.row_limit), arrays


@launch.register
def _(op: LossAndGradient, on: DevicePass) -> int:
    rows, stream = on.rows, on.stream
    probabilities = on.row_buffers[op.writes[0]] if op.writes else None
    kernel = _fused(op, rows)
    if kernel is None:
        _through_blas(op, on, on.parameters[0], probabilities)
        return 1
    stream.launch(
        kernel,
        stream.grid(kernel, rows.count, BLOCK_ROWS),
        *(rows.values, rows.targets, rows.weights, rows.count),
        *(*on.parameters, op.scale.row_limit, probabilities, on.accumulators),
    )
    return 1


def _through_blas(
    op: LossAndGradient, on: DevicePass, constants: Buffer, probabilities: Buffer | None
) -> None:
    rows, stream, coefficients = on.rows, on.stream, op.coefficients
    size, scored = rows.width + 1, len(coefficients)
    batches = BlasBatches(on, rows.dtype, max(size, scored, size * scored // BLOCK_ROWS), op.scale)
    z, scores = batches.scratch(BLOCK_ROWS, size), batches.scratch(BLOCK_ROWS, scored)
    gradients = batches.scratch(scored, size)
    matrix = batches.constant(np.column_stack([-coefficients.lines, coefficients.offsets]))
    basis = stream.send(coefficients.origin), stream.send(np.ones_like(coefficients.origin))
    sources = (rows.values, None, rows.count, rows.weights, None, 1, *basis)
    kernel, count = _residuals(op, rows), batches.size * BLOCK_ROWS

    for start in batches.starts():
        batches.stage(z, start, False, sources)
        stream.multiply(scores, z, matrix, batches.size)
        stream.launch(
            kernel,
            stream.grid(kernel, count, kernel.threads),
            *(scores.buffer, start, count, rows.targets, rows.weights, rows.count),
            *(constants, probabilities, on.accumulators),
        )
        stream.multiply(gradients, replace(scores, transposed=True), z, batches.size)
        batches.collect(gradients, start, (0, 0), size, GRADIENT_OFFSET)


@upcoming.register
def _(op: LossAndGradient, rows: DeviceRows) -> Iterator[Kernel]:
    fused = _fused(op, rows)
    yield from ([fused] if fused else (_residuals(op, rows), collect_kernel(rows.dtype)))


@launch.register
def _(op: InverseLink, on: DevicePass) -> int:
    rows, kernel = on.rows, inverse_link_kernel(on.rows.dtype)
    offsets = (rows.targets, rows.of_targets().width) if op.offset else (None, 0)
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, rows.count, kernel.threads),
        *(on.row_buffers[op.scores], *offsets, rows.count, op.exponentiate),
        *(on.row_buffers[op.output], on.accumulators),
    )
    return 0
