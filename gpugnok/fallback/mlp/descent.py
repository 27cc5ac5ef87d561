"""The two halves of a training step: add a slice's gradient as integers, then apply Adam."""

from typing import Any, NamedTuple

import numpy as np
from numpy import float64, int64, uint64

from gpugnok.arrays import BLOCK_ROWS, Array
from gpugnok.fallback.mlp import batching, layers
from gpugnok.fallback.mlp.layers import GRADIENT, PARAMETERS, PITCH, TILE_ROWS, UNITS, Pointer, Tile
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fixedpoint import LOW_BITS, OVERFLOW_OFFSET

# Adding this leaves the nearest integer in a float64's low bits. Unlike a conversion to int64, it
# vectorises on AVX2.
_ROUNDER = 1.5 * 2.0**52

# The weights of dead units shrink without end, and subnormal numbers are slow.
_LEAST_PARAMETER, _LEAST_MOMENT = 2.0**-40, 2.0**-100


class Page(NamedTuple):
    """A window of an epoch, and its rows."""

    shares: Array
    blocks: Array
    #: The global number of the first of `values`, or -1 if they are the blocks end to end.
    first_row: int
    values: Array
    targets: Array
    weights: Array


class StepTerms(NamedTuple):
    classes: int
    loss: Array
    batch_weight: float
    factor: float
    limit: float
    slices: int


class StepScratch(NamedTuple):
    """One thread's working memory."""

    picks: Array
    weights: Array
    gradient: Array
    integers: Array


@inner
def _add_fixed(high: Pointer, low_offset: int, sums: Pointer, count: int, terms: StepTerms) -> Any:
    factor, limit, overflows = terms.factor, terms.limit, 0
    low, zero = simd.advance(high, low_offset), simd.bits_of(_ROUNDER)
    for i in range(count):
        scaled = float64(sums[i]) * factor
        overflows += not abs(scaled) <= limit  # the sums then mean nothing, whatever is added
        shifted = scaled + _ROUNDER
        high[i] += simd.bits_of(shifted) - zero
        low[i] += simd.bits_of((scaled - (shifted - _ROUNDER)) * 2.0**LOW_BITS + _ROUNDER) - zero
    return uint64(overflows)


