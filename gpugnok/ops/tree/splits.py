"""The best split of each node, from its histogram."""

from dataclasses import dataclass

import numpy as np

from gpugnok.arrays import Array
from gpugnok.ops.base import Derivation
from gpugnok.ops.tree.histograms import HistogramLayout

#: A result's cells: the feature plus one, or zero if no split is allowed; the mask of the bins that
#: go right; then the left child's sums and the node's.
MASK_CELL, SUMS_OFFSET = 1, 5

#: A category's mean is drawn towards its node's as if by this many rows, before they are ordered.
SMOOTHING_ROWS = 10


@dataclass(frozen=True, eq=False)
class SplitParameters:
    """Hessians are in the gradient pairs' integer units."""

    layout: HistogramLayout
    categorical: Array
    min_rows: int
    min_hessian: float
    #: Added to a child's hessian, as an L2 penalty on its value does.
    penalty: float
    #: The search ends after this many columns that are not constant in the node.
    features: int
    #: Shuffles each node's columns. With None they are taken in order.
    key: int | None


@dataclass(frozen=True, eq=False)
class FindSplits(Derivation[Array]):
    """It is given a level's `Histograms` and `Siblings`, numbered as if end to end.

    With child hessians a and b, penalty included, and gradient sums A and B, a split scores the
    sum over outputs of (A·b − B·a)² / (a·b). That ranks splits as their gain does, without
    subtracting large terms. Every back end rounds it alike, and takes the first of equal scores.

    Numbers are cut midway between two occupied bins, with missing values tried left, then right.
    Categories are ordered by their mean gradient, or by their share of the node's heaviest class.
    Missing values and categories that the node has not seen go to the heavier child.
    """

    parameters: SplitParameters
    #: For each node: its number, its histogram's first cell, and its entries (0 if it is full).
    jobs: Array

    @property
    def n_accumulators(self) -> int:
        return len(self.jobs) * (SUMS_OFFSET + 2 * self.parameters.layout.channels)

    def decode(self, accumulators: Array) -> Array:
        return accumulators.view(np.int64).reshape(len(self.jobs), -1)
