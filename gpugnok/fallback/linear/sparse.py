"""CPU kernels for linear models on sparse rows. A strip stays in cache from scores to gradient."""

import numpy as np
from numpy import float64, int64, uint64

from gpugnok.arrays import BLOCK_ROWS, Array
from gpugnok.fallback.common.accumulators import add_exact
from gpugnok.fallback.common.sparse import SparseKernel, add_term, score_row, sparse_kernel
from gpugnok.fallback.linear.families import RowData, RowLoss, row_data, row_loss, to_residuals
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.dispatch import Chunk
from gpugnok.fallback.runtime.jit import compiled
from gpugnok.fallback.runtime.simd import pointer_to
from gpugnok.fixedpoint import OVERFLOW_OFFSET
from gpugnok.ops.common.sparse import Csr
from gpugnok.ops.linear.logistic import GRADIENT_OFFSET, LOSS_OFFSET
from gpugnok.ops.linear.sparse import SparseGram, SparseLossAndGradient


@sparse_kernel.register
def _(op: SparseLossAndGradient) -> SparseKernel:
    loss, room = row_loss(op.dense, op.slopes.dtype), np.empty(len(op.offsets))

    def run(chunk: Chunk, rows: Csr) -> int:
        _loss_and_gradient(
            *(*rows, row_data(op.dense, chunk), loss, op.slopes, op.offsets, room),
            *(op.factors, op.dense.scale.row_limit, chunk.accumulators),
        )
        return 1

    return run


@compiled
def _loss_and_gradient(
    row_starts: Array, row_columns: Array, row_values: Array, data: RowData, loss: RowLoss,
    slopes: Array, offsets: Array, room: Array, column_factors: Array, limit: float, result: Array,
) -> None:  # fmt: skip
    starts, columns = pointer_to(row_starts), pointer_to(row_columns)
    values, factors = pointer_to(row_values), pointer_to(column_factors)
    lines, own = pointer_to(loss.lines), pointer_to(room)
    sums, overflows = simd.advance(pointer_to(result), GRADIENT_OFFSET), 0
    n, width, scored = len(row_starts) - 1, len(column_factors) - 1, offsets.size
    strip, zero = simd.strip_rows(lines), simd.splat(0, simd.load_strip(lines, 0))

    for start in range(0, n, BLOCK_ROWS):
        stop, losses = min(start + BLOCK_ROWS, n), zero
        for top in range(start, stop, strip):
            count = min(strip, stop - top)
            for r in range(count):
                first, last = starts[top + r], starts[top + r + 1]
                score_row(columns, values, first, last, pointer_to(slopes), offsets, own)
                for c in range(scored):
                    lines[c * strip + r] = own[c]
            losses = to_residuals(loss, data, top, count, losses)

            for c in range(scored):
                mine, step = simd.advance(sums, 2 * c), 2 * scored
                for r in range(count):
                    residual = float64(lines[c * strip + r])
                    if residual == 0:  # so the row may have no weight, and values out of range
                        continue
                    for at in range(starts[top + r], starts[top + r + 1]):
                        j = int64(columns[at])
                        term = residual * values[at] * factors[j]
                        overflows += add_term(mine, j * step, j * step + 1, term, limit)
                    term = residual * factors[width]
                    overflows += add_term(mine, width * step, width * step + 1, term, limit)
        add_exact(pointer_to(result), LOSS_OFFSET, float64(simd.total(losses)))
    result[OVERFLOW_OFFSET] += uint64(overflows)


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
