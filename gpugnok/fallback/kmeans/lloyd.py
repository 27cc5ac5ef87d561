"""CPU kernels for k-means. Each lane scores one row, so choosing a centre never crosses lanes."""

from typing import Any

import numpy as np
from numpy import uint64

from gpugnok.arrays import BLOCK_ROWS, Array, DType
from gpugnok.fallback.common.accumulators import Pointer, add_exact, add_scaled
from gpugnok.fallback.common.strips import (
    BATCH,
    StripScratch,
    add_column,
    prepare,
    start_batch,
    store_batch,
    turn_strip,
    write_batch,
)
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, cpu_kernel
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.scratch import aligned_zeros
from gpugnok.ops.kmeans import lloyd as ops
from gpugnok.ops.kmeans.lloyd import FINGERPRINT_OFFSET, INERTIA_OFFSET, SUMS_OFFSET

# Adding to a sum that the last row just stored waits on that store. So neighbouring rows add to
# different copies of the sums: up to this many, while all fit well inside the first cache.
_MOST_COPIES, _COPIES_BYTES = 8, 8 << 10
# Rows are fetched this many strips ahead: the first half of a strip while one is labelled, and the
# second while it is summed. Spread so evenly, the requests overlap all the arithmetic.
_STRIPS_AHEAD = 2


@inner
def _keep_better(score: Any, centre: int, best: Any, label: Any) -> tuple[Any, Any]:
    label = simd.if_less(score, best, simd.splat_label(centre, score), label)
    return simd.if_less(score, best, score, best), label


