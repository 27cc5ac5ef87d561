"""CPU kernels for linear models on sparse rows. A strip stays in cache from scores to gradient."""

from typing import NamedTuple

import numpy as np
from numpy import float64, uint64

from gpugnok.arrays import BLOCK_ROWS, Array
from gpugnok.fallback.common.accumulators import Pointer, add_exact
from gpugnok.fallback.common.sparse import SparseKernel, add_term, score_row, sparse_kernel
from gpugnok.fallback.linear.families import RowData, RowLoss, row_data, row_loss, to_residuals
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.dispatch import Chunk
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.simd import pointer_to
from gpugnok.fixedpoint import OVERFLOW_OFFSET
from gpugnok.ops.common.sparse import Csr
from gpugnok.ops.linear.logistic import GRADIENT_OFFSET, LOSS_OFFSET
from gpugnok.ops.linear.sparse import SparseGram, SparseLossAndGradient

# A block's sums are gathered as floats if it has an entry for every so many columns. Looking at a
# column takes about this share of the time in which a term becomes an integer.
_COLUMNS_AN_ENTRY = 4
# Past this many sums the floats would not stay in cache.
_MOST_GATHERED = 1 << 18


class _Gradient(NamedTuple):
    factors: Array
    row_limit: float
    #: A block's sums, laid out as the accumulators are. It is empty if there are too many.
    gathered: Array
    #: Room for the places of those that are not zero, and for a row's scores or residuals.
    places: Array
    row: Array


@sparse_kernel.register
def _(op: SparseLossAndGradient) -> SparseKernel:
    loss, scored = row_loss(op.dense, op.slopes.dtype), len(op.offsets)
    size = count if (count := scored * len(op.factors)) <= _MOST_GATHERED else 0
    room = np.zeros(size), np.empty(size + 1, np.int32), np.empty(scored)
    gradient = _Gradient(op.factors, op.dense.scale.row_limit, *room)

    def run(chunk: Chunk, rows: Csr) -> int:
        data = row_data(op.dense, chunk)
        _loss_and_gradient(*rows, data, loss, op.slopes, op.offsets, gradient, chunk.accumulators)
        return 1

    return run


@compiled
def _loss_and_gradient(
    row_starts: Array, row_columns: Array, row_values: Array, data: RowData, loss: RowLoss,
    slopes: Array, offsets: Array, gradient: _Gradient, result: Array,
) -> None:  # fmt: skip
    """How a block is summed depends on its own rows alone, and so not on the partitions."""
    starts, columns = pointer_to(row_starts), pointer_to(row_columns)
    values, factors = pointer_to(row_values), pointer_to(gradient.factors)
    lines, own, gathered = (
        pointer_to(loss.lines),
        pointer_to(gradient.row),
        pointer_to(gradient.gathered),
    )
    sums, overflows = simd.advance(pointer_to(result), GRADIENT_OFFSET), 0
    n, width, scored = len(row_starts) - 1, len(gradient.factors) - 1, offsets.size
    strip, zero = simd.strip_rows(lines), simd.splat(0, simd.load_strip(lines, 0))
    coefficients, at_zero, limit = pointer_to(slopes), pointer_to(offsets), gradient.row_limit

    for start in range(0, n, BLOCK_ROWS):
        stop, losses = min(start + BLOCK_ROWS, n), zero
        entries = starts[stop] - starts[start]
        gathers = gradient.gathered.size > 0 and _COLUMNS_AN_ENTRY * entries >= width
        for top in range(start, stop, strip):
            count = min(strip, stop - top)
            for r in range(count):
                first, last = starts[top + r], starts[top + r + 1]
                score_row(columns, values, first, last, coefficients, at_zero, scored, own)
                for c in range(scored):
                    lines[c * strip + r] = own[c]
            losses = to_residuals(loss, data, top, count, losses)

            for c in range(scored):
                for r in range(count):
                    residual = float64(lines[c * strip + r])
                    if residual == 0:  # so the row may have no weight, and values out of range
                        continue
                    if gathers:
                        for at in range(starts[top + r], starts[top + r + 1]):
                            gathered[columns[at] * scored + c] += residual * values[at]
                        gathered[width * scored + c] += residual
                        continue
                    for at in range(starts[top + r], starts[top + r + 1]):
                        cell = 2 * (columns[at] * scored + c)
                        term = residual * values[at] * factors[columns[at]]
                        overflows += add_term(sums, cell, cell + 1, term, limit)
                    cell = 2 * (width * scored + c)
                    overflows += add_term(sums, cell, cell + 1, residual * factors[width], limit)
        add_exact(pointer_to(result), LOSS_OFFSET, float64(simd.total(losses)))
        if gathers:
            overflows += _add_gathered(gradient, sums, (stop - start) * limit)
    result[OVERFLOW_OFFSET] += uint64(overflows)


