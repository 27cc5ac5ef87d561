"""Choosing each column's bins, from a sample that no partitioning changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpugnok.arrays import Array, ceil_div
from gpugnok.draws import host_generator
from gpugnok.engine.partitions import Partitions
from gpugnok.ops.common.sampling import TakeRows
from gpugnok.ops.tree.binning import BINS, Bin

# The sample is an eighth of the rows, within these bounds. It is fetched a few cells at a time.
_LEAST_SAMPLE, _MOST_SAMPLE = 50_000, 200_000
_FETCHED_CELLS = 1 << 17


@dataclass(frozen=True, eq=False)
class Binning:
    #: As `Bin` takes them.
    cuts: Array
    categorical: Array

    @cached_property
    def bins(self) -> int:
        """The most bins of any column, with that for missing values."""
        return int(np.count_nonzero(self.cuts < np.inf, axis=1).max()) + 2

    def apply(self, rows: Partitions) -> None:
        """Give every row its bins. Raises `AccumulatorOverflow` at an infinity."""
        rows.share(self, Bin(self.cuts))

    def check(self, width: int) -> None:
        fits = self.cuts.shape == (width, BINS) and self.cuts.dtype == np.float64
        if not fits or self.categorical.shape != (width,) or self.categorical.dtype != bool:
            raise ValueError("the bins do not fit the columns")
        if np.any(self.cuts[:, -2:] != np.inf) or not np.all(self.cuts[:, 1:] >= self.cuts[:, :-1]):
            raise ValueError("a column's cuts are not in order")


def learn(rows: Partitions, levels: Sequence[int], max_bins: int) -> Binning:
    """A column with levels holds their numbers, commonest first, so the rarest share a bin.

    All the folds of a search have the same bins: those of all its rows.
    """
    return rows.once((Binning, max_bins), lambda: _learn(rows, levels, max_bins))


def _learn(rows: Partitions, levels: Sequence[int], max_bins: int) -> Binning:
    sample, weights = _sample(rows)
    cuts = np.full((rows.width, BINS), np.inf)
    for own, values, count in zip(cuts, sample, levels, strict=True):
        found = (
            np.arange(min(count, max_bins) - 1) + 0.5 if count else _cuts(values, weights, max_bins)
        )
        own[: len(found)] = found
    return Binning(cuts, np.array(levels) > 0)


def _sample(rows: Partitions) -> tuple[Array, Array | None]:
    """Columns and weights of one row, at a hashed place, from each of many even runs of rows."""
    weights = (rows.placement.shared_cache or rows.placement).weights
    eligible = None if weights is None else np.flatnonzero(weights)
    count = rows.count if eligible is None else len(eligible)
    size = min(count, max(count // 8, _LEAST_SAMPLE), _MOST_SAMPLE)
    ends = np.arange(size + 1) * count // size
    numbers = host_generator(0, "bins").integers(ends[:-1], ends[1:])
    numbers = numbers if eligible is None else eligible[numbers]

    sample, step = np.empty((rows.width, size), rows.dtype), ceil_div(_FETCHED_CELLS, rows.width)
    for top in range(0, size, step):
        taken = rows.reduce(TakeRows(numbers[top : top + step], rows.width)).fetch()
        sample[:, top : top + step] = taken.values.T
    return sample, None if weights is None else weights[numbers].astype(np.float64)


def _cuts(values: Array, weights: Array | None, max_bins: int) -> Array:
    """Midway between neighbouring values: all of them, or those that even out the bins' weight."""
    known = np.isfinite(values)
    if weights is None:
        distinct, masses = np.unique(values[known], return_counts=True)
    else:
        distinct, places = np.unique(values[known], return_inverse=True)
        masses = np.bincount(places, weights[known])
    after = np.arange(len(distinct) - 1) if len(distinct) <= max_bins else _even(masses, max_bins)
    below, above = (distinct[after + side].astype(np.float64) for side in (0, 1))
    middle = below / 2 + above / 2
    return np.where((below <= middle) & (middle < above), middle, below)


def _even(masses: Array, bins: int) -> Array:
    """The values after which to cut. One that outweighs a bin fills just one, so none is wasted."""
    heaviest = -np.sort(-np.partition(masses, -bins)[-bins:])
    rest = masses.sum() - np.cumsum(heaviest) + heaviest
    shares = rest / np.arange(bins, 0, -1)
    share = shares[np.argmax(heaviest <= shares)]
    capped = np.minimum(masses, share)
    middles = np.cumsum(capped) - capped / 2
    after = np.searchsorted(middles, np.arange(1, bins) * (capped.sum() / bins)) - 1
    return np.unique(np.clip(after, 0, len(masses) - 2))