@inner
def _label_strip(rows: Pointer, count: int, width: int, scratch: StripScratch) -> None:
    columns = turn_strip(rows, count, width, scratch)
    like = simd.load_strip(columns, 0)
    best, label = simd.splat(np.inf, like), simd.splat_label(0, like)
    strip, pitch, scores = simd.strip_rows(rows), scratch.origin.size, scratch.offsets.size
    ahead = simd.advance(rows, _STRIPS_AHEAD * strip * width)
    step = (strip * BATCH // 2 + scores - 1) // scores
    for c in range(0, scores, BATCH):
        batch = start_batch(scratch, c)
        lines = simd.advance(simd.pointer_to(scratch.negated), c * pitch)
        for j in range(width):
            simd.prefetch_far(ahead, j * step)
            batch = add_column(batch, columns, lines, pitch, j)
        ahead = simd.advance(ahead, width * step)
        s0, s1, s2, s3 = batch
        best, label = _keep_better(s0, c, best, label)
        best, label = _keep_better(s1, c + 1, best, label)
        best, label = _keep_better(s2, c + 2, best, label)
        best, label = _keep_better(s3, c + 3, best, label)
    simd.store(simd.pointer_to(scratch.labels), 0, label)


@inner
def _second_half_ahead(rows: Pointer, width: int) -> Pointer:
    return simd.advance(rows, (2 * _STRIPS_AHEAD + 1) * (simd.strip_rows(rows) // 2) * width)


@inner
def _add_to(sums: Pointer, at: int, terms: Any) -> None:
    simd.store(sums, at, simd.add(simd.load_like(sums, at, terms), terms))


@cpu_kernel.register
def _(op: ops.AssignAndSum, width: int, dtype: DType) -> CpuKernel:
    scratch = prepare(op.centres)
    k, copies = len(op.centres), _MOST_COPIES
    while copies > 1 and copies * k * scratch.origin.nbytes > _COPIES_BYTES:
        copies //= 2
    residuals = aligned_zeros((copies, k, scratch.origin.size), dtype)
    cluster_weights = np.zeros((copies, k))

    def run(chunk: Chunk) -> int:
        _assign_and_sum(
            *(chunk.values, chunk.weights, chunk.first_row, scratch, residuals, cluster_weights),
            *(op.scale.factors, op.scale.row_limit, chunk.accumulators),
        )
        return 1

    return run


@compiled
def _assign_and_sum(
    values: Array, row_weights: Array, first_row: int, scratch: StripScratch, residual_sums: Array,
    weight_sums: Array, factors: Array, row_limit: float, out: Array,
) -> None:  # fmt: skip
    (n, width), (copies, k, pitch) = values.shape, residual_sums.shape
    residuals, cluster_weights = simd.pointer_to(residual_sums), simd.pointer_to(weight_sums)
    origin, negated = simd.pointer_to(scratch.origin), simd.pointer_to(scratch.negated)
    labels, weights = simd.pointer_to(scratch.labels), simd.pointer_to(row_weights)
    accumulators, strip = simd.pointer_to(out), simd.strip_rows(origin)
    weighted, lanes = row_weights.size > 0, simd.lanes(origin)
    zeros, fingerprint = simd.load_first_pair(origin, 0, 0), uint64(0)

    for start in range(0, n, BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, n)
        inertia = 0.0
        for top in range(start, stop, strip):
            rows, count = simd.advance(simd.pointer_to(values), top * width), min(strip, stop - top)
            _label_strip(rows, count, width, scratch)

            own_weights, ahead = simd.advance(weights, top), _second_half_ahead(rows, width)
            for r in range(count):
                z = uint64(first_row + top + r) * uint64(0x9E3779B97F4A7C15)
                counted = not weighted or own_weights[r] > 0
                fingerprint += (z ^ z >> uint64(29)) * uint64(labels[r] * counted)

            if width <= lanes and not weighted:  # the loop below, in one register for two
                narrow_squares, narrow_shift = simd.load_first(origin, 0, 0), simd.load(origin, 0)
                for r in range(count):
                    simd.prefetch_far(ahead, r * width >> 1)
                    slot = (r & copies - 1) * k + labels[r]
                    row = simd.subtract(simd.load_first(rows, r * width, width), narrow_shift)
                    gap = simd.add(row, simd.load(negated, labels[r] * pitch))
                    _add_to(residuals, slot * pitch, gap)
                    narrow_squares = simd.fma(gap, gap, narrow_squares)
                    cluster_weights[slot] += 1.0
                inertia += simd.total(narrow_squares)
                continue

            squares = zeros
            for j in range(0, width, 2 * lanes):
                shift, step = simd.load_like(origin, j, zeros), min(width - j, 2 * lanes)
                for r in range(count):
                    simd.prefetch_far(ahead, j * strip + r * step >> 1)
                    label, weight = labels[r], own_weights[r] if weighted else 1.0
                    if not weight > 0:
                        continue
                    slot = (r & copies - 1) * k + label
                    x = simd.subtract(simd.load_first_pair(rows, r * width + j, width - j), shift)
                    term = residual = simd.add(x, simd.load_like(negated, label * pitch + j, x))
                    if weighted:
                        term = simd.multiply(simd.splat(own_weights[r], x), residual)
                    _add_to(residuals, slot * pitch + j, term)
                    squares = simd.fma(term, residual, squares)
                    if j == 0:
                        cluster_weights[slot] += weight
            inertia += simd.total(squares)

        add_exact(accumulators, INERTIA_OFFSET, inertia)
        _fold(residuals, copies, k * pitch)
        _fold(cluster_weights, copies, k)
        scales, low, limit = simd.pointer_to(factors), k * (width + 1), (stop - start) * row_limit
        for c in range(k):
            if cluster_weights[c] > 0:
                first, sums = SUMS_OFFSET + c * (width + 1), simd.advance(residuals, c * pitch)
                add_scaled(accumulators, first, low, sums, scales, width, limit)
                weight_sum, scale = simd.advance(cluster_weights, c), simd.advance(scales, width)
                add_scaled(accumulators, first + width, low, weight_sum, scale, 1, limit)
    accumulators[FINGERPRINT_OFFSET] += fingerprint


@inner
def _fold(sums: Pointer, copies: int, size: int) -> None:
    """Add the later copies to the first, and clear them."""
    for copy in range(1, copies):
        for i in range(size):
            sums[i] += sums[copy * size + i]
            sums[copy * size + i] = 0


@cpu_kernel.register
def _(op: ops.Nearest, width: int, dtype: DType) -> CpuKernel:
    scratch = prepare(op.centres)

    def run(chunk: Chunk) -> int:
        labels, distances = chunk.row_buffers[ops.LABELS], chunk.row_buffers[ops.SQUARED_DISTANCES]
        _nearest(
            chunk.values,
            chunk.weights,
            scratch,
            op.first_label,
            labels,
            distances,
            chunk.accumulators,
        )
        return 1

    return run


@compiled
def _nearest(
    values: Array, weights: Array, scratch: StripScratch, first_label: int, labels: Array,
    distances: Array, out: Array,
) -> None:  # fmt: skip
    (n, width), pitch = values.shape, scratch.origin.size
    origin, negated = simd.pointer_to(scratch.origin), simd.pointer_to(scratch.negated)
    found, strip = simd.pointer_to(scratch.labels), simd.strip_rows(origin)
    for start in range(0, n, BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, n)
        inertia = 0.0
        for top in range(start, stop, strip):
            rows, count = simd.advance(simd.pointer_to(values), top * width), min(strip, stop - top)
            _label_strip(rows, count, width, scratch)
            ahead = _second_half_ahead(rows, width)
            for r in range(count):
                squares = simd.splat(0, simd.load(origin, 0))
                for j in range(0, width, simd.lanes(rows)):
                    simd.prefetch_far(ahead, r * width + j >> 1)
                    x = simd.load_first(rows, r * width + j, width - j)
                    x = simd.subtract(x, simd.load(origin, j))
                    residual = simd.add(x, simd.load(negated, found[r] * pitch + j))
                    squares = simd.fma(residual, residual, squares)
                row, distance = uint64(top + r), simd.total(squares)
                if first_label == 0 or distance < distances[row]:
                    labels[row], distances[row] = first_label + found[r], distance
                weight = np.float64(weights[row]) if weights.size else 1.0
                if weight > 0:
                    inertia += weight * distances[row]
        add_exact(simd.pointer_to(out), INERTIA_OFFSET, inertia)


@cpu_kernel.register
def _(op: ops.LabelWeights, width: int, dtype: DType) -> CpuKernel:
    sums, factors = np.zeros(op.count), np.repeat(op.scale.factors, op.count)

    def run(chunk: Chunk) -> int:
        labels = chunk.row_buffers[ops.LABELS]
        _label_weights(labels, chunk.weights, sums, factors, op.scale.row_limit, chunk.accumulators)
        return 0

    return run


@compiled
def _label_weights(
    labels: Array, weights: Array, sums: Array, factors: Array, row_limit: float, out: Array
) -> None:
    for start in range(0, labels.size, BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, labels.size)
        for row in range(start, stop):
            sums[labels[row]] += weights[row] if weights.size else 1.0
        add_scaled(
            simd.pointer_to(out), SUMS_OFFSET, sums.size, simd.pointer_to(sums),
            simd.pointer_to(factors), sums.size, (stop - start) * row_limit,
        )  # fmt: skip


@cpu_kernel.register
def _(op: ops.Distances, width: int, dtype: DType) -> CpuKernel:
    scratch = prepare(op.centres)
    squares = aligned_zeros((BATCH, scratch.labels.size), dtype)

    def run(chunk: Chunk) -> int:
        _distances(chunk.values, scratch, squares, chunk.row_buffers[op.output])
        return 1

    return run


@inner
def _plus_square(total: Any, x: Any, negated: float) -> Any:
    gap = simd.add(x, simd.splat(negated, x))
    return simd.fma(gap, gap, total)


@compiled
def _distances(values: Array, scratch: StripScratch, squares: Array, distances: Array) -> None:
    (n, width), pitch = values.shape, scratch.origin.size
    sums, strip = simd.pointer_to(squares), scratch.labels.size
    for top in range(0, n, strip):
        rows, count = simd.advance(simd.pointer_to(values), top * width), min(strip, n - top)
        columns = turn_strip(rows, count, width, scratch)
        for c in range(0, scratch.offsets.size, BATCH):
            centre = simd.advance(simd.pointer_to(scratch.negated), c * pitch)
            s0 = s1 = s2 = s3 = simd.splat(0, simd.load_strip(columns, 0))
            for j in range(width):
                x = simd.load_strip(columns, j * strip)
                s0, s1 = _plus_square(s0, x, centre[j]), _plus_square(s1, x, centre[pitch + j])
                s2 = _plus_square(s2, x, centre[2 * pitch + j])
                s3 = _plus_square(s3, x, centre[3 * pitch + j])
            store_batch(sums, (s0, s1, s2, s3))
            for i in range(BATCH * strip):
                sums[i] = np.sqrt(sums[i])
            write_batch(sums, distances, top, count, c)
