"""Launchers for linear scores and classes, and the tiling that k-means shares."""

from functools import cache

import numpy as np

from gpugnok.arrays import Array, DType, ceil_div, power_of_two
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.kernel import Kernel, specialise
from gpugnok.kernels.runtime.launching import DevicePass, launch
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.common.scores import ChooseClass, Coefficients, Score, Softmax

TILE_THREADS = 128
_THREAD_SCORES = 8


def _split(count: int, dtype: DType) -> int:
    """Threads that share a row: enough for all scores, up to 64 registers of values a thread."""
    return min(power_of_two(ceil_div(count, _THREAD_SCORES)), 32 // dtype.itemsize)


@cache
def tiled_kernel(
    name: str, count: int, width: int, dtype: DType, more_bytes: int = 0, **shape: int
) -> Kernel:
    """A kernel built on score_tiles.cuh, for `count` scores a row."""
    full_pack, split = 16 // dtype.itemsize, _split(count, dtype)
    chunk_packs = ceil_div(ceil_div(width, ceil_div(width, 8 * full_pack)), full_pack)
    tiles = (TILE_THREADS + _THREAD_SCORES * split) * (chunk_packs | 1) * 16
    tiles += TILE_THREADS * (_THREAD_SCORES + 1) * dtype.itemsize
    return specialise(
        name,
        dtype,
        threads=TILE_THREADS,
        shared_bytes=tiles + more_bytes,
        resident_blocks=2 if split * dtype.itemsize == 32 else 3,  # the widest tile would spill
        WIDTH=width,
        SPLIT=split,
        **shape,
    )


def score_kernel(count: int, width: int, dtype: DType) -> Kernel:
    return tiled_kernel("score_rows", count, width, dtype)


@cache
def classify_kernel(dtype: DType) -> Kernel:
    return specialise("classify", dtype)


def pack_coefficients(coefficients: Coefficients, tiled: bool = True) -> Array:
    """See coefficients.cuh. For the tiled kernels they are padded to whole tiles."""
    if not tiled:
        parts = coefficients.origin, coefficients.lines.ravel(), coefficients.offsets
        return np.concatenate(parts)
    (count, width), dtype = coefficients.lines.shape, coefficients.lines.dtype
    spare = -count % (_THREAD_SCORES * _split(count, dtype))
    lines = [coefficients.lines.ravel(), np.zeros(spare * width, dtype)]
    offsets = [coefficients.offsets, np.full(spare, np.inf, dtype)]
    return np.concatenate([coefficients.origin, *lines, *offsets])


def send_coefficients(coefficients: Coefficients, stream: Stream, tiled: bool = True) -> Buffer:
    return stream.send(pack_coefficients(coefficients, tiled))


@launch.register
def _(op: Score, on: DevicePass) -> int:
    rows, count = on.rows, len(op.coefficients)
    kernel = score_kernel(count, rows.width, rows.dtype)
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, rows.count, kernel.threads),
        *(rows.values, rows.count, send_coefficients(op.coefficients, on.stream), count),
        *(on.row_buffers[op.output], on.accumulators),
    )
    return 1


def _classify(op: Softmax | ChooseClass, on: DevicePass, *arguments: Buffer | int | None) -> int:
    kernel = classify_kernel(on.rows.dtype)
    blocks = on.stream.grid(kernel, on.rows.count, kernel.threads)
    shape = on.rows.count, op.classes, not op.scores.shape
    on.stream.launch(kernel, blocks, on.row_buffers[op.scores], *shape, *arguments)
    return 0


@launch.register
def _(op: Softmax, on: DevicePass) -> int:
    return _classify(op, on, op.logarithm, on.row_buffers[op.output], None, 0, None)


@launch.register
def _(op: ChooseClass, on: DevicePass) -> int:
    labels = on.stream.send(op.labels).view(np.uint8)
    chosen = on.row_buffers[op.output].view(np.uint8)
    return _classify(op, on, False, None, labels, op.labels.itemsize, chosen)
