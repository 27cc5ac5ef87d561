"""The columns' means and centred Gram matrix, refined to more digits where those are needed.

A Gram matrix squares the columns' condition number. Where that loses too much, the rows are
multiplied by a matrix that nearly whitens them and summed again, in float64. This is Cholesky QR
twice over, with a floored eigendecomposition in place of the Cholesky factor so that it survives
lost rank. It has the accuracy of an orthogonal factorisation, and needs only sums over rows.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, Array, DType, all_finite, round_up
from gpugnok.data.statistics import Statistics
from gpugnok.engine.partitions import Partitions
from gpugnok.fixedpoint import AccumulatorOverflow, Scale
from gpugnok.ops.common.columns import ColumnRanges
from gpugnok.ops.linear.gram import ClassPair, Gram
from gpugnok.ops.linear.sparse import SparseGram

DOUBLE = np.dtype(np.float64)
_ONE = np.ones(1)

#: An eigenvalue of a Gram matrix may be this share of the largest: three digits may be lost.
LEAST_SHARE = 1e-3

# How far a whitened column's sum of squares may exceed its estimate before that is an overflow.
_HEADROOM = 1024.0

# With r rows a column, a sample's eigenvalues are right to about 2 / √r.
_SAMPLE_ROWS_A_COLUMN, _SAMPLE_RUNS = 3500, 32
# Past this width a device would stage each run apart, for cuBLAS.
_WIDEST_SAMPLED = 64
# A product of two entries costs about the square of this many products in expanded rows.
_SPARSE_GRAM_RATIO = 6


@dataclass(frozen=True, eq=False)
class Summary:
    #: The rows of positive weight.
    rows: int
    weight: float
    mean: Array
    #: The centred Gram matrix, Σ w·(x − mean)·(x − mean)ᵀ. Model files store it by this name.
    products: Array
    #: The machine epsilon of the sums, and that of the rows themselves.
    sum_epsilon: float
    row_epsilon: float

    def __add__(self, other: "Summary") -> "Summary":
        """The update of Chan, Golub and LeVeque, written so that the order of two cannot matter."""
        heavy, light = sorted((self, other), key=lambda s: (-s.weight, s.mean.tobytes()))
        weight, gap = self.weight + other.weight, light.mean - heavy.mean
        share = light.weight / weight
        return Summary(
            self.rows + other.rows,
            weight,
            heavy.mean + share * gap,
            heavy.products + light.products + heavy.weight * share * np.outer(gap, gap),
            max(self.sum_epsilon, other.sum_epsilon),
            max(self.row_epsilon, other.row_epsilon),
        )

    def select(self, columns: Array) -> Self:
        products = self.products[np.ix_(columns, columns)]
        return replace(self, mean=self.mean[columns], products=products)


class Basis(NamedTuple):
    """z = (x − shift) × shrink lies within ±1, and is nearly centred."""

    shift: Array
    shrink: Array

    @classmethod
    def of(cls, columns: Statistics, dtype: DType) -> Self:
        # A shift of few digits subtracts exactly from most values; a power of two always scales so.
        unit = np.ldexp(1.0, np.maximum(np.frexp(columns.deviation)[1] - 5, -1000))
        with np.errstate(over="ignore"):
            rounded = np.clip(np.rint(columns.mean / unit) * unit, columns.low, columns.high)
            shift = rounded.astype(dtype)
            reach = np.maximum(columns.high - shift, shift - columns.low)
        limit = np.finfo(dtype).maxexp - 4
        return cls(shift, np.ldexp(1.0, np.clip(-np.frexp(reach)[1], -limit, limit)).astype(dtype))


@np.errstate(over="ignore")
def gram_matrix(
    rows: Partitions,
    basis: Basis,
    max_weight: float,
    pair: ClassPair | None = None,
    sample: tuple[range, ...] | None = None,
) -> Array:
    """Σ w·u·uᵀ, where u is a row less the shift, and then a 1."""
    scale = Scale.for_term(max_weight, rows.count)
    op: Gram | SparseGram = (dense := Gram(*basis, scale, pair=pair, sample=sample))
    if sample is None and rows.sparse and _SPARSE_GRAM_RATIO * (rows.row_entries + 2) < rows.width:
        op = SparseGram.of(dense, rows.reduce(ColumnRanges(rows.width)).fetch())
    sums = rows.reduce(op).fetch()
    shrink = np.concatenate((basis.shrink, _ONE))
    sums /= shrink
    sums /= shrink[:, None]
    if not all_finite(sums):
        raise AccumulatorOverflow
    return sums


def approximate_mean_gram(rows: Partitions, basis: Basis, columns: Statistics) -> Array:
    """`gram_matrix` over the weight, to a few parts in a hundred: enough for a preconditioner.

    A long, narrow table gives it from evenly spread runs of its rows, if those reproduce every
    column's variance. Outliers and rare values fail that check, and take the whole pass.
    """
    size, period = len(basis.shift), rows.count // _SAMPLE_RUNS // BLOCK_ROWS * BLOCK_ROWS
    length = round_up(_SAMPLE_ROWS_A_COLUMN * size // _SAMPLE_RUNS, BLOCK_ROWS)
    if size <= _WIDEST_SAMPLED and 4 * length <= period:
        middle = period // 2 // BLOCK_ROWS * BLOCK_ROWS
        starts = range(middle, _SAMPLE_RUNS * period, period)
        sample = tuple(range(start, start + length) for start in starts)
        sums = gram_matrix(rows, basis, columns.max_weight, sample=sample)
        if sums[-1, -1] > 0:
            weight, _, gram = centre(sums)
            variances = np.diag(gram)[: rows.width] / weight
            if np.allclose(variances, np.square(columns.deviation), rtol=0.1, atol=0):
                return sums / weight
    return gram_matrix(rows, basis, columns.max_weight) / columns.weight


def centre(sums: Array) -> tuple[Array, Array, Array]:
    """The weight, mean and centred Gram matrix of (stacked) sums that end in a column of ones."""
    weight, first = sums[..., -1, -1], sums[..., :-1, -1]
    mean = first / weight[..., None]
    outer = mean[..., :, None] * mean[..., None, :]
    return weight, mean, sums[..., :-1, :-1] - weight[..., None, None] * outer


def summarise(rows: Partitions, columns: Statistics, dtype: DType) -> Summary:
    """One pass, computed in `dtype`, over as many columns and targets as `columns` describes."""
    basis = Basis.of(columns, dtype)
    key = Summary, id(rows.placement.weights), dtype  # a search keeps its folds' weights alive
    _, mean, gram = centre(rows.once(key, lambda: gram_matrix(rows, basis, columns.max_weight)))
    epsilons = float(np.finfo(dtype).eps), float(np.finfo(rows.dtype).eps)
    return Summary(columns.rows, columns.weight, basis.shift + mean, gram, *epsilons)


class Remeasured(NamedTuple):
    """The moments of u = mapping × (x − shift)."""

    shift: Array
    #: The mean of u, in two parts: the second is below the first's rounding.
    mean: tuple[Array, Array]
    gram: Array


def remeasure(rows: Partitions, columns: Statistics, mapping: Array, norms: Array) -> Remeasured:
    """A pass in float64. `norms` bounds each output's √Σ w·(u − mean)², within a small factor."""
    shift, shrink = Basis.of(columns, DOUBLE)
    gain = np.ldexp(1.0, -np.frexp(norms / np.sqrt(columns.weight))[1])
    guess = mapping @ (columns.mean - shift)
    transform = np.eye(len(shift) + 1)
    transform[:-1] = gain[:, None] * np.column_stack([mapping / shrink, -guess])
    # Single rows have no useful bound after whitening, but no block can exceed the whole sum.
    scale = Scale.for_terms(np.array([_HEADROOM * columns.weight]), rows.count)
    _, mean, gram = centre(rows.reduce(Gram(shift, shrink, scale, transform)).fetch())
    return Remeasured(shift, (guess, mean / gain), gram / gain / gain[:, None])


