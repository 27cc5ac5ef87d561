"""Passes for the leaves whose values do not follow from their sums. A row has one output here."""

from dataclasses import dataclass

import numpy as np

from gpugnok.arrays import Array
from gpugnok.ops.base import OnRowBuffers, Reduction, RowBuffer
from gpugnok.ops.tree.binning import BinLayout
from gpugnok.ops.tree.gradients import Quantization, TreeObjective

#: A row's node, above this many bits for the number of times that it was drawn.
DRAW_BITS = 3
LEAVES = RowBuffer("leaves", "int32")

DIGITS = 256

#: A clipped amount below 2^(EXCESS_BITS + (k + 1)·LIMB_BITS) goes to limb k, the least that there
#: is, rounded to a multiple of 2^(k·LIMB_BITS).
LIMBS, LIMB_BITS, EXCESS_BITS = 24, 10, 24


@dataclass(frozen=True, eq=False)
class AssignLeaves(OnRowBuffers):
    """Send every row down one grown tree. A row whose pair is zero counts as never drawn."""

    objective: TreeObjective
    layout: BinLayout
    nodes: Array
    draw_thresholds: Array
    row_key: int

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return self.layout.bins, self.objective.pairs

    @property
    def writes(self) -> tuple[RowBuffer, ...]:
        return (LEAVES,)


@dataclass(frozen=True, eq=False)
class ResidualDigits(OnRowBuffers, Reduction[Array]):
    """One step of finding a quantile of each leaf's residuals, a byte at a time.

    A residual's key is its float32 bit pattern, made to sort as an integer. Among the keys that
    begin with a leaf's prefix, this sums the drawn hessians of each value of the byte at `shift`.
    """

    objective: TreeObjective
    #: Each node's leaf number.
    leaves: Array
    prefixes: Array
    shift: int

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return self.objective.sums, self.objective.pairs, LEAVES

    @property
    def n_accumulators(self) -> int:
        return len(self.prefixes) * DIGITS

    def decode(self, accumulators: Array) -> Array:
        return accumulators.view(np.int64).reshape(-1, DIGITS)


@dataclass(frozen=True, eq=False)
class ClippedGradients(OnRowBuffers, Reduction[Array]):
    """What clipping took from each leaf's sum of drawn gradients, for the squared error."""

    objective: TreeObjective
    quantization: Quantization
    #: Each node's leaf number.
    leaves: Array
    n_leaves: int

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return self.objective.sums, self.objective.pairs, LEAVES

    @property
    def n_accumulators(self) -> int:
        return self.n_leaves * LIMBS

    def decode(self, accumulators: Array) -> Array:
        limbs = accumulators.view(np.int64).reshape(-1, LIMBS)
        return (limbs * 2.0 ** (LIMB_BITS * np.arange(LIMBS))).sum(axis=1)


@dataclass(frozen=True, eq=False)
class HuberGradients(OnRowBuffers, Reduction[Array]):
    """Each leaf's sum of drawn Huber gradients, were its centre added to its rows' scores."""

    objective: TreeObjective
    quantization: Quantization
    #: Each node's leaf number.
    leaves: Array
    #: In the objective's unit.
    centres: Array

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return self.objective.sums, self.objective.pairs, LEAVES

    @property
    def n_accumulators(self) -> int:
        return len(self.centres)

    def decode(self, accumulators: Array) -> Array:
        return accumulators.view(np.int64)
