"""Scoring a feature's cuts by entropy, or under monotonic constraints."""

from typing import Any

from numpy import float64, int64

from gpugnok.fallback.runtime.jit import inner
from gpugnok.fallback.runtime.simd import bits_of
from gpugnok.fallback.runtime.structs import clear_words
from gpugnok.fallback.tree.constraints import clip_children
from gpugnok.fallback.tree.state import OpenNode, Scratch, Tree, path_of
from gpugnok.ops.tree.growth import COUNT, HESSIAN

_ROOT_OF_TWO, _TWO_LOG2_E = 1.4142135623730951, 2.8853900817779268


@inner
def _x_log2_x(weight: int) -> float:
    """By the series of the inverse hyperbolic tangent, as libraries' logarithms round apart."""
    x = float64(max(weight, 1))
    exponent = (int64(bits_of(x * _ROOT_OF_TWO)) >> 52) - 1023
    power = float64(1 << exponent)
    ratio, series = (x - power) / (x + power), 0.0
    for odd in range(19, 0, -2):
        series = series * (ratio * ratio) + 1.0 / odd
    return x * (float64(exponent) + _TWO_LOG2_E * (ratio * series))


@inner
def _mixing(left: int, whole: int) -> float:
    """The bits that it takes to say which of a weight goes left."""
    if left == 0 or left == whole:
        return 0.0
    return _x_log2_x(whole) - (_x_log2_x(left) + _x_log2_x(whole - left))


@inner
def best_general_cut(
    tree: Tree, node: OpenNode, number: int, column: tuple[Any, ...], bins: tuple[Any, ...],
    own: Scratch,
) -> tuple[float, int]:  # fmt: skip
    """The best score with the ordered bins from `first` to some last one on the left, and that last
    one, which is not before `earliest`."""
    (cells, pitch, sums, n_channels), (order, first, earliest, count) = column, bins
    channels, running = own.channels, own.running
    direction = tree.constraints[number].direction if tree.constrained else 0
    best, last, rows, hessian = -1.0, 0, 0, 0
    clear_words(running, n_channels)
    for k in range(first, count):
        at = order[k]
        rows, hessian = rows + cells[at], hessian + cells[HESSIAN * pitch + at]
        for c in range(n_channels):
            running[c] += cells[channels[c] * pitch + at]
        left, right = float64(hessian), float64(sums[HESSIAN] - hessian)
        enough = min(rows, sums[COUNT] - rows) >= tree.min_samples_leaf
        if k < earliest or not enough or min(left, right) < tree.min_child_hessian:
            continue
        a, b, total = left + tree.l2, right + tree.l2, 0.0
        for c in range(n_channels):
            whole = sums[channels[c]]
            gap = float64(running[c]) * b - float64(whole - running[c]) * a
            total += _mixing(running[c], whole) if tree.entropy else gap * gap
        if tree.entropy:
            score = max(_mixing(hessian, sums[HESSIAN]) - total, 0.0)
        else:
            score = total / (a * b)
        if tree.constrained:
            value, whole = running[n_channels - 1], sums[channels[n_channels - 1]]
            low, high, cost = clip_children(tree, path_of(tree, node), value, whole - value, a, b)
            score -= cost * (a + b)
            # After the last bin, a cut parts missing values from the rest, and they have no order.
            if score < 0 or (k + 1 < count and direction * (high - low) < 0):
                continue
        if score > best:
            best, last = score, k
    return best, last
