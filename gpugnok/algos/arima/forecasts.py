"""Fitted ARIMA models, and their forecasts. These need only the last state, not the series."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpugnok.algos.arima import fitting as arima
from gpugnok.algos.arima.batched_bfgs import total
from gpugnok.arrays import Array
from gpugnok.ops.arima import kalman as ops

# Forecasts take as many series at a time as fill this many cells.
_BATCH_CELLS = 1 << 20
# Below this, the part of a forecast that rests on unknown starting values is rounding.
_UNKNOWN = 1e-6
# The factors by which a model that breaks the filter is drawn back from the edge, one by one.
_SHRINKAGES = (0.9999, 0.999, 0.99, 0.9)


@dataclass(frozen=True)
class FittedSeries:
    """One model for each series, in the series' own units. One that failed is NaN, of order 0."""

    season: int
    #: A row for each series: p, q, P, Q, d, D, and whether there is a mean or a drift.
    orders: Array
    #: A row for each series, padded with zeros. The AR polynomials subtract their terms.
    ar: Array
    ma: Array
    seasonal_ar: Array
    seasonal_ma: Array
    #: The trend at the first step ahead, and its growth a step.
    level: Array
    drift: Array
    #: The shocks' standard deviation.
    sigma: Array
    loglik: Array
    #: The values behind the likelihood.
    count: Array
    converged: Array
    #: As in `FilterResult`, for the series less its trend. Covariances are over `sigma` squared.
    states: Array

    def __len__(self) -> int:
        return len(self.orders)

    @property
    def terms(self) -> tuple[Array, ...]:
        return self.ar, self.ma, self.seasonal_ar, self.seasonal_ma

    def check(self) -> None:
        """Raise ValueError unless the arrays fit one another."""
        orders, count = self.orders, len(self)
        vectors = self.level, self.drift, self.sigma, self.loglik, self.count, self.converged
        if orders.shape != (count, ops.FIRST_ROW) or orders.dtype.kind != "i" or orders.min() < 0:
            raise ValueError("the orders are not seven counts for each series")
        if not isinstance(self.season, int) or self.season < 1:
            raise ValueError(f"the season is {self.season!r}")
        shapes = [(count, degree) for degree in orders.max(axis=0)[: ops.DIFFERENCES]]
        if [terms.shape for terms in self.terms] != shapes:
            raise ValueError("the coefficients do not fit the orders")
        if any(vector.shape != (count,) for vector in vectors):
            raise ValueError("the statistics do not fit the count of series")
        if self.states.shape != (ops.state_cells(ops.state_sizes(orders, self.season)).sum(),):
            raise ValueError("the states do not fit the orders")


def finish(problem: arima.ArimaProblem, fitted: arima.Candidates) -> FittedSeries:
    """Filter each series to its end. `fitted` is in the series' order, and may leave some out."""
    series, season, owners = problem.series, problem.season, fitted.owners
    jobs = arima.jobs_for(series, season, fitted, to_end=True)
    op, found = _final_states(problem, jobs, fitted)
    scales, valid = series.scales[owners], np.isfinite(found.nll)

    def spread(values: Array, otherwise: float = np.nan) -> Array:
        whole = np.full((len(series), *values.shape[1:]), otherwise, values.dtype)
        whole[owners[valid]] = values[valid]
        return whole

    orders = spread(fitted.orders, 0)
    cells = ops.state_cells(ops.state_sizes(orders, season))
    states = found.states
    if np.count_nonzero(valid) < len(series):
        states = np.zeros(cells.sum())
        kept = found.states[np.repeat(valid, np.diff(op.offsets))]
        states[np.repeat(spread(valid, False), cells)] = kept
    sizes = jobs.sizes[valid]
    firsts = (np.cumsum(cells) - cells)[owners[valid]] - (np.cumsum(sizes) - sizes)
    states[np.repeat(firsts, sizes) + np.arange(sizes.sum())] *= np.repeat(scales[valid], sizes)

    differenced, (heights, slopes) = ops.rows_lost(fitted.orders, season) > 0, jobs.baselines.T
    drift = np.where(differenced, slopes + found.trend, 0)
    level = heights + np.where(differenced, drift * jobs.table[:, ops.LENGTH], found.trend)
    exact = found.variance <= ops.LEAST_VARIANCE
    loglik = -arima.losses_of(found.nll, found.counted, scales)
    polynomials = zip(arima.factors(fitted.orders, fitted.angles), orders.max(axis=0), strict=False)
    ar, ma, seasonal_ar, seasonal_ma = (spread(terms[:most].T) for terms, most in polynomials)
    return FittedSeries(
        *(season, orders, 0 - ar, ma, 0 - seasonal_ar, seasonal_ma),
        level=spread(level * scales),
        drift=spread(drift * scales),
        sigma=spread(np.where(exact, 0, np.sqrt(found.variance) * scales)),
        loglik=spread(np.where(exact, np.inf, loglik)),
        count=spread(found.counted.astype(np.int64), 0),
        converged=spread(fitted.converged, False),
        states=states,
    )


