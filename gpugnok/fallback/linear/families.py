"""From a strip of rows' scores to their residuals and losses, as in logistic.cuh."""

from typing import Any, NamedTuple

import numpy as np

from gpugnok.arrays import Array, DType, round_up
from gpugnok.fallback.common.accumulators import Pointer
from gpugnok.fallback.common.exponentials import exp, log1p
from gpugnok.fallback.common.strips import BATCH
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.dispatch import Chunk
from gpugnok.fallback.runtime.jit import inner
from gpugnok.fallback.runtime.scratch import aligned_zeros
from gpugnok.ops.linear.families import (
    A_HESSIAN,
    A_LOSS,
    A_POWER,
    B_HESSIAN,
    B_LOSS,
    B_POWER,
    LOG_LOSS,
    PEARSON,
    Link,
)
from gpugnok.ops.linear.logistic import LossAndGradient

_LOGIT, _IDENTITY, _LINEAR = int(Link.LOGIT), int(Link.IDENTITY), int(Link.LINEAR)


class RowLoss(NamedTuple):
    """One thread's buffers for a strip, and what it needs to know of the family."""

    #: A line for each score, which `to_residuals` replaces by its residual.
    lines: Array
    #: Three lines: the rows' targets, their weights, and a spare one.
    rows: Array
    constants: Array
    link: int
    classes: int
    offset: bool
    equal_classes: bool
    #: The greatest argument of an exponential, a little short of where the rows' type overflows.
    largest_exponent: float


class RowData(NamedTuple):
    """Of a chunk. The last two may be empty."""

    targets: Array
    weights: Array
    probabilities: Array


def row_loss(op: LossAndGradient, dtype: DType) -> RowLoss:
    strip, constants = simd.STRIP_BYTES // dtype.itemsize, op.constants
    return RowLoss(
        aligned_zeros((round_up(op.classes, BATCH), strip), dtype),
        aligned_zeros((3, strip), dtype),
        *(constants, int(op.family.link), op.classes, op.offset),
        op.classes == 1 or bool((constants == constants[0]).all()),
        0.69 * (np.finfo(dtype).maxexp - 1),
    )


def row_data(op: LossAndGradient, chunk: Chunk) -> RowData:
    kept = chunk.row_buffers[op.writes[0]] if op.writes else np.empty((0, 0), op.constants.dtype)
    return RowData(chunk.targets, chunk.weights, kept)


@inner
def to_residuals(loss: RowLoss, data: RowData, top: int, count: int, losses: Any) -> Any:
    """Turn the scores of `count` rows, from row `top` of the chunk, into residuals. Those past
    `count` become zeros. Gives the strip of sums `losses`, with these rows' losses added."""
    y, per_row = simd.pointer_to(data.targets), simd.pointer_to(loss.rows)
    strip, zero, logistic = simd.strip_rows(y), simd.splat(0, losses), loss.link == _LOGIT
    pitch, by_class = data.targets.shape[1], simd.pointer_to(loss.constants)
    if count == strip and pitch == 1 and loss.equal_classes:
        targets, weight = simd.load_strip(y, top), simd.splat(1, zero)
        if data.weights.size:
            weight = simd.load_strip(simd.pointer_to(data.weights), top)
        if logistic:
            weight = simd.multiply(weight, simd.splat(by_class[0], zero))
    else:
        simd.store(per_row, strip, zero)
        for r in range(count):
            per_row[r] = y[(top + r) * pitch]
            per_row[strip + r] = data.weights[top + r] if data.weights.size else 1
            if logistic:
                per_row[strip + r] *= by_class[np.int64(per_row[r])]
            elif loss.offset:
                loss.lines[0, r] += y[(top + r) * pitch + 1]
        targets, weight = simd.load_strip(per_row, 0), simd.load_strip(per_row, strip)

    kept = simd.advance(simd.pointer_to(data.probabilities), top * loss.classes)
    keep = count if data.probabilities.size else 0
    if logistic:
        own = _class_residuals(loss, targets, weight, kept, keep)
    else:
        own = _tweedie_residuals(loss, targets, weight, kept, keep)
    return simd.if_less(zero, weight, simd.fma(weight, own, losses), losses)


