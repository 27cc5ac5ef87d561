"""CPU kernels for column statistics. Vectors run along a row; a strip of rows stays in cache."""

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, Array, DType
from gpugnok.fallback.common.accumulators import add_scaled, raise_to_key
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, cpu_kernel
from gpugnok.fallback.runtime.jit import compiled
from gpugnok.fallback.runtime.scratch import aligned_zeros, padded, padded_width
from gpugnok.ops.common.columns import ColumnRanges, ColumnSpread

_STRIP_ROWS = 32


@cpu_kernel.register
def _(op: ColumnRanges, width: int, dtype: DType) -> CpuKernel:
    state = aligned_zeros((3, padded_width(op.width, dtype)), dtype)
    state[0], state[1] = np.inf, -np.inf

    def run(chunk: Chunk) -> int:
        _ranges(
            chunk.targets if op.of_targets else chunk.values,
            chunk.weights,
            state,
            chunk.accumulators,
        )
        return int(not op.of_targets)

    return run


@compiled
def _ranges(values: Array, weights: Array, state: Array, out: Array) -> None:
    count, width = values.shape
    rows, accumulators, lows = (
        simd.pointer_to(values),
        simd.pointer_to(out),
        simd.pointer_to(state),
    )
    highs, probes = simd.advance(lows, state.shape[1]), simd.advance(lows, 2 * state.shape[1])
    for top in range(0, count, _STRIP_ROWS):
        for j in range(0, width, simd.lanes(rows)):
            low, high, probe = simd.load(lows, j), simd.load(highs, j), simd.load(probes, j)
            for row in range(top, min(top + _STRIP_ROWS, count)):
                simd.prefetch(rows, (row + _STRIP_ROWS) * width + j)
                x = simd.load_first(rows, row * width + j, width - j)
                zero = simd.subtract(x, x)  # NaN for a NaN or an infinity
                probe, x = simd.add(probe, zero), simd.add(x, zero)
                if weights.size == 0 or weights[row] > 0:
                    low, high = simd.if_less(x, low, x, low), simd.if_less(high, x, x, high)
            simd.store(lows, j, low)
            simd.store(highs, j, high)
            simd.store(probes, j, probe)
    for j in range(width):
        raise_to_key(accumulators, j, np.float64(highs[j]))
        raise_to_key(accumulators, width + j, -np.float64(lows[j]))
        accumulators[2 * width + j] = probes[j] != 0


@cpu_kernel.register
def _(op: ColumnSpread, width: int, dtype: DType) -> CpuKernel:
    width = len(op.shift)
    pitch = padded_width(width, dtype)
    rule = padded(np.stack([op.shift, op.shrink, np.repeat(op.scale.factors, width)]), (3, pitch))
    sums = aligned_zeros((3, pitch), np.float64)

    def run(chunk: Chunk) -> int:
        _spread(
            chunk.targets if op.of_targets else chunk.values,
            chunk.weights,
            rule,
            op.scale.row_limit,
            sums,
            chunk.accumulators,
        )
        return int(not op.of_targets)

    return run


@compiled
def _spread(
    values: Array, weights: Array, rule: Array, row_limit: float, sums: Array, out: Array
) -> None:
    (count, width), pitch = values.shape, sums.shape[1]
    rows, accumulators = simd.pointer_to(values), simd.pointer_to(out)
    shifts, firsts = simd.pointer_to(rule), simd.pointer_to(sums)
    factors, seconds = simd.advance(shifts, 2 * pitch), simd.advance(firsts, pitch)
    for start in range(0, count, BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, count)
        for top in range(start, stop, _STRIP_ROWS):
            for j in range(0, width, simd.lanes(rows)):
                like = simd.load_first(rows, 0, 0)
                shift, shrink = (
                    simd.load_like(shifts, j, like),
                    simd.load_like(shifts, pitch + j, like),
                )
                first, second = simd.load_like(firsts, j, like), simd.load_like(seconds, j, like)
                for row in range(top, min(top + _STRIP_ROWS, stop)):
                    simd.prefetch(rows, (row + _STRIP_ROWS) * width + j)
                    weight = weights[row] if weights.size else 1.0
                    if weight > 0:
                        x = simd.widen(simd.load_first(rows, row * width + j, width - j))
                        z = simd.multiply(simd.subtract(x, shift), shrink)
                        term = simd.multiply(simd.splat(weight, z), z)
                        first, second = simd.add(first, term), simd.fma(term, z, second)
                simd.store(firsts, j, first)
                simd.store(seconds, j, second)
        weight_sum = 0.0 if weights.size else float(stop - start)
        for row in range(start, stop if weights.size else start):
            weight_sum += weights[row]
        firsts[2 * pitch] = weight_sum
        for part in range(3):
            part_sums, length = simd.advance(firsts, part * pitch), width if part < 2 else 1
            limit = (stop - start) * row_limit
            add_scaled(
                accumulators, 1 + part * width, 2 * width + 1, part_sums, factors, length, limit
            )
