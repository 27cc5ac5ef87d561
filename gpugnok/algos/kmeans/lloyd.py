"""Lloyd's algorithm."""

from typing import NamedTuple

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, Array, ceil_div
from gpugnok.data.statistics import Statistics
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History
from gpugnok.fixedpoint import LOW_BITS, Scale
from gpugnok.ops.common.columns import Ranges
from gpugnok.ops.common.sampling import DrawRows, TakeRows, slots_for
from gpugnok.ops.kmeans import lloyd as ops

# Rounding may move a centre by this share of the rows' distance from their centres, unremarked.
_MOST_ROUNDING = 1e-3


class Clustering(NamedTuple):
    centres: Array
    history: History
    #: Clusters that had rows in the last iteration.
    occupied: int


def lloyd(
    rows: Partitions, columns: Statistics, centres: Array, *, max_iter: int, tol: float
) -> Clustering:
    """Stops as scikit-learn does: when no row changes cluster, or when the centres' squared moves
    add up to at most `tol` times the columns' mean variance."""
    threshold = tol * np.mean(np.square(columns.deviation))
    history, fingerprint = History(), None
    inner_scale = _scale(rows, columns, columns.low[None])
    low, high = (np.tile(bound, (len(centres), 1)) for bound in (columns.low, columns.high))
    for step in rows.iterations(max_iter, history):
        placed = ops.Centres.of(centres, rows.dtype)
        outside = True in (centres < low).tobytes() + (centres > high).tobytes()
        scale = _scale(rows, columns, centres) if outside else inner_scale
        sums = rows.reduce(ops.AssignAndSum(placed, scale)).fetch()
        moved, occupied = _recentre(rows, placed, sums)
        moves = moved - centres
        settled = sums.fingerprint == fingerprint or np.add.reduce(moves * moves, None) <= threshold
        centres, fingerprint = moved, sums.fingerprint
        step.done(loss=sums.inertia, converged=settled)
    return Clustering(centres, history, occupied)


def coarse_column(rows: Partitions, columns: Statistics, clustering: Clustering) -> int | None:
    """A column so wide that its integer sums cannot resolve the clusters, if there is one."""
    steps = 2.0**-LOW_BITS / _scale(rows, columns, clustering.centres).factors[:-1]
    # Each block rounds each cluster's sum once.
    roundings = ceil_div(rows.count, BLOCK_ROWS) * len(clustering.centres)
    distance = np.sqrt(clustering.history.loss[-1] / columns.weight)
    coarse = 0 < _MOST_ROUNDING * distance < steps.max() * roundings / columns.weight
    return int(np.argmax(steps)) if coarse else None


def label(rows: Partitions, centres: Array) -> float:
    """Leave each row's nearest centre in the row buffer `LABELS`, and give the inertia."""
    return rows.reduce(ops.Nearest(ops.Centres.of(centres, rows.dtype))).fetch()


def spans(columns: Statistics | Ranges, centres: Array) -> Array:
    """For each column, the most by which a row can differ from a centre."""
    with np.errstate(over="ignore"):
        return np.maximum(columns.high, centres.max(0)) - np.minimum(columns.low, centres.min(0))


def _scale(rows: Partitions, columns: Statistics, centres: Array) -> Scale:
    bounds = np.append(spans(columns, centres), 1.0) * columns.max_weight
    return Scale.for_terms(bounds, rows.count)


def _recentre(rows: Partitions, placed: ops.Centres, sums: ops.ClusterSums) -> tuple[Array, int]:
    residuals, weights = sums.residuals, sums.weights
    if all(weights.tolist()):
        return placed.positions() + residuals / weights[:, None], len(weights)
    centres = placed.positions().copy()
    _refill(rows, placed, centres, residuals, weights)
    occupied = weights > 0
    centres[occupied] += residuals[occupied] / weights[occupied, None]
    return centres, int(occupied.sum())


def _refill(
    rows: Partitions, placed: ops.Centres, centres: Array, residuals: Array, weights: Array
) -> None:
    """Move the rows that lie farthest from their centres into the empty clusters, one to each."""
    empty = np.flatnonzero(weights == 0)
    rows.map(ops.Nearest(placed))
    farthest = DrawRows(len(empty), slots_for(len(empty), rows.count), ops.SQUARED_DISTANCES, None)
    numbers = rows.reduce(farthest).fetch()
    rows.forget(ops.LABELS, ops.SQUARED_DISTANCES)
    if len(numbers) == 0:
        return
    taken = rows.reduce(TakeRows(numbers, rows.width)).fetch()

    before, rounding = placed.positions(), 8 * np.finfo(rows.dtype).eps
    for cluster, point, weight in zip(empty, taken.values, taken.weights, strict=False):
        source = np.argmin(np.square(before - point).sum(axis=1))
        gap = point - before[source]
        if np.all(np.abs(gap) <= rounding * np.abs(point - placed.origin)):
            continue  # the row sits on its centre: there are fewer distinct rows than clusters
        residuals[source] -= weight * gap
        weights[source] -= weight
        if weights[source] <= rounding * weight:
            weights[source] = 0
        centres[cluster], residuals[cluster], weights[cluster] = point, 0, weight
