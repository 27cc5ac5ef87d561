"""CPU kernels on sparse rows: expansion, column statistics, linear scores and taking rows.

Each entry's term becomes an integer by itself, so no work is done for an absent entry, and the
order of the rows cannot change a sum.
"""

from collections.abc import Callable
from functools import cache, singledispatch

import numpy as np
from numpy import float64, int64, uint64

from gpugnok.arrays import Array
from gpugnok.fallback.common.accumulators import Pointer, raise_to_key
from gpugnok.fallback.runtime.dispatch import Chunk
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.simd import pointer_to
from gpugnok.fixedpoint import LOW_BITS, OVERFLOW_OFFSET
from gpugnok.ops.base import Op
from gpugnok.ops.common.columns import ColumnRanges, ColumnSpread
from gpugnok.ops.common.sampling import TakeRows
from gpugnok.ops.common.scores import Score
from gpugnok.ops.common.sparse import Csr, import_sparse_backend, uncentred

#: Runs an op on a chunk, whose rows it is given, and returns how many times it scanned them.
SparseKernel = Callable[[Chunk, Csr], int]


@singledispatch
def sparse_kernel(op: Op) -> SparseKernel:
    """Prepare an op for one thread, with working memory of its own."""
    raise NotImplementedError(f"{type(op).__name__} has no sparse CPU kernel")


@cache
def has_sparse_kernel(kind: type) -> bool:
    import_sparse_backend(kind, "gpugnok.fallback")
    return sparse_kernel.dispatch(kind) is not sparse_kernel.dispatch(Op)


@inner
def add_term(sums: Pointer, high: int, low: int, scaled: float, limit: float) -> bool:
    """Add one term to the two accumulators of a scaled sum, and tell whether it overflowed."""
    fits = abs(scaled) <= limit
    whole = int64(scaled if fits else 0.0)
    sums[high] += uint64(whole)
    sums[low] += uint64(int64((scaled - whole if fits else 0.0) * 2.0**LOW_BITS))
    return not fits


@inner
def score_row(
    columns: Pointer, values: Pointer, start: int, stop: int, slopes: Pointer, offsets: Pointer,
    count: int, scores: Pointer,
) -> None:  # fmt: skip
    """A row's scores in float64, from the coefficients that `uncentred` gives."""
    if count == 1:
        score = offsets[0]
        for at in range(start, stop):
            score += float64(values[at]) * slopes[columns[at]]
        scores[0] = score
        return
    for c in range(count):
        scores[c] = offsets[c]
    for at in range(start, stop):
        value, line = float64(values[at]), int64(columns[at]) * count
        for c in range(count):
            scores[c] += value * slopes[line + c]


def expand(rows: Csr, into: Array) -> None:
    into.fill(0)
    _scatter(*rows, into)


@compiled
def _scatter(starts: Array, columns: Array, values: Array, into: Array) -> None:
    for row in range(len(into)):
        for at in range(starts[row], starts[row + 1]):
            into[row, columns[at]] = values[at]


@sparse_kernel.register
def _(op: ColumnRanges) -> SparseKernel:
    state = np.empty((op.width, 3))

    def run(chunk: Chunk, rows: Csr) -> int:
        _ranges(*rows, chunk.weights, state, chunk.accumulators)
        return 1

    return run


@compiled
def _ranges(
    starts: Array, columns: Array, values: Array, weights: Array, state: Array, out: Array
) -> None:
    """`state` has each column's least value, its greatest, and its count of entries."""
    width, counted, own = len(state), 0, pointer_to(state)
    state[:, 0], state[:, 1], state[:, 2] = np.inf, -np.inf, 0
    for row in range(len(starts) - 1):
        counts = weights.size == 0 or weights[row] > 0
        counted += counts
        for at in range(starts[row], starts[row + 1]):
            j, x = columns[at], float64(values[at])
            if x - x != 0:
                out[2 * width + j] = 1
            elif counts:
                own[3 * j], own[3 * j + 1] = min(own[3 * j], x), max(own[3 * j + 1], x)
            own[3 * j + 2] += counts
    for j in range(width):
        low, high = own[3 * j], own[3 * j + 1]
        if own[3 * j + 2] < counted:
            low, high = min(low, 0.0), max(high, 0.0)
        raise_to_key(pointer_to(out), j, high)
        raise_to_key(pointer_to(out), width + j, -low)


@sparse_kernel.register
def _(op: ColumnSpread) -> SparseKernel:
    def run(chunk: Chunk, rows: Csr) -> int:
        scale = op.scale.factors[0], op.scale.row_limit
        _spread(*rows, chunk.weights, op.shift, op.shrink, *scale, chunk.accumulators)
        return 1

    return run


@compiled
def _spread(
    starts: Array, columns: Array, values: Array, weights: Array, shift: Array, shrink: Array,
    factor: float, limit: float, out: Array,
) -> None:  # fmt: skip
    """A column with an absent entry has zero in its range, and so a shift of zero."""
    width, sums, overflows = len(shift), pointer_to(out), 0
    count = 2 * width + 1
    for row in range(len(starts) - 1):
        weight = (weights[row] if weights.size else 1.0) * factor
        if weight > 0:
            overflows += add_term(sums, count, 2 * count, weight, limit)
            for at in range(starts[row], starts[row + 1]):
                j = int64(columns[at])
                z = (values[at] - shift[j]) * shrink[j]
                overflows += add_term(sums, 1 + j, 1 + count + j, weight * z, limit)
                j += width
                overflows += add_term(sums, 1 + j, 1 + count + j, weight * z * z, limit)
    sums[OVERFLOW_OFFSET] += uint64(overflows)


@sparse_kernel.register
def _(op: Score) -> SparseKernel:
    slopes, offsets = uncentred(op.coefficients)

    def run(chunk: Chunk, rows: Csr) -> int:
        scores = chunk.row_buffers[op.output].reshape(chunk.count, -1)
        _score(*rows, slopes, offsets, np.empty(len(offsets)), scores)
        chunk.accumulators[0] += not np.isfinite(scores).all()
        return 1

    return run


@compiled
def _score(
    starts: Array, columns: Array, values: Array, slopes: Array, offsets: Array, room: Array,
    scores: Array,
) -> None:  # fmt: skip
    indices, entries, own = pointer_to(columns), pointer_to(values), pointer_to(room)
    lines, at_zero, count = pointer_to(slopes), pointer_to(offsets), offsets.size
    for row in range(len(scores)):
        score_row(indices, entries, starts[row], starts[row + 1], lines, at_zero, count, own)
        for c in range(count):
            scores[row, c] = own[c]


@sparse_kernel.register
def _(op: TakeRows) -> SparseKernel:
    def run(chunk: Chunk, rows: Csr) -> int:
        table = chunk.accumulators.view(np.float64).reshape(-1, op.width + 1)
        places = op.numbers - chunk.first_row
        for wanted in np.flatnonzero((places >= 0) & (places < chunk.count)).tolist():
            row = places[wanted]
            own = slice(rows.starts[row], rows.starts[row + 1])
            table[wanted, rows.columns[own]] = rows.values[own]
            table[wanted, -1] = chunk.weights[row] if chunk.weights.size else 1
        return 0

    return run
