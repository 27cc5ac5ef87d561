"""The Gram matrix of the columns: the one pass behind least squares, PCA and Newton steps."""

from dataclasses import dataclass
from functools import cache
from typing import ClassVar, NamedTuple

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.fixedpoint import Scale, check_overflow
from gpugnok.ops.base import Merge, Reduction, RowBuffer

#: Up to this size a matrix is unfolded through a table, which is kept.
_SMALL_SIZE = 72


def triangle(size: int) -> int:
    """The entries of a symmetric matrix, kept as its upper triangle, row after row."""
    return size * (size + 1) // 2


@cache
def _places(size: int) -> Array:
    """For each entry of a symmetric matrix, its place in the triangle."""
    return _unfolded(np.arange(triangle(size)), size).astype(np.intp)


def _symmetric(triangles: Array, size: int) -> Array:
    return triangles.take(_places(size), -1) if size <= _SMALL_SIZE else _unfolded(triangles, size)


def _unfolded(triangles: Array, size: int) -> Array:
    matrices = np.empty((*triangles.shape[:-1], size, size))
    upper = np.arange(size)[:, None] <= np.arange(size)
    if triangles.ndim == 1:  # a lone mask is applied as it is, with no lists of indices
        matrices[upper] = matrices.T[upper] = triangles
    else:
        matrices[..., upper] = matrices.swapaxes(-1, -2)[..., upper] = triangles
    return matrices


class ClassPair(NamedTuple):
    """Row weights for a Hessian: the product of two classes' values in a row buffer."""

    row_buffer: RowBuffer
    first: int
    second: int


@dataclass(frozen=True, eq=False)
class Gram(Reduction[Array]):
    """Σ w·z·zᵀ, where z is (a row's columns − shift) × shrink, and then a 1.

    The columns are the row's own, followed by its targets if `shift` is long enough for them.
    The type of `shift` is the type to compute in, and may be wider than the rows'.
    Accumulators: the overflow count, then the scaled sums of the upper triangle.
    """

    shift: Array
    shrink: Array
    scale: Scale
    #: A square matrix that z is multiplied by first, from the left.
    transform: Array | None = None
    #: Stands in for the rows' own weights.
    pair: ClassPair | None = None
    #: Sum only these runs of whole blocks, given by their global rows. It then counts as no pass.
    sample: tuple[range, ...] | None = None
    #: Marks the row's own columns that nearly always equal their shift, so that a kernel may skip
    #: those cells. It changes no sum, and serves only without a transform.
    sparse: Array | None = None

    def parts(self, first_row: int, count: int) -> list[range]:
        """What is to be summed of some consecutive rows, counted from their first."""
        if self.sample is None:
            return [range(count)]
        ends = ((run.start - first_row, run.stop - first_row) for run in self.sample)
        return [part for start, stop in ends if (part := range(max(start, 0), min(stop, count)))]

    def touches(self, start: int, stop: int) -> bool:
        return bool(self.parts(start, stop - start))

    @property
    def dtype(self) -> DType:
        return self.shift.dtype

    @property
    def size(self) -> int:
        return len(self.shift) + 1

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return () if self.pair is None else (self.pair.row_buffer,)

    @property
    def n_accumulators(self) -> int:
        return 1 + 2 * triangle(self.size)

    def decode(self, accumulators: Array) -> Array:
        check_overflow(accumulators)
        return _symmetric(self.scale.decode(accumulators[1:]).ravel(), self.size)


class GroupSums(NamedTuple):
    grams: Array
    #: False for a group with a value that is not finite. Its matrix means nothing.
    finite: Array


@dataclass(frozen=True, eq=False)
class GroupReach(Reduction[Array]):
    """For each group and column of `GroupGram`, the greatest finite distance from the shift.

    Accumulators: the distances' float64 bits, which sort as the distances do.
    """

    first_group: int
    #: A row for each group.
    shifts: Array
    merge: ClassVar[Merge] = "max"

    @property
    def n_accumulators(self) -> int:
        return self.shifts.size

    def decode(self, accumulators: Array) -> Array:
        return accumulators.view(np.float64).reshape(self.shifts.shape).copy()


@dataclass(frozen=True, eq=False)
class GroupGram(Reduction[GroupSums]):
    """`Gram` in float64 for each of several groups, in its own basis, without weights.

    A row's last target is its group's number; rows of other groups are passed over.
    Accumulators: an overflow count for each group, then the scaled sums of all their triangles.
    """

    first_group: int
    #: Both have a row for each group.
    shifts: Array
    shrinks: Array
    scale: Scale

    @property
    def size(self) -> int:
        return self.shifts.shape[1] + 1

    @property
    def n_accumulators(self) -> int:
        return len(self.shifts) * (1 + 2 * triangle(self.size))

    def decode(self, accumulators: Array) -> GroupSums:
        groups = len(self.shifts)
        sums = self.scale.decode(accumulators[groups:]).reshape(groups, -1)
        return GroupSums(_symmetric(sums, self.size), accumulators[:groups] == 0)
