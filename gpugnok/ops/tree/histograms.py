"""The histograms of one level of a tree. Every cell is an integer, so they merge exactly."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpugnok.arrays import Array, ceil_div
from gpugnok.ops.base import Derivation, OnRowBuffers, Reduction, RowBuffer
from gpugnok.ops.tree.binning import WORD_BINS, bins_row_buffer
from gpugnok.ops.tree.ensemble import NODES
from gpugnok.ops.tree.gradients import GRADIENT_PAIRS

#: The channels of a bin: its row count, hessian sum, and gradient sum or each class's weight.
COUNT, HESSIAN, GRADIENTS = range(3)

#: The most full histograms in one op. Each has a counter in a GPU's shared memory.
MOST_FULL = 4096


@dataclass(frozen=True)
class HistogramLayout:
    """A *full* histogram has every channel of every bin of every column.

    A small node has a *sparse* one: an entry for each row, with its pair and its bins.
    """

    width: int
    #: The most bins of any column, with that for missing values.
    bins: int
    #: Zero where pairs hold gradients.
    classes: int

    @cached_property
    def channels(self) -> int:
        return GRADIENTS + max(self.classes, 1)

    @cached_property
    def full_cells(self) -> int:
        return self.width * self.bins * self.channels

    @cached_property
    def entry_cells(self) -> int:
        return 2 + ceil_div(self.width, WORD_BINS)


@dataclass(frozen=True, eq=False)
class Moves:
    """The splits of the nodes from `first` on. A node that is not split is its own child."""

    first: int
    #: For each node, in 32-bit words: feature, left child, and the mask of the bins that go right.
    table: Array


NO_MOVES = Moves(0, np.empty((0, 10), np.uint32))


@dataclass(frozen=True, eq=False)
class Histograms(OnRowBuffers, Reduction[None]):
    """Move rows down a level, and build histograms for some of the nodes that they reach.

    Accumulators: the full histograms, then the sparse ones, then a count of the entries that each
    rank has made in each. In a sparse one every rank has room for all the node's rows, so
    a sum merges them. Entries come in no fixed order, and those that are zero stand for no row.
    """

    layout: HistogramLayout
    ranks: int
    moves: Moves
    first: int
    #: For each node from `first` on, its histogram's number, or -1. The full ones come first.
    slots: Array
    #: For each histogram, at least its number of rows.
    rows: Array
    full: int
    #: Each histogram's first cell, and then that of the counts.
    starts: Array

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return bins_row_buffer(self.layout.width), GRADIENT_PAIRS, NODES

    @property
    def writes(self) -> tuple[RowBuffer, ...]:
        return (NODES,) if len(self.moves.table) else ()

    def scratch_bytes(self, rows: int) -> int:
        """Each full histogram's list has room for all of its rows that may be among these."""
        return 4 * int(np.minimum(self.rows[: self.full], rows).sum())

    @property
    def n_accumulators(self) -> int:
        return max(int(self.starts[-1]) + (len(self.rows) - self.full) * self.ranks, 1)

    def decode(self, accumulators: Array) -> None:
        """They are for the ops that follow, and never reach the host."""


@dataclass(frozen=True, eq=False)
class Siblings(Derivation[None]):
    """Full histograms as a parent's less its other child's.

    It is given this level's `Histograms`, and then the `Histograms` and the `Siblings` of the
    level above, whose cells are numbered as if end to end.
    """

    layout: HistogramLayout
    #: The first cells of the parents' histograms, and of the other children's.
    parents: Array
    others: Array

    @property
    def n_accumulators(self) -> int:
        return len(self.parents) * self.layout.full_cells

    def decode(self, accumulators: Array) -> None:
        """They are for the ops that follow, and never reach the host."""
