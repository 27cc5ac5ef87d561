"""Rows as one byte a cell, which is all that trees ever read of them.

A *feature* is what a node splits on: a column of the table, or up to `PART_LEVELS` levels of a
category that has more. A *group* is a stored byte: one feature, or a bundle of features of which no
row has more than one outside its commonest bin.
"""

import hashlib
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Self

import numpy as np

from gpugnok.arrays import Array, DType, round_up
from gpugnok.fixedpoint import check_overflow
from gpugnok.ops.base import Reduction, RowBuffer

#: Bin 0 holds the missing values, and bins 1 to 255 the others, in order.
BINS = 256
#: A part of a large category also has a bin for the levels before it, and one for those after.
PART_LEVELS = BINS - 3
#: A row of bins is whole 64-bit words.
WORD_BINS = 8

#: A feature's place, in eight 32-bit words.
FEATURE_INFO = np.dtype(
    [
        ("column", "i4"),
        ("n_bins", "i4"),  # with that for missing values
        ("categorical", "i4"),
        ("group", "i4"),
        # In a bundle, bin b is stored as first_byte + b, but the default bin as 0. A feature that
        # is alone has a first byte of 0 and a default bin of -1, and stores its plain bins.
        ("first_byte", "i4"),
        ("default_bin", "i4"),
        ("first_cell", "i4"),  # of its bins in a histogram: its group's, plus first_byte
        ("unused", "i4"),
    ]
)


@cache
def bins_row_buffer(n_groups: int) -> RowBuffer:
    """Row-major, and padded with zeros."""
    return RowBuffer("bins", "uint8", (round_up(n_groups, WORD_BINS),))


@cache
def tiles_row_buffer(n_groups: int) -> RowBuffer:
    """The same bytes, column-major within each block of rows, for routing.

    In a block of r rows, row i of group g is at g·r + i. Only the table's last block is short.
    """
    return RowBuffer("tiles", "uint8", (n_groups,))


@dataclass(frozen=True, eq=False)
class BinLayout:
    """Where each feature's bins are: in a row, and in a histogram."""

    features: Array
    #: Each group's first cell in a histogram, and then the number of cells. A group has a cell
    #: for each value of its byte.
    group_cells: Array

    @classmethod
    def of(
        cls,
        columns: Array,
        n_bins: Array,
        categorical: Array,
        groups: Array | None = None,
        default_bins: Array | None = None,
    ) -> Self:
        """Without `groups` every feature is stored alone, as it is for prediction."""
        features = np.zeros(len(columns), FEATURE_INFO)
        features["column"], features["n_bins"] = columns, n_bins
        features["categorical"], features["default_bin"] = categorical, -1
        groups = features["group"] = np.arange(len(columns)) if groups is None else groups
        is_bundle = np.bincount(groups) > 1
        sizes = np.bincount(groups, n_bins).astype(np.int64) + is_bundle
        group_cells = np.concatenate([[0], np.cumsum(sizes)])
        order = np.argsort(groups, kind="stable")
        before = np.cumsum(n_bins[order]) - n_bins[order]
        features["first_cell"][order] = before + np.cumsum(is_bundle)[groups[order]]
        features["first_byte"] = features["first_cell"] - group_cells[groups]
        if default_bins is not None:
            features["default_bin"] = np.where(is_bundle[groups], default_bins, -1)
        return cls(features, group_cells.astype(np.int32))

    @cached_property
    def n_groups(self) -> int:
        return len(self.group_cells) - 1

    @cached_property
    def n_cells(self) -> int:
        return int(self.group_cells[-1])

    @cached_property
    def members(self) -> tuple[Array, Array]:
        """The features in order of their groups, and the bounds of each group's."""
        groups = self.features["group"]
        starts = np.concatenate([[0], np.cumsum(np.bincount(groups))])
        return np.argsort(groups, kind="stable").astype(np.int32), starts.astype(np.int32)

    @cached_property
    def digest(self) -> bytes:
        """Equal for equal layouts, as a worker unpickles one anew with every op."""
        return hashlib.blake2b(self.features.tobytes(), digest_size=16).digest()

    @cached_property
    def bins(self) -> RowBuffer:
        return bins_row_buffer(self.n_groups)

    @cached_property
    def tiles(self) -> RowBuffer:
        return tiles_row_buffer(self.n_groups)


@dataclass(frozen=True, eq=False)
class Bin(Reduction[Array]):
    """A value's bin is one more than the number of its feature's cuts below it.

    The first accumulator counts infinities. Then one for each feature counts its conflicts: the
    rows in which it is outside its default bin and so is an earlier feature of its bundle, which
    keeps the byte. The result is the features that have any.
    """

    #: For each feature, `BINS` ascending float64 values. At least the last two are infinite.
    cuts: Array
    layout: BinLayout
    #: Whether to write the tiles too, as training needs.
    tiled: bool = False

    def cuts_for(self, dtype: DType, features: slice = slice(None)) -> Array:
        """Rounded down, so that a value compares with them as it would in float64."""
        cuts = self.cuts[features]
        with np.errstate(over="ignore"):
            rounded = cuts.astype(dtype)
        # A float's neighbours differ from it by one in their bits. `nextafter` is far slower.
        bits = rounded.view(f"i{dtype.itemsize}")
        bits -= (rounded > cuts) * (bits >> 8 * dtype.itemsize - 1 | 1)
        return rounded

    @property
    def writes(self) -> tuple[RowBuffer, ...]:
        return (self.layout.bins, self.layout.tiles) if self.tiled else (self.layout.bins,)

    @property
    def n_accumulators(self) -> int:
        return 1 + len(self.cuts)

    def decode(self, accumulators: Array) -> Array:
        check_overflow(accumulators)
        return np.flatnonzero(accumulators[1:])
