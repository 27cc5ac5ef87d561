"""The CPU kernel for logistic regression. A strip stays in cache from scores to gradient."""

from typing import Any, NamedTuple

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, Array, DType
from gpugnok.fallback.common.accumulators import Pointer, add_exact, add_scaled
from gpugnok.fallback.common.exponentials import exp, log1p
from gpugnok.fallback.common.strips import (
    BATCH,
    StripScratch,
    fetch_ahead,
    prepare,
    score_batch,
    store_batch,
    turn_strip,
)
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, cpu_kernel
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.scratch import aligned_zeros
from gpugnok.ops.linear.logistic import GRADIENT_OFFSET, LOSS_OFFSET, LossAndGradient

# A wider strip does not fit the first cache once transposed, so a lone score then runs along rows.
_WIDEST_TURNED = (12 << 10) // simd.STRIP_BYTES


class _Strips(NamedTuple):
    #: A line for each class: its scores, then its exponentials, then its residuals.
    classes: Array
    #: Three lines: the rows' classes, their weights, and one over their sums of exponentials.
    rows: Array
    #: A register of partial sums for each scored class and column, and one for its intercept.
    #: Along rows, it begins instead with one sum for each.
    gradient: Array
    sums: Array


@cpu_kernel.register
def _(op: LossAndGradient, width: int, dtype: DType) -> CpuKernel:
    scratch = prepare(op.coefficients)
    strip, lanes = scratch.labels.size, simd.REGISTER_BYTES // dtype.itemsize
    strips = _Strips(
        aligned_zeros((scratch.offsets.size + 1, strip), dtype),
        aligned_zeros((3, strip), dtype),
        aligned_zeros((len(op.coefficients), width + 1, lanes), dtype),
        np.zeros(width + 1, dtype),
    )

    def run(chunk: Chunk) -> int:
        probabilities = chunk.row_buffers[op.writes[0]] if op.writes else np.empty((0, 0), dtype)
        _loss_and_gradient(
            *(chunk.values, chunk.targets, chunk.weights, op.class_weights, scratch, strips),
            *(probabilities, op.scale.factors, op.scale.row_limit, chunk.accumulators),
        )
        return 1

    return run


@inner
def _if_class(labels: Any, number: int, then: Any, otherwise: Any) -> Any:
    gap = simd.subtract(labels, simd.splat(number, labels))
    return simd.if_less(simd.multiply(gap, gap), simd.splat(0.5, gap), then, otherwise)


@inner
def _lone_score(rows: Pointer, width: int, scratch: StripScratch) -> Any:
    """`score_one` in four chains of sums, so that no multiply-add waits for the last.

    It rounds differently from a prediction, which does not matter for a gradient.
    """
    columns, line = simd.pointer_to(scratch.columns), simd.pointer_to(scratch.negated)
    strip = simd.strip_rows(columns)
    s0 = simd.splat(scratch.offsets[0], simd.load_strip(columns, 0))
    s1 = s2 = s3 = simd.splat(0, s0)
    for j in range(0, width, 4):
        for part in range(j, j + 4):
            fetch_ahead(rows, width, part)
        s0 = simd.fma(simd.load_strip(columns, j * strip), simd.splat(line[j], s0), s0)
        s1 = simd.fma(simd.load_strip(columns, (j + 1) * strip), simd.splat(line[j + 1], s0), s1)
        s2 = simd.fma(simd.load_strip(columns, (j + 2) * strip), simd.splat(line[j + 2], s0), s2)
        s3 = simd.fma(simd.load_strip(columns, (j + 3) * strip), simd.splat(line[j + 3], s0), s3)
    return simd.add(simd.add(s0, s1), simd.add(s2, s3))


