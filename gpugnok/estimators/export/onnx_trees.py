"""Trees as ONNX's `TreeEnsemble`."""

import numpy as np

from gpugnok.arrays import Array
from gpugnok.estimators.export.ensemble import Ensemble
from gpugnok.estimators.export.onnx_graph import ML, Graph
from gpugnok.estimators.export.onnx_inputs import Inputs
from gpugnok.ops.tree.binning import BINS
from gpugnok.ops.tree.ensemble import CHILD, FEATURE, LEAF

_BRANCH_LEQ, _BRANCH_MEMBER = 0, 6
# The nodes whose sets are unpacked at a time, at a byte for each bin.
_CHUNK_NODES = 1 << 16


def raw_scores(graph: Graph, inputs: Inputs, ensemble: Ensemble) -> str:
    """A matrix with a column for each output, before any inverse link."""
    trees, scale = ensemble.trees, ensemble.scale
    rows, places = _features(graph, inputs, ensemble)
    values = trees.values.astype(np.float64)
    if values.shape[1] == 1:
        sums = _walk(graph, rows, places, ensemble, values[:, 0], ensemble.tree_outputs())
    else:
        # An ONNX leaf has one value. So each tree gives its leaf's number, and a loop adds the
        # leaves' rows. It takes the trees in order, as `predict` does, so ties fall the same way.
        numbers = np.arange(len(values), dtype=np.float64)
        leaves = _walk(graph, rows, places, ensemble, numbers, np.arange(len(trees)))
        count = graph.op("Shape", rows, end=1)
        shape = graph.op("Concat", count, np.array([values.shape[1]]), axis=0)
        sums = graph.scan(
            graph.op("Transpose", graph.cast(leaves, np.int64)),
            np.int64,
            lambda total, own: graph.op("Add", total, graph.op("Gather", values, own)),
            graph.op("Expand", np.array(0.0), shape),
        )
    return graph.op("Add", graph.op("Div", sums, np.array(float(scale.divisor))), scale.base)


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
        bins = np.zeros((len(category.levels) + 1, len(parts)), np.uint8)
        for at, feature in enumerate(parts.tolist()):
            bins[:-1, at] = ensemble.bins_of_codes(feature, len(category.levels))
        blocks.append(graph.cast(graph.op("Gather", bins, inputs.codes(column)), np.float64))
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
    is_listed = is_split.copy()
    is_listed[starts[:-1, 0]] = True
    listed, numbers = np.flatnonzero(is_listed), np.cumsum(is_listed) - 1
    lone = ~is_split[listed]
    left = starts[tree_of[listed], 0] + nodes[listed, CHILD]
    children = np.array([left, left + ~lone])
    ids, is_leaf = np.where(is_split, numbers, leaves)[children], ~is_split[children]
    copied = ids[0, lone]
    ids[1, lone] = len(weights) + np.arange(len(copied))

    categorical, sets = ensemble.is_categorical[listed], {}
    true_side, every = np.zeros(len(listed), np.intp), np.arange(len(listed))
    if categorical.any():
        true_side[categorical], sets["membership_values"] = _sets(ensemble, listed[categorical])
    return graph.op(
        "TreeEnsemble",
        rows,
        domain=ML,
        n_targets=int(outputs.max()) + 1,
        tree_roots=numbers[starts[:-1, 0]],
        nodes_featureids=places[nodes[listed, FEATURE]],
        nodes_modes=np.where(categorical, _BRANCH_MEMBER, _BRANCH_LEQ).astype(np.uint8),
        nodes_splits=ensemble.thresholds[listed],
        nodes_missing_value_tracks_true=(ensemble.missing_left[listed] & ~categorical) * 1,
        nodes_truenodeids=ids[true_side, every],
        nodes_trueleafs=is_leaf[true_side, every] * 1,
        nodes_falsenodeids=ids[1 - true_side, every],
        nodes_falseleafs=is_leaf[1 - true_side, every] * 1,
        leaf_targetids=np.append(targets, targets[copied]),
        leaf_weights=np.append(weights, weights[copied]),
        **sets,
    )


def _sets(ensemble: Ensemble, nodes: Array) -> tuple[Array, Array]:
    """Whether each node lists its right side, the smaller; and the lists, each ended by a NaN."""
    sides, lists, entries = [], [], np.append(np.arange(BINS), np.nan)
    for first in range(0, len(nodes), _CHUNK_NODES):
        chunk = nodes[first : first + _CHUNK_NODES]
        n_bins = ensemble.binning.n_bins[ensemble.trees.nodes[chunk, FEATURE]]
        exists = np.arange(BINS) < n_bins[:, None]
        right = ensemble.goes_right(chunk) & exists
        counts = np.count_nonzero(right, axis=1)
        sides.append((counts == n_bins) | ((counts > 0) & (2 * counts < n_bins)))  # never empty
        members = np.ones((len(chunk), BINS + 1), bool)
        members[:, :BINS] = (right == sides[-1][:, None]) & exists
        lists.append(np.broadcast_to(entries, members.shape)[members])
    return np.concatenate(sides), np.concatenate(lists)
