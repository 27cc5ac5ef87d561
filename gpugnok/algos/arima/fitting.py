"""Seasonal ARIMA by exact maximum likelihood, for many series at once.

The optimiser moves angles whose sines are the reflection coefficients. So every point is
stationary and invertible, an optimum on the edge is as smooth as any other, and the curvature is
near 1 along each axis.
"""

from dataclasses import dataclass

import numpy as np

from gpugnok.algos.arima.batch import Batch
from gpugnok.algos.arima.batched_bfgs import BatchedBfgs, total
from gpugnok.arrays import Array
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History
from gpugnok.ops.arima import kalman as ops

# The largest reflection coefficient. At 1 the AR part would have no stationary variance.
_EDGE = 1 - 1e-6
# In radians: half the span of a central difference, and the longest step.
_DELTA, _MAX_STEP = 2e-5, 0.5
# An angle that puts a root near the unit circle.
_NEAR_UNIT_ROOT = 1.2

#: A Gaussian value's negative log-likelihood, less the part that the filters give.
_GAUSSIAN = (np.log(2 * np.pi) + 1) / 2


@dataclass
class Candidates:
    """Models, each of one series."""

    owners: Array
    #: A row for each, with the first columns of `ops.Jobs.table`.
    orders: Array
    #: Of shape (axes, models), and zero past a model's own axes.
    angles: Array
    #: Negative log-likelihoods, in the series' own units.
    losses: Array
    converged: Array

    @classmethod
    def untried(cls, owners: Array, orders: Array) -> "Candidates":
        count, axes = len(owners), int(count_terms(orders).max(initial=1))
        angles = np.zeros((axes, count))
        return cls(owners, orders, angles, np.full(count, np.inf), np.zeros(count, bool))

    def take(self, chosen: Array) -> "Candidates":
        models = self.owners[chosen], self.orders[chosen], self.angles.take(chosen, axis=1)
        return Candidates(*models, self.losses[chosen], self.converged[chosen])

    def start_from(self, parents: "Candidates") -> None:
        """Take the angles of the terms that each shares with its parent."""
        degrees, known = (models.orders[:, : ops.DIFFERENCES] for models in (self, parents))
        firsts, sources = (np.cumsum(counts, axis=1) - counts for counts in (degrees, known))
        shared = np.minimum(degrees, known)
        for lag in range(shared.max(initial=0)):
            at, kind = np.nonzero(shared > lag)
            self.angles[firsts[at, kind] + lag, at] = parents.angles[sources[at, kind] + lag, at]


@dataclass(frozen=True)
class ArimaProblem:
    rows: Partitions
    batch: Batch
    season: int
    max_iter: int
    tol: float
    #: A model for every series to start from. One without terms is ignored.
    earlier: Candidates
    #: For each series and regressor: whether it is in the model, and its least-squares slope, in
    #: scaled units.
    used: Array
    slopes: Array


def count_terms(orders: Array) -> Array:
    return orders[:, : ops.DIFFERENCES].sum(axis=1)


def reflections(angles: Array) -> Array:
    return np.sin(np.ascontiguousarray(angles)) * _EDGE


def polynomials(orders: Array, points: Array) -> list[Array]:
    """The four factors, by Levinson's recursion: each (terms, models), without its first 1."""
    first, models, factors = np.zeros(len(orders), int), np.arange(len(orders)), []
    for degrees in orders[:, : ops.DIFFERENCES].T:
        terms = np.zeros((degrees.max(initial=0), len(orders)))
        for k in range(len(terms)):
            terms[k] = np.where(k < degrees, points[(first + k) % len(points), models], 0)
            terms[:k] += terms[k] * terms[:k][::-1]
        factors.append(terms)
        first = first + degrees
    return factors


def reflections_of(terms: Array) -> Array:
    """Levinson's recursion backwards. Below a coefficient of 1 or more, the rest mean nothing."""
    terms = terms.copy()
    for k in reversed(range(len(terms))):
        reflection = np.where(np.abs(terms[k]) < 1, terms[k], 0)
        terms[:k] = (terms[:k] - reflection * terms[:k][::-1]) / (1 - reflection**2)
    return terms


def least_of_each(owners: Array, scores: Array) -> Array:
    """The place of each owner's lowest score, by owner. Of equal ones the first is taken."""
    ranked = np.lexsort((scores, owners))
    return ranked[np.diff(owners[ranked], prepend=-1) > 0]


