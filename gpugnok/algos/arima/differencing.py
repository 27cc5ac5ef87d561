"""How often to difference each series: by the strength of its season, then by the KPSS test.

Series of one length form a matrix, a column each, with NaN for what is missing. Sums are running
sums, whose order is the same for one column as for many.
"""

import numpy as np
from scipy.special import fdtri

from gpugnok.algos.arima.batch import Batch
from gpugnok.arrays import Array

#: The most differences of both kinds together that the tests lead to.
_MOST_DIFFERENCES = 2
# The 5% point of the statistic for a stationary level (Kwiatkowski, Phillips, Schmidt and Shin).
_KPSS_LIMIT = 0.463
# Hyndman and Athanasopoulos difference a series whose season is stronger than this.
_STRONG_SEASON = 0.64
# A season's shape may drift: it is averaged over this many cycles on either side.
_CYCLES = 5
# With two cycles or fewer, a season must show in so many pairs of values, at this significance.
_LEAST_PAIRS, _SIGNIFICANCE = 3, 0.01
# Series are scaled to about 1, so variation below this is rounding.
_ROUNDING = 1e-13
_BATCH_CELLS = 1 << 16


def choose(
    batch: Batch, owners: Array, slopes: Array, season: int, plain: int | None, seasonal: int | None
) -> tuple[Array, Array]:
    """The plain and the seasonal differences of these series, less their regressors' part.

    Those that are given stay. `slopes` has a row for every series of the batch.
    """
    chosen = np.zeros((2, len(owners)), np.int64)
    spans = batch.spans[owners]
    by_span = np.argsort(spans, kind="stable")
    for alike in np.split(by_span, np.flatnonzero(np.diff(spans[by_span])) + 1):
        span = spans[alike[0]]
        for top in range(0, len(alike), step := max(_BATCH_CELLS // span, 1)):
            part = alike[top : top + step]
            rows = np.arange(span)[:, None] + batch.starts[owners[part]]
            values = batch.adjusted(rows, owners[part], slopes[owners[part]])
            with np.errstate(invalid="ignore", divide="ignore"):
                chosen[:, part] = _choose(values, season, plain, seasonal)
    return chosen[0], chosen[1]


def _choose(values: Array, season: int, plain: int | None, seasonal: int | None) -> Array:
    chosen = np.zeros((2, values.shape[1]), np.int64)
    chosen[0], chosen[1] = plain or 0, seasonal or 0
    if seasonal is None and len(values) > season:
        enough = _sum(~np.isnan(values)) > 2 * season
        if enough.any():
            chosen[1] = enough & (seasonal_strength(values, season) > _STRONG_SEASON)
        if not enough.all():
            chosen[1] |= ~enough & _repeats(values, season)
    if plain is None:
        for done in range(chosen[1].max()):
            values = np.where(chosen[1] > done, _differenced(values, season), values)
        for done in range(_MOST_DIFFERENCES):
            allowed = (chosen[0] == done) & (chosen.sum(axis=0) < _MOST_DIFFERENCES)
            chosen[0] += allowed & (kpss(values) > _KPSS_LIMIT)
            values = _differenced(values, 1)
    return chosen


def kpss(values: Array) -> Array:
    """The statistic against a stationary level, with ⌊3 √n / 13⌋ lags. Zero for a constant."""
    present = ~np.isnan(values)
    count = _sum(present)
    # Gaps close up, so that the lags still join neighbours.
    residuals = np.nan_to_num(values - _mean(values))
    residuals = np.take_along_axis(residuals, np.argsort(~present, axis=0, kind="stable"), axis=0)
    lags, squares = np.floor(3 * np.sqrt(count) / 13), _sum(residuals**2)
    long_run = squares
    for lag in range(1, int(lags.max()) + 1):
        weight = 2 * np.maximum(1 - lag / (lags + 1), 0)
        long_run = long_run + weight * _sum(residuals[lag:] * residuals[:-lag])
    statistic = _sum(np.cumsum(residuals, axis=0) ** 2) / (count * long_run)
    return np.where(squares > count * _ROUNDING**2, statistic, 0)


def seasonal_strength(values: Array, season: int) -> Array:
    """The share of the variance about the trend that a slowly changing season explains."""
    steps = np.arange(len(values))
    # With the overall slope gone, the first and last full windows can serve the ends too.
    values = values - np.nan_to_num(_mean(_differenced(values, season)) / season) * steps[:, None]
    values -= _mean(values)
    parts = np.stack([np.nan_to_num(values), ~np.isnan(values)], axis=1)
    running = np.concatenate([np.zeros_like(parts[:1]), np.cumsum(parts, axis=0)])
    windows = running[season:] - running[:-season]
    before, after = (np.clip(steps - k // 2, 0, len(windows) - 1) for k in (season, season - 1))
    centred = windows[before] + windows[after]
    detrended = values - centred[:, 0] / centred[:, 1]

    parts[:, 0] = np.nan_to_num(detrended)
    nearby = parts.copy()
    for cycles in range(1, _CYCLES + 1):
        weight, lag = (1 - (cycles / (_CYCLES + 1)) ** 3) ** 3, cycles * season
        nearby[lag:] += weight * parts[:-lag]
        nearby[:-lag] += weight * parts[lag:]
    left, whole = _mean((detrended - nearby[:, 0] / nearby[:, 1]) ** 2), _mean(detrended**2)
    return np.where(whole > _ROUNDING**2, 1 - left / whole, 0)


def _repeats(values: Array, season: int) -> Array:
    """Whether values a season apart are far more alike than any two, about the trend.

    With two cycles or fewer, a fitted season would explain much of any noise. So this is an F test,
    which also asks for the strength that longer series must have.
    """
    changes = _differenced(values, season)
    pairs, count, rise = _sum(~np.isnan(changes)), _sum(~np.isnan(values)), _mean(changes)
    detrended = values - rise / season * np.arange(len(values))[:, None]
    within = _mean((changes - rise) ** 2) * pairs / (2 * (pairs - 1))
    whole = _mean((detrended - _mean(detrended)) ** 2) * count / (count - 2)
    limit = np.fmin(fdtri(pairs - 1, count - 2, _SIGNIFICANCE), 1 - _STRONG_SEASON)
    return (pairs >= _LEAST_PAIRS) & (whole > _ROUNDING**2) & (within < limit * whole)


def _differenced(values: Array, lag: int) -> Array:
    result = np.full_like(values, np.nan)
    result[lag:] = values[lag:] - values[:-lag]
    return result


def _sum(values: Array) -> Array:
    return np.cumsum(values, axis=0)[-1]


def _mean(values: Array) -> Array:
    present = ~np.isnan(values)
    return _sum(np.where(present, values, 0)) / _sum(present)
