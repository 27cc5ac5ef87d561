"""Growing trees from the rows' bins and gradient pairs: the steps, their parameters and the result.

Every sum is an integer, and every draw is a hash of a row's number or a node's path. So a tree
does not depend on where its rows are, nor on the order in which its nodes are taken.
"""

from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from gpugnok.arrays import Array, DType, ceil_div
from gpugnok.ops.base import RowBuffer
from gpugnok.ops.common.programs import Program, Step
from gpugnok.ops.tree.binning import BINS, WORD_BINS, BinLayout

#: A gradient pair is one int64: the hessian in this many low bits, and the signed negative
#: gradient above them. For classes they are the row's weight and its class. A row that is left
#: out has a pair of zero, and any other a hessian of at least one.
HESSIAN_BITS = 24
GRADIENT_BITS = 63 - HESSIAN_BITS

#: The channels of a sum over rows: their number, their hessians, and then their gradients or
#: each class's weight.
COUNT, HESSIAN, GRADIENT = range(3)

#: The rule of a split on categories. Others have the threshold rules of `Trees`.
CATEGORY_RULE = -1

#: What tells one tree of a program from another.
TREE_SEED = np.dtype([("output", "u8"), ("row_key", "u8"), ("feature_key", "u8")])
#: Where a grown tree's nodes are in the result.
TREE_EXTENT = np.dtype([("first_node", "i8"), ("n_nodes", "i8"), ("depth", "i8")])
#: What restricts the splits on a feature. `direction` is 1 if values must rise with it, and -1 if
#: they must fall. The columns on a path from the root must all be one, or share a bit of `sets`.
CONSTRAINT = np.dtype([("direction", "i8"), ("sets", "i8"), ("column", "i8")])
#: The 64-bit words of a node before its sums.
SPLIT_WORDS = 7


