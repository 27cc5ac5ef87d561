"""The passes of linear models, restated for sparse rows so that their cost follows the non-zeros.

The dense passes centre each row, which would leave it no zeros. These sum about zero, in float64,
and centre the sums. They give the same results, and take their parameters from the dense ops.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpugnok.arrays import Array
from gpugnok.fixedpoint import LOW_BITS, Scale, check_overflow, decode_exact
from gpugnok.ops.base import Reduction, RowBuffer
from gpugnok.ops.common.columns import Ranges
from gpugnok.ops.common.sparse import uncentred
from gpugnok.ops.linear.gram import Gram
from gpugnok.ops.linear.logistic import GRADIENT_OFFSET, LOSS_OFFSET, LossAndGradient, LossGradient


@dataclass(frozen=True, eq=False)
class SparseLossAndGradient(Reduction[LossGradient]):
    """`LossAndGradient`, in any family.

    Accumulators: the overflow count, the loss as an exact sum, then for each column and score the
    two parts of a scaled sum side by side, so that an entry touches one cache line. The last column
    is the constant.
    """

    dense: LossAndGradient
    slopes: Array
    offsets: Array
    #: Each column's factor, for terms about zero.
    factors: Array

    @classmethod
    def of(cls, dense: LossAndGradient) -> Self:
        # |r·x| ≤ |r·(x − origin)| + |r|·|origin|, and the dense factors bound both of those.
        bounds = 1 / dense.scale.factors
        bounds[:-1] += np.abs(dense.coefficients.origin) * bounds[-1]
        return cls(dense, *uncentred(dense.coefficients), np.reciprocal(bounds, out=bounds))

    @property
    def writes(self) -> tuple[RowBuffer, ...]:
        return self.dense.writes

    @property
    def n_accumulators(self) -> int:
        return self.dense.n_accumulators

    def scratch_bytes(self, rows: int) -> int:
        return rows * len(self.offsets) * self.slopes.itemsize

    def decode(self, accumulators: Array) -> LossGradient:
        check_overflow(accumulators)
        parts = accumulators[GRADIENT_OFFSET:].view(np.int64).reshape(len(self.factors), -1, 2)
        gradient = np.multiply(parts[..., 1].T, 2.0**-LOW_BITS, order="C")
        gradient += parts[..., 0].T
        gradient /= self.factors
        gradient[:, :-1] -= gradient[:, -1:] * self.dense.coefficients.origin
        return LossGradient(decode_exact(accumulators[LOSS_OFFSET:GRADIENT_OFFSET]), gradient)


@dataclass(frozen=True, eq=False)
class SparseGram(Reduction[Array]):
    """A `Gram` with no transform and no sample, summed over the pairs of each row's entries.

    A column that is never zero has an entry in every row, and is shifted there as in dense rows.
    So one that is constant, or far from zero, loses no digits.
    """

    #: What the kernels sum, in float64. It shifts only those columns, and the targets.
    stored: Gram
    #: What is still to be taken from z.
    rest: Array
    #: The columns that are not targets.
    width: int

    @classmethod
    def of(cls, dense: Gram, ranges: Ranges) -> Self:
        assert dense.transform is None and dense.sample is None
        shift, shrink = dense.shift.astype(np.float64), dense.shrink.astype(np.float64)
        later = np.zeros(len(shift))
        later[: len(ranges.low)] = (ranges.low <= 0) & (ranges.high >= 0)
        rest = np.append(later * shift * shrink, 0.0)
        # The dense scale is for a z within ±1.
        growth = 4.0 ** int(np.frexp(1 + np.abs(rest).max())[1])
        scale = Scale(dense.scale.factors / growth, dense.scale.row_limit)
        stored = replace(dense, shift=(1 - later) * shift, shrink=shrink, scale=scale)
        return cls(stored, rest, len(ranges.low))

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return self.stored.reads

    @property
    def n_accumulators(self) -> int:
        return self.stored.n_accumulators

    def decode(self, accumulators: Array) -> Array:
        sums = self.stored.decode(accumulators)
        half = np.outer(self.rest, sums[-1] - sums[-1, -1] / 2 * self.rest)
        return sums - (half + half.T)
