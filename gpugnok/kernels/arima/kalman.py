"""Launchers for ARIMA. One launch serves all jobs, whatever their orders and lengths."""

from functools import cache

import numpy as np

from gpugnok.arrays import Array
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
def likelihoods_kernel() -> Kernel:
    return specialise(
        "arima_likelihoods", _DOUBLE, threads=_THREADS, resident_blocks=_RESIDENT_BLOCKS
    )


@cache
def states_kernel() -> Kernel:
    return specialise("arima_states", _DOUBLE, threads=_THREADS, resident_blocks=_RESIDENT_BLOCKS)


@launch.register
def _(op: ops.Likelihoods, on: DevicePass) -> int:
    points, gaps = (on.stream.send(op.points), op.points.shape[1]), op.jobs.table[:, ops.HAS_GAPS]
    return _launch(likelihoods_kernel(), on, op.jobs, op.n_accumulators, gaps, *points)


@launch.register
def _(op: ops.FinalStates, on: DevicePass) -> int:
    sent = on.stream.send(op.points), on.stream.send(op.offsets)
    return _launch(states_kernel(), on, op.jobs, len(op.jobs), True, *sent)


def _launch(
    kernel: Kernel,
    on: DevicePass,
    jobs: ops.Jobs,
    threads: int,
    with_covariance: Array | bool,
    *own: Argument,
) -> int:
    stream, (lines, length) = on.stream, jobs.scratch_shape(with_covariance)
    sent = stream.send(jobs.table), stream.send(jobs.baselines)
    block_cells = lines * length * kernel.threads
    blocks = stream.grid(kernel, threads, kernel.threads)
    if blocks * block_cells * _DOUBLE.itemsize > _SMALL_SCRATCH_BYTES:
        budget = min(_MOST_SCRATCH_BYTES, stream.device.free_bytes() // 2)
        blocks = max(min(blocks, budget // (block_cells * _DOUBLE.itemsize)), 1)
    stream.launch(
        kernel,
        blocks,
        *(on.rows.values, *sent, len(jobs), jobs.season, *own),
        *(stream.scratch(blocks * block_cells, _DOUBLE), lines, length, on.accumulators),
    )
    return 1