@inner
def _score_along(rows: Pointer, count: int, width: int, scratch: StripScratch, out: Pointer) -> Any:
    """This fetches the first half of the next strip, and `_add_along` the second."""
    origin, line = simd.pointer_to(scratch.origin), simd.pointer_to(scratch.negated)
    for r in range(count):
        sums = simd.load_first_pair(origin, 0, 0)
        for j in range(0, width, 2 * simd.lanes(rows)):
            simd.prefetch_far(rows, count * width + (r * width + j) // 2)
            x = simd.load_first_pair(rows, r * width + j, width - j)
            x = simd.subtract(x, simd.load_like(origin, j, x))
            sums = simd.fma(x, simd.load_like(line, j, x), sums)
        out[r] = scratch.offsets[0] + simd.total(sums)
    return simd.load_strip(out, 0)


@inner
def _add_along(
    rows: Pointer, count: int, width: int, scratch: StripScratch, residuals: Pointer, sums: Pointer
) -> None:
    origin = simd.pointer_to(scratch.origin)
    for j in range(0, width, 2 * simd.lanes(rows)):
        part = simd.load_first_pair(origin, 0, 0)
        shift = simd.load_like(origin, j, part)
        for r in range(count):
            simd.prefetch_far(rows, count * (3 * width + j) // 2 + r * simd.lanes(rows))
            x = simd.subtract(simd.load_first_pair(rows, r * width + j, width - j), shift)
            part = simd.fma(x, simd.splat(residuals[r], x), part)
        simd.store(sums, j, simd.add(simd.load_like(sums, j, part), part))
    sums[width] += simd.total(simd.load_strip(residuals, 0))


@inner
def _exponentiate_two(lines: Pointer, score: Any, labels: Any) -> tuple[Any, Any, Any]:
    """`_exponentiate` where the first of two classes scores zero. One exponential is then 1."""
    zero, one = simd.splat(0, score), simd.splat(1, score)
    negated = simd.subtract(zero, score)
    small = exp(simd.if_less(score, zero, score, negated))
    first, second = simd.if_less(zero, score, small, one), simd.if_less(zero, score, one, small)
    simd.store(lines, 0, first)
    simd.store(lines, simd.strip_rows(lines), second)
    wrong = _if_class(labels, 0, score, negated)
    loss = simd.add(simd.if_less(wrong, zero, zero, wrong), log1p(small))
    return simd.add(one, small), _if_class(labels, 0, second, first), loss


@inner
def _exponentiate(lines: Pointer, classes: int, labels: Any) -> tuple[Any, Any, Any]:
    """Turn scores into exponentials, as logistic.cuh does. Gives their sum, the sum of the other
    classes', and the loss."""
    strip = simd.strip_rows(lines)
    top = own_score = simd.load_strip(lines, 0)
    for c in range(1, classes):
        score = simd.load_strip(lines, c * strip)
        top = simd.if_less(top, score, score, top)
        own_score = _if_class(labels, c, score, own_score)
    own = others = zero = simd.splat(0, top)
    for c in range(classes):
        power = exp(simd.subtract(simd.load_strip(lines, c * strip), top))
        simd.store(lines, c * strip, power)
        own = _if_class(labels, c, power, own)
        others = simd.add(others, _if_class(labels, c, zero, power))
    total, one = simd.add(own, others), simd.splat(1, top)
    rest = simd.if_less(own, one, simd.subtract(total, one), others)
    return total, others, simd.add(simd.subtract(top, own_score), log1p(rest))


@compiled
def _loss_and_gradient(
    values: Array, targets: Array, weights: Array, class_weights: Array, scratch: StripScratch,
    strips: _Strips, probabilities: Array, factors: Array, row_limit: float, result: Array,
) -> None:  # fmt: skip
    (n, width), classes, scored = values.shape, class_weights.size, len(strips.gradient)
    lines, per_row = simd.pointer_to(strips.classes), simd.pointer_to(strips.rows)
    gradient, accumulators = simd.pointer_to(strips.gradient), simd.pointer_to(result)
    y, by_class = simd.pointer_to(targets), simd.pointer_to(class_weights)
    out = simd.pointer_to(probabilities)
    strip, lanes = simd.strip_rows(lines), simd.lanes(lines)
    zero = simd.splat(0, simd.load_strip(lines, 0))
    uniform = weights.size == 0 and class_weights.min() == class_weights.max()
    along, columns = scored == 1 and width > _WIDEST_TURNED, simd.pointer_to(scratch.columns)

    for start in range(0, n, BLOCK_ROWS):
        stop, losses = min(start + BLOCK_ROWS, n), zero
        for top in range(start, stop, strip):
            rows, count = simd.advance(simd.pointer_to(values), top * width), min(strip, stop - top)
            if not along:
                turn_strip(rows, count, width, scratch)
            if uniform and count == strip:
                labels, weight = simd.load_strip(y, top), simd.splat(by_class[0], zero)
            else:
                simd.store(per_row, strip, zero)
                for r in range(count):
                    per_row[r], own = y[top + r], weights[top + r] if weights.size else 1
                    per_row[strip + r] = by_class[np.int64(y[top + r])] * own
                labels, weight = simd.load_strip(per_row, 0), simd.load_strip(per_row, strip)

            if scored == 1:
                if along:
                    score = _score_along(rows, count, width, scratch, lines)
                else:
                    score = _lone_score(rows, width, scratch)
                total, others, loss = _exponentiate_two(lines, score, labels)
            else:
                for c in range(0, scored, BATCH):
                    scores = score_batch(rows, width, scratch, c)
                    store_batch(simd.advance(lines, c * strip), scores)
                total, others, loss = _exponentiate(lines, classes, labels)
            losses = simd.if_less(zero, weight, simd.fma(weight, loss, losses), losses)
            inverse = simd.divide(simd.splat(1, zero), total)

            if probabilities.size:
                simd.store(per_row, strip, weight)
                simd.store(per_row, 2 * strip, inverse)
                for r in range(strip):
                    per_row[strip + r] = np.sqrt(per_row[strip + r]) * per_row[2 * strip + r]
                for c in range(classes):
                    power = simd.load_strip(lines, c * strip)
                    share = simd.multiply(simd.load_strip(per_row, strip), power)
                    simd.store(per_row, 2 * strip, simd.if_less(zero, weight, share, zero))
                    for r in range(count):
                        out[(top + r) * classes + c] = per_row[2 * strip + r]

            part = simd.multiply(weight, inverse)
            for m in range(scored):
                c = m + classes - scored
                power = _if_class(
                    labels, c, simd.subtract(zero, others), simd.load_strip(lines, c * strip)
                )
                residual = simd.if_less(zero, weight, simd.multiply(part, power), zero)
                if along:
                    simd.store(per_row, 0, residual)
                    _add_along(rows, count, width, scratch, per_row, gradient)
                    continue
                sums = simd.advance(gradient, m * (width + 1) * lanes)
                for j in range(width):
                    if scored == 1:
                        fetch_ahead(rows, width, width + j)
                    column = simd.load_strip(columns, j * strip)
                    simd.store(
                        sums, j * lanes, simd.fold(column, residual, simd.load(sums, j * lanes))
                    )
                at = width * lanes
                simd.store(sums, at, simd.fold(simd.splat(1, zero), residual, simd.load(sums, at)))

        add_exact(accumulators, LOSS_OFFSET, np.float64(simd.total(losses)))
        for m in range(scored):
            for j in range(0 if along else width + 1):
                at = (m * (width + 1) + j) * lanes
                partial = simd.load(gradient, at)
                strips.sums[j] = simd.total(partial)
                simd.store(gradient, at, simd.splat(0, partial))
            add_scaled(
                accumulators, GRADIENT_OFFSET + m * (width + 1), scored * (width + 1),
                gradient if along else simd.pointer_to(strips.sums), simd.pointer_to(factors),
                width + 1, (stop - start) * row_limit,
            )  # fmt: skip
