"""Trees as ONNX's `TreeEnsemble`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpugnok.arrays import Array
from gpugnok.estimators.export.ensemble import Ensemble
from gpugnok.estimators.export.onnx_graph import ML, Graph
from gpugnok.estimators.export.onnx_inputs import Inputs
from gpugnok.ops.tree.binning import BINS
from gpugnok.ops.tree.ensemble import CHILD, FEATURE, LEAF

_BRANCH_LEQ, _BRANCH_MEMBER = 0, 6
# What bin 0 is called in a set. The reference evaluator ends a set at a zero.
_FIRST_MEMBER = 1
# The nodes whose sets are unpacked at a time, at a byte for each bin.
_CHUNK_NODES = 1 << 16


def raw_scores(graph: Graph, inputs: Inputs, ensemble: Ensemble) -> str:
    """A matrix with a column for each output, before any inverse link."""
    trees, scale = ensemble.trees, ensemble.scale
    rows, places = _features(graph, inputs, ensemble)
    values = trees.values.astype(ensemble.dtype)
    if values.shape[1] == 1:
        weights = values[:, 0].astype(np.float64)
        sums = _walk(graph, rows, places, ensemble, weights, ensemble.tree_outputs())
    else:
        # An ONNX leaf has one value. So each tree gives its leaf's number, and a loop adds the
        # leaves' rows. It rounds as `predict` does, so tied classes fall the same way.
        numbers = np.arange(len(values), dtype=np.float64)
        leaves = _walk(graph, rows, places, ensemble, numbers, np.arange(len(trees)))
        count = graph.op("Shape", rows, end=1)
        shape = graph.op("Concat", count, np.array([values.shape[1]]), axis=0)
        sums = graph.scan(
            graph.op("Transpose", graph.cast(leaves, np.int64)),
            [ensemble.dtype, np.int64],
            lambda total, own: graph.op("Add", total, graph.op("Gather", values, own)),
            graph.op("Expand", np.zeros((), ensemble.dtype), shape),
        )
        sums = graph.cast(sums, np.float64)
    scores = graph.op("Add", graph.op("Div", sums, np.array(float(scale.divisor))), scale.base)
    return graph.rounded(scores, ensemble.dtype)


def _features(graph: Graph, inputs: Inputs, ensemble: Ensemble) -> tuple[str, Array]:
    """The matrix that the trees read, and each feature's column in it.

    Numbers are as they came. A category is its bin in each of its parts, so a node's set stays
    small however many levels there are.
    """
    columns = ensemble.binning.columns
    blocks = [graph.refusing(inputs.numbers(), nan=False)] if len(inputs.numeric) else []
    order = [np.flatnonzero(np.isin(columns, inputs.numeric))]
    for column, category in inputs.categories.items():
        order.append(parts := np.flatnonzero(columns == column))
        # The last row, which a code of -1 takes, stays at the bin of missing values.
        bins = np.zeros((len(category.levels) + 1, len(parts)), np.int16)
        for at, feature in enumerate(parts.tolist()):
            bins[:-1, at] = ensemble.bins_of_codes(feature, len(category.levels))
        found = graph.op("Gather", bins + _FIRST_MEMBER, inputs.codes(column))
        blocks.append(graph.cast(found, np.float64))
    return graph.side_by_side(blocks), np.argsort(np.concatenate(order))


def _walk(
    graph: Graph, rows: str, places: Array, ensemble: Ensemble, weights: Array, outputs: Array
) -> str:
    """Add the `weights` of a row's leaves, each to its own tree's entry of `outputs`."""
    nodes, starts, is_split = ensemble.trees.nodes, ensemble.trees.starts, ensemble.is_split
    sizes = np.diff(starts, axis=0)
    tree_of = np.repeat(np.arange(len(sizes)), sizes[:, 0])
    leaves, targets = starts[tree_of, 1] + nodes[:, LEAF], np.repeat(outputs, sizes[:, 1])

    # ONNX numbers splits and leaves apart, and a root must be a split. A tree that is one leaf
    # becomes a split between that leaf and a copy of it.
    roots, left = starts[:-1, 0], starts[tree_of, 0] + nodes[:, CHILD]
    lists_right = np.zeros(len(nodes), bool)
    lists_right[ensemble.is_categorical] = np.concatenate(
        [[], *map(_lists_right, _chunks(ensemble, np.flatnonzero(ensemble.is_categorical)))]
    )
    true, false = left + lists_right, left + (is_split & ~lists_right)
    listed = _preorder(roots, true, false, is_split)
    numbers, lone = np.zeros(len(nodes), np.int64), ~is_split[listed]
    numbers[listed], children = np.arange(len(listed)), np.array([true[listed], false[listed]])
    ids, is_leaf = np.where(is_split, numbers, leaves)[children], ~is_split[children] * 1
    copied = ids[0, lone]
    ids[1, lone] = len(weights) + np.arange(len(copied))

    categorical = ensemble.is_categorical[listed]
    members = [*map(_members, _chunks(ensemble, listed[categorical]))]
    sets = {"membership_values": np.concatenate(members)} if members else {}
    return graph.op(
        "TreeEnsemble",
        rows,
        domain=ML,
        n_targets=int(outputs.max()) + 1,
        tree_roots=numbers[roots],
        nodes_featureids=places[nodes[listed, FEATURE]],
        nodes_modes=np.where(categorical, _BRANCH_MEMBER, _BRANCH_LEQ).astype(np.uint8),
        nodes_splits=ensemble.thresholds[listed],
        nodes_missing_value_tracks_true=(ensemble.missing_left[listed] & ~categorical) * 1,
        nodes_truenodeids=ids[0],
        nodes_trueleafs=is_leaf[0],
        nodes_falsenodeids=ids[1],
        nodes_falseleafs=is_leaf[1],
        leaf_targetids=np.append(targets, targets[copied]),
        leaf_weights=np.append(weights, weights[copied]),
        **sets,
    )


def _preorder(roots: Array, true: Array, false: Array, is_split: Array) -> Array:
    """The roots and splits, depth first with the true side first.

    The standard allows any order, but its reference evaluator reads the sets in this one.
    """
    levels = [roots[is_split[roots]]]
    while len(levels[-1]):
        children = np.append(true[levels[-1]], false[levels[-1]])
        levels.append(children[is_split[children]])
    sizes, places = np.zeros((2, len(is_split)), np.int64)
    for level in reversed(levels):
        sizes[level] = 1 + sizes[true[level]] + sizes[false[level]]
    ends = np.cumsum(np.maximum(sizes[roots], 1))
    places[roots] = np.append(0, ends[:-1])
    for level in levels:
        places[true[level]] = places[level] + 1
        places[false[level]] = places[level] + 1 + sizes[true[level]]
    listed, order = np.concatenate([roots, *levels]), np.empty(ends[-1], np.int64)
    order[places[listed]] = listed
    return order


class _Sides(NamedTuple):
    """A row for each of some nodes, and a column for each bin. Unused bins are on neither side."""

    left: Array
    right: Array


def _chunks(ensemble: Ensemble, nodes: Array) -> Iterator[_Sides]:
    for first in range(0, len(nodes), _CHUNK_NODES):
        chunk = nodes[first : first + _CHUNK_NODES]
        n_bins = ensemble.binning.n_bins[ensemble.trees.nodes[chunk, FEATURE]]
        exists, right = np.arange(BINS) < n_bins[:, None], ensemble.goes_right(chunk)
        yield _Sides(exists & ~right, exists & right)


def _lists_right(sides: _Sides) -> Array:
    """A node lists its smaller side, unless that is empty."""
    left, right = (np.count_nonzero(side, axis=1) for side in sides)
    return (left == 0) | ((right > 0) & (right < left))


def _members(sides: _Sides) -> Array:
    """The nodes' lists, each ended by a NaN."""
    members = np.ones((len(sides.left), BINS + 1), bool)
    members[:, :BINS] = np.where(_lists_right(sides)[:, None], sides.right, sides.left)
    entries = np.append(_FIRST_MEMBER + np.arange(BINS), np.nan)
    return np.broadcast_to(entries, members.shape)[members]
