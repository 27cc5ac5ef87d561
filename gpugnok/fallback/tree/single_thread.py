"""A level's CPU kernels, for one thread that grows a whole tree in compiled code.

No other thread shares its rows, so it keeps them in `order` by node and never visits one that is
done. `ends` has the start and the stop there of each node of the level.
"""

from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.simd import advance, pointer_to
from gpugnok.fallback.tree.histograms import accumulate, copy_entries, subtract
from gpugnok.fallback.tree.row_lists import AHEAD
from gpugnok.fallback.tree.splits import find
from gpugnok.ops.tree.histograms import GRADIENTS
from gpugnok.ops.tree.splits import SUMS_OFFSET


@compiled
def at_root(nodes: Array) -> tuple[Array, Array]:
    """The second half of `order` is room for moving."""
    order, ends, count = np.empty(2 * len(nodes) + 1, np.uint32), np.zeros((1, 2), np.int64), 0
    out = pointer_to(order)
    for row in range(len(nodes)):
        out[count] = row
        count += nodes[row] == 0
    ends[0, 1] = count
    return order, ends


@inner
def _mark(nodes: Array, order: Array, start: int, stop: int, node: int) -> None:
    tags, rows = pointer_to(nodes), pointer_to(order)
    for at in range(start, stop):
        tags[rows[at]] = 2 * node


@compiled
def assign_leaves(nodes: Array, order: Array, ends: Array, first: int) -> None:
    for at in range(len(ends)):
        _mark(nodes, order, ends[at, 0], ends[at, 1], first + at)


@compiled
def move(
    bins: Array, nodes: Array, order: Array, ends: Array, first: int, moves: Array, marking: bool
) -> Array:
    """Gives the next level's `ends`. With `marking`, rows that stay are marked with their leaf."""
    below, count, pitch = np.empty((2 * len(moves), 2), np.int64), 0, bins.shape[1]
    rows, aside = pointer_to(order), advance(pointer_to(order), len(nodes))
    for at in range(len(moves)):
        start, stop = ends[at, 0], ends[at, 1]
        if moves[at, 1] == first + at:
            _mark(nodes, order, start, stop if marking else start, first + at)
            continue
        column, mask = advance(pointer_to(bins), moves[at, 0]), advance(pointer_to(moves[at]), 2)
        right = 0
        for k in range(start, stop):
            row = rows[k]
            found = column[row * pitch]
            rows[k - right] = aside[right] = row
            right += mask[found >> 5] >> (found & 31) & 1
        for k in range(right):
            rows[stop - right + k] = aside[k]
        below[count, 0], below[count, 1] = start, stop - right
        below[count + 1, 0], below[count + 1, 1], count = stop - right, stop, count + 2
    return below[:count]


@compiled
def split(
    parameters: tuple[Any, ...], bins: Array, pairs: Array, order: Array, ends: Array, slots: Array,
    sizes: Array, full: int, starts: Array, parents: Array, others: Array, jobs: Array,
    above: Array, derived_above: Array,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """The accumulators of `Histograms`, `Siblings` and `FindSplits`."""
    stops = np.zeros(len(sizes) + 1, np.int64)
    for at in range(len(slots)):
        if slots[at] >= 0:
            stops[slots[at] + 1] = ends[at, 1] - ends[at, 0]
    for slot in range(len(sizes)):
        stops[slot + 1] += stops[slot]
    listed = np.zeros(stops[-1] + AHEAD, np.uint32)
    for at in range(len(slots)):
        out, rows = pointer_to(listed[stops[slots[at]] :]), pointer_to(order[ends[at, 0] :])
        for k in range(ends[at, 1] - ends[at, 0] if slots[at] >= 0 else 0):
            out[k] = rows[k]

    (bin_count, classes), width, words = parameters[:2], len(parameters[3]), bins.view(np.int64)
    channels, lists = GRADIENTS + max(classes, 1), (words, pairs, listed, stops)
    zero = stops[0]  # for a literal, Numba would compile each CPU kernel again
    built, made = np.zeros(max(starts[-1] + len(sizes) - full, 1), np.int64), np.zeros_like(stops)
    full_cells = width * bin_count * channels
    if full:
        histograms = built[: full * full_cells].reshape(full, -1)
        accumulate(*lists, zero, zero, stops[full], width, bin_count, classes, made[:0], histograms)
    copy_entries(*lists, full, len(sizes), starts, sizes, zero, made, built)
    derived = np.empty((len(parents), full_cells), np.int64)
    subtract(built, above, derived_above, parents, others, zero, len(parents), derived)
    splits = np.zeros((len(jobs), SUMS_OFFSET + 2 * channels), np.int64)
    find(built, derived.reshape(-1), jobs, splits, *parameters)
    return built, derived.reshape(-1), splits
