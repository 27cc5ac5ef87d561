"""The loss and gradient of logistic regression, binary and multinomial."""

from dataclasses import dataclass
from typing import NamedTuple

from gpugnok.arrays import Array
from gpugnok.fixedpoint import EXACT_DIGITS, Scale, check_overflow, decode_exact
from gpugnok.ops.base import Reduction, RowBuffer
from gpugnok.ops.common.scores import Coefficients

#: Where the parts of the accumulators begin. The kernels are given the same numbers.
LOSS_OFFSET = 1
GRADIENT_OFFSET = LOSS_OFFSET + EXACT_DIGITS


class LossGradient(NamedTuple):
    loss: float
    #: A row for each scored class: Σ w·(p − y)·(x − origin), then Σ w·(p − y).
    gradient: Array


def probabilities_row_buffer(classes: int) -> RowBuffer:
    """√w × each class's probability. Products of two give the weights of the Hessian's blocks."""
    return RowBuffer("weighted_probabilities", None, (classes,))


@dataclass(frozen=True, eq=False)
class LossAndGradient(Reduction[LossGradient]):
    """The summed log loss and its gradient, from one pass. A row's target is its class's number.

    Of two classes only the second is scored; the first scores zero.
    Accumulators: the overflow count, the loss as an exact sum, then the gradient as scaled sums.
    """

    coefficients: Coefficients
    #: In the rows' type. They multiply the rows' own weights.
    class_weights: Array
    scale: Scale
    keep_probabilities: bool = False

    @property
    def classes(self) -> int:
        return len(self.class_weights)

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
