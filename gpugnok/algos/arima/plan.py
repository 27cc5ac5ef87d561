"""Fit the requested model to each series, or give the reason that it cannot be fitted."""

from dataclasses import dataclass

import numpy as np

from gpugnok.algos.arima import differencing, regressors
from gpugnok.algos.arima import fitting as arima
from gpugnok.algos.arima.batch import Batch
from gpugnok.algos.arima.forecasts import FittedSeries, finish
from gpugnok.algos.arima.order_search import stepwise_search
from gpugnok.arrays import Array
from gpugnok.engine.report import History
from gpugnok.ops.arima import kalman as ops

# The highest orders that a search tries. A long season's second lag would double a large state.
_MOST_PLAIN, _MOST_SEASONAL, _LONG_SEASON = 5, 2, 24
# A search wants this many values, or cycles, for each lag; and no model takes fewer values.
_VALUES_A_LAG = 3
# With fewer spare values AICc drops even a plain mean, and the series would forecast zero.
_LEAST_TO_DROP_MEAN = 10
# The likelihood is level at an MA unit root whatever the data, so a start there would never leave.
_WARM_MA_EDGE = 0.98

_PLAIN = [ops.AR, ops.DIFFERENCES, ops.MA]
_SEASONAL = [ops.SEASONAL_AR, ops.SEASONAL_DIFFERENCES, ops.SEASONAL_MA]


@dataclass(frozen=True)
class Request:
    """None leaves a part to be chosen for each series."""

    plain: tuple[int, ...] | None
    seasonal: tuple[int, ...] | None
    season: int
    intercept: bool | None

    @property
    def searches(self) -> bool:
        return self.plain is None or self.seasonal is None

    @property
    def simplest(self) -> Array:
        """The lowest orders allowed, as one row."""
        orders = np.zeros((1, ops.FIRST_ROW), np.int64)
        orders[:, _PLAIN], orders[:, _SEASONAL] = self.plain or 0, self.seasonal or 0
        undifferenced = not self.searches and not ops.rows_lost(orders, self.season)[0]
        orders[:, ops.INTERCEPT] = undifferenced if self.intercept is None else self.intercept
        return orders


def refusals(batch: Batch, request: Request) -> dict[int, str]:
    """The reason for each series that cannot be fitted, by its number."""
    order = request.simplest
    unknowns = arima.count_terms(order) + order[:, ops.INTERCEPT] + 1
    unknowns = unknowns + batch.varies[:, 1:].sum(axis=1)
    needed = np.maximum(ops.rows_lost(order, request.season) + unknowns, _VALUES_A_LAG)
    reasons = {
        at: f"is too short: it has {batch.present[at]} values, and the model needs {needed[at]}"
        for at in np.flatnonzero(batch.present < needed).tolist()
    }
    return reasons | {
        at: f"has an infinite value at position {batch.infinite[at]}; mark it missing or drop it"
        for at in np.flatnonzero(batch.infinite >= 0).tolist()
    }


def starts_from(last: FittedSeries | None, places: Array) -> arima.Candidates:
    """For each series, the model at its place in `last`; or none, where that place is −1."""
    orders = np.zeros((len(places), ops.FIRST_ROW), np.int64)
    found = np.flatnonzero(places >= 0)
    if last is not None:
        orders[found] = last.orders[places[found]]
    starts = arima.Candidates.untried(np.arange(len(places)), orders)
    for kind, axes, at, points in () if last is None else last.reflections(places[found]):
        edge = _WARM_MA_EDGE if kind in (ops.MA, ops.SEASONAL_MA) else 1
        starts.angles[axes, found[at]] = np.arcsin(np.clip(points, -edge, edge))
    return starts


def fit(
    problem: arima.ArimaProblem, request: Request, owners: Array, history: History
) -> FittedSeries:
    """Models for the series numbered in `owners`. A constant one gets its mean and nothing else."""
    varies = problem.batch.varies[owners, 0]
    models = arima.Candidates.untried(owners, np.zeros((len(owners), ops.FIRST_ROW), np.int64))
    models.orders[:, ops.INTERCEPT] = models.converged[:] = True
    if varies.any():
        low = np.repeat(request.simplest, np.count_nonzero(varies), axis=0)
        if request.searches:
            problem, high = _order_bounds(problem, request, owners[varies], low)
            found = stepwise_search(problem, owners[varies], low, high, history)
        else:
            problem = regressors.screen(problem, owners[varies], low)
            found = arima.estimate(problem, owners[varies], low, history)
        models.angles = np.zeros((len(found.angles), len(owners)))
        models.orders[varies], models.angles[:, varies] = found.orders, found.angles
        models.converged[varies] = found.converged
    finished = finish(problem, models)
    history.converged = bool(models.converged.all())
    return finished


def _order_bounds(
    problem: arima.ArimaProblem, request: Request, owners: Array, low: Array
) -> tuple[arima.ArimaProblem, Array]:
    """Choose the differencing in `low`, from the residuals of a regression in levels. Gives the
    problem with the regressors that this leaves, and the highest orders to try."""
    levels = np.zeros_like(low)
    levels[:, ops.INTERCEPT] = True
    problem, season = regressors.screen(problem, owners, levels), request.season
    present = problem.batch.present[owners] - problem.used[owners].sum(axis=1)
    given = (None if part is None else part[1] for part in (request.plain, request.seasonal))
    plain, seasonal = differencing.choose(problem.batch, owners, problem.slopes, season, *given)
    chosen = low.copy()
    chosen[:, ops.DIFFERENCES], chosen[:, ops.SEASONAL_DIFFERENCES] = plain, seasonal
    enough = present - ops.rows_lost(chosen, season) > arima.count_terms(low) + 1
    low[enough] = chosen[enough]
    has_trend = low[:, ops.DIFFERENCES] + low[:, ops.SEASONAL_DIFFERENCES] < 2
    low[:, ops.INTERCEPT] &= has_trend

    high = low.copy()
    high[:, ops.INTERCEPT] = has_trend & (request.intercept is not False)
    spare = present - arima.count_terms(low)
    short = (ops.rows_lost(low, season) == 0) & (spare > 1) & (spare < _LEAST_TO_DROP_MEAN)
    low[short, ops.INTERCEPT] = high[short, ops.INTERCEPT]
    if request.plain is None:
        most = min(_MOST_PLAIN, season - 1) if season > 1 else _MOST_PLAIN
        high[:, ops.AR] = high[:, ops.MA] = np.minimum(present // _VALUES_A_LAG, most)
    if request.seasonal is None:
        most = _MOST_SEASONAL if season <= _LONG_SEASON else 1
        cycles = present // (_VALUES_A_LAG * season)
        high[:, ops.SEASONAL_AR] = high[:, ops.SEASONAL_MA] = np.minimum(cycles, most)
    return regressors.screen(problem, owners, high), high
