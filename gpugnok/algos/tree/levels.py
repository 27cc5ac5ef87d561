"""Every decision in growing a tree, a level at a time: which histograms to build, and which splits
to take. It is compiled, as on a small table or a fast device it would outweigh the passes.

The tree so far is a table with a line for each node, in order of depth, and a `cursor`. The grower
repeats three steps: `next_batch`, the passes that the batch asks for, and `apply_splits`.
"""

from typing import Any, NamedTuple

import numpy as np

from gpugnok.arrays import Array
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.ops.tree.binning import BINS
from gpugnok.ops.tree.ensemble import (
    CHILD,
    FEATURE,
    LEAF,
    LEAF_RULE,
    MASK_WORDS,
    RULE,
    THRESHOLD_RULES,
)
from gpugnok.ops.tree.histograms import COUNT, GRADIENTS, HESSIAN, MOST_FULL, NO_MOVES
from gpugnok.ops.tree.splits import MASK_CELL, SUMS_OFFSET

#: A node's line: its split as `FindSplits` gives it; its left child, or zero; the first cell of
#: its parent's full histogram, or -1; and its channels.
_LEFT, _ABOVE, _SUMS = range(SUMS_OFFSET, SUMS_OFFSET + 3)
#: The cursor: the level's first node and its end, the next node to plan, the first node whose
#: rows have not been moved on, the number of nodes, and the level's depth.
_FIRST, _STOP, _NEXT, _UNMOVED, _NODES, _DEPTH = range(6)
_CLOSED, _SPARSE, _FULL, _DERIVED = range(4)
_MOVE_WORDS = NO_MOVES.table.shape[1]


class Rules(NamedTuple):
    #: -1 for no limit.
    depth: int
    #: The fewest rows in a node that is split.
    split_rows: int
    classes: int
    #: The most rows in a node whose histogram is sparse.
    small: int
    full_cells: int
    #: The cells of one row in a sparse histogram, for all ranks.
    row_cells: int
    ranks: int
    batch_cells: int


@compiled
def root(rules: tuple[int, ...], rows: int) -> tuple[Array, Array]:
    """A tree and its cursor. `rows` is a bound, until the root's histogram is known."""
    channels = GRADIENTS + max(Rules(*rules).classes, 1)
    tree, cursor = np.zeros((64, _SUMS + channels), np.int64), np.zeros(6, np.int64)
    tree[0, _ABOVE], tree[0, _SUMS + COUNT], cursor[_STOP], cursor[_NODES] = -1, rows, 1, 1
    return tree, cursor


@inner
def _may_split(rules: Rules, tree: Array, node: int, depth: int) -> bool:
    if depth == rules.depth or tree[node, _SUMS + COUNT] < rules.split_rows:
        return False
    pure = False
    for c in range(rules.classes):
        pure |= tree[node, _SUMS + GRADIENTS + c] == tree[node, _SUMS + HESSIAN]
    return not pure


