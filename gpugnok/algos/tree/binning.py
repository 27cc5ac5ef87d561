"""Choosing each column's bins, from a sample that no partitioning changes, and binning the rows."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from gpugnok.algos.tree.bundling import Usage, bundle, usage_of
from gpugnok.algos.tree.cuts import count_by_line, find_cuts, level_cuts
from gpugnok.algos.tree.threads import map_on_threads
from gpugnok.arrays import Array, ceil_div
from gpugnok.draws import host_generator
from gpugnok.engine.partitions import Partitions
from gpugnok.ops.tree.binning import BINS, Bin, BinLayout

# The sample is an eighth of the rows, within these bounds. A wide table's has fewer rows, so that
# it stays within these cells.
_LEAST_SAMPLE, _MOST_SAMPLE = 50_000, 200_000
_MOST_SAMPLE_CELLS, _FEWEST_SAMPLE = 1 << 26, 2_000
# A thread cuts about this many of the sample's cells at a time.
_CHUNK_CELLS = 1 << 18


@dataclass(frozen=True, eq=False)
class Binning:
    """A line for each feature: a column of the table, or a part of a large category."""

    #: As `Bin` takes them.
    cuts: Array
    categorical: Array
    #: Each feature's column, in ascending order.
    columns: Array

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(self.restored(**state)))

    @classmethod
    def restored(
        cls, cuts: Array, categorical: Array, columns: Array | None = None, **derived: Any
    ) -> "Binning":
        """From the stored fields. In format 1, every feature is a whole column."""
        return cls(cuts, categorical, np.arange(len(cuts)) if columns is None else columns)

    @cached_property
    def n_bins(self) -> Array:
        """Of each feature, with that for missing values."""
        return count_by_line(self.cuts < np.inf) + 2

    @cached_property
    def _op(self) -> Bin:
        return Bin(self.cuts, BinLayout.of(self.columns, self.n_bins, self.categorical))

    def apply(self, rows: Partitions) -> None:
        """Give every row its bins, for prediction. Raises `AccumulatorOverflow` at an infinity."""
        rows.share((self, self._op.layout.digest), self._op)

    def apply_for_training(self, rows: Partitions, usage: Usage | None) -> BinLayout:
        """Give every row its bins and tiles, with exclusive features in bundles.

        The sample only suggests bundles. Features that the other rows show to conflict are taken
        out, so a bundle never changes a tree.
        """
        features = self.columns, self.n_bins, self.categorical
        conflicts: list[Array] = []
        while True:
            layout = self._op.layout
            if usage is not None:
                layout = BinLayout.of(*features, *bundle(usage, self.n_bins, conflicts))
            op = Bin(self.cuts, layout, tiled=True)
            if not len(found := rows.share((self, layout.digest), op)):
                return layout
            rows.forget(*op.writes)
            conflicts.append(found)

    def check(self, width: int) -> None:
        count, columns = len(self.cuts), self.columns
        fits = self.cuts.shape == (count, BINS) and self.cuts.dtype == np.float64
        fits &= self.categorical.shape == columns.shape == (count,) and columns.dtype.kind == "i"
        if not fits or self.categorical.dtype != bool or {*columns.tolist()} != {*range(width)}:
            raise ValueError("the bins do not fit the columns")
        if np.any(self.cuts[:, -2:] != np.inf) or not np.all(self.cuts[:, 1:] >= self.cuts[:, :-1]):
            raise ValueError("a column's cuts are not in order")


def learn(rows: Partitions, levels: Sequence[int], max_bins: int) -> tuple[Binning, Usage]:
    """A column with levels holds their numbers, commonest first.

    All the folds of a search have the same bins: those of all its rows.
    """
    return rows.once((Binning, max_bins), lambda: _learn(rows, levels, max_bins))


def _learn(rows: Partitions, levels: Sequence[int], max_bins: int) -> tuple[Binning, Usage]:
    sample, weights = _sample(rows)
    parts = {column: level_cuts(count) for column, count in enumerate(levels) if count}
    repeats = np.ones(rows.width, np.int64)
    repeats[list(parts)] = [len(own) for own in parts.values()]
    columns, firsts = np.repeat(np.arange(rows.width), repeats), np.cumsum(repeats) - repeats
    cuts = np.empty((len(columns), BINS))
    for column, own in parts.items():
        cuts[firsts[column] : firsts[column] + len(own)] = own

    def cut(chunk: Array) -> Usage:
        first, stop = chunk[0], chunk[-1] + 1
        values = sample[first:stop] if stop - first == len(chunk) else sample[chunk]
        own, defaults = find_cuts(values, weights, max_bins)
        cuts[firsts[chunk]] = own
        return usage_of(firsts[chunk], values, own, defaults)

    numeric = np.flatnonzero(np.asarray(levels) == 0)
    chunks = np.array_split(numeric, ceil_div(len(numeric) * sample.shape[1], _CHUNK_CELLS) or 1)
    usages = map_on_threads(cut, [chunk for chunk in chunks if len(chunk)])
    return Binning(cuts, np.asarray(levels)[columns] > 0, columns), Usage.joined(usages)


def _sample(rows: Partitions) -> tuple[Array, Array | None]:
    """Columns and weights of one row, at a hashed place, from each of many even runs of rows."""
    weights = (rows.placement.shared_cache or rows.placement).weights
    eligible = None if weights is None else np.flatnonzero(weights)
    count = rows.count if eligible is None else len(eligible)
    most = min(_MOST_SAMPLE, max(_MOST_SAMPLE_CELLS // rows.width, _FEWEST_SAMPLE))
    size = min(count, max(count // 8, _LEAST_SAMPLE), most)
    ends = np.arange(size + 1) * count // size
    numbers = (
        ends[:-1] if size == count else host_generator(0, "bins").integers(ends[:-1], ends[1:])
    )
    numbers = numbers if eligible is None else eligible[numbers]
    masses = None if weights is None else weights[numbers].astype(np.float64)
    return rows.take_columns(numbers), None if masses is None or not np.ptp(masses) else masses