class Spectrum:
    """The eigenvalues of a Gram matrix whose columns were divided by `lengths`, and their noise."""

    def __init__(self, gram: Array, lengths: Array, epsilon: float) -> None:
        self._lengths = lengths
        self._values, self._vectors = np.linalg.eigh(gram / lengths / lengths[:, None])
        self._noise = 8 * epsilon * np.sqrt(len(lengths)) * max(self._values[-1], 1.0)

    @classmethod
    def of(cls, gram: Array, epsilon: float) -> Self:
        return cls(gram, column_lengths(np.diag(gram)), epsilon)

    @property
    def least_share(self) -> float:
        return float(self._values[0] / max(self._values[-1], 1.0))

    def factor(self) -> tuple[Array, Array]:
        """R with RᵀR = gram, and a pseudo-inverse of Rᵀ. Noise becomes rows of zeros."""
        clear = self._values > self._noise
        return self._pair(np.sqrt(np.where(clear, self._values, 1.0)), clear)

    def whitening(self) -> tuple[Array, Array]:
        """An invertible stand-in for R, with the noise as its floor, and the inverse of Rᵀ."""
        roots = np.sqrt(np.maximum(self._values, self._noise))
        return self._pair(roots, np.ones_like(roots))

    def _pair(self, roots: Array, kept: Array) -> tuple[Array, Array]:
        lines = self._vectors.T * kept[:, None]
        return lines * roots[:, None] * self._lengths, lines / roots[:, None] / self._lengths


def refined_factor(whitened: Array, back: Array) -> tuple[Array, Array]:
    """`Spectrum.factor` of the first columns, from the Gram matrix of their whitened form."""
    factor, inverse = Spectrum(whitened, np.ones(len(back)), float(np.finfo(DOUBLE).eps)).factor()
    return factor @ back, inverse


def column_lengths(squares: Array) -> Array:
    """Roots, with 1 standing in for a column of zeros."""
    return np.sqrt(np.where(squares > 0, squares, 1.0))
