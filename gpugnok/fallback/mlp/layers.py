"""A network's forward and backward pass over one tile of rows.

A layer's values lie a line for each unit, with the rows along the line, and end in a line of ones
for the next layer's biases. So the parameters are only ever broadcast, and need no padding.
"""

from typing import Any, NamedTuple

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.fallback.common.exponentials import exp, log1p
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.jit import inner
from gpugnok.fallback.runtime.scratch import aligned_zeros, padded_width
from gpugnok.ops.mlp.network import ACTIVATIONS, Network

Pointer = Any

TILE_ROWS = 64

_RELU, _TANH, _LOGISTIC = map(ACTIVATIONS.index, ("relu", "tanh", "logistic"))

#: The columns of a plan: a layer's units, their padded number, its first line, and where the
#: parameters and the padded gradient that lead out of it begin.
UNITS, PITCH, LINE, PARAMETERS, GRADIENT = range(5)

# A smaller residual changes no sum, and its products would be subnormal, which is slow.
_NEGLIGIBLE = 2.0**-60


class Tile(NamedTuple):
    plan: Array
    activation: int
    lines: Array
    #: Room for any one layer's values, a row after a row.
    rows: Array
    #: Room for any one layer's lines.
    spare: Array


def make_tile(network: Network, dtype: DType) -> Tile:
    sizes = np.array(network.sizes)
    pitches = np.array([padded_width(size, dtype) for size in network.sizes])
    firsts = np.cumsum([0, *(pitches + 1)])
    gradients = np.cumsum([0, *((sizes[:-1] + 1) * pitches[1:])])
    plan = np.column_stack([sizes, pitches, firsts[:-1], network.offsets, gradients])
    lines = aligned_zeros((firsts[-1], TILE_ROWS), dtype)
    lines[firsts[:-1] + sizes] = 1
    rows, spare = (aligned_zeros((TILE_ROWS * pitches.max(),), dtype) for _ in range(2))
    return Tile(plan, network.activation_number, lines, rows, spare)


@inner
def lines_of(tile: Tile, layer: int) -> Pointer:
    return simd.advance(simd.pointer_to(tile.lines), tile.plan[layer, LINE] * TILE_ROWS)


@inner
def _product(
    out: Pointer, pitch: int, lines: int, length: int, left: Pointer, across: int, along: int,
    right: Pointer, depth: int, onto: bool,
) -> None:  # fmt: skip
    """out[i, :length] = Σₖ left[i·across + k·along] × right[k, :length], `onto` what is there.

    Four lines of two registers keep both multiply-add units busy.
    """
    zero, last = simd.load_first_pair(out, 0, 0), lines - 1
    for i in range(0, lines, 4):
        i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        left0, left1 = simd.advance(left, i * across), simd.advance(left, i1 * across)
        left2, left3 = simd.advance(left, i2 * across), simd.advance(left, i3 * across)
        for j in range(0, length, 2 * simd.lanes(out)):
            a = b = c = d = zero
            if onto:
                a = simd.load_like(out, i * pitch + j, zero)
                b = simd.load_like(out, i1 * pitch + j, zero)
                c = simd.load_like(out, i2 * pitch + j, zero)
                d = simd.load_like(out, i3 * pitch + j, zero)
            for k in range(depth):
                values, at = simd.load_like(right, k * pitch + j, zero), k * along
                a = simd.fma(simd.splat(left0[at], zero), values, a)
                b = simd.fma(simd.splat(left1[at], zero), values, b)
                c = simd.fma(simd.splat(left2[at], zero), values, c)
                d = simd.fma(simd.splat(left3[at], zero), values, d)
            simd.store(out, i * pitch + j, a)
            simd.store(out, i1 * pitch + j, b)
            simd.store(out, i2 * pitch + j, c)
            simd.store(out, i3 * pitch + j, d)


