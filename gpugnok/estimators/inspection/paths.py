"""The nodes that rows pass on the way to their leaves."""

import numpy as np
from scipy.sparse import csr_matrix

from gpugnok.arrays import Array
from gpugnok.ops.tree.ensemble import CHILD, LEAF_RULE, RULE, Trees


def path_indicator(leaves: Array, trees: Trees) -> csr_matrix:
    """`leaves` has each row's node in each tree. The result has a column for every node."""
    starts, count = trees.starts[:, 0], len(trees.nodes)
    splits = np.flatnonzero(trees.nodes[:, RULE] != LEAF_RULE)
    lefts = trees.nodes[splits, CHILD] + np.repeat(starts[:-1], np.diff(starts))[splits]
    parents = np.full(count, -1)
    parents[lefts] = parents[lefts + 1] = splits

    rows = [np.repeat(np.arange(len(leaves)), len(trees))]
    nodes = [(leaves.reshape(len(leaves), len(trees)) + starts[:-1]).ravel()]
    while (has_parent := parents[nodes[-1]] >= 0).any():
        rows.append(rows[-1][has_parent])
        nodes.append(parents[nodes[-1][has_parent]])
    cells = np.concatenate(rows), np.concatenate(nodes)
    return csr_matrix((np.ones(len(cells[0]), np.int64), cells), (len(leaves), count))