def _final_states(
    problem: arima.ArimaProblem, jobs: ops.Jobs, fitted: arima.Candidates
) -> tuple[ops.FinalStates, ops.FilterResult]:
    """A series without noise can lead a model so near to several unit roots that rounding breaks
    the filter. Such a model is moved inward, in `fitted`, and so has not converged."""
    shrinkages = iter(_SHRINKAGES)
    while True:
        op = ops.FinalStates(jobs, arima.reflections(fitted.angles))
        found = problem.rows.reduce(op).fetch() if len(jobs) else op.decode(np.empty(0, np.uint64))
        broken, factor = ~np.isfinite(found.nll), next(shrinkages, None)
        if factor is None or not broken.any():
            return op, found
        fitted.angles[:, broken] = np.arcsin(factor * np.sin(fitted.angles[:, broken]))
        fitted.converged[broken] = False


def forecast(models: FittedSeries, steps: int, with_errors: bool) -> tuple[Array, Array]:
    """Each series' next values, and, if asked for, their standard errors: (series, steps).

    A step is NaN if the series never showed it, as with a season whose every value is missing.
    """
    means, errors = np.full((2, len(models), steps), np.nan)
    for chosen, size, states in _batches(models, steps):
        ar, ma = _polynomials(models, chosen, size)
        path, unknown = (_divide(states[at : at + size], ar, steps).T for at in (0, size))
        path += models.level[chosen, None] + models.drift[chosen, None] * np.arange(steps)
        hidden = np.abs(unknown) > _UNKNOWN
        means[chosen] = np.where(hidden, np.nan, path)
        if with_errors:
            deviations = np.sqrt(_variances(states[2 * size :], ar, ma, steps)).T
            errors[chosen] = np.where(hidden, np.nan, deviations * models.sigma[chosen, None])
    return means, errors


def _batches(models: FittedSeries, steps: int) -> Iterator[tuple[Array, int, Array]]:
    """Series whose states are of one size, with that size and a column of cells for each."""
    sizes = ops.state_sizes(models.orders, models.season)
    cells = ops.state_cells(sizes)
    firsts = np.cumsum(cells) - cells
    for size in np.unique(sizes).tolist():
        alike = np.flatnonzero((sizes == size) & ~np.isnan(models.sigma))
        batch = max(_BATCH_CELLS // (size * (size + steps)), 1)
        for top in range(0, len(alike), batch):
            chosen = alike[top : top + batch]
            yield chosen, size, models.states[np.arange(cells[chosen[0]])[:, None] + firsts[chosen]]


def _polynomials(models: FittedSeries, chosen: Array, size: int) -> tuple[Array, Array]:
    """The whole AR side, differencing included, and the MA side: each (size + 1, series)."""
    sides = np.zeros((2, size + 1, len(chosen)))
    sides[:, 0] = 1

    def multiply(side: Array, terms: Array, lag: int) -> None:
        before = side.copy()
        for power, term in enumerate(terms[: size // lag], 1):
            side[power * lag :] += term * before[: -power * lag]

    for kind, terms in enumerate(models.terms):
        lag, sign = models.season if kind >= ops.SEASONAL_AR else 1, 1 if kind % 2 else -1
        multiply(sides[kind % 2], sign * terms[chosen].T, lag)
    for column, lag in ((ops.DIFFERENCES, 1), (ops.SEASONAL_DIFFERENCES, models.season)):
        times = models.orders[chosen, column]
        for done in range(times.max()):
            multiply(sides[0], -1.0 * (times > done)[None], lag)
    return sides[0], sides[1]


def _divide(numerator: Array, ar: Array, steps: int) -> Array:
    """The first terms of a power series over the AR side. Powers run along the first axis."""
    quotient = np.zeros((steps + len(ar), *numerator.shape[1:]))
    quotient[: len(numerator)] = numerator
    for step in range(steps):
        quotient[step + 1 : step + len(ar)] -= ar[1:] * quotient[step]
    return quotient[:steps]


def _variances(triangle: Array, ar: Array, ma: Array, steps: int) -> Array:
    """What the state's uncertainty brings to each step, plus what the shocks after it do."""
    size = len(ar) - 1
    covariance = np.empty((size, size, ar.shape[1]))
    rows, columns = np.triu_indices(size)
    covariance[rows, columns] = covariance[columns, rows] = triangle
    impulse = np.concatenate([np.zeros_like(ar), _divide(ar[:1], ar, steps)])
    weights = np.stack([impulse[size + 1 - lag :][:steps] for lag in range(size)])
    variances = total(_divide(covariance, ar[:, None], steps).swapaxes(0, 1) * weights)
    variances[1:] += np.cumsum(_divide(ma, ar, steps - 1) ** 2, axis=0)
    return variances
