"""Filtering values under fitted models: their residuals, and the states that new values lead to."""

from dataclasses import replace

import numpy as np

from gpugnok.algos.arima import fitting as arima
from gpugnok.algos.arima.batch import Batch
from gpugnok.algos.arima.forecasts import FittedSeries
from gpugnok.arrays import Array
from gpugnok.engine.partitions import Partitions
from gpugnok.ops.arima import kalman as ops


def residuals(rows: Partitions, batch: Batch, models: FittedSeries) -> Array:
    """The one-step error in each row. The batch has an entry for every model."""
    errors = np.full(len(batch.table), np.nan)
    chosen = np.flatnonzero(~np.isnan(models.sigma) & (batch.present > 0))
    if len(chosen):
        starts, spans = batch.starts[chosen], batch.spans[chosen]
        jobs = _jobs(models, chosen, starts, spans)
        # Differencing removes any height, so the one that keeps most digits is taken.
        differenced = ops.rows_lost(jobs.table, jobs.season) > 0
        jobs.baselines[differenced, 0, ops.HEIGHT] = batch.table[starts[differenced], 0]
        op = ops.FinalStates(jobs, _reflections(models, chosen), with_residuals=True)
        errors[_ranges(starts, spans)] = rows.reduce(op).fetch().residuals
    return errors


def update(rows: Partitions, batch: Batch, models: FittedSeries) -> tuple[FittedSeries, Array]:
    """The models after these further values, and how many of each series' were passed over.

    The batch has an entry for every model, which may be empty.
    """
    lengths, passed = batch.ends - batch.begins, np.zeros(len(models), np.int64)
    chosen = np.flatnonzero(~np.isnan(models.sigma) & (lengths > 0))
    if not len(chosen):
        return models, passed
    cells = ops.state_cells(ops.state_sizes(models.orders, models.season))
    own = _ranges((np.cumsum(cells) - cells)[chosen], cells[chosen])
    jobs = _jobs(models, chosen, batch.begins[chosen], lengths[chosen])
    op = ops.FinalStates(jobs, _reflections(models, chosen), initial=models.states[own])
    found, states = rows.reduce(op).fetch(), models.states.copy()
    states[own], passed[chosen] = found.states, batch.present[chosen] - found.counted
    return replace(models, level=models.level + models.drift * lengths, states=states), passed


def _jobs(models: FittedSeries, chosen: Array, starts: Array, lengths: Array) -> ops.Jobs:
    """In the series' own units, as no sum of squares is read."""
    table = np.zeros((len(chosen), ops.COLUMNS), np.int64)
    table[:, : ops.FIRST_ROW], table[:, ops.FULL_FILTER] = models.orders[chosen], True
    table[:, ops.FIRST_ROW], table[:, ops.LENGTH] = starts, lengths
    baselines = np.zeros((len(chosen), 1 + models.coef.shape[1], 3))
    baselines[:, :, ops.FACTOR], baselines[:, 0, ops.HEIGHT] = 1, models.level[chosen]
    baselines[:, 0, ops.SLOPE] = models.drift[chosen]
    baselines[:, 1:, ops.SLOPE] = models.coef[chosen]
    return ops.Jobs(table, baselines, models.season)


def _reflections(models: FittedSeries, chosen: Array) -> Array:
    orders = models.orders[chosen]
    points = np.zeros((arima.count_terms(orders).max(initial=1), len(chosen)))
    for _, axes, at, values in models.reflections(chosen):
        points[axes, at] = values
    return points


def _ranges(starts: Array, lengths: Array) -> Array:
    """The numbers in these ranges, end to end."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
