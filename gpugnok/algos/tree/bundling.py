"""Exclusive feature bundling: features of which no row uses two share one byte, and so one addition
to a histogram. A category's indicators become one column again (Ke et al., 2017)."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from gpugnok.algos.tree.cuts import count_by_line
from gpugnok.arrays import Array, round_up
from gpugnok.ops.tree.binning import BINS

# A feature with more bins than this would leave a bundle little room.
_MOST_BINS = 64
# A feature is tried against this many of the latest bundles.
_BUNDLES_TRIED = 16


class Usage(NamedTuple):
    """The features that may be bundled, and the sampled rows in which they leave their defaults."""

    features: Array
    default_bins: Array
    #: A bit for each row, in 64-bit words.
    rows: Array

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        nothing = np.empty(0, np.int64)
        return cls(*map(np.concatenate, zip(*parts, strict=True))) if parts else cls(*[nothing] * 3)


def usage_of(features: Array, values: Array, cuts: Array, defaults: Array) -> Usage:
    """An indicator's default is its lower value. Another's is one that half of its rows have."""
    narrow = np.flatnonzero(cuts[:, _MOST_BINS - 2] == np.inf)
    if len(narrow) < len(features):
        features, values, cuts, defaults = (a[narrow] for a in (features, values, cuts, defaults))
    used = values != defaults[:, None]
    used[np.isnan(defaults)] = ~np.isnan(values[np.isnan(defaults)])
    bits = np.zeros((len(used), round_up(used.shape[1], 64) // 8), np.uint8)
    packed = np.packbits(used, axis=1)
    bits[:, : packed.shape[1]] = packed
    words = bits.view(np.uint64)
    kept = (cuts[:, 1] == np.inf) | (2 * count_by_line(used) <= used.shape[1])
    default_bins = (cuts < defaults[:, None]).sum(axis=1) + ~np.isnan(defaults)
    return Usage(features[kept], default_bins[kept], words[kept])


def bundle(usage: Usage, n_bins: Array, conflicts: Sequence[Array]) -> tuple[Array, Array]:
    """Each feature's group and default bin.

    `conflicts` has the features that earlier attempts had to take out of their bundles. Those of
    the first may still join one another; any later ones stay alone.
    """
    leaders, default_bins = np.arange(len(n_bins)), np.zeros(len(n_bins), np.int64)
    default_bins[usage.features] = usage.default_bins
    leaders[usage.features] = _leaders(usage, n_bins, np.ones(len(usage.features), bool))
    if conflicts:
        again = np.isin(usage.features, conflicts[0])
        leaders[usage.features[again]] = _leaders(usage, n_bins, again)
    for alone in conflicts[1:]:
        leaders[alone] = alone
    return np.unique(leaders, return_inverse=True)[1], default_bins


def _leaders(usage: Usage, n_bins: Array, chosen: Array) -> list[int]:
    """For each chosen feature, the first of its bundle: the latest one in which it fits."""
    firsts: list[int] = []
    rooms: list[int] = []
    taken: list[int] = []  # each bundle's rows, as the bits of an integer
    leaders = []
    for feature, rows in zip(usage.features[chosen].tolist(), usage.rows[chosen], strict=True):
        size, used = n_bins.item(feature), int.from_bytes(rows.tobytes(), "little")
        latest = range(len(firsts) - 1, max(len(firsts) - _BUNDLES_TRIED, 0) - 1, -1)
        at = next((at for at in latest if size <= rooms[at] and not used & taken[at]), len(firsts))
        if at == len(firsts):
            firsts.append(feature)
            rooms.append(BINS - 1)
            taken.append(0)
        rooms[at], taken[at] = rooms[at] - size, taken[at] | used
        leaders.append(firsts[at])
    return leaders
