"""Where a column's bins end. Many columns are cut at once, as a table may have thousands."""

import numpy as np

from gpugnok.arrays import Array, ceil_div
from gpugnok.ops.tree.binning import BINS, PART_LEVELS

# A category has at most this many parts. Its levels past those, which are the rarest, share a bin.
_MOST_PARTS = 64


def level_cuts(levels: int) -> Array:
    """The cuts of each part of a category: a bin for each of its levels, and for the rest."""
    parts = 1 if levels < BINS else min(ceil_div(levels, PART_LEVELS), _MOST_PARTS)
    cuts = np.full((parts, BINS), np.inf)
    kept = min(levels, parts * PART_LEVELS) if parts > 1 else levels
    for part, own in enumerate(cuts):
        first, stop = kept * part // parts, kept * (part + 1) // parts
        found = np.arange(max(first, 1), min(stop, levels - 1) + 1) - 0.5
        own[: len(found)] = found
    return cuts


def find_cuts(values: Array, weights: Array | None, max_bins: int) -> tuple[Array, Array]:
    """For each line of sampled values: its cuts, and its median, with NaN as the greatest value.

    Cuts lie midway between neighbouring values: all of them, or those that even out the bins.
    """
    ordered, (count, size) = np.sort(values, axis=1), values.shape
    rises = ordered[:, 1:] > ordered[:, :-1]
    few = np.array([np.count_nonzero(line) for line in rises]) < max_bins
    #: The places in the order after which each line is cut, or -1.
    after = np.full((count, BINS), -1)

    lines, places = np.divmod(np.flatnonzero(rises if few.all() else rises[few]), max(size - 1, 1))
    ranks = np.arange(len(lines)) - np.searchsorted(lines, lines)
    after[np.flatnonzero(few)[lines], ranks] = places

    many = np.flatnonzero(~few)
    if weights is None and len(many):  # most need no more than a cut at each quantile
        places = np.arange(1, max_bins) * size // max_bins - 1
        found = ordered[many[:, None], np.append(places, size - 1)]
        plain = (found[:, 1:] > found[:, :-1]).all(axis=1) & (found[:, 0] > ordered[many, 0])
        plain |= rises[many].all(axis=1)
        after[many[plain], : max_bins - 1], many = places, many[~plain]
    for line in many:
        own = None if weights is None else weights[np.argsort(values[line], kind="stable")]
        places = _even_places(ordered[line], rises[line], own, max_bins)
        after[line, : len(places)] = places

    after = after[:, : int(np.count_nonzero((after >= 0).any(axis=0)))]
    below, above = (np.take_along_axis(ordered, after + side, 1).astype(float) for side in (0, 1))
    with np.errstate(invalid="ignore"):  # binning the rows refuses an infinity
        middle = below / 2 + above / 2
    middle = np.where((below <= middle) & (middle < above), middle, below)
    cuts = np.full((count, BINS), np.inf)
    cuts[:, : after.shape[1]] = np.where(after >= 0, middle, np.inf)
    return cuts, ordered[:, size // 2]


def _even_places(ordered: Array, rises: Array, weights: Array | None, bins: int) -> Array:
    """The places after which to cut. A value that outweighs a bin fills just one."""
    known = int(np.searchsorted(ordered, np.nan))
    ends = np.append(np.flatnonzero(rises) + 1, known)
    starts = np.append(0, ends[:-1])
    masses = ends - starts if weights is None else np.add.reduceat(weights[:known], starts)
    heaviest = np.sort(masses)[: -bins - 1 : -1]
    rest = masses.sum() - np.cumsum(heaviest) + heaviest
    shares = rest / np.arange(bins, 0, -1)
    capped = np.minimum(masses, shares[np.argmax(heaviest <= shares)])
    middles = np.cumsum(capped) - capped / 2
    after = np.searchsorted(middles, np.arange(1, bins) * (capped.sum() / bins)) - 1
    return ends[np.unique(np.clip(after, 0, len(masses) - 2))] - 1
