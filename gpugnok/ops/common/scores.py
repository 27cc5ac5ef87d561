"""Linear scores of rows, and what classifiers make of them."""

from dataclasses import dataclass

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.fixedpoint import check_overflow
from gpugnok.ops.base import OnRowBuffers, Reduction, RowBuffer


@dataclass(frozen=True, eq=False)
class Coefficients:
    """Linear functions: score c of a row x is `offsets[c] − (x − origin)·lines[c]`.

    Every back end starts from the offset and takes the columns in order, with fused multiply-adds,
    so all give the same bits. The origin keeps rows far from zero from cancelling.
    """

    origin: Array
    lines: Array
    offsets: Array

    def __len__(self) -> int:
        return len(self.lines)


def affine(origin: Array, coef: Array, at_origin: Array, dtype: DType) -> Coefficients:
    """Coefficients for `at_origin + coef @ (x − origin)`, which are given in float64."""
    with np.errstate(over="ignore", invalid="ignore"):  # the pass reports what is not finite
        rounded = origin.astype(dtype)
        offsets = at_origin + (coef * (rounded - origin)).sum(axis=1)
        return Coefficients(rounded, (-coef).astype(dtype, order="C"), offsets.astype(dtype))


class ScoringPass(Reduction[None]):
    """Writes every row's scores. The only accumulator counts those that are not finite."""

    #: With one output, give a value for each row, rather than a list of one.
    flat: bool

    @property
    def outputs(self) -> int:
        raise NotImplementedError

    @property
    def output(self) -> RowBuffer:
        return RowBuffer("scores", None, () if self.flat else (self.outputs,))

    @property
    def writes(self) -> tuple[RowBuffer, ...]:
        return (self.output,)

    @property
    def n_accumulators(self) -> int:
        return 1

    def decode(self, accumulators: Array) -> None:
        check_overflow(accumulators)


@dataclass(frozen=True, eq=False)
class Score(ScoringPass):
    """Every row's linear scores."""

    coefficients: Coefficients
    flat: bool = False

    @property
    def outputs(self) -> int:
        return len(self.coefficients)


@dataclass(frozen=True, eq=False)
class _OfScores(OnRowBuffers):
    """A lone score is that of the second of two classes; the first scores zero."""

    scores: RowBuffer

    @property
    def classes(self) -> int:
        return self.scores.shape[0] if self.scores.shape else 2

    @property
    def output(self) -> RowBuffer:
        raise NotImplementedError

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return (self.scores,)

    @property
    def writes(self) -> tuple[RowBuffer, ...]:
        return (self.output,)


@dataclass(frozen=True, eq=False)
class Softmax(_OfScores):
    """Each class's probability, or its logarithm."""

    logarithm: bool = False

    @property
    def output(self) -> RowBuffer:
        return RowBuffer("probabilities", None, (self.classes,))


@dataclass(frozen=True, eq=False)
class ChooseClass(_OfScores):
    """The entry of `labels` for the class of highest score, the first on a tie."""

    labels: Array

    @property
    def output(self) -> RowBuffer:
        return RowBuffer("classes", self.labels.dtype.name)
