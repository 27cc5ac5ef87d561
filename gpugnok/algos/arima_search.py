"""Choosing each series' orders by AICc, in Hyndman and Khandakar's stepwise search.

Each round fits the untried neighbours of every series' best model, all in one batch. A series
stops when none of them is better.
"""

from itertools import product

import numpy as np

from gpugnok.algos import arima
from gpugnok.algos.arima import Candidates, Problem
from gpugnok.arrays import Array
from gpugnok.engine.report import History
from gpugnok.ops import arima as ops

_MOST_ROUNDS = 30
# The optimiser keeps a matrix for each model, so it takes this many at a time.
_BATCH_MODELS = 1 << 15
# A model with a root nearer than this to the origin forecasts unsteadily, and is passed over.
_LEAST_ROOT = 1.01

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


def search(
    problem: Problem, owners: Array, low: Array, high: Array, history: History
) -> Candidates:
    """The best model found for each of these series, with orders from `low` to `high`."""
    best, scores = Candidates.untried(owners, high.copy()), np.full(len(owners), np.nan)
    spans = (len(owners), *((high - low).max(axis=0) + 1))
    moving, tried = np.arange(len(owners)), np.empty(0, np.int64)
    proposed = np.broadcast_to(_FIRST_MODELS[:, None], (len(_FIRST_MODELS), *low.shape))
    for step in problem.rows.iterations(_MOST_ROUNDS, history):
        above = np.clip(proposed, low[moving], high[moving]) - low[moving]
        keys = np.ravel_multi_index((moving, *np.moveaxis(above, 2, 0)), spans)
        keys = np.setdiff1d(keys, tried)
        tried = np.append(tried, keys)

        improved = np.zeros(len(owners), bool)
        for top in range(0, len(keys), _BATCH_MODELS):
            places, *columns = np.unravel_index(keys[top : top + _BATCH_MODELS], spans)
            models = Candidates.untried(owners[places], low[places] + np.column_stack(columns))
            found = _score(problem, models, low[places] < high[places])
            # Of equal scores the first wins, which is the simplest, even if all are infinite.
            ranked = np.lexsort((found, places))
            winners = ranked[np.unique(places[ranked], return_index=True)[1]]
            winners = winners[~(found[winners] >= scores[places[winners]])]
            at = places[winners]
            _replace(best, at, models.take(winners))
            scores[at], improved[at] = found[winners], True

        moving = np.flatnonzero(improved)
        proposed = best.orders[moving] + _MOVES[:, None]
        step.done(loss=best.losses[np.isfinite(best.losses)].sum(), converged=len(moving) == 0)
    return best


def _score(problem: Problem, models: Candidates, free: Array) -> Array:
    estimation = arima.Estimation(problem, models)
    for _ in range(problem.max_iter):
        if estimation.advance():
            break
    counts = arima.counts_of(problem, models.owners, models.orders)
    scores = arima.aicc(models.losses, models.orders, counts)
    for kind, terms in enumerate(arima.factors(models.orders, models.angles)):
        radius = _LEAST_ROOT ** (problem.season if kind >= ops.SEASONAL_AR else 1)
        scores[free[:, kind] & ~_roots_beyond(terms, radius)] = np.inf
    return scores


def _roots_beyond(terms: Array, radius: float) -> Array:
    """By Schur and Cohn's test, which is Levinson's recursion backwards."""
    terms = terms * np.cumprod(np.full(len(terms), radius))[:, None]
    beyond = np.ones(terms.shape[1], bool)
    for k in reversed(range(len(terms))):
        beyond &= np.abs(terms[k]) < 1
        reflection = np.where(beyond, terms[k], 0)
        terms[:k] = (terms[:k] - reflection * terms[:k][::-1]) / (1 - reflection**2)
    return beyond


def _replace(best: Candidates, at: Array, winners: Candidates) -> None:
    best.orders[at], best.losses[at] = winners.orders, winners.losses
    best.converged[at], best.angles[:, at] = winners.converged, 0
    best.angles[: len(winners.angles), at] = winners.angles