def jobs_for(problem: ArimaProblem, models: Candidates) -> ops.Jobs:
    """Missing values at a series' end add nothing to its likelihood, so they are left out."""
    batch, season, owners, orders = problem.batch, problem.season, models.owners, models.orders
    starts, spans, lost = batch.starts[owners], batch.spans[owners], ops.rows_lost(orders, season)
    table, gaps = np.zeros((len(owners), ops.COLUMNS), np.int64), spans - batch.present[owners]
    table[:, : ops.FIRST_ROW], table[:, ops.FIRST_ROW], table[:, ops.LENGTH] = orders, starts, spans
    # Pulses are quicker than the full filter while they number less than half the state. The two
    # likelihoods differ by a constant if a gap is among the values that differencing loses, so all
    # the models that a search compares must then take the same filter.
    state = np.where(lost > 1, np.maximum(lost, season), ops.state_sizes(orders, season))
    table[:, ops.FULL_FILTER] = full = gaps > state // 2
    table[:, ops.PULSES] = gaps * ~full

    intercept, slopes = orders[:, ops.INTERCEPT] > 0, problem.slopes[owners]
    baselines = np.zeros((len(owners), 1 + batch.n_regressors, 3))
    factors = baselines[:, :, ops.FACTOR]
    factors[:] = batch.factors[owners]
    factors[:, 1:] *= problem.used[owners]
    baselines[:, :, ops.HEIGHT] = batch.table[starts] * factors * (intercept | (lost > 0))[:, None]
    baselines[:, 1:, ops.SLOPE] = slopes
    run = spans - 1 - (spans - 1) % np.maximum(lost, 1)
    run = np.where(np.isnan(batch.table[starts + run, 0]), spans - 1, run)
    rise = batch.adjusted(starts + run, owners, slopes) - batch.adjusted(starts, owners, slopes)
    baselines[:, 0, ops.SLOPE] = rise / np.maximum(run, 1) * (intercept & (lost > 0))
    return ops.Jobs(table, baselines, season)


def losses_of(nlls: Array, counts: Array, factors: Array) -> Array:
    return counts * (nlls + _GAUSSIAN - (np.frexp(factors)[1] - 1) * np.log(2))


def aicc(losses: Array, orders: Array, used: Array, counts: Array) -> Array:
    """Akaike's criterion, corrected for short series; infinite where too few values are spare."""
    unknowns = count_terms(orders) + orders[:, ops.INTERCEPT] + used.sum(axis=1) + 1
    spare = counts - unknowns - 1
    return np.where(spare > 0, 2 * losses + 2 * unknowns * counts / np.maximum(spare, 1), np.inf)


def counts_of(problem: ArimaProblem, owners: Array, orders: Array) -> Array:
    """The values that are left to estimate from, after differencing."""
    return problem.batch.present[owners] - ops.rows_lost(orders, problem.season)


class Estimation:
    """Moves candidates from their angles to the nearest maxima of their likelihoods."""

    def __init__(self, problem: ArimaProblem, models: Candidates) -> None:
        self._rows, self._models = problem.rows, models
        self._jobs = jobs_for(problem, models)
        self._counts = counts_of(problem, models.owners, models.orders)
        self._factors = problem.batch.factors[models.owners, 0]
        self._axes = count_terms(models.orders)
        self._bfgs = BatchedBfgs(self._nlls, models.angles, problem.tol, _MAX_STEP)

    def advance(self) -> bool:
        """One pass. Brings the candidates up to date, and says whether all have converged."""
        bfgs, models = self._bfgs, self._models
        bfgs.advance()
        models.angles = bfgs.points
        models.losses = losses_of(bfgs.values, self._counts, self._factors)
        models.converged[:] = True
        models.converged[bfgs.live] = False
        return len(bfgs.live) == 0

    def run(self, max_iter: int) -> None:
        for _ in range(max_iter):
            if self.advance():
                break

    def _nlls(self, live: Array, angles: Array) -> tuple[Array, Array]:
        """The mean of the probes stands for the value between them, which saves a probe."""
        axes = self._axes[live]
        deltas = _DELTA * (np.arange(len(angles))[:, None] < axes)
        points = reflections(np.stack([angles - deltas, angles + deltas, angles]))
        jobs = self._jobs if len(live) == len(self._jobs) else self._jobs.take(live)
        below, above = self._rows.reduce(ops.Likelihoods(jobs, points)).fetch().nll
        with np.errstate(invalid="ignore"):
            return total(below + above) / (2 * np.maximum(axes, 1)), (above - below) / (2 * _DELTA)


def estimate(problem: ArimaProblem, owners: Array, orders: Array, history: History) -> Candidates:
    """Fit one order, the same for all series: from an earlier model, or else from each start."""
    starts, fresh = _starts(orders[0]), count_terms(problem.earlier.orders[owners]) == 0
    places, tries = np.nonzero(fresh[:, None] | (np.arange(len(starts)) == 0))
    models = Candidates.untried(owners[places], orders[places])
    models.angles[:] = starts[tries].T
    models.start_from(problem.earlier.take(models.owners))
    estimation, firsts = Estimation(problem, models), np.flatnonzero(tries == 0)
    for step in problem.rows.iterations(problem.max_iter, history):
        converged = estimation.advance()
        losses = np.minimum.reduceat(models.losses, firsts)
        step.done(loss=losses[np.isfinite(losses)].sum(), converged=converged)
    return models.take(least_of_each(places, models.losses))


def _starts(order: Array) -> Array:
    """White noise first, and then points from which other peaks of the likelihood are reached.

    Equal AR and MA factors cancel, so a mixed model's likelihood has a ridge, often with a peak
    near each end. A longer MA part alone often has a second peak near a unit root.
    """
    degrees = order[: ops.DIFFERENCES]
    firsts, starts = np.cumsum(degrees) - degrees, [np.zeros(max(degrees.sum(), 1))]
    for ar, ma in ((ops.AR, ops.MA), (ops.SEASONAL_AR, ops.SEASONAL_MA)):
        if degrees[ma] > 1 or (degrees[ma] and degrees[ar]):
            for angle in (-_NEAR_UNIT_ROOT, _NEAR_UNIT_ROOT):
                starts.append(np.zeros_like(starts[0]))
                starts[-1][firsts[[ar, ma]]] = angle  # without AR terms, both are the MA's first
    return np.array(starts)
