"""Growing one tree from the rows' bins and pairs: running the passes that `levels` asks for."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpugnok.algos.tree.levels import Rules, apply_splits, finish, next_batch, root, take_moves
from gpugnok.arrays import Array
from gpugnok.config import current_config
from gpugnok.engine.partitions import Partitions, Pending
from gpugnok.engine.progress import stop_if_cancelled
from gpugnok.fallback.runtime.jit import compiled
from gpugnok.fallback.tree import single_thread
from gpugnok.fallback.tree.splits import arguments_of
from gpugnok.ops.tree.binning import bins_row_buffer
from gpugnok.ops.tree.ensemble import NODES, Trees
from gpugnok.ops.tree.gradients import GRADIENT_PAIRS
from gpugnok.ops.tree.histograms import GRADIENTS, HistogramLayout, Histograms, Moves, Siblings
from gpugnok.ops.tree.splits import FindSplits, SplitParameters

# A level is built in batches of at most a third of the cells that sparse histograms of all rows
# would take, but small tables get this many. So memory and launches are bounded at any depth.
_LEAST_BATCH_CELLS = 400_000
# Up to this many bins in all, one CPU thread that never stops for Python is quicker than several.
# Past a cache's worth, it is slower even than one that does.
_MOST_SHARED_BINS, _MOST_LONE_BINS = 1 << 20, 1 << 23
# That thread looks for a cancellation after about so many cells, times their channels.
_UNBROKEN_WORK = 1 << 24

_shortcut: ContextVar[bool] = ContextVar("shortcut", default=True)


@contextmanager
def op_by_op() -> Iterator[None]:
    """For checks: grow even a small table's trees on the CPU as a large one's are grown."""
    token = _shortcut.set(False)
    try:
        yield
    finally:
        _shortcut.reset(token)


def batch_cells(count: int, layout: HistogramLayout) -> int:
    return max(count * layout.entry_cells // 3, _LEAST_BATCH_CELLS)


@dataclass(frozen=True)
class Limits:
    depth: int | None
    #: The fewest rows in a node that may be split.
    split_rows: int


@dataclass(frozen=True, eq=False)
class GrownTree:
    """A tree whose leaves have sums, but no values yet. Its nodes are in order of depth."""

    nodes: Array
    masks: Array
    #: Each leaf's channels.
    sums: Array
    depth: int
    #: Each column's gain, in the pairs' units.
    gains: Array
    #: Whether `AddTrees` should start from `NODES`. That is only on the host, as a fault elsewhere
    #: would then have to replay the growing of every tree.
    from_nodes: bool

    def with_values(self, values: Array) -> Trees:
        starts = np.array([[0, 0], [len(self.nodes), len(values)]])
        return Trees(self.nodes, self.masks, values, starts, np.array([self.depth], np.int32))


def grow(
    rows: Partitions, split: SplitParameters, limits: Limits, assign_leaves: bool
) -> GrownTree:
    """From rows that `GradientPairs` has put at the root. With no row there, its one leaf is empty.

    With `assign_leaves`, `NODES` ends up with the leaf of each row that the tree was grown on.
    """
    layout, ranks = split.layout, rows.ranks
    # A node is small while its sparse histogram is. Where every column is searched, a full one
    # pays off sooner. Both give the same split.
    sooner, row_cells = 4 if split.features == layout.width else 1, layout.entry_cells * ranks
    rules = Rules(
        -1 if limits.depth is None else min(limits.depth, rows.count),
        min(max(limits.split_rows, 2 * split.min_rows), rows.count + 1),
        *(layout.classes, layout.full_cells // (row_cells * sooner), layout.full_cells),
        *(row_cells, ranks, batch_cells(rows.count, layout)),
    )
    gains, bins = np.zeros(layout.width), bins_row_buffer(layout.width)
    most = _MOST_SHARED_BINS if current_config().thread_count > 1 else _MOST_LONE_BINS
    row_buffers = rows.host_arrays(bins, GRADIENT_PAIRS, NODES)
    if row_buffers and row_buffers[0].size <= most and _shortcut.get():
        assign_leaves = not layout.classes
        settings = (*rules,), arguments_of(split)
        tree, cursor = _on_one_thread(*settings, row_buffers, split.penalty, assign_leaves, gains)
    else:
        tree, cursor = _through_ops((*rules,), split, rows, assign_leaves, gains)
    nodes, masks, sums, depth = finish(tree, cursor, split.categorical)
    return GrownTree(
        nodes, masks.view(np.uint32), sums, depth, gains, bool(row_buffers) and not layout.classes
    )


def _through_ops(
    rules: tuple[int, ...],
    split: SplitParameters,
    rows: Partitions,
    assign_leaves: bool,
    gains: Array,
) -> tuple[Array, Array]:
    (tree, cursor), layout, ranks = root(rules, rows.count), split.layout, rows.ranks
    above: tuple[Pending[Any], ...] = ()
    while True:
        *wanted, parents, others, jobs, last = next_batch(rules, tree, cursor)
        moves = Moves(*take_moves(tree, cursor))
        if not len(jobs):
            if assign_leaves and len(moves.table):
                rows.reduce(Histograms(layout, ranks, moves, *wanted))
            return tree, cursor
        built = derived = rows.reduce(Histograms(layout, ranks, moves, *wanted))
        if len(parents):
            derived = rows.apply(Siblings(layout, parents, others), built, *above)
        splits = rows.apply(FindSplits(split, jobs), built, derived).fetch()
        tree = apply_splits(rules, split.penalty, tree, cursor, wanted[0], jobs, splits, gains)
        if last:  # only a level that had one batch, and full histograms, serves the next
            whole = wanted[0] == moves.first + len(moves.table)
            above = (built, derived) if whole and wanted[3] else ()
        del built, derived


def _on_one_thread(
    rules: tuple[int, ...], split: tuple[Any, ...], row_buffers: list[Array], penalty: float,
    assign_leaves: bool, gains: Array,
) -> tuple[Array, Array]:  # fmt: skip
    """Most trees take one call."""
    bins, pairs, nodes = row_buffers
    (tree, cursor), (order, ends) = root(rules, len(nodes)), single_thread.at_root(nodes)
    fixed = rules, split, bins, pairs, nodes, penalty, assign_leaves, gains, cursor, order
    above = cursor[:0], cursor[:0]
    while True:
        done, tree, ends, above = _grow_levels(*fixed, tree, ends, above, _UNBROKEN_WORK)
        if done:
            return tree, cursor
        stop_if_cancelled()


@compiled
def _grow_levels(
    rules: tuple[int, ...], split: tuple[Any, ...], bins: Array, pairs: Array, nodes: Array,
    penalty: float, assign_leaves: bool, gains: Array, cursor: Array, order: Array, tree: Array,
    ends: Array, above: tuple[Array, Array], work: int,
) -> tuple[bool, Array, Array, tuple[Array, Array]]:  # fmt: skip
    """The loop of `_through_ops`, calling the CPU kernels directly, until the tree is complete or
    `work` is spent. Gives whether it is complete, and the arguments to go on with."""
    while work > 0:
        batch = next_batch(rules, tree, cursor)
        first, jobs, last = batch[0], batch[-2], batch[-1]
        moved, moves = take_moves(tree, cursor)
        if len(moves) and (len(jobs) or assign_leaves):
            ends = single_thread.move(bins, nodes, order, ends, moved, moves, assign_leaves)
        level = moved + len(moves)
        if not len(jobs):
            if assign_leaves:
                single_thread.assign_leaves(nodes, order, ends, level)
            return True, tree, ends, above
        rows = bins, pairs, order, ends[first - level :]
        built, derived, splits = single_thread.split(split, *rows, *batch[1:-1], *above)
        tree = apply_splits(rules, penalty, tree, cursor, first, jobs, splits, gains)
        above = (built, derived) if last else above
        work -= len(nodes) + (len(built) + len(derived)) * (GRADIENTS + max(split[1], 1))
    return False, tree, ends, above
