"""CPU kernels for the sums behind a model's quality."""

import numpy as np
from numpy import float64, int64, uint64

from gpugnok.arrays import BLOCK_ROWS, Array, DType
from gpugnok.fallback.common.accumulators import add_exact
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, cpu_kernel
from gpugnok.fallback.runtime.jit import compiled
from gpugnok.fallback.runtime.simd import pointer_to
from gpugnok.fixedpoint import EXACT_DIGITS
from gpugnok.ops.common.metrics import LOSS_BOUND, ClassTallies, ResidualSums, ScoreRanks

# Searches take each step together for this many rows, so none waits for its own last load.
_TILE_ROWS = 256


def _inputs(chunk: Chunk, op: ResidualSums | ClassTallies | ScoreRanks) -> tuple[Array, ...]:
    scores = chunk.row_buffers[op.scores].reshape(chunk.count, -1)
    if op.truth is None:
        return scores, chunk.targets, chunk.weights
    targets, weights = (chunk.row_buffers[row_buffer].view() for row_buffer in op.truth)
    targets.flags.writeable = weights.flags.writeable = False  # or Numba compiles another copy
    return scores, targets[:, None], weights


@cpu_kernel.register
def _(op: ResidualSums, width: int, dtype: DType) -> CpuKernel:
    def run(chunk: Chunk) -> int:
        _residuals(*_inputs(chunk, op), chunk.accumulators)
        return 0

    return run


@cpu_kernel.register
def _(op: ClassTallies, width: int, dtype: DType) -> CpuKernel:
    def run(chunk: Chunk) -> int:
        least = float(np.finfo(dtype).eps)
        _tally(*_inputs(chunk, op), op.logits, op.scale, least, chunk.accumulators)
        return 0

    return run


@cpu_kernel.register
def _(op: ScoreRanks, width: int, dtype: DType) -> CpuKernel:
    marks = op.marks.astype(dtype)

    def run(chunk: Chunk) -> int:
        _rank(*_inputs(chunk, op), marks, op.scale, chunk.accumulators)
        return 0

    return run


@compiled
def _residuals(scores: Array, targets: Array, weights: Array, accumulators: Array) -> None:
    for top in range(0, len(scores), BLOCK_ROWS):
        for column in range(scores.shape[1]):
            squares = sizes = 0.0
            for row in range(top, min(top + BLOCK_ROWS, len(scores))):
                weight = weights[row] if weights.size else 1.0
                if weight > 0:
                    size = abs(float64(targets[row, column]) - scores[row, column])
                    squares, sizes = squares + weight * size * size, sizes + weight * size
            add_exact(pointer_to(accumulators), 1 + 2 * column * EXACT_DIGITS, squares)
            add_exact(pointer_to(accumulators), 1 + (2 * column + 1) * EXACT_DIGITS, sizes)


@compiled
def _tally(
    scores: Array, targets: Array, weights: Array, logits: bool, scale: float, least: float,
    accumulators: Array,
) -> None:  # fmt: skip
    columns = scores.shape[1]
    for row in range(len(scores)):
        units = np.rint((weights[row] if weights.size else 1.0) * scale)
        if not units > 0:
            continue
        true, best, top = int64(targets[row, 0]), 0, float64(scores[row, 0])
        if columns == 1:
            best, chance = int(top > 0), 1 / (1 + np.exp(-top if true else top))
        else:
            for c in range(1, columns):
                if scores[row, c] > top:
                    best, top = c, float64(scores[row, c])
            chance = float64(scores[row, true])
            if logits:
                whole = 0.0
                for c in range(columns):
                    whole += np.exp(scores[row, c] - top)
                chance = np.exp(chance - top) / whole
        loss = -np.log(min(max(chance, least), 1 - least))
        accumulators[0] += uint64(np.rint(units * loss / LOSS_BOUND))
        accumulators[1 + 3 * true] += uint64(units)
        accumulators[2 + 3 * best] += uint64(units)
        accumulators[3 + 3 * true] += uint64(units * (best == true))


@compiled
def _rank(
    scores: Array, targets: Array, weights: Array, marks: Array, scale: float, accumulators: Array
) -> None:
    rows, below = np.empty(_TILE_ROWS + 1, int64), np.empty(_TILE_ROWS, uint64)
    values = np.empty(_TILE_ROWS, marks.dtype)
    for top in range(0, len(scores), _TILE_ROWS):
        count = 0
        for row in range(top, min(top + _TILE_ROWS, len(scores))):
            rows[count] = row
            count += weights.size == 0 or weights[row] > 0
        for i in range(count):
            values[i], below[i] = scores[rows[i], -1], 0
        left = uint64(len(marks))
        while left > 1:
            half = left >> uint64(1)
            for i in range(count):
                below[i] += half * uint64(marks[below[i] + half] <= values[i])
            left -= half
        for i in range(count):
            row, mark = rows[i], marks[below[i]]
            place = 2 * int64(below[i]) + (values[i] >= mark) + (values[i] > mark)
            units = np.rint((weights[row] if weights.size else 1.0) * scale)
            accumulators[2 * place + int64(targets[row, 0])] += uint64(units)
