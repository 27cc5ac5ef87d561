"""Holding a tree's leaves to its monotonic constraints, however their values were found."""

import numpy as np

from gpugnok.arrays import Array
from gpugnok.ops.tree.binning import BINS
from gpugnok.ops.tree.growth import HESSIAN, GrownTrees, Growth


def clip_leaves(growth: Growth, grown: GrownTrees, values: Array) -> Array:
    """`values` has a number for each node, of which only the leaves' count.

    At a split on a constrained feature, the midpoint of the children's means bounds the leaves of
    one side from above, and those of the other from below.
    """
    if not growth.is_monotone:
        return values
    nodes, firsts = grown.nodes, grown.extents["first_node"]
    is_split, weights = nodes["left_child"] != 0, nodes["sums"][:, HESSIAN]
    lefts = nodes["left_child"] + firsts.repeat(grown.extents["n_nodes"])
    directions = growth.constraints["direction"][nodes["feature"]]
    directions[nodes["rule"] >> 1 == BINS - 1] = 0  # it parts only missing values from the rest
    levels, level = [], firsts
    while len(level := level[is_split[level]]):
        levels.append((level, lefts[level], lefts[level] + 1))
        level = np.concatenate(levels[-1][1:])

    means = values.astype(np.float64)
    for level, left, right in reversed(levels):
        share = weights[left] / weights[level]
        means[level] = share * means[left] + (1 - share) * means[right]
    lower, upper = np.full(len(nodes), -np.inf), np.full(len(nodes), np.inf)
    for level, left, right in levels:
        low, high, direction = lower[level], upper[level], directions[level]
        middle = (means[left].clip(low, high) + means[right].clip(low, high)) / 2
        for child, side in ((left, -direction), (right, direction)):
            lower[child] = np.where(side > 0, middle, low)
            upper[child] = np.where(side < 0, middle, high)
    return np.asarray(means.clip(lower, upper), values.dtype)


def clip_shares(growth: Growth, grown: GrownTrees, shares: Array) -> Array:
    """The same for each leaf's shares of two classes. The constraints are on the second's."""
    if not growth.is_monotone:
        return shares
    is_leaf, values = grown.nodes["left_child"] == 0, np.zeros(len(grown.nodes))
    values[is_leaf] = shares[:, 1]
    second = clip_leaves(growth, grown, values)[is_leaf]
    return np.column_stack([1 - second, second])
