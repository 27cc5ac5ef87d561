"""Twins for linear scores and classes."""

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.fallback.common.strips import (
    BATCH,
    Workroom,
    prepare,
    score_batch,
    score_one,
    store_batch,
    turn_strip,
    write_batch,
)
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.dispatch import Chunk, Twin, twin
from gpugnok.fallback.runtime.jit import compiled
from gpugnok.fallback.runtime.scratch import aligned_zeros
from gpugnok.ops.common.scores import ChooseClass, Score, Scorers, Softmax


class Scoring:
    """Writes rows' scores into a row-major result."""

    def __init__(self, scorers: Scorers) -> None:
        self._room = prepare(scorers)
        self._lines = aligned_zeros((BATCH, self._room.labels.size), scorers.lines.dtype)

    def __call__(self, values: Array, scores: Array) -> None:
        _score(values, self._room, self._lines, scores.reshape(len(values), -1))


@twin.register
def _(op: Score, width: int, dtype: DType) -> Twin:
    score = Scoring(op.scorers)

    def run(chunk: Chunk) -> int:
        score(chunk.values, chunk.fields[op.output])
        chunk.totals[0] += not np.isfinite(chunk.fields[op.output]).all()
        return 1

    return run


@compiled
def _score(values: Array, room: Workroom, batch: Array, scores: Array) -> None:
    (n, width), lines, strip = values.shape, simd.pointer_to(batch), room.labels.size
    for top in range(0, n, strip):
        rows, count = simd.advance(simd.pointer_to(values), top * width), min(strip, n - top)
        turn_strip(rows, count, width, room)
        for first in range(0, room.offsets.size, BATCH):
            if scores.shape[1] == 1:
                simd.store(lines, 0, score_one(rows, width, room))
            else:
                store_batch(lines, score_batch(rows, width, room, first))
            write_batch(lines, scores, top, count, first)


def _by_class(scores: Array) -> Array:
    """A line for each class, so that NumPy's loops run along the rows."""
    return np.stack([np.zeros_like(scores), scores]) if scores.ndim == 1 else scores.T.copy()


@twin.register
def _(op: Softmax, width: int, dtype: DType) -> Twin:
    def run(chunk: Chunk) -> int:
        gaps = _by_class(chunk.fields[op.scores])
        gaps -= gaps.max(axis=0)
        powers, below = np.exp(gaps), gaps < 0
        # All but one best class, summed apart from its 1 so that a small rest keeps its digits.
        rest = (powers * below).sum(axis=0) + (op.classes - 1 - below.sum(axis=0, dtype=dtype))
        result = gaps - np.log1p(rest) if op.logarithm else powers / (1 + rest)
        chunk.fields[op.output][:] = result.T
        return 0

    return run


@twin.register
def _(op: ChooseClass, width: int, dtype: DType) -> Twin:
    def run(chunk: Chunk) -> int:
        scores = chunk.fields[op.scores]
        best = (scores > 0).view(np.uint8) if scores.ndim == 1 else scores.argmax(axis=1)
        chunk.fields[op.output][:] = op.labels[best]
        return 0

    return run
