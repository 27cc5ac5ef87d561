"""Choosing each series' orders by AICc, in Hyndman and Khandakar's stepwise search.

Each round fits the untried neighbours of every series' best model, all in one batch. A series
stops when none of them is better. Its winner is then fitted to the full tolerance.
"""

from dataclasses import replace
from itertools import product

import numpy as np

from gpugnok.algos.arima import fitting as arima
from gpugnok.algos.arima.fitting import ArimaProblem, Candidates
from gpugnok.arrays import Array
from gpugnok.engine.report import History
from gpugnok.ops.arima import kalman as ops

_MOST_ROUNDS = 30
# Ranking needs fewer digits than the winner does. Longer fits only creep along a ridge.
_RANKING_TOL, _RANKING_ITERATIONS = 2e-4, 80
# The optimiser keeps a matrix for each model, so it takes this many at a time.
_BATCH_MODELS = 1 << 15
# A model with a root nearer than this to the origin forecasts unsteadily, and is passed over.
_LEAST_ROOT = 1.01
# That margin compounds over a season's steps, up to this many. Over all 168 of a week's hours it
# would bar any seasonal coefficient above 0.19.
_MARGIN_STEPS = 12

# Rows of p, q, P, Q, d, D and intercept, to be clipped to what a series allows.
_FIRST_MODELS = np.array(
    [
        (0, 0, 0, 0, 0, 0, 1),
        (0, 0, 0, 0, 0, 0, 0),
        (1, 0, 1, 0, 0, 0, 1),
        (0, 1, 0, 1, 0, 0, 1),
        (2, 2, 1, 1, 0, 0, 1),
    ]
)
_PAIRS = [pair for pair in product((-1, 0, 1), repeat=2) if any(pair)]
_MOVES = np.array(
    [
        *((*pair, 0, 0, 0, 0, 0) for pair in _PAIRS),
        *((0, 0, *pair, 0, 0, 0) for pair in _PAIRS),
        *((0, 0, 0, 0, 0, 0, change) for change in (-1, 1)),
    ]
)


def stepwise_search(
    problem: ArimaProblem, owners: Array, low: Array, high: Array, history: History
) -> Candidates:
    """The best model found for each of these series, with orders from `low` to `high`."""
    best, scores = Candidates.untried(owners, high.copy()), np.full(len(owners), np.nan)
    spans = (len(owners), *((high - low).max(axis=0) + 1))
    moving, tried = np.arange(len(owners)), np.empty(0, np.int64)
    parents = problem.earlier.take(owners)
    proposed = np.repeat(_FIRST_MODELS[:, None], len(owners), axis=1)
    known = arima.count_terms(parents.orders) > 0
    proposed[2:, known] = parents.orders[known]
    for step in problem.rows.iterations(_MOST_ROUNDS, history):
        above = np.clip(proposed, low[moving], high[moving]) - low[moving]
        keys = np.ravel_multi_index((moving, *np.moveaxis(above, 2, 0)), spans)
        keys = np.setdiff1d(keys, tried)
        tried = np.append(tried, keys)

        improved = np.zeros(len(owners), bool)
        for top in range(0, len(keys), _BATCH_MODELS):
            places, *columns = np.unravel_index(keys[top : top + _BATCH_MODELS], spans)
            models = Candidates.untried(owners[places], low[places] + np.column_stack(columns))
            models.start_from(parents.take(places))
            found = _score(problem, models, low[places] < high[places])
            winners = arima.least_of_each(places, found)  # the simplest, if all are infinite
            winners = winners[~(found[winners] >= scores[places[winners]])]
            at = places[winners]
            _replace(best, at, models.take(winners))
            scores[at], improved[at] = found[winners], True

        moving, parents = np.flatnonzero(improved), best.take(np.arange(len(owners)))
        proposed = best.orders[moving] + _MOVES[:, None]
        step.done(loss=best.losses[np.isfinite(best.losses)].sum(), converged=len(moving) == 0)
    best.angles = best.angles[: arima.count_terms(best.orders).max(initial=1)]
    arima.Estimation(problem, best).run(problem.max_iter)
    return best


def _score(problem: ArimaProblem, models: Candidates, free: Array) -> Array:
    """`free` marks the orders that the search chooses. Given ones may have any roots."""
    coarse = replace(problem, tol=max(problem.tol, _RANKING_TOL))
    arima.Estimation(coarse, models).run(min(problem.max_iter, _RANKING_ITERATIONS))
    counts = arima.counts_of(problem, models.owners, models.orders)
    scores = arima.aicc(models.losses, models.orders, problem.used[models.owners], counts)
    points = arima.reflections(models.angles)
    for kind, terms in enumerate(arima.polynomials(models.orders, points)):
        radius = _LEAST_ROOT ** min(problem.season if kind >= ops.SEASONAL_AR else 1, _MARGIN_STEPS)
        scores[free[:, kind] & ~_roots_beyond(terms, radius)] = np.inf
    return scores


def _roots_beyond(terms: Array, radius: float) -> Array:
    """By Schur and Cohn's test."""
    stretched = terms * np.cumprod(np.full(len(terms), radius))[:, None]
    return np.all(np.abs(arima.reflections_of(stretched)) < 1, axis=0)


def _replace(best: Candidates, at: Array, winners: Candidates) -> None:
    best.orders[at], best.losses[at] = winners.orders, winners.losses
    best.angles[:, at] = 0
    best.angles[: len(winners.angles), at] = winners.angles
