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
EPSILON = float(np.finfo(DOUBLE).eps)
_ONE = np.ones(1)

#: An eigenvalue of a Gram matrix may be this share of the largest: three digits may be lost.
LEAST_SHARE = 1e-3

#: The relative error that one pass may leave in a ridge regression, or a fit to indicators.
HALF_THE_DIGITS = 1e-8

# How far a whitened column's sum of squares may exceed its estimate before that is an overflow.
_HEADROOM = 1024.0

# An indicator is sparse if at most this share of the weight has its rarer value. Skipping the
# commoner value pays if at least `_SPARSE_COLUMNS` of the columns are so, and `_FEWEST_SPARSE`.
_RARE, _SPARSE_COLUMNS, _FEWEST_SPARSE = 0.1, 0.5, 8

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
            rounded = (np.rint(columns.mean / unit) * unit).clip(columns.low, columns.high)
            return cls._about(rounded.astype(dtype), columns)

    @classmethod
    @np.errstate(over="ignore")
    def about_commoner(cls, columns: Statistics, chosen: Array) -> Self:
        """In float64. For the chosen indicators, z is zero at their commoner value."""
        shift = np.where(chosen, _commoner(columns), cls.of(columns, DOUBLE).shift)
        return cls._about(shift, columns)

    @classmethod
    def _about(cls, shift: Array, columns: Statistics) -> Self:
        reach = np.maximum(columns.high - shift, shift - columns.low)
        limit = np.finfo(shift.dtype).maxexp - 4
        powers = np.minimum(np.maximum(-np.frexp(reach)[1], -limit), limit)
        return cls(shift, np.ldexp(1.0, powers).astype(shift.dtype))


@np.errstate(over="ignore")
def _commoner(columns: Statistics) -> Array:
    is_low = columns.mean - columns.low <= columns.high - columns.mean
    return np.where(is_low, columns.low, columns.high)


@np.errstate(over="ignore")
def gram_matrix(
    rows: Partitions,
    basis: Basis,
    max_weight: float,
    pair: ClassPair | None = None,
    sample: tuple[range, ...] | None = None,
    sparse: Array | None = None,
) -> Array:
    """Σ w·u·uᵀ, where u is a row less the shift, and then a 1."""
    scale = Scale.for_term(max_weight, rows.count)
    op: Gram | SparseGram = (dense := Gram(*basis, scale, pair=pair, sample=sample, sparse=sparse))
    if sample is None and rows.sparse and _SPARSE_GRAM_RATIO * (rows.row_entries + 2) < rows.width:
        op = SparseGram.of(dense, rows.reduce(ColumnRanges(rows.width)).fetch())
    sums = rows.reduce(op).fetch()
    shrink = np.concatenate((basis.shrink, _ONE))
    sums /= shrink
    sums /= shrink[:, None]
    if not all_finite(sums):
        raise AccumulatorOverflow
    return sums


def one_hot_gram(
    rows: Partitions, basis: Basis, max_weight: float, pair: ClassPair | None,
    columns: Statistics, sparse: Array,
) -> Array:  # fmt: skip
    """`gram_matrix`, summed about each `sparse` column's commoner value, which a kernel may skip,
    and then moved to the shift."""
    shift = np.where(sparse, _commoner(columns).astype(basis.shift.dtype), basis.shift)
    # One end of a column is at most twice as far from the other as the shift is.
    own = Basis(shift, np.where(shift == basis.shift, basis.shrink, basis.shrink / 2))
    sums = gram_matrix(rows, own, max_weight, pair, sparse=sparse)
    gap = np.append(shift.astype(DOUBLE) - basis.shift, 0.0)
    half = np.outer(gap, sums[-1] + sums[-1, -1] / 2 * gap)
    return sums + (half + half.T)


