"""CPU kernels for linear scores and classes."""

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.fallback.common.strips import (
    BATCH,
    StripScratch,
    prepare,
    score_batch,
    score_one,
    store_batch,
    turn_strip,
    write_batch,
)
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, cpu_kernel
from gpugnok.fallback.runtime.jit import compiled
from gpugnok.fallback.runtime.scratch import aligned_zeros
from gpugnok.ops.common.scores import ChooseClass, Coefficients, Score, Softmax

_SIGNS = np.array([[-1], [1]], np.float32)


class Scoring:
    """Writes rows' scores into a row-major result."""

    def __init__(self, coefficients: Coefficients) -> None:
        self._scratch = prepare(coefficients)
        self._lines = aligned_zeros((BATCH, self._scratch.labels.size), coefficients.lines.dtype)

    def __call__(self, values: Array, scores: Array) -> None:
        _score(values, self._scratch, self._lines, scores.reshape(len(values), -1))


@cpu_kernel.register
def _(op: Score, width: int, dtype: DType) -> CpuKernel:
    score = Scoring(op.coefficients)

    def run(chunk: Chunk) -> int:
        score(chunk.values, chunk.row_buffers[op.output])
        chunk.accumulators[0] += not np.isfinite(chunk.row_buffers[op.output]).all()
        return 1

    return run


@compiled
def _score(values: Array, scratch: StripScratch, batch: Array, scores: Array) -> None:
    (n, width), lines, strip = values.shape, simd.pointer_to(batch), scratch.labels.size
    for top in range(0, n, strip):
        rows, count = simd.advance(simd.pointer_to(values), top * width), min(strip, n - top)
        turn_strip(rows, count, width, scratch)
        for first in range(0, scratch.offsets.size, BATCH):
            if scores.shape[1] == 1:
                simd.store(lines, 0, score_one(rows, width, scratch))
            else:
                store_batch(lines, score_batch(rows, width, scratch, first))
            write_batch(lines, scores, top, count, first)


def _gaps(scores: Array) -> Array:
    """Each score less its row's best. A line for each class makes NumPy loop along the rows."""
    if scores.ndim == 1:
        return np.minimum(_SIGNS * scores, 0)
    gaps = scores.T.copy()
    gaps -= gaps.max(axis=0)
    return gaps


@cpu_kernel.register
def _(op: Softmax, width: int, dtype: DType) -> CpuKernel:
    def run(chunk: Chunk) -> int:
        gaps = _gaps(chunk.row_buffers[op.scores])
        powers = np.exp(gaps)
        # All but one best class, summed apart from its 1 so that a small rest keeps its digits.
        if len(gaps) == 2:
            rest = np.minimum(powers[0], powers[1])
        else:
            below = gaps < 0
            lesser = powers * below
            # NumPy adds the lines in order, unless they have one value each.
            rest = lesser.sum(axis=0) if chunk.count > 1 else lesser.cumsum(axis=0)[-1]
            rest += op.classes - 1 - below.sum(axis=0, dtype=dtype)
        result = gaps - np.log1p(rest) if op.logarithm else powers / (1 + rest)
        chunk.row_buffers[op.output][:] = result.T
        return 0

    return run


@cpu_kernel.register
def _(op: ChooseClass, width: int, dtype: DType) -> CpuKernel:
    def run(chunk: Chunk) -> int:
        scores = chunk.row_buffers[op.scores]
        best = (scores > 0).view(np.uint8) if scores.ndim == 1 else scores.argmax(axis=1)
        chunk.row_buffers[op.output][:] = op.labels[best]
        return 0

    return run
