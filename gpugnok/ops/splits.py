"""The best split of each node, from its histogram."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpugnok.arrays import Array
from gpugnok.ops.base import Derivation
from gpugnok.ops.histograms import Layout

#: A result's cells: the feature plus one, the mask, then the left child's sums and the node's.
MASK_CELL, SUMS_CELL = 1, 5

#: A category's mean is drawn towards its node's as if by this many rows, before they are ordered.
SMOOTHING_ROWS = 10


@dataclass(frozen=True, eq=False)
class Search:
    """Weights are in the pairs' own integer units."""

    layout: Layout
    categorical: Array
    least_rows: int
    least_weight: float
    #: Added to a child's weight, as an L2 penalty on its value does.
    penalty: float
    #: The search ends after this many columns that are not constant in the node.
    features: int
    #: Shuffles each node's columns. With None they are taken in order.
    key: int | None


class Splits(NamedTuple):
    #: -1 where no split is allowed.
    features: Array
    #: The bins that go right.
    masks: Array
    left: Array
    whole: Array


@dataclass(frozen=True, eq=False)
class FindSplits(Derivation[Splits]):
    """It is given a level's `Histograms` and `Siblings`, numbered as if end to end.

    With child weights a and b, penalty included, and child values A and B, a split scores the sum
    over outputs of (A·b − B·a)² / (a·b). That ranks splits as their gain does, without subtracting
    large terms. Every back end rounds it alike, and takes the first of equal scores.

    Numbers are cut midway between two occupied bins, with missing values tried left, then right.
    Categories are ordered by their mean value, or by their share of the node's heaviest class.
    Missing values and categories that the node has not seen go to the heavier child.
    """

    search: Search
    #: For each node: its number, its histogram's first cell, and its entries (0 if it is full).
    jobs: Array

    @property
    def cells(self) -> int:
        return len(self.jobs) * (SUMS_CELL + 2 * self.search.layout.channels)

    def decode(self, totals: Array) -> Splits:
        table = totals.view(np.int64).reshape(len(self.jobs), -1)
        middle = SUMS_CELL + self.search.layout.channels
        masks = table[:, MASK_CELL:SUMS_CELL].view(np.uint32)
        return Splits(table[:, 0] - 1, masks, table[:, SUMS_CELL:middle], table[:, middle:])