@inner
def _add_gathered(gradient: _Gradient, sums: Pointer, limit: float) -> int:
    """Add a block's sums to the accumulators, and clear them. They are listed with no branch."""
    gathered, places = pointer_to(gradient.gathered), pointer_to(gradient.places)
    factors, scored, count, overflows = pointer_to(gradient.factors), gradient.row.size, 0, 0
    for place in range(gradient.gathered.size):
        places[count] = place
        count += gathered[place] != 0
    for at in range(count):
        place = places[at]
        term = gathered[place] * factors[place if scored == 1 else place // scored]
        overflows += add_term(sums, 2 * place, 2 * place + 1, term, limit)
        gathered[place] = 0
    return overflows


@sparse_kernel.register
def _(op: SparseGram) -> SparseKernel:
    gram, places, z = op.stored, np.empty(op.stored.size, np.int64), np.empty(op.stored.size)

    def run(chunk: Chunk, rows: Csr) -> int:
        weights, dtype = chunk.weights.astype(np.float64), rows.values.dtype
        if gram.pair is not None:
            values = chunk.row_buffers[gram.pair.row_buffer]
            weights = values[:, gram.pair.first].astype(np.float64) * values[:, gram.pair.second]
        targets = chunk.targets if len(gram.shift) > op.width else np.empty((0, 0), dtype)
        scale = gram.scale.factors[0], gram.scale.row_limit
        _gram(
            *(*rows, targets.astype(np.float64), weights, gram.shift, gram.shrink, *scale),
            *(places, z, chunk.accumulators),
        )
        return 1

    return run


@compiled
def _gram(
    starts: Array, columns: Array, values: Array, targets: Array, weights: Array, shift: Array,
    shrink: Array, factor: float, limit: float, row_places: Array, row_z: Array, result: Array,
) -> None:  # fmt: skip
    size, overflows = len(shift) + 1, 0
    width, low = size - 1 - targets.shape[1], size * (size + 1) // 2
    places, z, sums = pointer_to(row_places), pointer_to(row_z), pointer_to(result)
    for row in range(len(starts) - 1):
        weight = (weights[row] if weights.size else 1.0) * factor
        if not weight > 0:
            continue
        count = starts[row + 1] - starts[row]
        for a in range(count):
            places[a], z[a] = columns[starts[row] + a], values[starts[row] + a]
        for target in range(targets.shape[1]):
            places[count], z[count] = width + target, targets[row, target]
            count += 1
        for a in range(count):
            z[a] = (z[a] - shift[places[a]]) * shrink[places[a]]
        places[count], z[count] = size - 1, 1.0
        for a in range(count + 1):
            line, scaled = 1 + places[a] * (2 * size - places[a] - 1) // 2, weight * z[a]
            for b in range(a, count + 1):
                cell = line + places[b]
                overflows += add_term(sums, cell, cell + low, scaled * z[b], limit)
    sums[OVERFLOW_OFFSET] += uint64(overflows)
