"""Explaining rows by a tree model: arranging its trees as paths, and adding up their values."""

from functools import cache
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy.special import roots_legendre

from gpugnok.algos.tree.binning import Binning
from gpugnok.arrays import Array, ceil_div, round_up
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import InputError
from gpugnok.ops.tree.ensemble import CHILD, FEATURE, LEAF, LEAF_RULE, RULE, Trees
from gpugnok.ops.tree.shap import POINT_GROUP, AddShapValues, Paths

# An op takes whole trees of about this many nodes. They stay in the cache, and a run can be
# cancelled between ops.
_BATCH_NODES = 1 << 13


class Shape(NamedTuple):
    """How the nodes of some trees hang together. They are numbered across all the trees."""

    #: Of each node; -1 for a root.
    parents: Array
    #: The nodes of each depth.
    levels: list[Array]


class _Arranged(NamedTuple):
    batches: list[Paths]
    #: Each output's mean over the training rows, without the model's base.
    expected: Array


_arranged: WeakKeyDictionary[Trees, _Arranged] = WeakKeyDictionary()


def shap_values(
    rows: Partitions, trees: Trees, binning: Binning, outputs: int, divisor: int
) -> tuple[Array, Array]:
    """For the sums of leaves over `divisor`: rows × columns × outputs, and each output's mean."""
    if not len(trees):  # early stopping may keep no round
        return np.zeros((rows.count, rows.width, outputs)), np.zeros(outputs)
    if trees not in _arranged:
        _arranged[trees] = _arrange(trees, binning.columns, outputs, divisor)
    batches, expected = _arranged[trees]
    binning.apply(rows)
    for at, paths in enumerate(batches):
        rows.map(op := AddShapValues(paths, len(binning.cuts), rows.width, outputs, not at))
    return rows.fetch(op.output).reshape(rows.count, rows.width, outputs), expected


def shape_of(trees: Trees) -> Shape:
    nodes, roots = trees.nodes, trees.starts[:-1, 0]
    left = nodes[:, CHILD] + np.repeat(roots, np.diff(trees.starts[:, 0]))
    inner = np.flatnonzero(nodes[:, RULE] != LEAF_RULE)
    entered = np.bincount(np.concatenate([roots, left[inner], left[inner] + 1]), None, len(nodes))
    if np.any(entered != 1) or np.any(left[inner] <= inner):
        raise InputError("the model is damaged: its nodes do not form trees")
    parents, levels = np.full(len(nodes), -1), [roots]
    parents[left[inner]] = parents[left[inner] + 1] = inner
    while len(split := levels[-1][nodes[levels[-1], RULE] != LEAF_RULE]):
        levels.append(np.concatenate([left[split], left[split] + 1]))
    return Shape(parents, levels)


def _arrange(trees: Trees, columns: Array, outputs: int, divisor: int) -> _Arranged:
    firsts = np.unique(trees.starts[:-1, 0] // _BATCH_NODES, return_index=True)[1].tolist()
    parts = [
        _paths(trees[first:stop], first, columns, outputs, divisor)
        for first, stop in pairwise([*firsts, len(trees)])
    ]
    return _Arranged([paths for paths, _ in parts], np.sum([mean for _, mean in parts], axis=0))


def _paths(
    trees: Trees, first: int, columns: Array, outputs: int, divisor: int
) -> tuple[Paths, Array]:
    """Of the model's trees from number `first` on; and what they add to each output's mean."""
    (parents, levels), nodes, count = shape_of(trees), trees.nodes, len(trees.nodes)
    tree = np.repeat(np.arange(len(trees)), np.diff(trees.starts[:, 0]))
    below, above = np.flatnonzero(parents >= 0), nodes[parents]
    right = np.where(parents >= 0, np.arange(count) - trees.starts[tree, 0] - above[:, CHILD], 0)
    column = np.zeros(count, np.int64)
    used, column[below] = np.unique(columns[above[below, FEATURE]], return_inverse=True)

    covers, passed = trees.covers.astype(np.float64), np.ones(count)
    both = covers[below] + covers[below + 1 - 2 * right[below]]
    passed[below] = np.divide(covers[below], both, out=np.full(len(below), 0.5), where=both > 0)

    earlier, reach, shares = _earlier_edges(parents, column), np.ones(count), np.ones(count)
    slot, slots = np.zeros(count, np.int64), np.zeros(count, np.int64)
    for level in levels[1:]:
        parent, same = parents[level], earlier[level]
        reach[level] = reach[parent] * passed[level]
        shares[level] = np.where(same < 0, 1.0, shares[same]) * passed[level]
        slot[level] = np.where(same < 0, slots[parent], slot[same])
        slots[level] = slots[parent] + (same < 0)

    leaves, size = np.flatnonzero(nodes[:, RULE] == LEAF_RULE), trees.values.shape[1]
    places = trees.starts[tree[leaves], 1] + nodes[leaves, LEAF]
    values = trees.values[places].astype(np.float64) / divisor
    output = (first + tree[leaves]) * size % outputs
    targets, weighted = output[:, None] + np.arange(size), reach[leaves, None] * values
    expected = np.bincount(targets.ravel(), weighted.ravel(), outputs)

    rules, rule = np.unique(above[:, RULE], return_inverse=True)
    kept, most = slots[leaves] > 0, int(slots.max())
    paths = Paths(
        np.stack([parents, above[:, FEATURE], rule, right, slot, column], axis=1, dtype=np.int32),
        shares,
        trees.every_mask()[rules],
        np.stack([leaves, slots[leaves], output], axis=1, dtype=np.int32)[kept],
        values[kept],
        used.astype(np.int32),
        _rules_up_to(round_up(ceil_div(most, 2) or 1, POINT_GROUP)),
        most,
    )
    return paths, expected


def _earlier_edges(parents: Array, column: Array) -> Array:
    """For each edge, the nearest one above it that tests the same column, or -1."""
    earlier, edges = np.full(len(parents), -1), np.flatnonzero(parents >= 0)
    above = parents[edges]
    while len(edges):
        is_edge = parents[above] >= 0
        found = is_edge & (column[above] == column[edges])
        earlier[edges[found]] = above[found]
        edges, above = edges[is_edge & ~found], parents[above[is_edge & ~found]]
    return earlier


def _rules_up_to(most: int) -> Array:
    return np.concatenate([_rule(points) for points in range(1, most + 1)])


@cache
def _rule(points: int) -> Array:
    """Gauss-Legendre quadrature on [0, 1]."""
    roots, weights = roots_legendre(points)
    return np.stack([(1 + roots) / 2, (1 - roots) / 2, weights / 2, weights / (1 - roots)], axis=1)
