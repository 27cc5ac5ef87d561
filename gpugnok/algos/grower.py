"""Growing one tree, a level at a time, from the rows' bins and pairs."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpugnok.arrays import Array
from gpugnok.engine.partitions import Partitions, Pending
from gpugnok.ops.histograms import (
    COUNT,
    MOST_FULL,
    NO_MOVES,
    VALUES,
    WEIGHT,
    Histograms,
    Layout,
    Moves,
    Siblings,
)
from gpugnok.ops.splits import FindSplits, Search, Splits
from gpugnok.ops.trees import CHILD, FEATURE, LEAF, LEAF_RULE, RULE, THRESHOLD_RULES, Trees

# A level is built in batches of at most a third of the cells that sparse histograms of all rows
# would take, but small tables get this many. So memory and launches are bounded at any depth.
_LEAST_BATCH_CELLS = 400_000


def batch_cells(count: int, layout: Layout) -> int:
    return max(count * layout.entry_cells // 3, _LEAST_BATCH_CELLS)


@dataclass(frozen=True)
class Limits:
    depth: int | None
    #: The fewest rows in a node that may be split.
    split_rows: int


@dataclass(frozen=True, eq=False)
class Grown:
    """A tree whose leaves have sums, but no values yet. Its nodes are in order of depth."""

    nodes: Array
    masks: Array
    depth: int
    #: Each leaf's channels.
    sums: Array
    #: Each column's gain, in the pairs' units.
    gains: Array
    #: What would take the rows from where they are to their leaves.
    last_moves: Moves

    def with_values(self, values: Array) -> Trees:
        starts = np.array([[0, 0], [len(self.nodes), len(values)]])
        return Trees(self.nodes, self.masks, values, starts, np.array([self.depth], np.int32))


class _Kept(NamedTuple):
    """A level's full histograms, from which the next level's larger siblings are derived."""

    totals: tuple[Pending[Any], Pending[Any]]
    #: The first cell of each node's, or -1.
    starts: Array


class Grower:
    def __init__(self, rows: Partitions, search: Search, limits: Limits) -> None:
        self._rows, self._search, self._limits = rows, search, limits
        self._layout = layout = search.layout
        self._ranks = rows.ranks
        self._batch_cells = batch_cells(rows.count, layout)
        # A node is small while its sparse histogram is. Where every column is searched, a full one
        # pays off sooner. Both give the same split.
        sooner = 4 if search.features == layout.width else 1
        self._small = layout.full_cells // (layout.entry_cells * self._ranks * sooner)

    def grow(self) -> Grown:
        """From rows that `Pairs` has put at the root. With no row there, its one leaf is empty."""
        sums = np.zeros((1, self._layout.channels), np.int64)
        sums[0, COUNT] = self._rows.count  # a bound, until the root's histogram is known
        first, moves, kept, is_open = 0, NO_MOVES, None, np.ones(1, bool)
        tables, leaves, gains = [], [], np.zeros(self._layout.width)
        while is_open.any():
            at, splits, kept = self._split_level(first, sums[:, COUNT], is_open, moves, kept)
            if not first:
                sums = splits.whole
            right = splits.whole - splits.left
            gain = self._gains(splits.left, right)
            worth = (splits.features >= 0) & (gain >= 0)
            if not first:
                worth &= self._may_split(sums, 0)
            taken = np.flatnonzero(worth)
            parents, features = at[taken], splits.features[taken]
            gains += np.bincount(features, gain[taken], len(gains))

            table = _unsplit(first, len(sums))
            table[parents, 0], table[parents, 2:] = features, splits.masks[taken]
            moves, first = Moves(first, table), first + len(sums)
            table[parents, 1] = np.arange(first, first + 2 * len(parents), 2)
            tables.append(table)
            leaves.append(sums[table[:, 1] < first])

            sums = np.concatenate([splits.left[taken], right[taken]], 1).reshape(-1, sums.shape[1])
            kept = kept and _Kept(kept.totals, kept.starts[parents])
            is_open = self._may_split(sums, len(tables))
        depth = len(tables) - (len(sums) == 0)
        nodes, masks = self._as_nodes(np.concatenate([*tables, _unsplit(first, len(sums))]))
        return Grown(nodes, masks, depth, np.concatenate([*leaves, sums]), gains, moves)

    def settle(self, tree: Grown) -> None:
        """Take the rows of the tree just grown to their leaves."""
        nothing = np.empty(0, np.int64)
        self._rows.reduce(Histograms(self._layout, tree.last_moves, 0, nothing, nothing, 0, 1))

    def _may_split(self, sums: Array, depth: int) -> Array:
        if depth == self._limits.depth:
            return np.zeros(len(sums), bool)
        enough = sums[:, COUNT] >= max(self._limits.split_rows, 2 * self._search.least_rows)
        if self._layout.classes:
            enough &= sums[:, VALUES:].max(axis=1) < sums[:, WEIGHT]
        return enough

    def _gains(self, left: Array, right: Array) -> Array:
        """Negative where a split is not worth making. Mixed classes are split even for no gain,
        as a pattern such as exclusive-or shows none until the second split."""
        penalty, left, right = self._search.penalty, left.astype(float), right.astype(float)
        a, b = np.maximum(left[:, WEIGHT], 1) + penalty, np.maximum(right[:, WEIGHT], 1) + penalty
        gaps = left[:, VALUES:] / a[:, None] - right[:, VALUES:] / b[:, None]
        gains = (gaps * gaps).sum(axis=1) * (a * b / (a + b))
        if self._layout.classes:
            return gains
        if penalty:
            gains -= (left + right)[:, VALUES] ** 2 * (penalty / ((a + b) * (a + b - penalty)))
        # Each row's value was rounded by up to a half, which must not pass for a difference.
        return np.where(np.abs(gaps[:, 0]) > left[:, COUNT] / a + right[:, COUNT] / b, gains, -1)

    def _split_level(
        self, first: int, counts: Array, is_open: Array, moves: Moves, above: _Kept | None
    ) -> tuple[Array, Splits, _Kept | None]:
        """The level's open nodes, their best splits, and its histograms if they are few enough."""
        layout = self._layout
        full = is_open & (counts > self._small)
        derived = np.zeros(len(counts), bool)
        if above is not None:
            larger = np.arange(0, len(counts), 2) + (counts[1::2] > counts[::2])
            larger = larger[full[larger] & (above.starts >= 0)]
            derived[larger], full[larger ^ 1] = True, True
        sparse = is_open & ~full

        full_cost = max(layout.full_cells, 2 * self._batch_cells // MOST_FULL)
        costs = full * full_cost + sparse * counts * (layout.entry_cells * self._ranks)
        ends = [0, len(counts)]
        if len(counts) > 2 and costs.sum() > self._batch_cells:  # siblings stay together
            batches = (np.cumsum(costs)[1::2] - 1).clip(0) // self._batch_cells
            ends[1:1] = (2 * np.flatnonzero(np.diff(batches)) + 2).tolist()

        found = []
        for start, stop in pairwise(ends):
            part, kept = slice(start, stop), None
            if is_open[part].any():
                own = counts[part], full[part], derived[part], sparse[part]
                parents = above and _Kept(above.totals, above.starts[start // 2 : stop // 2])
                splits, kept = self._split_batch(first + start, is_open[part], *own, moves, parents)
                found.append(splits)
                moves = NO_MOVES
        if len(ends) == 2:
            return np.flatnonzero(is_open), found[0], kept
        return np.flatnonzero(is_open), Splits(*map(np.concatenate, zip(*found, strict=True))), None

    def _split_batch(
        self, first: int, is_open: Array, counts: Array, full: Array, derived: Array,
        sparse: Array, moves: Moves, above: _Kept | None,
    ) -> tuple[Splits, _Kept | None]:  # fmt: skip
        rows, layout = self._rows, self._layout
        direct = np.flatnonzero(full & ~derived)
        built = np.concatenate([direct, np.flatnonzero(sparse)])
        slots = np.full(len(counts), -1)
        slots[built] = np.arange(len(built))
        op = Histograms(layout, moves, first, slots, counts[built], len(direct), self._ranks)
        histograms = siblings = rows.reduce(op)

        starts = op.starts[slots]
        if above is not None and len(at := np.flatnonzero(derived)):
            derive = Siblings(layout, above.starts[at // 2], starts[at ^ 1])
            siblings = rows.apply(derive, histograms, *above.totals)
            starts[at] = op.cells + np.arange(len(at)) * layout.full_cells

        jobs = np.empty((len(counts), 3), np.int64)
        jobs[:, 0], jobs[:, 1] = np.arange(first, first + len(counts)), starts
        jobs[:, 2] = sparse * counts * self._ranks
        splits = rows.apply(FindSplits(self._search, jobs[is_open]), histograms, siblings).fetch()
        kept = _Kept((histograms, siblings), np.where(full, starts, -1)) if len(direct) else None
        return splits, kept

    def _as_nodes(self, table: Array) -> tuple[Array, Array]:
        nodes, masks = np.empty((len(table), 4), np.int32), table[:, 2:]
        is_leaf = table[:, 1] == np.arange(len(table))
        nodes[:, FEATURE], nodes[:, CHILD] = table[:, 0], table[:, 1]
        nodes[:, LEAF] = (np.cumsum(is_leaf) - 1) * is_leaf
        missing = (masks[:, 0] & 1).astype(np.int32)
        going_right = np.bitwise_count(masks).sum(axis=1, dtype=np.int32) - missing
        nodes[:, RULE] = LEAF_RULE - 2 * going_right + missing
        sets = np.flatnonzero(self._search.categorical[table[:, 0]] & ~is_leaf)
        nodes[sets, RULE] = THRESHOLD_RULES + np.arange(len(sets))
        return nodes, masks[sets]


def _unsplit(first: int, count: int) -> Array:
    table = np.zeros((count, NO_MOVES.table.shape[1]), np.uint32)
    table[:, 1] = np.arange(first, first + count)
    return table
