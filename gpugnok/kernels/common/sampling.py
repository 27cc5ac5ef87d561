"""Launchers for choosing and taking rows."""

from collections.abc import Iterator
from functools import cache

from gpugnok.arrays import DType
from gpugnok.kernels.runtime.kernel import Kernel, specialise
from gpugnok.kernels.runtime.launching import DevicePass, DeviceRows, launch, upcoming
from gpugnok.ops.common.sampling import SLOT_UNIT, DrawRows, TakeRows


@cache
def draw_kernel(dtype: DType) -> Kernel:
    return specialise("draw_rows", dtype, threads=SLOT_UNIT)


@cache
def take_kernel(dtype: DType) -> Kernel:
    return specialise("take_rows", dtype)


@launch.register
def _(op: DrawRows, on: DevicePass) -> int:
    rows, kernel = on.rows, draw_kernel(on.rows.dtype)
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, rows.count, kernel.threads, multiple=op.slots // SLOT_UNIT),
        None if op.size is None else on.row_buffers[op.size],
        *(rows.weights, rows.count, rows.first_row),
        *(op.slots, op.key is not None, op.key or 0, on.accumulators),
    )
    return 0


@launch.register
def _(op: TakeRows, on: DevicePass) -> int:
    rows, kernel = on.rows, take_kernel(on.rows.dtype)
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, op.n_accumulators, kernel.threads),
        rows.values if op.row_buffer is None else on.row_buffers[op.row_buffer],
        *(rows.weights, rows.count, rows.first_row, op.width),
        *(on.stream.send(op.numbers), len(op.numbers), on.accumulators),
    )
    return 0


@upcoming.register
def _(op: DrawRows, rows: DeviceRows) -> Iterator[Kernel]:
    yield take_kernel(rows.dtype)
