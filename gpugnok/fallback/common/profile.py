"""What an encoding is learnt from: summaries of rows that may have missing values."""

import numpy as np

from gpugnok.arrays import Array
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.jit import compiled

#: The rows of a summary. FIRST and SECOND are the sums of w·z and w·z², for z = (x − LOW) / SPAN.
LOW, HIGH, SPAN, MISSING, WEIGHT, FIRST, SECOND = range(7)


@compiled
def summarise(rows: Array, weights: Array, summary: Array) -> None:
    """Summarise float64 rows that fit the cache. Only MISSING counts the rows of no weight.

    Values are halved for z, so that no difference overflows; SPAN is half of HIGH − LOW.
    """
    count, width = rows.shape
    values, scratch = simd.pointer_to(rows), np.empty((7, simd.lanes(simd.pointer_to(rows))))
    out, lanes = simd.pointer_to(scratch), scratch.shape[1]
    zero = simd.load_first(values, 0, 0)
    one, half, top = simd.splat(1.0, zero), simd.splat(0.5, zero), simd.splat(np.inf, zero)
    least = simd.splat(np.finfo(np.float64).tiny, zero)
    for j in range(0, width, lanes):
        low, high, missing = top, simd.subtract(zero, top), zero
        for row in range(count):
            x = simd.load_first(values, row * width + j, width - j)
            missing = simd.add(missing, simd.if_less(x, top, zero, one))
            if weights.size == 0 or weights[row] > 0:
                low, high = simd.if_less(x, low, x, low), simd.if_less(high, x, x, high)
        span = simd.subtract(simd.multiply(high, half), simd.multiply(low, half))
        simd.store(out, SPAN * lanes, simd.if_less(least, span, span, least))
        for lane in range(lanes):
            scratch[FIRST, lane] = 1 / scratch[SPAN, lane]
        shrink, shift = simd.load(out, FIRST * lanes), simd.multiply(low, simd.splat(-0.5, zero))
        total, first, second = zero, zero, zero
        for row in range(count):
            weight = weights[row] if weights.size else 1.0
            if weight > 0:
                x = simd.load_first(values, row * width + j, width - j)
                z = simd.if_less(x, top, simd.multiply(simd.fma(x, half, shift), shrink), zero)
                w = simd.if_less(x, top, simd.splat(weight, zero), zero)
                term = simd.multiply(w, z)
                total, first = simd.add(total, w), simd.add(first, term)
                second = simd.fma(term, z, second)
        simd.store(out, LOW * lanes, low)
        simd.store(out, HIGH * lanes, high)
        simd.store(out, MISSING * lanes, missing)
        simd.store(out, WEIGHT * lanes, total)
        simd.store(out, FIRST * lanes, first)
        simd.store(out, SECOND * lanes, second)
        for part in range(7):
            for lane in range(min(lanes, width - j)):
                summary[part, j + lane] = scratch[part, lane]


@compiled
def tally(rows: Array, column: int, weights: Array, unit: float, accumulators: Array) -> None:
    """Add each row's 1 and its weight, in whole units, to line 1 + its code of `accumulators`.

    Integers add up the same in any order. A positive weight is never rounded to zero.
    """
    for row in range(len(rows)):
        line = np.int64(rows[row, column]) + 1
        accumulators[line, 0] += 1
        if weights.size == 0:
            accumulators[line, 1] += 1
        elif weights[row] > 0:
            accumulators[line, 1] += max(np.int64(weights[row] / unit), 1)