@compiled
def next_batch(settings: tuple[int, ...], tree: Array, cursor: Array) -> tuple[Any, ...]:
    """The first node, slots, rows, full ones and starts of `Histograms`; the parents and others of
    `Siblings`; the jobs of `FindSplits`; and whether the level ends. No jobs ends the tree.
    """
    rules = Rules(*settings)
    kinds = np.zeros(0, np.int8)
    first = stop = cursor[_NEXT]
    while True:
        if cursor[_NEXT] == cursor[_STOP]:
            if cursor[_NODES] == cursor[_STOP]:
                break
            cursor[_FIRST], cursor[_STOP] = cursor[_STOP], cursor[_NODES]
            cursor[_DEPTH] += 1
        first, kinds = cursor[_NEXT], np.zeros(cursor[_STOP] - cursor[_NEXT], np.int8)
        stop, cells = _choose_kinds(rules, tree, cursor, kinds)
        cursor[_NEXT] = stop
        if cells:
            break
    kinds = kinds[: stop - first]

    slots, rows, built = np.full(len(kinds), -1), np.empty(len(kinds), np.int64), 0
    starts, full = np.zeros(len(kinds) + 1, np.int64), 0
    for kind in (_FULL, _SPARSE):
        full = built
        for at in range(len(kinds)):
            if kinds[at] == kind:
                slots[at], rows[built] = built, tree[first + at, _SUMS + COUNT]
                size = rules.full_cells if kind == _FULL else rows[built] * rules.row_cells
                starts[built + 1], built = starts[built] + size, built + 1
    cell = max(starts[built] + (built - full) * rules.ranks, 1)

    jobs, pairs = np.empty((len(kinds), 3), np.int64), np.empty((2, len(kinds)), np.int64)
    count = derived = 0
    for at in range(len(kinds)):
        node, start = first + at, starts[slots[at]]
        if kinds[at] == _DERIVED:
            pairs[0, derived], pairs[1, derived] = tree[node, _ABOVE], starts[slots[at ^ 1]]
            start, derived = cell + derived * rules.full_cells, derived + 1
        if kinds[at] and (node == 0 or _may_split(rules, tree, node, cursor[_DEPTH])):
            entries = tree[node, _SUMS + COUNT] * rules.ranks * (kinds[at] == _SPARSE)
            jobs[count, 0], jobs[count, 1], jobs[count, 2], count = node, start, entries, count + 1
    return (
        first, slots, rows[:built], full, starts[: built + 1], pairs[0][:derived],
        pairs[1][:derived], jobs[:count], stop == cursor[_STOP],
    )  # fmt: skip


