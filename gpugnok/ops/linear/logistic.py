"""The loss and gradient of logistic regression, and of the other generalised linear models."""

from dataclasses import dataclass
from typing import NamedTuple

from gpugnok.arrays import Array
from gpugnok.fixedpoint import EXACT_DIGITS, Scale, check_overflow, decode_exact
from gpugnok.ops.base import OnRowBuffers, Reduction, RowBuffer
from gpugnok.ops.common.scores import Coefficients, ScoringPass
from gpugnok.ops.linear.families import LOGISTIC, Family, Link

#: Where the parts of the accumulators begin. The kernels are given the same numbers.
LOSS_OFFSET = 1
GRADIENT_OFFSET = LOSS_OFFSET + EXACT_DIGITS


class LossGradient(NamedTuple):
    loss: float
    #: A row for each score: Σ r·(x − origin), then Σ r. A row's residual r is its weight times the
    #: loss's derivative by that score, which for a class is p − y.
    gradient: Array


def probabilities_row_buffer(classes: int) -> RowBuffer:
    """√w × each class's probability. Products of two give the weights of the Hessian's blocks.

    A family without classes has one value, the root of the row's weight in the Hessian.
    """
    return RowBuffer("weighted_probabilities", None, (classes,))


@dataclass(frozen=True, eq=False)
class LossAndGradient(Reduction[LossGradient]):
    """The summed loss and its gradient, from one pass.

    In the logistic family a row's target is its class's number, and the loss is the log loss. Of
    two classes only the second is scored; the first scores zero. The other families have one score,
    count as one class, and their loss is half the deviance.
    Accumulators: the overflow count, the loss as an exact sum, then the gradient as scaled sums.
    """

    coefficients: Coefficients
    #: In the rows' type: the classes' weights, which multiply the rows' own, or else the result
    #: of `Family.constants`.
    constants: Array
    scale: Scale
    keep_probabilities: bool = False
    family: Family = LOGISTIC
    #: Whether each row has a second target, which is added to its score. Not for classes.
    offset: bool = False

    @property
    def classes(self) -> int:
        return len(self.constants) if self.family.link == Link.LOGIT else 1

    @property
    def writes(self) -> tuple[RowBuffer, ...]:
        return (probabilities_row_buffer(self.classes),) if self.keep_probabilities else ()

    @property
    def n_accumulators(self) -> int:
        return GRADIENT_OFFSET + 2 * len(self.coefficients.offsets) * len(self.scale.factors)

    def decode(self, accumulators: Array) -> LossGradient:
        check_overflow(accumulators)
        loss = decode_exact(accumulators[LOSS_OFFSET:GRADIENT_OFFSET])
        return LossGradient(loss, self.scale.decode(accumulators[GRADIENT_OFFSET:]))


@dataclass(frozen=True, eq=False)
class InverseLink(OnRowBuffers, ScoringPass):
    """Each row's mean, from its lone score. The only accumulator counts those not finite."""

    scores: RowBuffer
    exponentiate: bool
    #: Whether the row's last target is added to its score first.
    offset: bool = False

    @property
    def output(self) -> RowBuffer:
        return RowBuffer("means")

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return (self.scores,)
