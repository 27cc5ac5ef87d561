"""The length of the season, for `season_length="auto"`.

The time step says which seasons are usual, such as 7 days or 12 months. Without dates, the peaks of
the autocorrelation do. Each series then votes for the one that explains its values best, if any.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import fdtrc

from gpugnok.arrays import Array
from gpugnok.data.time_axis import TimeAxis
from gpugnok.errors import ParameterWarning, warn

# A longer season makes a state too large to search orders with.
_LONGEST = 400
_USUAL = (4, 7, 12, 24, 52)
_PEAKS = 4
# So many series vote, evenly spread over the batch, each on its last values.
_VOTERS, _LAST_VALUES = 64, 4096
# The share of the voters that must have some season.
_QUORUM = 0.25
# The significance levels for a season that the calendar names, and for one picked from all lags.
_NAMED_LEVEL, _PICKED_LEVEL = 1e-2, 1e-4
# That for warning of a series with a season other than the batch's, which chance must not set off.
_OUTVOTED_LEVEL = 1e-8
# Values are scaled to about 1, so a mean square below this is rounding.
_ROUNDING = 1e-12


def choose_season(values: Array, lengths: Array, axis: Mapping[str, Any] | None) -> int:
    """One season for all these series, which lie end to end; 1 for none."""
    ends, longest = np.cumsum(lengths), np.flatnonzero(2 * lengths >= np.median(lengths))
    chosen = longest[np.unique(np.linspace(0, len(longest) - 1, _VOTERS).astype(int))]
    parts = (values[ends[at] - min(lengths[at], _LAST_VALUES) : ends[at]] for at in chosen)
    voters = [own for own in map(_tamed, parts) if own is not None]
    if not voters:
        return 1
    own = TimeAxis.restored(axis) if axis else None
    if named := own.calendar.cycles(own.step) if own else []:
        return _elected(voters, named, _NAMED_LEVEL)
    return _elected(voters, sorted({*_USUAL, *_peaks(voters)}), _PICKED_LEVEL)


def _tamed(values: Array) -> Array | None:
    """Centred, scaled, and with wild values pulled in. None if there is nothing to learn from."""
    values = np.where(np.isfinite(values), values, np.nan).astype(np.float64)
    present = values[~np.isnan(values)]
    if len(present) < 2 or present.min() == present.max():
        return None
    low, middle, high = np.quantile(present, [0.05, 0.5, 0.95])
    spread = high - low or np.ptp(present)
    return (np.clip(values, low - spread, high + spread) - middle) / spread


def _elected(voters: list[Array], seasons: list[int], level: float) -> int:
    ballots = [_vote(values, [s for s in seasons if s <= _LONGEST], level) for values in voters]
    votes, winner = Counter(own for own in ballots if own > 1), 1
    if votes.total() >= _QUORUM * len(voters):
        winner = min(votes, key=lambda season: (-votes[season], season))
    outvoted = [
        own
        for own, values in zip(ballots, voters, strict=True)
        if winner % own
        and _vote(values, [own], _OUTVOTED_LEVEL) == own
        and (winner == 1 or _vote(values, [winner], level) == 1)
    ]
    if outvoted:
        warn(
            f"season_length='auto' chose {winner if winner > 1 else 'no season'} for all series,"
            f" but {len(outvoted):,} of the {len(voters):,} that it examined have another season,"
            f" such as {outvoted[0]}; fit series of different seasons apart",
            ParameterWarning,
        )
    return winner


def _vote(values: Array, seasons: list[int], level: float) -> int:
    """The best season by BIC, of those that pass an F test.

    Each value is regressed on a trend, on the value before it and on its step of the season. With
    the lagged value the test holds its level for white noise and for a random walk alike.
    """
    steps = np.flatnonzero(~np.isnan(values[1:] + values[:-1])) + 1
    seasons = [
        season for season in seasons if 2 * season <= len(values) and season + 2 < len(steps)
    ]
    if not seasons:
        return 1
    count, scores = len(steps), {1: np.inf}
    columns = np.column_stack([values[steps], values[steps - 1], steps / len(values)])
    plain = _squared_error(columns, np.zeros(count, np.intp))
    for season in seasons:
        phases = np.unique(steps % season, return_inverse=True)[1]
        left, means = _squared_error(columns, phases), int(phases.max())
        if means:
            freedom = count - means - 3
            if fdtrc(means, freedom, max(plain / left - 1, 0) * freedom / means) < level:
                scores[season] = count * np.log(left) + means * np.log(count)
    return min(scores, key=scores.__getitem__)


def _squared_error(columns: Array, groups: Array) -> float:
    """Of the first column's regression on the others, with an intercept for each group."""
    sizes = np.bincount(groups)
    centred = columns - np.column_stack([np.bincount(groups, c) / sizes for c in columns.T])[groups]
    fitted = centred[:, 1:] @ np.linalg.lstsq(centred[:, 1:], centred[:, 0])[0]
    return max(float(np.mean((centred[:, 0] - fitted) ** 2)), _ROUNDING)


def _peaks(voters: list[Array]) -> list[int]:
    """The lags at which the autocorrelation peaks highest: of the values, and of their changes."""
    lags = []
    for differences in (0, 1):
        total = np.zeros(_LONGEST + 2)
        for values in voters:
            own = np.diff(values, differences)
            steps = np.flatnonzero(~np.isnan(own))
            if len(steps) > 2:
                level = np.zeros(len(own))
                level[steps] = own[steps] - np.polyval(np.polyfit(steps, own[steps], 1), steps)
                power = np.abs(np.fft.rfft(level, len(level) + 2 * len(total))) ** 2
                products = np.fft.irfft(power, len(level) + 2 * len(total))[: len(total)]
                total += products / max(products[0], _ROUNDING)
        inner = total[2:-1]
        peaks = np.flatnonzero((inner > total[1:-2]) & (inner >= total[3:]) & (inner > 0))
        lags += (peaks[np.argsort(-inner[peaks], kind="stable")[:_PEAKS]] + 2).tolist()
    # Noise moves a peak by a step or so, and the highest may lie at a multiple of the season.
    near = {lag + shift for lag in lags for shift in (-1, 0, 1)}
    return [lag for lag in near | {lag // k for lag in lags for k in (2, 3)} if lag > 1]