@inner
def _turn(source: Pointer, lines: int, length: int, pitch: int, out: Pointer, step: int) -> None:
    """Transpose whole squares of lines, of which only `length` values are read."""
    zero, side = simd.load_first(out, 0, 0), simd.lanes(out)
    for i in range(0, lines, side):
        for j in range(0, length, side):
            square, turned = simd.advance(source, i * pitch + j), simd.advance(out, j * step + i)
            simd.transpose(square, pitch, length - j, zero, turned, step)


@inner
def _logistic(x: Any) -> Any:
    zero, one = simd.splat(0, x), simd.splat(1, x)
    power = exp(simd.if_less(x, zero, x, simd.subtract(zero, x)))
    return simd.divide(simd.if_less(x, zero, power, one), simd.add(one, power))


@inner
def _tanh(x: Any) -> Any:
    """Near zero the quotient would cancel, so a series takes over."""
    one, half, square = simd.splat(1, x), _logistic(simd.add(x, x)), simd.multiply(x, x)
    series = simd.fma(square, simd.splat(-17 / 315, x), simd.splat(2 / 15, x))
    series = simd.fma(square, simd.fma(square, series, simd.splat(-1 / 3, x)), one)
    far = simd.subtract(simd.add(half, half), one)
    return simd.if_less(square, simd.splat(2.0**-12, x), simd.multiply(x, series), far)


@inner
def _activate(values: Pointer, count: int, activation: int) -> None:
    zero, side = simd.load_first(values, 0, 0), simd.lanes(values)
    if activation == _RELU:
        for at in range(0, count, side):
            x = simd.load(values, at)
            simd.store(values, at, simd.if_less(x, zero, zero, x))
    elif activation == _TANH:
        for at in range(0, count, side):
            simd.store(values, at, _tanh(simd.load(values, at)))
    elif activation == _LOGISTIC:
        for at in range(0, count, side):
            simd.store(values, at, _logistic(simd.load(values, at)))


@inner
def _pass_back(values: Pointer, sums: Pointer, count: int, activation: int) -> None:
    """Replace a layer's values by `sums` times the activation's derivative at them."""
    zero = simd.load_first(values, 0, 0)
    one = simd.splat(1, zero)
    for at in range(0, count, simd.lanes(values)):
        value, residual = simd.load(values, at), simd.load(sums, at)
        if activation == _RELU:
            residual = simd.if_less(zero, value, residual, zero)
        elif activation == _TANH:
            residual = simd.multiply(residual, simd.subtract(one, simd.multiply(value, value)))
        elif activation == _LOGISTIC:
            residual = simd.multiply(residual, simd.multiply(value, simd.subtract(one, value)))
        simd.store(values, at, residual)


@inner
def put_row(tile: Tile, place: int, row: Pointer, width: int) -> None:
    """Copy `width` values as the tile's row number `place`, and clear the rest of it."""
    rows, pitch = simd.pointer_to(tile.rows), tile.plan[0, PITCH]
    for j in range(0, pitch, 2 * simd.lanes(rows)):
        simd.store(rows, place * pitch + j, simd.load_first_pair(row, j, max(width - j, 0)))


@inner
def forward(tile: Tile, parameters: Pointer, count: int) -> None:
    """From the `count` rows that were put. Values past them are left over, and mean nothing."""
    plan, first = tile.plan, lines_of(tile, 0)
    _turn(simd.pointer_to(tile.rows), count, plan[0, UNITS], plan[0, PITCH], first, TILE_ROWS)
    for i in range(TILE_ROWS):
        first[plan[0, UNITS] * TILE_ROWS + i] = 1
    for layer in range(len(plan) - 1):
        inputs, outputs = plan[layer, UNITS], plan[layer + 1, UNITS]
        matrix, out = simd.advance(parameters, plan[layer, PARAMETERS]), lines_of(tile, layer + 1)
        below = lines_of(tile, layer)
        _product(out, TILE_ROWS, outputs, count, matrix, 1, outputs, below, inputs + 1, False)
        if layer < len(plan) - 2:
            _activate(out, outputs * TILE_ROWS, tile.activation)