def sampled_mean_gram(rows: Partitions, basis: Basis, columns: Statistics) -> Array | None:
    """`gram_matrix` over the weight, to a few parts in a hundred: enough for a preconditioner.

    A long, narrow table gives it from evenly spread runs of its rows, if those reproduce every
    column's variance. Outliers and rare values fail that check, and give None.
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
    return None


def centre(sums: Array) -> tuple[Array, Array, Array]:
    """The weight, mean and centred Gram matrix of (stacked) sums that end in a column of ones."""
    weight, first = sums[..., -1, -1], sums[..., :-1, -1]
    mean = first / weight[..., None]
    outer = mean[..., :, None] * mean[..., None, :]
    return weight, mean, sums[..., :-1, :-1] - weight[..., None, None] * outer


@np.errstate(all="ignore")
def indicators(columns: Statistics) -> Array:
    """Which columns have at most two values, as 0/1 columns do even when they are standardised.

    Only such a column reaches the greatest variance that its range and mean allow.
    """
    most = np.sqrt(columns.mean - columns.low) * np.sqrt(columns.high - columns.mean)
    return (columns.low == columns.high) | (np.abs(columns.deviation - most) < 1e-9 * most)


def sparse_columns(columns: Statistics, width: int) -> Array | None:
    """The features that nearly always have one value, if there are enough of them to matter."""
    if width < _FEWEST_SPARSE or not (sparse := indicators(columns)).any():
        return None
    above, below = columns.mean / 2 - columns.low / 2, columns.high / 2 - columns.mean / 2
    sparse &= np.minimum(above, below) <= _RARE * (above + below)
    sparse[width:] = False
    return sparse if sparse.sum() >= max(_SPARSE_COLUMNS * width, _FEWEST_SPARSE) else None


def summarise(rows: Partitions, columns: Statistics, dtype: DType) -> Summary:
    """One pass over as many columns and targets as `columns` describes, in at least `dtype`.

    A one-hot table is summed in float64, about each rare indicator's commoner value.
    """
    sparse = sparse_columns(columns, rows.width)
    dtype = dtype if sparse is None else DOUBLE

    def measure() -> Summary:
        basis = (
            Basis.of(columns, dtype) if sparse is None else Basis.about_commoner(columns, sparse)
        )
        _, mean, gram = centre(gram_matrix(rows, basis, columns.max_weight, sparse=sparse))
        epsilons = float(np.finfo(dtype).eps), float(np.finfo(rows.dtype).eps)
        return Summary(columns.rows, columns.weight, basis.shift + mean, gram, *epsilons)

    # A search keeps its folds' weights alive, so their identity names the fold.
    return rows.once((Summary, id(rows.placement.weights), dtype, len(columns.mean)), measure)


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
    def nullity(self) -> int:
        """The number of eigenvalues that noise could account for."""
        return int(np.count_nonzero(self._values <= self._noise))

    @property
    def least_clear_share(self) -> float:
        """The least of the other eigenvalues, as a share of the largest."""
        clear = self._values[self.nullity :]
        return float(clear[0] / max(clear[-1], 1.0)) if len(clear) else 1.0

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


def is_resolved(summary: Summary, gram: Array, spectrum: Spectrum, columns: Statistics) -> bool:
    """Whether measuring the rows again would leave what follows from `gram` as it is.

    The sums' rounding, times the condition number, may cost three of the rows' own digits; or with
    indicators, whose rare levels make any table ill conditioned, half of float64's. Lost rank needs
    no second look if it lies among the indicators, or if the sums are finer than the rows.
    """
    among = np.flatnonzero(indicators(columns)[: len(gram)])
    tolerance = summary.row_epsilon / LEAST_SHARE
    if np.any(columns.deviation[among]):
        tolerance = max(tolerance, HALF_THE_DIGITS)
    if summary.sum_epsilon > tolerance * spectrum.least_clear_share:
        return False
    if not spectrum.nullity or summary.sum_epsilon < summary.row_epsilon:
        return True
    if summary.sum_epsilon > EPSILON or not len(among):
        return False
    return Spectrum.of(gram[np.ix_(among, among)], EPSILON).nullity == spectrum.nullity


def refined_factor(whitened: Array, back: Array) -> tuple[Array, Array]:
    """`Spectrum.factor` of the first columns, from the Gram matrix of their whitened form."""
    factor, inverse = Spectrum(whitened, np.ones(len(back)), EPSILON).factor()
    return factor @ back, inverse


def column_lengths(squares: Array) -> Array:
    """Roots, with 1 standing in for a column of zeros."""
    return np.sqrt(np.where(squares > 0, squares, 1.0))
