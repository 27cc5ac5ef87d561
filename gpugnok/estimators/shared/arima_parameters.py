"""Checks of `ARIMA`'s orders, which depend on one another."""

from numbers import Integral
from typing import Any

import numpy as np

from gpugnok.algos.arima.plan import Request
from gpugnok.errors import InputError
from gpugnok.estimators.shared import parameters
from gpugnok.ops.arima import kalman as ops

_MOST_DIFFERENCES = 2
# Each series keeps its state's covariance, and a filter with gaps updates all of it at each step.
_MOST_STATE = 2048


def chooses_season(seasonal_order: Any, season_length: Any) -> bool:
    """A season in `seasonal_order` settles `season_length="auto"`."""
    is_listed = isinstance(seasonal_order, tuple | list | np.ndarray)
    return _is_auto(season_length) and not (is_listed and len(seasonal_order) == 4)


def as_request(order: Any, seasonal_order: Any, season_length: Any, fit_intercept: Any) -> Request:
    plain = None if _is_auto(order) else _counts("order", order, "'auto' or (p, d, q)", 3)
    season = None
    if isinstance(season_length, str) and not _is_auto(season_length):
        raise InputError(f"season_length must be a count of steps or 'auto', not {season_length!r}")
    if season_length is not None and not _is_auto(season_length):
        season = parameters.count("season_length", season_length)
    seasonal = None
    if seasonal_order is not None:
        expected = "(P, D, Q, s), or (P, D, Q) beside season_length"
        counts = _counts("seasonal_order", seasonal_order, expected, 3, 4)
        seasonal = counts[:3]
        if counts[3:] and season not in (None, counts[3]):
            raise InputError(f"seasonal_order's season is {counts[3]}; season_length is {season}")
        season = counts[3] if counts[3:] else season
        if any(seasonal) and (season or 0) < 2:
            raise InputError(f"seasonal_order needs a season of at least 2 steps: give {expected}")
    if (season or 0) < 2 or (seasonal is not None and not any(seasonal)):
        seasonal, season = (0, 0, 0), 1
    assert season is not None

    if not _is_auto(fit_intercept) and not isinstance(fit_intercept, bool | np.bool_):
        raise InputError(f"fit_intercept must be 'auto', true or false, not {fit_intercept!r}")
    intercept = None if _is_auto(fit_intercept) else bool(fit_intercept)
    if intercept and sum(part[1] for part in (plain, seasonal) if part) > 1:
        raise InputError(
            "fit_intercept needs d + D of at most 1: a second difference removes a mean and a drift"
        )
    request = Request(plain, seasonal, season, intercept)
    largest = max([season, *(plain or ()), *(seasonal or ())])
    if largest > _MOST_STATE or ops.state_sizes(request.simplest, season)[0] > _MOST_STATE:
        raise InputError(
            f"the model reaches back more than {_MOST_STATE:,} steps; lower the orders, "
            "or sum the series over longer steps to shorten the season"
        )
    return request


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _counts(name: str, value: Any, expected: str, *lengths: int) -> tuple[int, ...]:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if (
        not isinstance(items, tuple | list)
        or len(items) not in lengths
        or any(isinstance(n, bool) or not isinstance(n, Integral) or int(n) < 0 for n in items)
    ):
        raise InputError(f"{name} must be {expected}, in whole numbers from 0; not {value!r}")
    if items[1] > _MOST_DIFFERENCES:
        raise InputError(f"{name} may difference at most {_MOST_DIFFERENCES} times, not {items[1]}")
    return tuple(map(int, items))