@inner
def _choose_kinds(rules: Rules, tree: Array, cursor: Array, kinds: Array) -> tuple[int, int]:
    """For as many pairs of siblings as fit in a batch. Gives where they end, and their cells."""
    first, cells = cursor[_NEXT], 0
    full_cost = max(rules.full_cells, 2 * rules.batch_cells // MOST_FULL)
    if first == 0:
        kinds[0] = _FULL if tree[0, _SUMS + COUNT] > rules.small else _SPARSE
        return 1, 1
    for at in range(0, len(kinds), 2):
        sizes = tree[first + at, _SUMS + COUNT], tree[first + at + 1, _SUMS + COUNT]
        for side in range(2):
            if _may_split(rules, tree, first + at + side, cursor[_DEPTH]):
                kinds[at + side] = _FULL if sizes[side] > rules.small else _SPARSE
        larger = at + (sizes[1] > sizes[0])
        if kinds[larger] == _FULL and tree[first + at, _ABOVE] >= 0:
            kinds[larger], kinds[larger ^ 1] = _DERIVED, _FULL
        cost = 0
        for side in range(2):
            kind = kinds[at + side]
            cost += sizes[side] * rules.row_cells if kind == _SPARSE else full_cost * (kind > 0)
        if cells and cells + cost > rules.batch_cells:
            return first + at, cells
        cells += cost
    return cursor[_STOP], cells


@compiled
def take_moves(tree: Array, cursor: Array) -> tuple[int, Array]:
    """As `Moves` holds them: those of the level above, unless they have been taken before."""
    first, stop = cursor[_UNMOVED], cursor[_FIRST]
    table = np.zeros((stop - first, _MOVE_WORDS), np.uint32)
    for at in range(stop - first):
        line = tree[first + at]
        table[at, 0], table[at, 1] = max(line[0] - 1, 0), line[_LEFT] or first + at
        for word in range(MASK_WORDS):
            table[at, 2 + word] = line[MASK_CELL + word // 2] >> 32 * (word % 2) & 0xFFFFFFFF
    cursor[_UNMOVED] = stop
    return first, table


@compiled
def apply_splits(
    settings: tuple[int, ...], penalty: float, tree: Array, cursor: Array, first: int, jobs: Array,
    splits: Array, gains: Array,
) -> Array:  # fmt: skip
    """Take those of a batch's splits that are worth it. Gives the tree, which may have moved."""
    rules, channels = Rules(*settings), tree.shape[1] - _SUMS
    if cursor[_NODES] + 2 * len(jobs) > len(tree):
        longer = np.zeros((cursor[_NODES] * 9 // 8 + 2 * len(jobs), tree.shape[1]), np.int64)
        for node in range(cursor[_NODES]):
            for cell in range(tree.shape[1]):
                longer[node, cell] = tree[node, cell]
        tree = longer
    # Histograms are kept for the next level only if one batch had them all.
    kept = first == cursor[_FIRST] and cursor[_NEXT] == cursor[_STOP]
    for job in range(len(jobs)):
        node, split, left = jobs[job, 0], splits[job], cursor[_NODES]
        for c in range(channels):
            tree[node, _SUMS + c] = split[SUMS_OFFSET + channels + c]
            tree[left, _SUMS + c] = split[SUMS_OFFSET + c]
            tree[left + 1, _SUMS + c] = tree[node, _SUMS + c] - split[SUMS_OFFSET + c]
        if not split[0] or not _may_split(rules, tree, node, cursor[_DEPTH]):
            continue
        gain = _gain(tree[left, _SUMS:], tree[left + 1, _SUMS:], rules.classes, penalty)
        if gain >= 0:
            for cell in range(SUMS_OFFSET):
                tree[node, cell] = split[cell]
            above = jobs[job, 1] if kept and not jobs[job, 2] else -1
            tree[node, _LEFT], tree[left, _ABOVE], tree[left + 1, _ABOVE] = left, above, above
            gains[split[0] - 1] += gain
            cursor[_NODES] += 2
    return tree


@inner
def _gain(left: Array, right: Array, classes: int, penalty: float) -> float:
    """Negative where a split is not worth making. Mixed classes are split even for no gain, as a
    pattern such as exclusive-or shows none until the second split."""
    a, b = max(left[HESSIAN], 1) + penalty, max(right[HESSIAN], 1) + penalty
    squares = gap = 0.0
    for c in range(GRADIENTS, len(left)):
        gap = left[c] / a - right[c] / b
        squares += gap * gap
    gain = squares * (a * b / (a + b))
    if classes:
        return gain
    gain -= float(left[GRADIENTS] + right[GRADIENTS]) ** 2 * (
        penalty / ((a + b) * (a + b - penalty))
    )
    # Each row's gradient was rounded by up to a half, which must not pass for a difference.
    return gain if abs(gap) > left[COUNT] / a + right[COUNT] / b else -1.0


@compiled
def finish(tree: Array, cursor: Array, categorical: Array) -> tuple[Array, Array, Array, int]:
    """The nodes and masks as `Trees` holds them, each leaf's channels, and the depth."""
    count = cursor[_NODES]
    nodes = np.zeros((count, 4), np.int32)
    sums = np.empty((count // 2 + 1, tree.shape[1] - _SUMS), np.int64)
    leaves = sets = 0
    for node in range(count):
        sets += tree[node, _LEFT] > 0 and categorical[tree[node, 0] - 1]
    masks, sets = np.empty((sets, MASK_WORDS // 2), np.int64), 0
    for node in range(count):
        line = tree[node]
        if not line[_LEFT]:
            nodes[node, RULE], nodes[node, CHILD], nodes[node, LEAF] = LEAF_RULE, node, leaves
            for c in range(sums.shape[1]):
                sums[leaves, c] = line[_SUMS + c]
            leaves += 1
            continue
        nodes[node, FEATURE], nodes[node, CHILD] = line[0] - 1, line[_LEFT]
        if categorical[line[0] - 1]:
            for word in range(masks.shape[1]):
                masks[sets, word] = line[MASK_CELL + word]
            nodes[node, RULE], sets = THRESHOLD_RULES + sets, sets + 1
        else:
            last_left, step = 0, BINS // 2
            while step:
                probe = last_left + step
                last_left += step * (1 - (line[MASK_CELL + (probe >> 6)] >> (probe & 63) & 1))
                step //= 2
            nodes[node, RULE] = 2 * last_left + (line[MASK_CELL] & 1)
    return nodes, masks, sums, cursor[_DEPTH]
