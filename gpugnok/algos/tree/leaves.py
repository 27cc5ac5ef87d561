"""From grown trees to stored ones, and the leaves' values that need another look at the rows."""

from collections.abc import Sequence

import numpy as np

from gpugnok.algos.tree.grower import Grower
from gpugnok.arrays import Array
from gpugnok.engine.partitions import Partitions
from gpugnok.ops.tree.ensemble import CHILD, FEATURE, LEAF, LEAF_RULE, RULE, THRESHOLD_RULES, Trees
from gpugnok.ops.tree.gradients import Quantization, TreeObjective
from gpugnok.ops.tree.growth import CATEGORY_RULE, GrownTrees
from gpugnok.ops.tree.leaves import (
    DIGITS,
    AssignLeaves,
    ClippedGradients,
    HuberGradients,
    ResidualDigits,
)


def without_gaps(grown: GrownTrees) -> GrownTrees:
    """A device leaves each tree the room that its depth could need."""
    firsts, sizes = grown.extents["first_node"].tolist(), grown.extents["n_nodes"].tolist()
    if sum(sizes) == len(grown.nodes):
        return grown
    if len(sizes) == 1 and firsts == [0]:
        return GrownTrees(grown.extents, grown.nodes[: sizes[0]])
    extents = grown.extents.copy()
    extents["first_node"] = np.cumsum(sizes) - sizes
    parts = [grown.nodes[first : first + size] for first, size in zip(firsts, sizes, strict=True)]
    return GrownTrees(extents, _joined(parts))


def _joined(parts: Sequence[Array]) -> Array:
    """NumPy copies records a field at a time, and words all at once."""
    return np.concatenate([part.view(np.int64) for part in parts]).view(parts[0].dtype)


def joined(parts: Sequence[GrownTrees]) -> GrownTrees:
    extents = _joined([part.extents for part in parts])
    extents["first_node"] = np.cumsum(extents["n_nodes"]) - extents["n_nodes"]
    return GrownTrees(extents, _joined([part.nodes for part in parts]))


def stored(grown: GrownTrees, values: Array, covers: Array, gains: Array) -> Trees:
    """`values` has a line for each leaf; `covers` and `gains` have a number for each node."""
    grown_nodes, firsts, sizes = grown.nodes, grown.extents["first_node"], grown.extents["n_nodes"]
    children, rules = grown_nodes["left_child"].copy(), grown_nodes["rule"].copy()
    is_leaf, on_sets = children == 0, np.flatnonzero(rules == CATEGORY_RULE)
    rules[on_sets] = THRESHOLD_RULES + np.arange(len(on_sets))
    starts = np.zeros((len(sizes) + 1, 2), np.int64)
    starts[1:, 0], starts[1:, 1] = np.cumsum(sizes), np.cumsum(sizes // 2 + 1)

    nodes = np.empty((len(children), 4), np.int32)
    nodes[:, FEATURE], nodes[:, RULE] = grown_nodes["feature"], np.where(is_leaf, LEAF_RULE, rules)
    nodes[:, CHILD] = np.where(is_leaf, np.arange(len(nodes)) - firsts.repeat(sizes), children)
    nodes[:, LEAF] = (np.cumsum(is_leaf) - 1 - starts[:-1, 1].repeat(sizes)) * is_leaf
    masks, depths = grown_nodes["goes_right"][on_sets], grown.extents["depth"].astype(np.int32)
    with np.errstate(over="ignore"):
        return Trees(nodes, masks, values, starts, depths, covers.astype("f4"), gains.astype("f4"))


def assign_leaves(
    rows: Partitions, grower: Grower, objective: TreeObjective, nodes: Array, row_key: int
) -> tuple[Array, Array]:
    """Note each row's leaf in one tree. Returns which nodes are leaves, and their numbers."""
    growth = grower.growth
    rows.map(AssignLeaves(objective, growth.layout, nodes, growth.draw_thresholds, int(row_key)))
    is_leaf = nodes["left_child"] == 0
    return is_leaf, np.maximum(np.cumsum(is_leaf, dtype=np.int32) - 1, 0)


def clipped_gradients(
    rows: Partitions, objective: TreeObjective, units: Quantization, leaves: Array
) -> Array:
    """What must be added to each leaf's sum of gradients for the outliers to count in full."""
    return rows.reduce(ClippedGradients(objective, units, leaves, int(leaves[-1]) + 1)).fetch()


def huber_steps(
    rows: Partitions, objective: TreeObjective, units: Quantization, leaves: Array,
    centres: Array, hessians: Array,
) -> Array:  # fmt: skip
    """In each leaf, the mean of its residuals' clipped distances from its centre."""
    sums = rows.reduce(HuberGradients(objective, units, leaves, centres * objective.unit)).fetch()
    factor = units.hessian_scale / units.gradient_scale / objective.unit
    return sums / np.maximum(hessians, 1) * factor


def residual_quantiles(rows: Partitions, objective: TreeObjective, leaves: Array) -> Array:
    """In each leaf, the least residual at or below which the quantile's share of weight lies."""
    count = int(leaves[-1]) + 1
    prefixes, wanted, each = np.zeros(count, np.int64), None, np.arange(count)
    for shift in (24, 16, 8, 0):
        weights = rows.reduce(ResidualDigits(objective, leaves, prefixes, shift)).fetch()
        below = weights.cumsum(axis=1)
        if wanted is None:
            totals = below[:, -1]
            wanted = np.minimum(np.ceil(totals * objective.quantile).astype(int), totals)
        digits = np.argmax(below >= wanted[:, None], axis=1)
        wanted = wanted - (below - weights)[each, digits]
        prefixes = prefixes * DIGITS + digits
    bits = (prefixes ^ np.where(prefixes >> 31, 0x80000000, 0xFFFFFFFF)) * (totals > 0)
    return bits.astype(np.uint32).view(np.float32).astype(np.float64) / objective.unit
