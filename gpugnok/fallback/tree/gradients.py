"""CPU kernels for the trees' losses and gradient pairs, in several short vector loops a block."""

from typing import Any

import numpy as np
from numpy import float64, int64, uint64

from gpugnok.arrays import BLOCK_ROWS, Array, DType
from gpugnok.fallback.common.accumulators import add_exact
from gpugnok.fallback.common.exponentials import exp, log1p
from gpugnok.fallback.common.hashing import mix
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, cpu_kernel
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.scratch import aligned_zeros
from gpugnok.fallback.runtime.simd import (
    add,
    advance,
    bits_of,
    load_strip,
    multiply,
    pointer_to,
    splat,
    store,
    strip_rows,
    total,
)
from gpugnok.fixedpoint import EXACT_DIGITS
from gpugnok.ops.tree.ensemble import NODES
from gpugnok.ops.tree.gradients import (
    COUNT_BITS,
    DIGITS,
    GRADIENT_BITS,
    GRADIENT_PAIRS,
    HESSIAN_BITS,
    NORMALISERS,
    ROUNDED_BITS,
    GradientPairs,
    Kind,
    ResidualDigits,
    TreeLoss,
    TreeObjective,
)

Pointer = Any

_CLASSES, _SQUARED, _QUANTILE, _POISSON, _LOGISTIC, _SOFTMAX = map(int, Kind)
# Adding this to a number below 2^51 leaves its nearest integer in the low bits.
_ROUNDER = 1.5 * 2.0**52


def _settings(objective: TreeObjective) -> tuple[Any, ...]:
    base, class_weights = (np.array(a, float64) for a in (objective.base, objective.class_weights))
    held = uint64(objective.held_key), uint64(objective.held_below)
    return int(objective.kind), base, objective.unit, objective.quantile, class_weights, *held


def _inputs(chunk: Chunk, objective: TreeObjective, dtype: DType) -> tuple[Any, ...]:
    sums = chunk.row_buffers.get(objective.sums, np.empty((0, 1), dtype))
    normalisers = chunk.row_buffers.get(NORMALISERS, np.empty(0, dtype))
    return chunk.targets, chunk.weights, sums, normalisers, chunk.first_row


def _scratch(dtype: DType) -> tuple[Array, Array]:
    return aligned_zeros((2, BLOCK_ROWS), dtype), aligned_zeros((4, BLOCK_ROWS), float64)


@cpu_kernel.register
def _(op: TreeLoss, width: int, dtype: DType) -> CpuKernel:
    settings, scratch = _settings(op.objective), _scratch(dtype)

    def run(chunk: Chunk) -> int:
        _loss(*settings, *_inputs(chunk, op.objective, dtype), *scratch, chunk.accumulators)
        return 0

    return run


@cpu_kernel.register
def _(op: GradientPairs, width: int, dtype: DType) -> CpuKernel:
    settings, scratch = _settings(op.objective), _scratch(dtype)
    own = op.output or 0, op.gradient_scale, op.hessian_scale, op.thresholds, uint64(op.key)

    def run(chunk: Chunk) -> int:
        outputs = chunk.row_buffers[GRADIENT_PAIRS], chunk.row_buffers[NODES]
        _pairs(*settings, *_inputs(chunk, op.objective, dtype), *own, *scratch, *outputs)
        return 0

    return run


@cpu_kernel.register
def _(op: ResidualDigits, width: int, dtype: DType) -> CpuKernel:
    objective = op.objective
    own = float(objective.base[0]), objective.unit, op.leaves, op.prefixes, op.shift

    def run(chunk: Chunk) -> int:
        _digits(
            chunk.targets,
            *(chunk.row_buffers[row_buffer] for row_buffer in op.reads),
            *own,
            chunk.accumulators,
        )
        return 0

    return run


@inner
def _exponentiate(values: Pointer, count: int) -> None:
    for i in range(0, count, strip_rows(values)):
        store(values, i, exp(load_strip(values, i)))


@inner
def _log_of_one_more(values: Pointer, count: int) -> None:
    for i in range(0, count, strip_rows(values)):
        store(values, i, log1p(load_strip(values, i)))


@inner
def _dot(a: Pointer, b: Pointer) -> float:
    sums = splat(0.0, load_strip(a, 0))
    for i in range(0, BLOCK_ROWS, strip_rows(a)):
        sums = add(sums, multiply(load_strip(a, i), load_strip(b, i)))
    return total(sums)


