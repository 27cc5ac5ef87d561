"""Fitted ARIMA models, and their forecasts. These need only the last state, not the series."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import chdtrc

from gpugnok.algos.arima import fitting as arima
from gpugnok.algos.arima import inference
from gpugnok.algos.arima.batched_bfgs import total
from gpugnok.arrays import Array
from gpugnok.ops.arima import kalman as ops

# Forecasts take as many series at a time as fill this many cells.
_BATCH_CELLS = 1 << 20
# Nor more than this share of the series, above a small number, so as to allocate less than a fit.
_BATCH_SHARE, _SMALL_BATCH = 1 / 4, 64
# Below this, the part of a forecast that rests on unknown starting values is rounding.
_UNKNOWN = 1e-6
# The factors by which a model that breaks the filter is drawn back from the edge, one by one.
_SHRINKAGES = (0.9999, 0.999, 0.99, 0.9)
# The Ljung–Box test takes two seasons of lags, or ten without a season, but at most a fifth of the
# values (Hyndman and Athanasopoulos). It keeps some degrees of freedom beyond the ARMA terms.
_PLAIN_LAGS, _VALUES_A_LAG, _LEAST_FREEDOM = 10, 5, 3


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
    #: As in `FilterResult`, for the series less its trend and its regressors' part. Covariances
    #: are over `sigma` squared.
    states: Array
    #: For each series and regressor: its coefficient, and whether it is in the model.
    coef: Array
    used: Array
    #: A row for each series: of the intercept, the regressors, and then the ARMA terms that it has.
    std_errors: Array
    ljung_box_p: Array

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        """Release 0.1.0 stored no regressors and no diagnostics."""
        orders = stored["orders"]
        count, terms = len(orders), int(arima.count_terms(orders).max(initial=1))
        absent: dict[str, Any] = {
            "coef": np.zeros((count, 0)),
            "used": np.zeros((count, 0), bool),
            "std_errors": np.full((count, 1 + terms), np.nan),
            "ljung_box_p": np.full(count, np.nan),
        }
        return cls(**absent | stored)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(self.restored(state)))

    def __len__(self) -> int:
        return len(self.orders)

    @property
    def terms(self) -> tuple[Array, ...]:
        return self.ar, self.ma, self.seasonal_ar, self.seasonal_ma

    def reflections(self, chosen: Array) -> Iterator[tuple[int, Array, Array, Array]]:
        """For each kind of term: that kind, and its reflection coefficients' axes, their models'
        places in `chosen`, and their values."""
        orders = self.orders[chosen]
        for kind, terms in enumerate(self.terms):
            sign = 1 if kind in (ops.MA, ops.SEASONAL_MA) else -1
            points = arima.reflections_of(terms[chosen].T * sign)
            lags, at = np.nonzero(np.arange(len(points))[:, None] < orders[:, kind])
            yield kind, orders[at, :kind].sum(axis=1) + lags, at, points[lags, at]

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
        if any(vector.shape != (count,) for vector in (*vectors, self.ljung_box_p)):
            raise ValueError("the statistics do not fit the count of series")
        if self.coef.ndim != 2 or len(self.coef) != count or self.used.shape != self.coef.shape:
            raise ValueError("the regressors' coefficients do not fit the count of series")
        terms = 1 + self.coef.shape[1] + arima.count_terms(orders).max(initial=1)
        if self.std_errors.shape != (count, terms):
            raise ValueError("the standard errors do not fit the coefficients")
        if self.states.shape != (ops.state_cells(ops.state_sizes(orders, self.season)).sum(),):
            raise ValueError("the states do not fit the orders")


def finish(problem: arima.ArimaProblem, fitted: arima.Candidates) -> FittedSeries:
    """Filter each series to its end. `fitted` is in the series' order, and may leave some out."""
    batch, season, owners = problem.batch, problem.season, fitted.owners
    solution, op, found = _final_states(problem, fitted)
    jobs, factors, valid = op.jobs, batch.factors[owners], np.isfinite(found.nll)

    def spread(values: Array, otherwise: float = np.nan) -> Array:
        whole = np.full((len(batch), *values.shape[1:]), otherwise, values.dtype)
        whole[owners[valid]] = values[valid]
        return whole

    orders, states = spread(fitted.orders, 0), found.states
    if np.count_nonzero(valid) < len(batch):
        cells = ops.state_cells(ops.state_sizes(orders, season))
        kept = states if valid.all() else states[np.repeat(valid, np.diff(op.offsets[0]))]
        states = np.zeros(cells.sum())
        states[np.repeat(spread(valid, False), cells)] = kept

    heights, slopes = jobs.baselines[:, :, ops.HEIGHT].T, jobs.baselines[:, :, ops.SLOPE].T
    level = heights[0] + slopes[0] * jobs.table[:, ops.LENGTH]
    for height, slope in zip(heights[1:], slopes[1:], strict=True):
        level -= slope * height
    units = np.column_stack([np.ones(len(owners)), factors[:, 1:]]) / factors[:, :1]
    exact, terms = found.variance <= ops.LEAST_VARIANCE, arima.count_terms(fitted.orders)
    loglik = -arima.losses_of(found.nll, found.counted, factors[:, 0])
    freedom = np.where(exact, 0, jobs.table[:, ops.LAGS] - terms)
    most_terms = arima.count_terms(orders).max(initial=1)
    errors = [solution.regression_errors.T * units, solution.arma_errors[:most_terms].T]
    polynomials = arima.polynomials(fitted.orders, op.points)
    ar, ma, seasonal_ar, seasonal_ma = (
        spread(part[:most].T) for part, most in zip(polynomials, orders.max(axis=0), strict=False)
    )
    return FittedSeries(
        *(season, orders, 0 - ar, ma, 0 - seasonal_ar, seasonal_ma),
        level=spread(level * units[:, 0]),
        drift=spread(slopes[0] * units[:, 0]),
        sigma=spread(np.where(exact, 0, np.sqrt(found.variance) * units[:, 0])),
        loglik=spread(np.where(exact, np.inf, loglik)),
        count=spread(found.counted.astype(np.int64), 0),
        converged=spread(fitted.converged, False),
        states=states,
        coef=spread(slopes[1:].T * units[:, 1:]),
        used=spread(problem.used[owners], False),
        std_errors=spread(np.where(exact[:, None], np.nan, np.hstack(errors))),
        ljung_box_p=spread(chdtrc(np.where(freedom > 0, freedom, np.nan), found.ljung_box)),
    )