@cache
def node_dtype(channels: int) -> DType:
    """A node of a grown tree. In a leaf, all but the sums are zero."""
    return np.dtype(
        [
            ("left_child", "i4"),  # counted from the root; the right child is the next node
            ("feature", "i4"),
            ("group", "i4"),
            ("rule", "i4"),
            ("gain", "f8"),
            ("goes_right", "u4", (BINS // 32,)),  # a bit for each value of the group's byte
            ("sums", "i8", (channels,)),
        ]
    )


@cache
def pairs_row_buffer(outputs: int) -> RowBuffer:
    return RowBuffer("pairs", "int64", (outputs,))


class SplitParameters(NamedTuple):
    """What a split must satisfy, and how it is scored. Hessians and gains are in integer units."""

    #: -1 for no limit.
    max_depth: int
    #: At least twice `min_samples_leaf`.
    min_samples_split: int
    min_samples_leaf: int
    #: The search of a node ends after this many features that are not constant in it.
    max_features: int
    #: Whether each node takes the features in an order of its own.
    shuffle: bool
    min_child_hessian: float = 0.0
    #: Added to a child's hessian, as an L2 penalty on its value does.
    l2: float = 0.0
    #: A level's mean is drawn towards its node's as if by this many rows, before they are ordered.
    cat_smooth: float = 10.0
    #: Taken from the gain of a split on categories, for each level in the node past two. Ordering
    #: levels by their own means finds a gain in noise, in proportion to their number.
    level_cost: float = 0.0
    #: The least gain of a split, for each unit of the root's hessian.
    min_gain: float = 0.0
    #: Unless it is 0, a tree grows best first, to this many leaves.
    max_leaves: int = 0
    #: Whether classes are split by their entropy, in bits, rather than their Gini impurity.
    entropy: bool = False
    #: Whether a path may have any two columns and no more, whatever their constraints' `sets`.
    pairwise: bool = False


@dataclass(frozen=True, eq=False)
class Growth:
    """What all the trees of a fit share. An executor keeps one workspace for it."""

    layout: BinLayout
    #: The rows of the whole table, and how many gradient pairs each has.
    n_rows: int
    n_outputs: int
    #: Zero where pairs hold gradients.
    n_classes: int
    #: A row is drawn once for each of these that the upper half of its hash reaches, and its pair
    #: is multiplied by that number. With none, every row is drawn once.
    draw_thresholds: Array
    #: A `CONSTRAINT` for each feature, or none at all.
    constraints: Array = field(default_factory=lambda: np.empty(0, CONSTRAINT))

    @cached_property
    def is_monotone(self) -> bool:
        return bool(self.constraints["direction"].any())

    @cached_property
    def channels(self) -> int:
        return GRADIENT + max(self.n_classes, 1)

    @cached_property
    def histogram_words(self) -> int:
        """A histogram is `channels` runs of `layout.n_cells` int64 sums."""
        return self.channels * self.layout.n_cells

    @cached_property
    def entry_words(self) -> int:
        """An *entry* is a copy of a row: its drawn pair, and then its bins."""
        return 1 + ceil_div(self.layout.n_groups, WORD_BINS)


class ExchangePlan(NamedTuple):
    """Limits that fix what the ranks sum in each turn of the loop. None of them changes a tree."""

    ranks: int
    #: A node of up to this many rows is *small*: its entries take the place of its histogram.
    small_rows: int
    #: A node above this depth keeps its histogram, for a child to be found by subtraction.
    keep_depth: int
    #: A turn takes the waiting pairs of siblings, oldest first, while they are within both limits.
    max_pairs: int
    max_words: int


class StartAtRoot(Step):
    """Draw the tree's rows, put them at the root, and open it."""

    visits_rows = True


class BuildHistograms(Step):
    """Sum the rows' pairs by bin in each open node, but not in the larger of two siblings whose
    parent kept its histogram."""

    visits_rows = merges = True


class SubtractHistograms(Step):
    """Take each larger sibling's histogram as its parent's less the smaller's."""


class FindSplits(Step):
    """Find each open node's best split.

    With child hessians a and b, `l2` included, and child gradients A and B, a split scores the sum
    over classes of (A·b − B·a)² / (a·b). That is its gain times a + b, found without subtracting
    large terms. Every back end rounds it alike, and takes the first of equal scores. By entropy,
    the score is the gain.

    Under constraints a node has bounds, to which its children's values, A / a and B / b of the last
    channel, are clipped. What that costs is taken from the gain, unless it is of entropy. A split
    is refused if its values run against its feature's direction, or are clipped to the same bound.

    Numbers are cut midway between two occupied bins, with missing values tried left, then right.
    Categories are ordered by their mean gradient, or by their share of the node's heaviest class.
    Missing values and levels that the node has not seen go to the heavier child. A bundled
    feature's default bin holds what its other bins leave of the node's sums.
    """


class ApplySplits(Step):
    """Give children to each node whose split gains, and choose the nodes to open next. The tree is
    finished when there are none.

    Best first, a turn opens the children of the waiting split that gains most, or of the oldest of
    equals. The splits that still wait when the tree has its leaves are undone.
    """


class PartitionRows(Step):
    """Move the rows of the nodes that were split to their children."""

    visits_rows = True


class GrownTrees(NamedTuple):
    """Trees as the grower leaves them. Each one's nodes are by depth, then left to right."""

    extents: Array
    #: Records of `node_dtype`. Those outside every extent are zero.
    nodes: Array


@dataclass(frozen=True, eq=False)
class GrowTrees(Program[GrownTrees]):
    """A run for each seed. The accumulators are the trees' extents, and then their nodes."""

    growth: Growth
    parameters: SplitParameters
    exchange: ExchangePlan
    seeds: Array

    @property
    def n_runs(self) -> int:
        return len(self.seeds)

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        layout = self.growth.layout
        return layout.bins, layout.tiles, pairs_row_buffer(self.growth.n_outputs)

    @property
    def n_accumulators(self) -> int:
        return len(self.seeds) * TREE_EXTENT.itemsize // 8

    def decode(self, accumulators: Array) -> GrownTrees:
        extents, nodes = accumulators[: self.n_accumulators], accumulators[self.n_accumulators :]
        return GrownTrees(extents.view(TREE_EXTENT), nodes.view(node_dtype(self.growth.channels)))
