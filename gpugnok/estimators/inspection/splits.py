"""A tree model's splits, which are stored by bin, in the source's columns, units and levels."""

from typing import NamedTuple, Self

import numpy as np

from gpugnok.algos.tree.binning import Binning
from gpugnok.arrays import Array
from gpugnok.data.encoding.schema import Encoding, Level
from gpugnok.ops.tree.ensemble import FEATURE, LEAF_RULE, RULE, Trees


class Splits(NamedTuple):
    """An entry for each node of some trees."""

    #: The source column, or -1 at a leaf.
    columns: Array
    #: A number goes left if it is at most this. It is NaN at a leaf and for a category, and
    #: infinite where the split only sets missing values apart. Times count days.
    thresholds: Array
    #: Where missing values go, and with them any level that training did not see.
    missing_left: Array
    #: For each node that splits a category: the levels that go left, in ascending order.
    left_levels: dict[int, list[Level]]

    @classmethod
    def of(cls, trees: Trees, binning: Binning, encoding: Encoding | None) -> Self:
        """A tree model's encoding neither shifts nor scales, so its cuts are in source units."""
        features, rules = trees.nodes[:, FEATURE], trees.nodes[:, RULE]
        inner, masks = rules != LEAF_RULE, trees.every_mask()
        columns = np.where(inner, binning.columns[features], -1)
        categorical = inner & binning.categorical[features]

        known = {own.column: own.levels for own in encoding.categories} if encoding else {}
        left_levels = {}
        for feature in np.unique(features[categorical]):
            by_code: Array = np.array(known[int(binning.columns[feature])], "O")
            codes = np.argsort(by_code)
            levels, bins = by_code[codes], 1 + np.searchsorted(binning.cuts[feature], codes)
            for node in np.flatnonzero(categorical & (features == feature)).tolist():
                right = masks[rules[node], bins // 32] >> bins % 32 & 1
                left_levels[node] = levels[right == 0].tolist()
        return cls(columns, thresholds_of(trees, binning), masks[rules, 0] & 1 == 0, left_levels)


def thresholds_of(trees: Trees, binning: Binning) -> Array:
    """Those of `Splits`, without the cost of listing levels."""
    features, rules = trees.nodes[:, FEATURE], trees.nodes[:, RULE]
    numeric = (rules != LEAF_RULE) & ~binning.categorical[features]
    thresholds, last_left = np.full(len(rules), np.nan), rules[numeric] // 2
    cuts = binning.cuts[features[numeric], last_left - 1]
    thresholds[numeric] = np.where(last_left > 0, cuts, -np.inf)
    return thresholds
