"""CPU kernels for generalised linear models. A strip stays in cache from scores to gradient."""

from typing import Any, NamedTuple

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, Array, DType
from gpugnok.fallback.common.accumulators import Pointer, add_exact, add_scaled
from gpugnok.fallback.common.strips import (
    BATCH,
    StripScratch,
    fetch_ahead,
    prepare,
    score_batch,
    store_batch,
    turn_strip,
)
from gpugnok.fallback.linear.families import RowData, RowLoss, row_data, row_loss, to_residuals
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, cpu_kernel
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.scratch import aligned_zeros
from gpugnok.ops.linear.logistic import GRADIENT_OFFSET, LOSS_OFFSET, InverseLink, LossAndGradient

# A wider strip does not fit the first cache once transposed, so a lone score then runs along rows.
_WIDEST_TURNED = (12 << 10) // simd.STRIP_BYTES


class _Sums(NamedTuple):
    #: A register of partial sums for each score and column, and one for its intercept.
    #: Along rows, it begins instead with one sum for each.
    gradient: Array
    totals: Array


@cpu_kernel.register
def _(op: LossAndGradient, width: int, dtype: DType) -> CpuKernel:
    scratch, loss = prepare(op.coefficients), row_loss(op, dtype)
    shape = len(op.coefficients), width + 1, simd.REGISTER_BYTES // dtype.itemsize
    sums = _Sums(aligned_zeros(shape, dtype), np.zeros(width + 1, dtype))

    def run(chunk: Chunk) -> int:
        _loss_and_gradient(
            *(chunk.values, row_data(op, chunk), loss, scratch, sums),
            *(op.scale.factors, op.scale.row_limit, chunk.accumulators),
        )
        return 1

    return run


@cpu_kernel.register
def _(op: InverseLink, width: int, dtype: DType) -> CpuKernel:
    @np.errstate(over="ignore", invalid="ignore")
    def run(chunk: Chunk) -> int:
        scores, means = chunk.row_buffers[op.scores], chunk.row_buffers[op.output]
        scores = scores + chunk.targets[:, -1] if op.offset else scores
        means[:] = np.exp(scores) if op.exponentiate else scores
        chunk.accumulators[0] += not (np.isfinite(scores).all() and np.isfinite(means).all())
        return 0

    return run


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
def _score_along(
    rows: Pointer, count: int, width: int, scratch: StripScratch, out: Pointer
) -> None:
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


@compiled
def _loss_and_gradient(
    values: Array, data: RowData, loss: RowLoss, scratch: StripScratch, sums: _Sums,
    factors: Array, row_limit: float, result: Array,
) -> None:  # fmt: skip
    (n, width), scored = values.shape, len(sums.gradient)
    lines, columns = simd.pointer_to(loss.lines), simd.pointer_to(scratch.columns)
    gradient, accumulators = simd.pointer_to(sums.gradient), simd.pointer_to(result)
    strip, lanes = simd.strip_rows(lines), simd.lanes(lines)
    zero = simd.splat(0, simd.load_strip(lines, 0))
    along = scored == 1 and width > _WIDEST_TURNED

    for start in range(0, n, BLOCK_ROWS):
        stop, losses = min(start + BLOCK_ROWS, n), zero
        for top in range(start, stop, strip):
            rows, count = simd.advance(simd.pointer_to(values), top * width), min(strip, stop - top)
            if along:
                _score_along(rows, count, width, scratch, lines)
            else:
                turn_strip(rows, count, width, scratch)
                if scored == 1:
                    simd.store(lines, 0, _lone_score(rows, width, scratch))
                for c in range(0, scored if scored > 1 else 0, BATCH):
                    scores = score_batch(rows, width, scratch, c)
                    store_batch(simd.advance(lines, c * strip), scores)

            losses = to_residuals(loss, data, top, count, losses)
            if along:
                _add_along(rows, count, width, scratch, lines, gradient)
                continue
            for m in range(scored):
                residual = simd.load_strip(lines, m * strip)
                own = simd.advance(gradient, m * (width + 1) * lanes)
                for j in range(width):
                    if scored == 1:
                        fetch_ahead(rows, width, width + j)
                    column = simd.load_strip(columns, j * strip)
                    simd.store(
                        own, j * lanes, simd.fold(column, residual, simd.load(own, j * lanes))
                    )
                at = width * lanes
                simd.store(own, at, simd.fold(simd.splat(1, zero), residual, simd.load(own, at)))

        add_exact(accumulators, LOSS_OFFSET, np.float64(simd.total(losses)))
        for m in range(scored):
            for j in range(0 if along else width + 1):
                at = (m * (width + 1) + j) * lanes
                partial = simd.load(gradient, at)
                sums.totals[j] = simd.total(partial)
                simd.store(gradient, at, simd.splat(0, partial))
            add_scaled(
                accumulators, GRADIENT_OFFSET + m * (width + 1), scored * (width + 1),
                gradient if along else simd.pointer_to(sums.totals), simd.pointer_to(factors),
                width + 1, (stop - start) * row_limit,
            )  # fmt: skip
