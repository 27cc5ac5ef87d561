"""The sums from which a model's quality follows, taken where its scores are."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpugnok.arrays import Array
from gpugnok.fixedpoint import EXACT_DIGITS, check_overflow, decode_exact
from gpugnok.ops.base import OnRowBuffers, Reduction, RowBuffer

#: A row's log loss is below this, as no probability counts as less than its type's epsilon.
LOSS_BOUND = 64


@dataclass(frozen=True, eq=False)
class _MetricOp(OnRowBuffers):
    scores: RowBuffer
    #: Targets and weights to read in place of the rows' own.
    truth: tuple[RowBuffer, RowBuffer] | None = field(default=None, kw_only=True)

    @property
    def columns(self) -> int:
        return self.scores.shape[0] if self.scores.shape else 1

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return self.scores, *(self.truth or ())


@dataclass(frozen=True, eq=False)
class ResidualSums(_MetricOp, Reduction[Array]):
    """For each target, the weighted sums of squared and of absolute residuals."""

    @property
    def n_accumulators(self) -> int:
        return 1 + 2 * self.columns * EXACT_DIGITS

    def decode(self, accumulators: Array) -> Array:
        check_overflow(accumulators)
        sums = [decode_exact(digits) for digits in accumulators[1:].reshape(-1, EXACT_DIGITS)]
        return np.reshape(sums, (-1, 2))


class Tallies(NamedTuple):
    """Weights, in the op's integer units."""

    log_loss: float
    #: For each class: the rows that belong to it, that are predicted as it, and both.
    true: Array
    predicted: Array
    right: Array


@dataclass(frozen=True, eq=False)
class ClassTallies(_MetricOp, Reduction[Tallies]):
    """A lone score is that of the second of two classes; the first scores zero."""

    #: Whether scores need a softmax to become probabilities.
    logits: bool
    #: The integer units in a weight of one.
    scale: float

    @property
    def classes(self) -> int:
        return max(self.columns, 2)

    @property
    def n_accumulators(self) -> int:
        return 1 + 3 * self.classes

    def decode(self, accumulators: Array) -> Tallies:
        sums = accumulators.astype(np.float64)
        return Tallies(sums[0] * LOSS_BOUND, *sums[1:].reshape(-1, 3).T)


@dataclass(frozen=True, eq=False)
class ScoreRanks(_MetricOp, Reduction[Array]):
    """The weight of each of two classes, by where the last score lies among ascending marks.

    Place 2k is between marks k − 1 and k, and place 2k + 1 is on mark k.
    """

    marks: Array
    scale: float

    @property
    def n_accumulators(self) -> int:
        return 2 * (2 * len(self.marks) + 1)

    def decode(self, accumulators: Array) -> Array:
        return accumulators.astype(np.float64).reshape(-1, 2)
