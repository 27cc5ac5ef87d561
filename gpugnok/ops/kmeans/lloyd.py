"""The passes of k-means: assigning rows to centres, summing clusters, measuring distances."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.fixedpoint import EXACT_DIGITS, Scale, check_overflow, decode_exact
from gpugnok.ops.base import OnRowBuffers, Op, Reduction, RowBuffer
from gpugnok.ops.common.scores import Coefficients

LABELS = RowBuffer("labels", "int32")
SQUARED_DISTANCES = RowBuffer("squared_distances")

#: Where the parts of the accumulators begin. kernels/kmeans/kmeans.cuh is given the same numbers.
FINGERPRINT_OFFSET = 1
INERTIA_OFFSET = 2
SUMS_OFFSET = INERTIA_OFFSET + EXACT_DIGITS

_DOUBLE, _ZERO, _HALF = np.dtype(np.float64), np.array(0.0), np.array(0.5)


@dataclass(frozen=True, eq=False)
class Centres(Coefficients):
    """Centres as the passes use them: in the rows' float type, relative to an origin.

    A row x goes to the centre c with the least ½|c|² − x·c, the first on a tie. Every back end
    starts from ½|c|² and takes the columns in order with fused multiply-adds, so all agree on
    every label. That form cancels badly far from zero, hence the origin: the centres' median,
    which follows the data and ignores a cluster of outliers.
    """

    _positions: Array

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")  # the pass reports what is not finite
    def of(cls, centres: Array, dtype: DType) -> Self:
        ordered = centres.astype(_DOUBLE)
        ordered.sort(0)
        lower, upper = ordered[(len(centres) - 1) // 2], ordered[len(centres) // 2]
        origin = np.minimum(np.maximum(_ZERO, lower), upper).astype(dtype)
        wide_origin = origin.astype(_DOUBLE)
        lines = (centres - wide_origin).astype(dtype, "C")
        wide_lines = lines.astype(_DOUBLE)
        half_norms = np.add.reduce(wide_lines * wide_lines, 1) * _HALF
        return cls(origin, lines, half_norms.astype(dtype), wide_lines + wide_origin)

    def positions(self) -> Array:
        """Where the centres lie after rounding, in float64. It must not be changed."""
        return self._positions


class ClusterSums(NamedTuple):
    #: Σ w·(x − c) for each cluster. Residuals stay small, so they sum without losing digits.
    residuals: Array
    weights: Array
    inertia: float
    #: A hash of every row's label: equal in two passes when no row changed cluster.
    fingerprint: int


@dataclass(frozen=True, eq=False)
class AssignAndSum(Reduction[ClusterSums]):
    """One Lloyd pass: give each row to its nearest centre and sum each cluster.

    Accumulators: the overflow count, the fingerprint, the inertia as an exact sum, then scaled sums
    with a row for each cluster: its residuals, then its weight.
    """

    centres: Centres
    scale: Scale

    @property
    def n_accumulators(self) -> int:
        return SUMS_OFFSET + 2 * len(self.centres) * len(self.scale.factors)

    def decode(self, accumulators: Array) -> ClusterSums:
        check_overflow(accumulators)
        sums = self.scale.decode(accumulators[SUMS_OFFSET:])
        inertia = decode_exact(accumulators[INERTIA_OFFSET:SUMS_OFFSET])
        return ClusterSums(
            sums[:, :-1], sums[:, -1], inertia, accumulators.item(FINGERPRINT_OFFSET)
        )


@dataclass(frozen=True, eq=False)
class Nearest(Reduction[float]):
    """Each row's nearest centre and squared distance to it. The result is the inertia.

    With `first_label` above zero the centres join those of earlier passes, numbered from there
    on, and a row changes its label only for a nearer centre.
    """

    centres: Centres
    first_label: int = 0

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return self.writes if self.first_label else ()

    @property
    def writes(self) -> tuple[RowBuffer, ...]:
        return (LABELS, SQUARED_DISTANCES)

    @property
    def n_accumulators(self) -> int:
        return SUMS_OFFSET

    def decode(self, accumulators: Array) -> float:
        check_overflow(accumulators)
        return decode_exact(accumulators[INERTIA_OFFSET:SUMS_OFFSET])


@dataclass(frozen=True, eq=False)
class LabelWeights(OnRowBuffers, Reduction[Array]):
    """The weight of the rows that carry each of `count` labels.

    Accumulators are those of `AssignAndSum` for rows of no columns.
    """

    count: int
    scale: Scale

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return (LABELS,)

    @property
    def n_accumulators(self) -> int:
        return SUMS_OFFSET + 2 * self.count

    def decode(self, accumulators: Array) -> Array:
        check_overflow(accumulators)
        return self.scale.decode(accumulators[SUMS_OFFSET:]).ravel()


@dataclass(frozen=True, eq=False)
class Distances(Op):
    """The Euclidean distance from each row to every centre, taken from differences."""

    centres: Centres

    @property
    def output(self) -> RowBuffer:
        return RowBuffer("distances", None, (len(self.centres),))

    @property
    def writes(self) -> tuple[RowBuffer, ...]:
        return (self.output,)
