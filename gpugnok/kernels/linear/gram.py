"""Launchers for the Gram matrix: one fused kernel for narrow tables, cuBLAS for the rest."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, DType, ceil_div, round_up
from gpugnok.kernels.linear.batches import BlasBatches
from gpugnok.kernels.runtime.device import Matrices
from gpugnok.kernels.runtime.kernel import C_TYPES, WARP, Kernel, shared_size, specialise
from gpugnok.kernels.runtime.launching import DevicePass, DeviceRows, Parameters, launch, parameters
from gpugnok.kernels.runtime.stream import Argument
from gpugnok.ops.linear.gram import Gram, GroupGram, GroupReach, triangle

_THREADS = 128

#: The longest z of the fused kernel: 64 columns, a few targets and the 1.
_FUSED_SIZE = 72
#: About the bytes of z that each of its threads stages at once, and so has in flight.
_STAGE_BYTES = 160
#: Up to this many columns in the squares, small squares in small thread blocks are quicker.
_NARROW = 20
#: Up to this many targets are multiplied as the rows are staged, in registers.
_BORDER_TARGETS = 2
#: The longest z whose accumulators stay in shared memory, where they then take 16 KB.
_LOCAL_SIZE = 44

#: Columns in one tile of a cuBLAS product. Tiles below the diagonal are left out.
_TILE = 512


@cache
def fused_kernel(width: int, targets: int, source: DType, dtype: DType) -> Kernel | None:
    """The sizes mirror `Shared` in gram.cu, whose build fails if they fall short."""
    size = width + targets + 1
    if size > _FUSED_SIZE:
        return None
    border = targets + 1 if targets <= _BORDER_TARGETS else 0
    single, full_pack = dtype.itemsize == 4, 16 // dtype.itemsize
    if size - border <= _NARROW:
        side, threads, resident_blocks = 4, _THREADS // 2, 8 if single else 4
    else:
        side, threads, resident_blocks = 8, _THREADS, 3 if single else 2
    packs = round_up(size - border, side) // full_pack
    pitch = (packs + (packs - 1) // 8 | 1) * full_pack
    stage_rows = 4 * threads
    while stage_rows > 32 and stage_rows * size * dtype.itemsize > threads * _STAGE_BYTES:
        stage_rows //= 2
    staged = max(stage_rows * pitch, 128 // dtype.itemsize * (threads + WARP))
    local_accumulators = size <= _LOCAL_SIZE
    shared = shared_size(dtype, staged, stage_rows * max(border, 1), size, size)
    return specialise(
        "gram",
        dtype,
        threads=threads,
        shared_bytes=shared + 16 * (triangle(size) if local_accumulators else 1),
        resident_blocks=resident_blocks,
        WIDTH=width,
        TARGETS=targets,
        SOURCE=C_TYPES[source.name],
        BORDER=border,
        SIDE=side,
        STAGE_ROWS=stage_rows,
        LOCAL_ACCUMULATORS=int(local_accumulators),
    )


@cache
def group_kernel(width: int, targets: int, source: DType, dtype: DType) -> Kernel:
    size = width + targets + 1
    shared = _THREADS // WARP * size * dtype.itemsize + 2 * round_up(triangle(size), WARP)
    shape: dict[str, Any] = {"WIDTH": width, "TARGETS": targets, "SOURCE": C_TYPES[source.name]}
    return specialise("group_gram", dtype, threads=_THREADS, shared_bytes=shared, **shape)


@cache
def reach_kernel(width: int, targets: int, source: DType, dtype: DType) -> Kernel:
    return specialise(
        "group_reach", dtype, WIDTH=width, TARGETS=targets, SOURCE=C_TYPES[source.name]
    )


def _fused(op: Gram, rows: DeviceRows) -> Kernel | None:
    if op.transform is not None:
        return None
    return fused_kernel(rows.width, op.size - 1 - rows.width, rows.dtype, op.dtype)


@parameters.register
def _(op: Gram, rows: DeviceRows) -> Parameters:
    # A Hessian of many classes has too many pairs to keep a recording for each.
    is_replayed = _fused(op, rows) is not None and (op.pair is None or op.pair.second <= 1)
    scale = op.scale.factors.item(0), op.scale.row_limit
    key = op.size, op.dtype, op.pair, op.sample, scale
    arrays = [op.shift, op.shrink]
    if op.sample is not None and _fused(op, rows) is not None:
        parts = op.parts(rows.first_row, rows.count)
        starts = [start for part in parts for start in part[::BLOCK_ROWS]]
        arrays.append(np.array(starts or [0], np.int64))
    return key if is_replayed else None, arrays


@launch.register
def _(op: Gram, on: DevicePass) -> int:
    parts = op.parts(on.rows.first_row, on.rows.count)
    if _fused(op, on.rows) is None:
        for part in parts:
            _sum_gram(op, _narrowed(on, part), len(part))
    elif parts:  # one launch takes all the blocks of a sample
        _sum_gram(op, on, sum(map(len, parts)))
    return int(op.sample is None)


def _narrowed(on: DevicePass, part: range) -> DevicePass:
    def cut(buffer: Any) -> Any:
        each = 0 if buffer is None else buffer.size // rows.count
        return None if buffer is None else buffer.part(part.start * each, part.stop * each)

    rows = on.rows
    if len(part) == rows.count:
        return on
    held = {name: cut(getattr(rows, name)) for name in ("values", "weights", "targets")}
    fewer = replace(rows, first_row=rows.first_row + part.start, count=len(part), **held)
    return replace(on, rows=fewer, row_buffers={k: cut(v) for k, v in on.row_buffers.items()})


def _sum_gram(op: Gram, on: DevicePass, count: int) -> None:
    rows, stream = on.rows, on.stream
    weights: tuple[Argument, ...] = (rows.weights, None, 1)
    if op.pair is not None:
        row_buffer = on.row_buffers[op.pair.row_buffer]
        parts = (row_buffer.part(at, row_buffer.size) for at in (op.pair.first, op.pair.second))
        weights = (*parts, *op.pair.row_buffer.shape)
    sources = (rows.values, rows.targets, count, *weights, *on.parameters[:2])

    kernel = _fused(op, rows)
    if kernel is None:
        _through_blas(op, on, sources)
    else:
        scale = float(op.scale.factors[0]), op.scale.row_limit
        blocks = stream.grid(kernel, count, BLOCK_ROWS)
        starts = None if op.sample is None else on.parameters[2]
        stream.launch(kernel, blocks, *sources, starts, *scale, on.accumulators)


def _through_blas(op: Gram, on: DevicePass, sources: tuple[Argument, ...]) -> None:
    batches, size = BlasBatches(on, op.dtype, op.size, op.scale), op.size
    staged = z = batches.scratch(BLOCK_ROWS, size)
    if op.transform is not None:
        z, transform = batches.scratch(BLOCK_ROWS, size), batches.constant(op.transform)
    step = ceil_div(size, ceil_div(size, _TILE))
    scratch = batches.scratch(step, step).buffer

    def columns(first: int) -> Matrices:
        shape = BLOCK_ROWS, min(step, size - first)
        return replace(z, buffer=z.buffer.part(first, z.buffer.size), shape=shape)

    for start in batches.starts():
        batches.stage(staged, start, True, sources)
        if op.transform is not None:
            on.stream.multiply(z, staged, transform, batches.size)
        for top in range(0, size, step):
            for left in range(top, size, step):
                first, second = replace(columns(top), transposed=True), columns(left)
                lines, length = first.shape[1], second.shape[1]
                results = Matrices(scratch, (lines, length), length, lines * length)
                on.stream.multiply(results, first, second, batches.size)
                batches.collect(results, start, (top, left), size, 1)


@launch.register
def _(op: GroupReach, on: DevicePass) -> int:
    rows, stream, (groups, columns) = on.rows, on.stream, op.shifts.shape
    kernel = reach_kernel(rows.width, columns - rows.width, rows.dtype, op.shifts.dtype)
    stream.launch(
        kernel,
        stream.grid(kernel, rows.count * columns, kernel.threads),
        *(rows.values, rows.targets, rows.count, op.first_group, groups),
        *(stream.send(op.shifts), on.accumulators),
    )
    return 1


@launch.register
def _(op: GroupGram, on: DevicePass) -> int:
    rows, stream = on.rows, on.stream
    kernel = group_kernel(rows.width, op.size - 1 - rows.width, rows.dtype, op.shifts.dtype)
    stream.launch(
        kernel,
        stream.grid(kernel, rows.count, kernel.threads),
        *(rows.values, rows.targets, rows.count, op.first_group, len(op.shifts)),
        *(stream.send(op.shifts), stream.send(op.shrinks)),
        *(float(op.scale.factors[0]), op.scale.row_limit, on.accumulators),
    )
    return 1
