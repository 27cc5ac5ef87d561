"""Column statistics."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from gpugnok.arrays import Array
from gpugnok.fixedpoint import Scale, check_overflow, decode_ordered
from gpugnok.ops.base import Merge, Reduction


class Ranges(NamedTuple):
    low: Array
    high: Array
    finite: Array


@dataclass(frozen=True, eq=False)
class ColumnRanges(Reduction[Ranges]):
    """Each column's finite extremes over the rows of positive weight, and whether all are finite.

    Accumulators, `width` of each: the key of the maximum, the key of the negated minimum, and a
    flag for a value that is not finite.
    """

    width: int
    of_targets: bool = False
    merge: ClassVar[Merge] = "max"

    @property
    def scans_rows(self) -> bool:
        return not self.of_targets

    @property
    def n_accumulators(self) -> int:
        return 3 * self.width

    def decode(self, accumulators: Array) -> Ranges:
        high, negated_low, flags = accumulators.reshape(3, -1)
        return Ranges(0.0 - decode_ordered(negated_low), decode_ordered(high) + 0.0, flags == 0)


class Spread(NamedTuple):
    weight: float
    mean: Array
    deviation: Array


@dataclass(frozen=True, eq=False)
class ColumnSpread(Reduction[Spread]):
    """The total weight, and each column's weighted mean and standard deviation.

    Rows are summed in float64 as z = (x − shift) × shrink, which lies within ±1.
    Accumulators: the overflow count, then scaled sums of w·z, of w·z² (`width` each) and of w.
    """

    shift: Array
    shrink: Array
    scale: Scale
    of_targets: bool = False

    @classmethod
    def within(
        cls, ranges: Ranges, rows: int, max_weight: float, of_targets: bool = False
    ) -> "ColumnSpread":
        # The point of the range nearest zero cannot overflow a difference, and no outlier moves it.
        shift = np.clip(0.0, ranges.low, ranges.high)
        _, exponents = np.frexp(np.maximum(ranges.high - shift, shift - ranges.low))
        shrink = np.ldexp(1.0, np.minimum(-exponents, 1000))
        return cls(shift, shrink, Scale.for_terms(np.array([max_weight]), rows), of_targets)

    @property
    def scans_rows(self) -> bool:
        return not self.of_targets

    @property
    def n_accumulators(self) -> int:
        return 1 + 2 * (2 * len(self.shift) + 1)

    def decode(self, accumulators: Array) -> Spread:
        check_overflow(accumulators)
        sums = self.scale.decode(accumulators[1:]).ravel()
        weight = float(sums[-1])
        first, second = sums[:-1].reshape(2, -1) / weight
        deviation = np.sqrt(np.maximum(second - first * first, 0.0)) / self.shrink
        return Spread(weight, self.shift + first / self.shrink, deviation)
