"""Each row's gradient pair for the next tree, as integers, and the loss so far."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gpugnok.arrays import Array
from gpugnok.fixedpoint import EXACT_DIGITS, check_overflow, decode_exact
from gpugnok.ops.base import OnRowBuffers, Reduction, RowBuffer
from gpugnok.ops.tree.ensemble import NODES, sums_row_buffer

#: A row's negative gradient, then its hessian packed above a count of one; zeros for a row that is
#: left out. In a classification forest the two are the row's class and its weight.
GRADIENT_PAIRS = RowBuffer("gradient_pairs", "int64", (2,))
#: Past two classes, the logarithm of the softmax's denominator.
NORMALISERS = RowBuffer("normalisers")

# Gradients and hessians are below these powers of two. That lets 2^13 rows add up in 32-bit limbs
# in a GPU's shared memory, and 2^19 rows in one word of hessian and count on the CPU.
GRADIENT_BITS, HESSIAN_BITS, COUNT_BITS = 37, 24, 20

# A probability's hessian is rounded to this many bits before it is weighted, so that a small
# whole weight gives exactly what repeats of its row would.
ROUNDED_BITS = 21

LOSS_SUMS = 5
DIGITS = 256


class Kind(IntEnum):
    CLASSES = 0
    SQUARED = 1
    QUANTILE = 2
    POISSON = 3
    LOGISTIC = 4
    SOFTMAX = 5


@dataclass(frozen=True, eq=False)
class TreeObjective:
    kind: Kind
    #: What a row's sums are added to, for each output.
    base: Array
    #: A power of two near the inverse of the targets' spread, which keeps powers of them in range.
    unit: float = 1.0
    quantile: float = 0.5
    #: Empty where all classes weigh the same.
    class_weights: Array = field(default_factory=lambda: np.empty(0))
    #: A row is held out if the upper half of its hash is below the threshold.
    held_key: int = 0
    held_below: int = 0

    @property
    def sums(self) -> RowBuffer:
        return sums_row_buffer(len(self.base))


class Losses(NamedTuple):
    """Weighted means, which are NaN over no rows. Residuals are taken in the objective's unit."""

    trained: float
    held: float
    #: At least the largest residual, or Poisson mean, and at most rows^(1/8) times that.
    peak: float


@dataclass(frozen=True, eq=False)
class TreeLoss(OnRowBuffers, Reduction[Losses]):
    """Accumulators: the overflow count and five exact sums: loss and weight of the training rows,
    the same of those held out, and the eighth powers of what `peak` bounds."""

    objective: TreeObjective

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return (self.objective.sums,)

    @property
    def writes(self) -> tuple[RowBuffer, ...]:
        return (NORMALISERS,) if self.objective.kind == Kind.SOFTMAX else ()

    @property
    def n_accumulators(self) -> int:
        return 1 + LOSS_SUMS * EXACT_DIGITS

    def decode(self, accumulators: Array) -> Losses:
        check_overflow(accumulators)
        *sums, powers = map(decode_exact, accumulators[1:].reshape(LOSS_SUMS, -1))
        trained, held = (
            loss / weight if weight else np.nan for loss, weight in (sums[:2], sums[2:])
        )
        return Losses(trained, held, max(powers, 1e-300) ** 0.125)


@dataclass(frozen=True, eq=False)
class GradientPairs(OnRowBuffers):
    """Begin a tree: put every row at its root, with its gradient pair."""

    objective: TreeObjective
    #: The output that the tree serves; None where there are no sums, as in a forest.
    output: int | None
    gradient_scale: float
    hessian_scale: float
    #: A row is drawn for each threshold that its hash's upper half reaches; with none, once.
    thresholds: Array
    key: int

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return (
            () if self.output is None else (self.objective.sums, *TreeLoss(self.objective).writes)
        )

    @property
    def writes(self) -> tuple[RowBuffer, ...]:
        return GRADIENT_PAIRS, NODES


@dataclass(frozen=True, eq=False)
class ResidualDigits(OnRowBuffers, Reduction[Array]):
    """One step of finding a quantile of each leaf's residuals, a byte at a time.

    A residual's key is its float32 bit pattern, made to sort as an integer. Among the keys that
    begin with a leaf's prefix, this sums the weight of each value of the byte at `shift`.
    """

    objective: TreeObjective
    #: Each node's leaf number.
    leaves: Array
    prefixes: Array
    shift: int

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return self.objective.sums, GRADIENT_PAIRS, NODES

    @property
    def n_accumulators(self) -> int:
        return len(self.prefixes) * DIGITS

    def decode(self, accumulators: Array) -> Array:
        return accumulators.view(np.int64).reshape(-1, DIGITS)
