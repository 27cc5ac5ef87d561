"""Where a column's bins end. Many columns are cut at once, as a table may have thousands."""

import numpy as np

from gpugnok.arrays import Array, ceil_div
from gpugnok.ops.tree.binning import BINS, PART_LEVELS

# A category has at most this many parts. Its levels past those, which are the rarest, share a bin.
_MOST_PARTS = 64
_LONG_LINE = 2048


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


def count_by_line(flags: Array) -> Array:
    """NumPy counts a whole array far faster than along an axis, but each call has its cost."""
    if flags.shape[1] < _LONG_LINE:
        return flags.view(np.uint8).sum(axis=1, dtype=np.uint16).astype(np.int64)
    return np.array([np.count_nonzero(line) for line in flags], np.int64)


def find_cuts(values: Array, weights: Array | None, max_bins: int) -> tuple[Array, Array]:
    """For each line of sampled values: its cuts, and its likely default. That is the lower of only
    two values, and otherwise the median, with NaN as the greatest value.

    Cuts lie midway between neighbouring values: all of them, or those that even out the bins.
    """
    ordered, (count, size) = np.sort(values, axis=1), values.shape
    #: The places in the order after which each line is cut: to begin with, wherever it rises.
    after = ordered[:, 1:] > ordered[:, :-1]
    n_cuts = count_by_line(after)
    many = np.flatnonzero(n_cuts >= max_bins)
    if weights is None and len(many):  # most need no more than a cut at each quantile
        places = np.arange(1, max_bins) * size // max_bins - 1
        found = ordered[many[:, None], np.append(places, size - 1)]
        is_plain = (found[:, 1:] > found[:, :-1]).all(axis=1) & (found[:, 0] > ordered[many, 0])
        is_plain |= n_cuts[many] == size - 1
        plain, many = many[is_plain], many[~is_plain]
        after[plain], n_cuts[plain] = False, len(places)
        after[plain[:, None], places] = True
    for line in many:
        own = None if weights is None else weights[np.argsort(values[line], kind="stable")]
        places = _even_places(ordered[line], after[line], own, max_bins)
        after[line], n_cuts[line] = False, len(places)
        after[line, places] = True

    below, above, cuts = ordered[:, :-1], ordered[:, 1:], np.full((count, BINS), np.inf)
    # In a short table nearly every line may be cut at every place, and so need no selecting.
    some: Array | slice = slice(None)
    if size <= max_bins and 2 * np.count_nonzero(n_cuts == size - 1) > count:
        cuts[:, : size - 1], some = _midpoints(below, above), np.flatnonzero(n_cuts < size - 1)
        cuts[some] = np.inf
    own, chosen = cuts[some], after[some]
    own[np.arange(BINS) < n_cuts[some, None]] = _midpoints(below[some][chosen], above[some][chosen])
    cuts[some] = own
    return cuts, np.where(n_cuts < 2, ordered[:, 0], ordered[:, size // 2])


def _midpoints(below: Array, above: Array) -> Array:
    """In float64. Between neighbouring floats of that type, the lower serves."""
    with np.errstate(invalid="ignore"):  # binning the rows refuses an infinity
        if below.dtype == np.float32:
            middle: Array = np.add(below, above, dtype=float)
            middle *= 0.5
            return middle
        middle = below * 0.5 + above * 0.5
    return np.where((below <= middle) & (middle < above), middle, below)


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
