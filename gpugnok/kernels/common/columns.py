"""Launchers for the column statistics."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, DType, ceil_div
from gpugnok.kernels.runtime.kernel import Kernel, pack_length, specialise
from gpugnok.kernels.runtime.launching import DevicePass, DeviceRows, launch, upcoming
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.common.columns import ColumnRanges, ColumnSpread

_THREADS = 256


def _slab_width(width: int, dtype: DType) -> int:
    return min(width, _THREADS * pack_length(width, dtype))


@cache
def ranges_kernel(width: int, dtype: DType) -> Kernel:
    shared = 3 * 8 * _slab_width(width, dtype)
    return specialise("column_ranges", dtype, threads=_THREADS, shared_bytes=shared, WIDTH=width)


@cache
def spread_kernel(width: int, dtype: DType) -> Kernel:
    shared = 2 * 8 * (2 * _slab_width(width, dtype) + 1)
    return specialise("column_spread", dtype, threads=_THREADS, shared_bytes=shared, WIDTH=width)


def _grid(kernel: Kernel, stream: Stream, rows: DeviceRows) -> int:
    slabs = ceil_div(rows.width, _slab_width(rows.width, rows.dtype))
    return stream.grid(kernel, ceil_div(rows.count, BLOCK_ROWS) * slabs, multiple=slabs)


@launch.register
def _(op: ColumnRanges, on: DevicePass) -> int:
    rows = on.rows.of_targets() if op.of_targets else on.rows
    kernel = ranges_kernel(rows.width, rows.dtype)
    on.stream.launch(
        kernel,
        _grid(kernel, on.stream, rows),
        rows.values,
        rows.weights,
        rows.count,
        on.accumulators,
    )
    return int(not op.of_targets)


@launch.register
def _(op: ColumnSpread, on: DevicePass) -> int:
    rows = on.rows.of_targets() if op.of_targets else on.rows
    kernel = spread_kernel(rows.width, rows.dtype)
    rule = on.stream.send(np.concatenate([op.shift, op.shrink]))
    on.stream.launch(
        kernel,
        _grid(kernel, on.stream, rows),
        *(rows.values, rows.weights, rows.count),
        *(rule.part(0, rows.width), rule.part(rows.width, rule.size)),
        *(float(op.scale.factors[0]), op.scale.row_limit, on.accumulators),
    )
    return int(not op.of_targets)


@upcoming.register
def _(op: ColumnRanges, rows: DeviceRows) -> Iterator[Kernel]:
    if not op.of_targets:
        yield spread_kernel(rows.width, rows.dtype)