@inner
def _weigh(
    out: Pointer, count: int, top: int, y: Pointer, weights: Array, class_weights: Array
) -> None:
    given = advance(pointer_to(weights), top)
    for i in range(count):
        out[i] = given[i] if weights.size else 1.0
    if class_weights.size:
        for i in range(count):
            out[i] *= class_weights[int64(y[i])]


@compiled
def _loss(
    kind: int, base: Array, unit: float, quantile: float, class_weights: Array, held_key: uint64,
    held_below: uint64, targets: Array, weights: Array, sums: Array, normalisers: Array,
    first_row: int, narrow: Array, wide: Array, accumulators: Array,
) -> None:  # fmt: skip
    outputs, cells, origin = len(base), pointer_to(accumulators), base[0]
    powers, rest = pointer_to(narrow), advance(pointer_to(narrow), BLOCK_ROWS)
    losses, sizes, trained, held = (
        pointer_to(wide[0]), pointer_to(wide[1]), pointer_to(wide[2]), pointer_to(wide[3])
    )  # fmt: skip
    for top in range(0, len(targets), BLOCK_ROWS):
        count = min(BLOCK_ROWS, len(targets) - top)
        y, own = advance(pointer_to(targets), top), advance(pointer_to(sums), top * outputs)
        if kind == _LOGISTIC:
            for i in range(count):
                powers[i] = -abs(origin + own[i])
            _exponentiate(powers, count)
            _log_of_one_more(powers, count)
            for i in range(count):
                losses[i] = max((origin + own[i]) * (1 - 2 * y[i]), 0.0) + powers[i]
        elif kind == _SOFTMAX:
            for i in range(count):
                best = -np.inf
                for c in range(outputs):
                    best = max(best, base[c] + own[i * outputs + c])
                sizes[i], rest[i] = best, -1
            for c in range(outputs):
                for i in range(count):
                    powers[i] = base[c] + own[i * outputs + c] - sizes[i]
                _exponentiate(powers, count)
                for i in range(count):
                    rest[i] += powers[i]
            _log_of_one_more(rest, count)
            for i in range(count):
                normalisers[top + i] = sizes[i] + rest[i]
                losses[i] = (
                    sizes[i] + rest[i] - (base[int64(y[i])] + own[i * outputs + int64(y[i])])
                )
        elif kind == _POISSON:
            for i in range(count):
                mean = np.exp(origin + own[i])
                losses[i] = mean - y[i] * (origin + own[i])
                sizes[i] = max(mean, y[i]) * unit
        else:
            for i in range(count):
                r = sizes[i] = (y[i] - origin - own[i]) * unit
                losses[i] = r * r / 2 if kind == _SQUARED else r * (quantile - (r < 0))

        _weigh(trained, count, top, y, weights, class_weights)
        for i in range(count, BLOCK_ROWS):
            losses[i] = sizes[i] = trained[i] = held[i] = 0
        if held_below:
            for i in range(count):
                out = mix(held_key, uint64(first_row + top + i)) >> uint64(32) < held_below
                held[i], trained[i] = trained[i] * out, trained[i] * (not out)
        for i in range(count):  # a row of no weight may hold anything
            losses[i] = losses[i] if trained[i] + held[i] > 0 else 0.0
        if kind < _LOGISTIC:
            for i in range(count):
                square = sizes[i] * sizes[i] if trained[i] > 0 else 0.0
                sizes[i] = square * square
            add_exact(cells, 1 + 4 * EXACT_DIGITS, _dot(sizes, sizes))
        for i in range(count):
            sizes[i] = 1
        for group in range(2 if held_below else 1):
            weighed = held if group else trained
            add_exact(cells, 1 + 2 * group * EXACT_DIGITS, _dot(losses, weighed))
            add_exact(cells, 1 + (2 * group + 1) * EXACT_DIGITS, _dot(sizes, weighed))


@inner
def _nearest(value: float) -> int64:
    """Rounds as rint does, in instructions that vectorise."""
    return int64(bits_of(value + _ROUNDER)) - int64(bits_of(_ROUNDER))