def _final_states(
    problem: arima.ArimaProblem, fitted: arima.Candidates
) -> tuple[inference.Solution, ops.FinalStates, ops.FilterResult]:
    """A series without noise can lead a model so near to several unit roots that rounding breaks
    the filter. Such a model is moved inward, in `fitted`, and so has not converged."""
    jobs, shrinkages = arima.jobs_for(problem, fitted), iter(_SHRINKAGES)
    if not len(jobs):
        op, none = ops.FinalStates(jobs, fitted.angles), np.empty((jobs.width, 0))
        return inference.Solution(none, none, op.points), op, op.decode(np.empty(0, np.uint64))
    while True:
        solution = inference.solve(problem, jobs, fitted)
        solved = _solved_jobs(problem, jobs, fitted, solution.solved)
        op = ops.FinalStates(solved, arima.reflections(fitted.angles))
        found = problem.rows.reduce(op).fetch()
        broken, factor = ~np.isfinite(found.nll), next(shrinkages, None)
        if factor is None or not broken.any():
            return solution, op, found
        fitted.angles[:, broken] = np.arcsin(factor * np.sin(fitted.angles[:, broken]))
        fitted.converged[broken] = False


def _solved_jobs(
    problem: arima.ArimaProblem, jobs: ops.Jobs, fitted: arima.Candidates, solved: Array
) -> ops.Jobs:
    """With the regression's solution in their baselines, and any missing values at their ends."""
    table, baselines, season = jobs.table.copy(), jobs.baselines.copy(), jobs.season
    table[:, ops.LENGTH] = problem.batch.ends[fitted.owners] - table[:, ops.FIRST_ROW]
    table[:, ops.FULL_FILTER], table[:, ops.PULSES] = True, 0
    counts = arima.counts_of(problem, fitted.owners, fitted.orders)
    lags = np.minimum(2 * season if season > 1 else _PLAIN_LAGS, counts // _VALUES_A_LAG)
    lags = np.maximum(lags, arima.count_terms(fitted.orders) + _LEAST_FREEDOM)
    table[:, ops.LAGS] = np.minimum(lags, np.maximum(counts - 1, 0))
    trend = np.where(ops.rows_lost(table, season) > 0, ops.SLOPE, ops.HEIGHT)
    baselines[np.arange(len(table)), 0, trend] += solved[0]
    baselines[:, 1:, ops.SLOPE] += solved[1:].T
    return ops.Jobs(table, baselines, season)


def forecast(
    models: FittedSeries, steps: int, future: Array, with_errors: bool
) -> tuple[Array, Array]:
    """Each series' next values, and, if asked for, their standard errors: (series, steps).

    `future` has the regressors, of shape (series, steps, regressors). A step is NaN if the series
    never showed it, as with a season whose every value is missing.
    """
    means = np.full((len(models), steps), np.nan)
    errors = np.full((len(models), steps * with_errors), np.nan)
    for chosen, size, states in _batches(models, steps, with_errors):
        ar, ma = _polynomials(models, chosen, size)
        path, unknown = (_divide(states[at : at + size], ar, steps).T for at in (0, size))
        path += models.level[chosen, None] + models.drift[chosen, None] * np.arange(steps)
        for k, (coef, used) in enumerate(zip(models.coef.T, models.used.T, strict=True)):
            path += coef[chosen, None] * np.where(used[chosen, None], future[chosen, :, k], 0)
        hidden = np.abs(unknown) > _UNKNOWN
        means[chosen] = np.where(hidden, np.nan, path)
        if with_errors:
            deviations = np.sqrt(_variances(states[2 * size :], ar, ma, steps)).T
            errors[chosen] = np.where(hidden, np.nan, deviations * models.sigma[chosen, None])
    return means, errors


def _batches(
    models: FittedSeries, steps: int, with_covariance: bool
) -> Iterator[tuple[Array, int, Array]]:
    """Series whose states are of one size, with that size and a column of cells for each."""
    sizes = ops.state_sizes(models.orders, models.season)
    cells = ops.state_cells(sizes)
    firsts = np.cumsum(cells) - cells
    for size in np.unique(sizes).tolist():
        alike = np.flatnonzero((sizes == size) & ~np.isnan(models.sigma))
        batch = max(_BATCH_CELLS // (size * (size + steps)), 1)
        batch = min(batch, max(int(len(models) * _BATCH_SHARE) + 1, _SMALL_BATCH))
        for top in range(0, len(alike), batch):
            chosen = alike[top : top + batch]
            wanted = np.arange(cells[chosen[0]] if with_covariance else 2 * size)
            yield chosen, size, models.states[wanted[:, None] + firsts[chosen]]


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
