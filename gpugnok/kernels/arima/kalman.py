"""Launchers for ARIMA. One launch serves all jobs, whatever their orders and lengths."""

from functools import cache

import numpy as np

from gpugnok.arrays import DType, ceil_div
from gpugnok.kernels.runtime.kernel import Kernel, specialise
from gpugnok.kernels.runtime.launching import DevicePass, launch
from gpugnok.kernels.runtime.stream import Argument
from gpugnok.ops.arima import kalman as ops

_DOUBLE = np.dtype("float64")
# Small blocks spread a few hundred series over many processors. Four may each have 255 registers.
_THREADS, _RESIDENT_BLOCKS = 64, 4
# Large states get a smaller grid, so that the threads' lines stay within this, and the free memory.
_MOST_SCRATCH_BYTES = 1 << 30
# Asking how much is free takes longer than a small launch.
_SMALL_SCRATCH_BYTES = 16 << 20


@cache
def likelihoods_kernel(dtype: DType) -> Kernel:
    return specialise(
        "arima_likelihoods", dtype, threads=_THREADS, resident_blocks=_RESIDENT_BLOCKS
    )


@cache
def states_kernel(dtype: DType) -> Kernel:
    return specialise("arima_states", dtype, threads=_THREADS, resident_blocks=_RESIDENT_BLOCKS)


@launch.register
def _(op: ops.Likelihoods, on: DevicePass) -> int:
    axes = op.points.shape[1]
    own = on.stream.send(op.points), axes, int(op.with_solution), op.collinear, op.rounding
    return _launch(likelihoods_kernel(on.rows.dtype), on, op.jobs, 2 * axes, *own)


@launch.register
def _(op: ops.FinalStates, on: DevicePass) -> int:
    send = on.stream.send
    own = send(op.points), send(op.offsets), None if op.initial is None else send(op.initial)
    return _launch(states_kernel(on.rows.dtype), on, op.jobs, 1, *own)


def _launch(
    kernel: Kernel, on: DevicePass, jobs: ops.Jobs, threads_a_job: int, *own: Argument
) -> int:
    stream, rows, (cells_line, length, cells) = on.stream, on.rows, jobs.scratch_shape
    first, stop = jobs.within(rows.first_row, rows.count)
    if first == stop:
        return 0
    sent = stream.send(jobs.table), stream.send(jobs.baselines)
    lines = cells_line + ceil_div(cells, length)
    block_cells = lines * length * kernel.threads
    blocks = stream.grid(kernel, (stop - first) * threads_a_job, kernel.threads)
    if blocks * block_cells * _DOUBLE.itemsize > _SMALL_SCRATCH_BYTES:
        budget = min(_MOST_SCRATCH_BYTES, stream.device.free_bytes() // 2)
        blocks = max(min(blocks, budget // (block_cells * _DOUBLE.itemsize)), 1)
    stream.launch(
        kernel,
        blocks,
        *(rows.values, rows.first_row, rows.width, *sent, len(jobs), first, stop, jobs.season),
        *own,
        *(stream.scratch(blocks * block_cells, _DOUBLE), lines, cells_line, length),
        on.accumulators,
    )
    return 1