@inner
def _class_residuals(loss: RowLoss, labels: Any, weight: Any, kept: Pointer, keep: int) -> Any:
    lines, per_row, classes = simd.pointer_to(loss.lines), simd.pointer_to(loss.rows), loss.classes
    strip, zero = simd.strip_rows(lines), simd.splat(0, weight)
    if classes == 2:
        total, others, own = _exponentiate_two(lines, simd.load_strip(lines, 0), labels)
    else:
        total, others, own = _exponentiate(lines, classes, labels)
    inverse = simd.divide(simd.splat(1, zero), total)

    if keep:
        simd.store(per_row, strip, weight)
        simd.store(per_row, 2 * strip, inverse)
        for r in range(strip):
            per_row[strip + r] = np.sqrt(per_row[strip + r]) * per_row[2 * strip + r]
        for c in range(classes):
            power = simd.load_strip(lines, c * strip)
            share = simd.multiply(simd.load_strip(per_row, strip), power)
            simd.store(per_row, 2 * strip, simd.if_less(zero, weight, share, zero))
            for r in range(keep):
                kept[r * classes + c] = per_row[2 * strip + r]

    part, unscored = simd.multiply(weight, inverse), int(classes == 2)
    for c in range(unscored, classes):
        power = _if_class(labels, c, simd.subtract(zero, others), simd.load_strip(lines, c * strip))
        residual = simd.if_less(zero, weight, simd.multiply(part, power), zero)
        simd.store(lines, (c - unscored) * strip, residual)
    return own


@inner
def _if_class(labels: Any, number: int, then: Any, otherwise: Any) -> Any:
    gap = simd.subtract(labels, simd.splat(number, labels))
    return simd.if_less(simd.multiply(gap, gap), simd.splat(0.5, gap), then, otherwise)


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


@inner
def _tweedie_residuals(loss: RowLoss, y: Any, weight: Any, kept: Pointer, keep: int) -> Any:
    """The formula of ops/linear/families.py."""
    lines, per_row = simd.pointer_to(loss.lines), simd.pointer_to(loss.rows)
    k, score, zero = simd.pointer_to(loss.constants), simd.load_strip(lines, 0), simd.splat(0, y)
    if loss.link == _LINEAR:
        residual, hessian = simd.subtract(score, y), simd.splat(1, y)
        own = _times(1.0 if k[PEARSON] else 0.5, simd.multiply(residual, residual))
    else:
        log_mean, log_y = _log(score) if loss.link == _IDENTITY else score, _log(y)
        a, b, c = _power(log_mean, k[A_POWER], loss.largest_exponent), y, y
        if k[B_POWER]:
            b = simd.multiply(y, _power(log_mean, k[B_POWER], loss.largest_exponent))
            b = simd.if_less(zero, y, b, simd.if_less(y, zero, b, zero))
            c = simd.if_less(zero, y, _power(log_y, k[A_POWER], loss.largest_exponent), zero)
        residual = simd.subtract(a, b)
        hessian = simd.add(_times(k[A_HESSIAN], a), _times(k[B_HESSIAN], b))
        if k[PEARSON]:
            own = simd.if_less(zero, a, simd.multiply(residual, simd.divide(residual, a)), zero)
        else:
            own = _times(k[LOG_LOSS], simd.multiply(c, simd.subtract(log_mean, log_y)))
            own = simd.add(own, _times(k[A_LOSS], simd.subtract(a, c)))
            own = simd.add(own, _times(k[B_LOSS], simd.subtract(b, c)))
        if loss.link == _IDENTITY:
            residual = simd.divide(residual, score)
            hessian = simd.divide(simd.divide(hessian, score), score)
            own = simd.if_less(zero, score, own, simd.splat(np.inf, y))
    simd.store(lines, 0, simd.if_less(zero, weight, simd.multiply(weight, residual), zero))
    simd.store(per_row, 0, simd.if_less(zero, weight, simd.multiply(weight, hessian), zero))
    for r in range(keep):
        kept[r] = np.sqrt(per_row[r])
    return own


@inner
def _times(factor: float, x: Any) -> Any:
    return simd.multiply(simd.splat(factor, x), x)


@inner
def _power(logarithm: Any, exponent: float, largest: float) -> Any:
    x = _times(exponent, logarithm)
    return simd.if_less(x, simd.splat(largest, x), exp(x), simd.splat(np.inf, x))


@inner
def _log(x: Any) -> Any:
    """Zero where x is not positive."""
    zero, one = simd.splat(0, x), simd.splat(1, x)
    x = simd.if_less(zero, x, x, one)
    size = log1p(simd.if_less(x, one, simd.divide(simd.subtract(one, x), x), simd.subtract(x, one)))
    return simd.if_less(x, one, simd.subtract(zero, size), size)