@inner
def _publish(plan: Array, scratch: StepScratch, terms: StepTerms) -> None:
    """The padded gradient ends in the loss and the weight, as the sums do."""
    integers, gradient = (
        simd.advance(simd.pointer_to(scratch.integers), 1),
        simd.pointer_to(scratch.gradient),
    )
    overflows = uint64(0)
    for layer in range(len(plan)):
        lines, length, pitch = 1, 2, 2
        if layer + 1 < len(plan):
            lines = plan[layer, UNITS] + 1
            length, pitch = plan[layer + 1, UNITS], plan[layer + 1, PITCH]
        if length == pitch:
            lines, length = 1, lines * length
        for line in range(lines):
            high = simd.advance(integers, plan[layer, PARAMETERS] + line * length)
            sums = simd.advance(gradient, plan[layer, GRADIENT] + line * pitch)
            overflows += _add_fixed(high, len(scratch.integers) // 2, sums, length, terms)
    scratch.integers[OVERFLOW_OFFSET] += overflows


@inner
def _pick(page: Page, share: Array, first: int, stop: int, picks: Array) -> int:
    """List the rows at these places of a share, but for those held out or of no weight."""
    low, span = share[batching.LOW], share[batching.HIGH] - share[batching.LOW]
    bits, width, count = batching.bits_for(span), page.values.shape[1], 0
    table_rows, held = share[batching.TABLE_ROWS], share[batching.HELD]
    for place in range(first, stop):
        moved = low + batching.permute(place - low, span, bits, share[batching.KEY])
        entry = share[batching.FIRST_BLOCK] + moved // BLOCK_ROWS
        row = page.blocks[entry] * BLOCK_ROWS + moved % BLOCK_ROWS
        at = row - page.first_row if page.first_row >= 0 else entry * BLOCK_ROWS + row % BLOCK_ROWS
        if batching.is_held(row, table_rows, share[batching.HOLDOUT_KEY], held):
            continue
        if len(page.weights) and page.weights[at] == 0:
            continue
        picks[count] = at
        count += 1
        for j in range(0, min(width, 64), simd.CACHE_LINE_BYTES // page.values.itemsize):
            simd.prefetch(simd.pointer_to(page.values), at * width + j)
        simd.prefetch(simd.pointer_to(page.values), at * width + width - 1)
        simd.prefetch(simd.pointer_to(page.targets), at * page.targets.shape[1])
    return count


@inner
def _add_tile(
    page: Page, terms: StepTerms, parameters: Pointer, tile: Tile, scratch: StepScratch, count: int,
    onto: bool,
) -> None:  # fmt: skip
    last, width, wanted = len(tile.plan) - 1, page.values.shape[1], simd.pointer_to(tile.spare)
    outputs, total = tile.plan[last, UNITS], 0.0
    for i in range(count):
        at = scratch.picks[i]
        layers.put_row(tile, i, simd.advance(simd.pointer_to(page.values), at * width), width)
        target = simd.advance(simd.pointer_to(page.targets), at * page.targets.shape[1])
        own = layers.put_target(simd.advance(wanted, i), target, outputs, terms.classes, terms.loss)
        own *= (page.weights[at] if len(page.weights) else 1.0) / terms.batch_weight
        scratch.weights[i] = own
        total += own
    layers.forward(tile, parameters, count)
    scores, weights = layers.lines_of(tile, last), simd.pointer_to(scratch.weights)
    loss = layers.residuals(scores, outputs, terms.classes, wanted, weights, count)
    layers.backward(tile, parameters, count, simd.pointer_to(scratch.gradient), onto)
    scratch.gradient[-2] = scratch.gradient[-2] + loss if onto else loss
    scratch.gradient[-1] = scratch.gradient[-1] + total if onto else total


@compiled
def add_gradient(
    step: int, first: int, stop: int, page: Page, terms: StepTerms, parameters: Array, tile: Tile,
    scratch: StepScratch,
) -> None:  # fmt: skip
    """Add the slices from `first` up to `stop`, counted through all partitions, to the sums."""
    for number in range(first, stop):
        share, part, onto = page.shares[number // terms.slices], number % terms.slices, False
        begin = share[batching.ROWS] * step // share[batching.STEPS]
        end = share[batching.ROWS] * (step + 1) // share[batching.STEPS]
        for top in range(begin + part * TILE_ROWS, end, terms.slices * TILE_ROWS):
            count = _pick(page, share, top, min(top + TILE_ROWS, end), scratch.picks)
            if count:
                _add_tile(page, terms, simd.pointer_to(parameters), tile, scratch, count, onto)
                onto = True
        if onto:
            _publish(tile.plan, scratch, terms)


@compiled
def merge_threads(integers: Array, first: int, stop: int) -> None:
    """Add a range of every thread's sums to the first's, and clear them."""
    total = integers[0, first:stop]
    for thread in range(1, len(integers)):
        own = integers[thread, first:stop]
        for i in range(len(own)):
            total[i] += own[i]
            own[i] = 0


@inner
def _take_sum(high: Pointer, low: Pointer, i: int, unit: float) -> Any:
    value = (float64(int64(high[i])) + float64(int64(low[i])) * 2.0**-LOW_BITS) * unit
    high[i] = low[i] = 0
    return value


@compiled
def adam(
    first: int, stop: int, integers: Array, unit: float, state: Array, decays: Array, rates: Array
) -> None:
    """Step a range of the parameters, and clear their sums.

    `rates` are the step's own, β₁, 1 − β₁, β₂, 1 − β₂ and ε.
    """
    rate, keep, take, keep_square, take_square, epsilon = rates
    real, high = state.dtype.type, simd.advance(simd.pointer_to(integers), 1 + first)
    low, gradient = simd.advance(high, len(integers) // 2), state[3, first:stop]
    for i in range(stop - first):
        gradient[i] = _take_sum(high, low, i, unit)
    values, means, squares = state[0, first:stop], state[1, first:stop], state[2, first:stop]
    decay, least, least_moment = decays[first:stop], real(_LEAST_PARAMETER), real(_LEAST_MOMENT)
    for i in range(stop - first):
        slope = gradient[i] + decay[i] * values[i]
        mean = keep * means[i] + take * slope
        square = keep_square * squares[i] + take_square * slope * slope
        value = values[i] - rate * mean / (np.sqrt(square) + epsilon)
        values[i] = real(0) if abs(value) < least else value
        means[i] = real(0) if abs(mean) < least_moment else mean
        squares[i] = real(0) if square < least_moment else square


@compiled
def close_step(integers: Array, unit: float, accumulators: Array) -> None:
    """Move the overflow count, the loss and the weight into the header."""
    count, sums = len(integers) // 2, accumulators[1:3].view(float64)
    high = simd.advance(simd.pointer_to(integers), count - 1)
    for i in range(2):
        sums[i] += _take_sum(high, simd.advance(high, count), i, unit)
    accumulators[OVERFLOW_OFFSET] += integers[OVERFLOW_OFFSET]
    integers[OVERFLOW_OFFSET] = 0