@inner
def backward(tile: Tile, parameters: Pointer, count: int, gradient: Pointer, onto: bool) -> None:
    """From the residuals in the last layer's lines, to the padded gradient."""
    plan, rows, spare = tile.plan, simd.pointer_to(tile.rows), simd.pointer_to(tile.spare)
    for layer in range(len(plan) - 2, -1, -1):
        inputs, outputs, pitch = plan[layer, UNITS], plan[layer + 1, UNITS], plan[layer + 1, PITCH]
        below, above = lines_of(tile, layer), lines_of(tile, layer + 1)
        _turn(above, outputs, count, TILE_ROWS, rows, pitch)
        sums = simd.advance(gradient, plan[layer, GRADIENT])
        _product(sums, pitch, inputs + 1, outputs, below, TILE_ROWS, 1, rows, count, onto)
        if layer:
            matrix = simd.advance(parameters, plan[layer, PARAMETERS])
            _product(spare, TILE_ROWS, inputs, count, matrix, outputs, 1, above, outputs, False)
            _pass_back(below, spare, inputs * TILE_ROWS, tile.activation)


@inner
def _unless_negligible(x: Any) -> Any:
    zero = simd.splat(0, x)
    size = simd.if_less(x, zero, simd.subtract(zero, x), x)
    return simd.if_less(size, simd.splat(_NEGLIGIBLE, x), zero, x)


@inner
def residuals(
    scores: Pointer, outputs: int, classes: int, wanted: Pointer, weights: Pointer, count: int
) -> Any:
    """Replace lines of scores by the loss's gradient in them, and give the loss.

    `wanted` has a line for each output: standardised targets, or 1 for the row's class.
    """
    zero = simd.load_first(scores, 0, 0)
    one, loss = simd.splat(1, zero), zero
    for i in range(0, count, simd.lanes(scores)):
        weight, own = simd.load_first(weights, i, count - i), zero
        lines = range(i, outputs * TILE_ROWS, TILE_ROWS)
        if classes == 0:
            for at in lines:
                error = simd.subtract(simd.load(scores, at), simd.load(wanted, at))
                own = simd.fma(simd.multiply(error, simd.splat(0.5, zero)), error, own)
        elif classes == 2:
            score, truth = simd.load(scores, i), simd.load(wanted, i)
            against = simd.if_less(zero, truth, simd.subtract(zero, score), score)
            small = log1p(exp(simd.if_less(score, zero, score, simd.subtract(zero, score))))
            own = simd.add(simd.if_less(against, zero, zero, against), small)
            simd.store(scores, i, _logistic(score))
        else:
            top, total = simd.load(scores, i), zero
            for at in lines:
                top = simd.if_less(top, simd.load(scores, at), simd.load(scores, at), top)
            for at in lines:
                gap = simd.subtract(simd.load(scores, at), top)
                own = simd.subtract(own, simd.multiply(gap, simd.load(wanted, at)))
                power = exp(gap)
                total = simd.add(total, power)
                simd.store(scores, at, power)
            own = simd.add(own, log1p(simd.subtract(total, one)))
            for at in lines:
                simd.store(scores, at, simd.divide(simd.load(scores, at), total))
        for at in lines:
            error = simd.subtract(simd.load(scores, at), simd.load(wanted, at))
            slope = _unless_negligible(simd.multiply(weight, error))
            simd.store(scores, at, simd.if_less(zero, weight, slope, zero))
        loss = simd.add(loss, simd.if_less(zero, weight, simd.multiply(weight, own), zero))
    return simd.total(loss)


@inner
def put_target(wanted: Pointer, target: Pointer, outputs: int, classes: int, terms: Array) -> Any:
    """Fill one row of the lines that `residuals` takes. Gives the weight of its class."""
    if classes == 0:
        for j in range(outputs):
            wanted[j * TILE_ROWS] = (target[j] - terms[j]) * terms[outputs + j]
        return 1.0
    label = int(target[0])
    for j in range(outputs):
        wanted[j * TILE_ROWS] = label == j + (classes == 2)
    return terms[label]
