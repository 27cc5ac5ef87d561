"""CPU kernels for choosing and taking rows."""

import numpy as np
from numpy import uint64

from gpugnok.arrays import Array, DType
from gpugnok.fallback.common.hashing import mix
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, cpu_kernel
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.simd import bits_of
from gpugnok.ops.common.sampling import DrawRows, TakeRows


@cpu_kernel.register
def _(op: DrawRows, width: int, dtype: DType) -> CpuKernel:
    at_random, key = op.key is not None, uint64(op.key or 0)

    def run(chunk: Chunk) -> int:
        sizes = np.empty(0, dtype) if op.size is None else chunk.row_buffers[op.size]
        _draw(
            sizes, chunk.weights, chunk.count, chunk.first_row, at_random, key, chunk.accumulators
        )
        return 0

    return run


@inner
def _uniform(key: uint64, row: uint64) -> float:
    return (np.int64(mix(key, row) >> uint64(11)) + 1) * 2.0**-53


@compiled
def _draw(
    sizes: Array, weights: Array, count: int, first_row: int, at_random: bool, key: uint64,
    slots: Array,
) -> None:  # fmt: skip
    lap, slot = divmod(first_row, slots.size)
    for row in range(count):
        size = np.float64(sizes[row]) if sizes.size else 1.0
        weight = np.float64(weights[row]) if weights.size else 1.0
        if size > 0 and weight > 0:
            priority = weight * size / _uniform(key, uint64(first_row + row)) if at_random else size
            entry = bits_of(priority) >> uint64(32) << uint64(32) | uint64(lap)
            if entry > slots[slot]:
                slots[slot] = entry
        slot += 1
        if slot == slots.size:
            lap, slot = lap + 1, 0


@cpu_kernel.register
def _(op: TakeRows, width: int, dtype: DType) -> CpuKernel:
    def run(chunk: Chunk) -> int:
        table = chunk.accumulators.view(np.float64).reshape(-1, op.width + 1)
        places = op.numbers - chunk.first_row
        wanted = np.flatnonzero((places >= 0) & (places < chunk.count))
        if len(wanted):
            places = places[wanted]
            first, last = int(places.min()), int(places.max())
            if op.row_buffer is None:
                rows = chunk.read(chunk.first_row + first, chunk.first_row + last + 1)
            else:
                rows = chunk.row_buffers[op.row_buffer][first:].reshape(-1, op.width)
            table[wanted, :-1] = rows[places - first]
            table[wanted, -1] = chunk.weights[places] if chunk.weights.size else 1
        return 0

    return run