@compiled
def _pairs(
    kind: int, base: Array, unit: float, quantile: float, class_weights: Array, held_key: uint64,
    held_below: uint64, targets: Array, weights: Array, sums: Array, normalisers: Array,
    first_row: int, output: int, gradient_scale: float, hessian_scale: float, thresholds: Array,
    key: uint64, narrow: Array, wide: Array, pairs: Array, nodes: Array,
) -> None:  # fmt: skip
    outputs, origin, powers = len(base), base[output], pointer_to(narrow)
    values, hessians, weighed = pointer_to(wide[0]), pointer_to(wide[1]), pointer_to(wide[2])
    most_gradient, most_hessian = 2.0**GRADIENT_BITS - 1, 2.0**HESSIAN_BITS - 1
    for top in range(0, len(targets), BLOCK_ROWS):
        count = min(BLOCK_ROWS, len(targets) - top)
        y = advance(pointer_to(targets), top)
        own = advance(pointer_to(sums), top * outputs + output)
        if kind == _LOGISTIC:
            for i in range(count):
                powers[i] = -abs(origin + own[i])
            _exponentiate(powers, count)
            for i in range(count):
                more = 1 / (1.0 + powers[i])
                values[i], hessians[i] = more, powers[i] * more
            for i in range(count):
                more, less, sign = values[i], hessians[i], 2.0 * y[i] - 1
                values[i] = sign * (less if sign * (origin + own[i]) > 0 else more)
                hessians[i] = less * more
        elif kind == _SOFTMAX:
            for i in range(count):
                powers[i] = min(origin + own[i * outputs] - normalisers[top + i], 0.0)
            _exponentiate(powers, count)
            for i in range(count):
                p = float64(powers[i])
                values[i], hessians[i] = (y[i] == output) - p, p * (1 - p)
        elif kind == _POISSON:
            for i in range(count):
                mean = np.exp(origin + own[i])
                values[i], hessians[i] = (y[i] - mean) * unit, mean * unit
        else:
            for i in range(count):
                r = (y[i] - origin - (own[i] if sums.size else 0)) * unit
                values[i], hessians[i] = quantile - (r < 0) if kind == _QUANTILE else r, 1.0
        for i in range(count if kind >= _LOGISTIC else 0):
            hessians[i] = max(np.rint(hessians[i] * 2.0**ROUNDED_BITS), 1.0) * 2.0**-ROUNDED_BITS

        _weigh(weighed, count, top, y, weights, class_weights)
        if held_below:
            for i in range(count):
                weighed[i] *= mix(held_key, uint64(first_row + top + i)) >> uint64(32) >= held_below
        if thresholds.size:
            for i in range(count):
                drawn, times = mix(key, uint64(first_row + top + i)) >> uint64(32), 0
                for k in range(thresholds.size):
                    times += drawn >= thresholds[k]
                weighed[i] *= times

        out, tags = advance(pointer_to(pairs), 2 * top), advance(pointer_to(nodes), top)
        ratio = gradient_scale / hessian_scale
        for i in range(count):
            hessians[i] = np.rint(
                min(max(weighed[i] * hessians[i] * hessian_scale, 1.0), most_hessian)
            )
        # Scaled by the rounded hessian, a leaf's value stays a true mean over its rows.
        factors, factor = (hessians, ratio) if kind < _POISSON else (weighed, gradient_scale)
        for i in range(count):
            values[i] = min(max(values[i] * (factors[i] * factor), -most_gradient), most_gradient)
        for i in range(count if kind == _CLASSES else 0):
            values[i] = y[i]
        for i in range(count):
            gradient, hessian, used = values[i], hessians[i], -int64(weighed[i] > 0)
            out[2 * i] = _nearest(gradient) & used
            out[2 * i + 1] = (_nearest(hessian) << COUNT_BITS | 1) & used
        for i in range(count):
            tags[i] = not weighed[i] > 0


@compiled
def _digits(
    targets: Array, sums: Array, pairs: Array, nodes: Array, origin: float, unit: float,
    leaves: Array, prefixes: Array, shift: int, accumulators: Array,
) -> None:  # fmt: skip
    for i in range(len(nodes)):
        if nodes[i] & 1:
            continue
        residual = np.float32((targets[i, 0] - origin - sums[i, 0]) * unit)
        bits = int64(np.float32(residual).view(np.uint32))
        key = bits ^ (0xFFFFFFFF if bits >> 31 else 0x80000000)
        leaf = leaves[nodes[i] >> 1]
        if key >> shift + 8 == prefixes[leaf]:
            accumulators[leaf * DIGITS + (key >> shift & 255)] += uint64(pairs[i, 1] >> COUNT_BITS)
