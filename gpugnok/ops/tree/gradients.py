"""The one pass of a boosting round over the rows: add the last trees, and take the loss and the
gradient pairs for the next."""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpugnok.arrays import Array
from gpugnok.fixedpoint import EXACT_DIGITS, check_overflow, decode_exact
from gpugnok.ops.base import OnRowBuffers, Reduction, RowBuffer
from gpugnok.ops.tree.binning import BinLayout
from gpugnok.ops.tree.ensemble import sums_row_buffer
from gpugnok.ops.tree.growth import GrownTrees, pairs_row_buffer

# A probability's hessian is rounded to this many bits before it is weighted, so that a small
# whole weight gives exactly what repeats of its row would.
PROBABILITY_BITS = 21

#: The exact sums of `ComputeGradients`, over weighted rows. The last two are of the training rows
#: and all outputs: each weighted gradient's square, and each weighted hessian.
LOSS, WEIGHT, HELD_LOSS, HELD_WEIGHT, SQUARED_GRADIENTS, HESSIANS = range(6)
EXACT_SUMS = 6
#: A size of at least 2^e, and less than twice that, has magnitude e + `MAGNITUDE_OF_ONE`, clipped
#: to the `MAGNITUDES` that there are.
MAGNITUDES, MAGNITUDE_OF_ONE = 256, 224
FIRST_MAGNITUDE = 1 + EXACT_SUMS * EXACT_DIGITS


class LossKind(IntEnum):
    """Selects a row's loss, gradient and hessian in the kernels."""

    CLASSES = 0
    SQUARED = 1
    QUANTILE = 2
    HUBER = 3
    POISSON = 4
    #: Of a power above 1, up to the gamma loss at 2.
    TWEEDIE = 5
    LOGISTIC = 6
    SOFTMAX = 7


@dataclass(frozen=True, eq=False)
class TreeObjective:
    kind: LossKind
    #: What a row's sums are added to, for each output.
    base: Array
    #: A power of two near the inverse of the targets' spread, which keeps powers of them in range.
    unit: float = 1.0
    quantile: float = 0.5
    #: Empty where all classes weigh the same.
    class_weights: Array = field(default_factory=lambda: np.empty(0))
    #: A row is held out if the upper half of its hash is below the threshold.
    held_key: int = 0
    held_threshold: int = 0
    #: Where the Huber loss turns linear, in the unit; or the Tweedie power.
    parameter: float = 0.0
    #: Whether each target is followed by an offset, which is added to the row's one score.
    has_offsets: bool = False

    @cached_property
    def sums(self) -> RowBuffer:
        return sums_row_buffer(len(self.base))

    @cached_property
    def pairs(self) -> RowBuffer:
        return pairs_row_buffer(1 if self.kind == LossKind.CLASSES else len(self.base))


class Quantization(NamedTuple):
    """The integer units in a weighted gradient or hessian of one, and where they are clipped."""

    gradient_scale: float
    hessian_scale: float
    max_gradient: float
    max_hessian: float


class ScoreUpdate(NamedTuple):
    """A tree for each output, to be added to the rows on which they were grown."""

    layout: BinLayout
    trees: GrownTrees
    #: For each node, in the rows' type.
    values: Array


class Evaluation(NamedTuple):
    """Residuals are taken in the objective's unit."""

    #: Weighted means, which are NaN over no rows.
    loss: float
    held_loss: float
    #: The gain that a split which is chosen blindly finds in noise, on average.
    dispersion: float
    #: The number of training rows of each magnitude.
    magnitudes: Array


@dataclass(frozen=True, eq=False)
class ComputeGradients(OnRowBuffers, Reduction[Evaluation]):
    """The accumulators are the overflow cell, the exact sums and the counts of magnitudes.

    Those count the sizes that have no bound, if they are not zero: a residual of the squared error,
    a Huber gradient, or the greater of the two terms of a Poisson or Tweedie gradient. For classes,
    only the pairs are written.
    """

    objective: TreeObjective
    update: ScoreUpdate | None = None
    #: With None, no pairs are written.
    quantization: Quantization | None = None

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        if self.objective.kind == LossKind.CLASSES:
            return ()
        return self.objective.sums, *((self.update.layout.tiles,) if self.update else ())

    @property
    def writes(self) -> tuple[RowBuffer, ...]:
        sums = (self.objective.sums,) if self.update else ()
        return (*sums, self.objective.pairs) if self.quantization else sums

    @property
    def n_accumulators(self) -> int:
        return FIRST_MAGNITUDE + MAGNITUDES

    def decode(self, accumulators: Array) -> Evaluation:
        check_overflow(accumulators)
        sums = accumulators[1:FIRST_MAGNITUDE].reshape(EXACT_SUMS, -1)

        def ratio(above: int, below: int, otherwise: float) -> float:
            divisor = decode_exact(sums[below])
            return decode_exact(sums[above]) / divisor if divisor else otherwise

        return Evaluation(
            ratio(LOSS, WEIGHT, np.nan),
            ratio(HELD_LOSS, HELD_WEIGHT, np.nan) if self.objective.held_threshold else np.nan,
            ratio(SQUARED_GRADIENTS, HESSIANS, 0.0),
            accumulators[FIRST_MAGNITUDE:].view(np.int64),
        )


@dataclass(frozen=True, eq=False)
class MarkValidationRows(OnRowBuffers):
    """Write what a metric reads: the targets without offsets, and the weights without those of the
    classes. If the objective holds rows out, all others weigh nothing."""

    objective: TreeObjective

    @property
    def writes(self) -> tuple[RowBuffer, RowBuffer]:
        return RowBuffer("validation targets"), RowBuffer("validation weights")
