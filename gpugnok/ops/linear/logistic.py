"""The loss and gradient of logistic regression, binary and multinomial."""

from dataclasses import dataclass
from typing import NamedTuple

from gpugnok.arrays import Array
from gpugnok.fixedpoint import EXACT_CELLS, Scale, check_overflow, decode_exact
from gpugnok.ops.base import Field, Reduction
from gpugnok.ops.common.scores import Scorers

#: Where the parts of the totals begin. The kernels are given the same numbers.
LOSS_CELL = 1
GRADIENT_CELL = LOSS_CELL + EXACT_CELLS


class Slope(NamedTuple):
    loss: float
    #: A row for each scorer: Σ w·(p − y)·(x − origin), then Σ w·(p − y).
    gradient: Array


def shares_field(classes: int) -> Field:
    """√w × each class's probability. Products of two give the weights of the Hessian's blocks."""
    return Field("shares", None, (classes,))


@dataclass(frozen=True, eq=False)
class LossAndGradient(Reduction[Slope]):
    """The summed log loss and its gradient, from one pass. A row's target is its class's number.

    Two classes have one scorer, that of the second; the first scores zero.
    Totals: the overflow count, the loss as an exact sum, then the gradient as scaled sums.
    """

    scorers: Scorers
    #: In the rows' type. They multiply the rows' own weights.
    class_weights: Array
    scale: Scale
    keep_shares: bool = False

    @property
    def classes(self) -> int:
        return len(self.class_weights)

    @property
    def writes(self) -> tuple[Field, ...]:
        return (shares_field(self.classes),) if self.keep_shares else ()

    @property
    def cells(self) -> int:
        return GRADIENT_CELL + 2 * len(self.scorers) * len(self.scale.factors)

    def decode(self, totals: Array) -> Slope:
        check_overflow(totals)
        loss = decode_exact(totals[LOSS_CELL:GRADIENT_CELL])
        return Slope(loss, self.scale.decode(totals[GRADIENT_CELL:]))
