"""Starting centres for k-means."""

import math
from collections.abc import Callable

import numpy as np

from gpugnok.algos.kmeans.lloyd import lloyd
from gpugnok.arrays import Array
from gpugnok.data.statistics import Statistics, measure
from gpugnok.data.tables.host import HostTable
from gpugnok.draws import derive_key, host_generator
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.placement import Placement
from gpugnok.fixedpoint import Scale
from gpugnok.ops.base import RowBuffer
from gpugnok.ops.common.sampling import DrawRows, TakeRows, slots_for
from gpugnok.ops.kmeans import lloyd as ops

# Bahmani et al. found that five rounds of 2k draws match k-means++.
_ROUNDS = 5
_LEAST_DRAWS = 16

# Clustering the candidates costs about k² whatever the row count, so small k gets more tries.
_TRIES_FOR_SMALL_K, _SMALL_K = 3, 64
_POLISHING_ITERATIONS = 10

# Up to this many multiply-adds, all the candidates' distances cost less than a pass for each draw.
_TABULATED_WORK = 1 << 23


def random_rows(rows: Partitions, k: int, seed: int) -> Array:
    """k different rows, drawn by weight. Some repeat if fewer than k rows have any weight."""
    _expect_lloyd(rows, k)
    slots = slots_for(k, rows.count)
    while True:
        numbers = rows.reduce(DrawRows(k, slots, None, derive_key(seed, "random"))).fetch()
        if len(numbers) == k or slots >= rows.count:
            return rows.reduce(TakeRows(np.resize(numbers, k), rows.width)).fetch().values
        slots = slots_for(slots, rows.count)  # the rows with weight crowd into too few slots


def scalable_plus_plus(rows: Partitions, columns: Statistics, k: int, seed: int) -> Array:
    """k-means‖ (Bahmani, Moseley, Vattani, Kumar and Vassilvitskii, 2012).

    A few passes each draw many candidates, in proportion to their squared distance from the
    earlier ones. The candidates, weighted by the rows nearest to them, are then clustered.
    """
    _expect_lloyd(rows, k)
    candidates = _draw(rows, 1, None, derive_key(seed, "first"))
    rows.map(ops.Nearest(ops.Centres.of(candidates, rows.dtype)))
    for turn in range(_ROUNDS + k):
        if turn >= _ROUNDS and len(candidates) >= k:
            break
        count, key = max(2 * k, _LEAST_DRAWS), derive_key(seed, "round", turn)
        drawn = _draw(rows, count, ops.SQUARED_DISTANCES, key)
        if len(drawn) == 0:  # every row sits on a candidate
            break
        rows.map(ops.Nearest(ops.Centres.of(drawn, rows.dtype), first_label=len(candidates)))
        candidates = np.concatenate([candidates, drawn])

    scale = Scale.for_terms(np.array([columns.max_weight]), rows.count)
    weights = rows.reduce(ops.LabelWeights(len(candidates), scale)).fetch()
    rows.forget(ops.LABELS, ops.SQUARED_DISTANCES)
    candidates, weights = candidates[weights > 0], weights[weights > 0]
    if len(candidates) <= k:
        return candidates[np.arange(k) % len(candidates)]
    return _cluster_candidates(candidates.astype(rows.dtype), weights / weights.max(), k, seed)


def _draw(rows: Partitions, count: int, size: RowBuffer | None, key: int) -> Array:
    """Up to `count` rows, no two alike."""
    numbers = rows.reduce(DrawRows(count, slots_for(count, rows.count), size, key)).fetch()
    if len(numbers) == 0:
        return np.empty((0, rows.width))
    drawn = rows.reduce(TakeRows(numbers, rows.width)).fetch().values
    return np.array(list({row.tobytes(): row for row in drawn}.values()))


def _cluster_candidates(points: Array, weights: Array, k: int, seed: int) -> Array:
    table = HostTable(points)
    with Partitions(Placement.plan(table, weights.astype(points.dtype), 1, "cpu")) as rows:
        columns, distances = measure(rows, table), _squared_distances(rows, points)
        tries = []
        for attempt in range(_TRIES_FOR_SMALL_K if k <= _SMALL_K else 1):
            chosen = _greedy_plus_plus(distances, weights, k, host_generator(seed, attempt))
            start = points[chosen].astype(np.float64)
            tries.append(lloyd(rows, columns, start, max_iter=_POLISHING_ITERATIONS, tol=1e-4))
    return min(tries, key=lambda clustering: clustering.history.loss[-1]).centres


def _squared_distances(rows: Partitions, points: Array) -> Callable[[Array], Array]:
    """Gives, for the numbers of some points, a line of distances from each to all."""

    def measured(numbers: Array) -> Array:
        op = ops.Distances(ops.Centres.of(points[numbers], rows.dtype))
        rows.map(op)
        return np.square(rows.fetch(op.output).T, dtype=np.float64, order="C")

    if len(points) * points.size > _TABULATED_WORK:
        return measured
    return measured(np.arange(len(points))).__getitem__


def _greedy_plus_plus(
    distances: Callable[[Array], Array], weights: Array, k: int, generator: np.random.Generator
) -> list[int]:
    """k-means++ that draws a few points at each step, and keeps the one that helps most."""
    chosen: list[int] = []
    costs = weights  # the first draw is by weight alone
    for _ in range(k):
        cumulative = np.cumsum(costs)
        draws = generator.random(2 + int(math.log(k)) if chosen else 1) * cumulative[-1]
        trials = np.minimum(np.searchsorted(cumulative, draws, "right"), len(weights) - 1)
        options = distances(trials) * weights
        if chosen:
            np.minimum(options, costs, out=options)
        best = int(np.argmin(options.sum(axis=1)))
        chosen.append(trials[best])
        costs = options[best]
    return chosen


def _expect_lloyd(rows: Partitions, k: int) -> None:
    def example() -> ops.AssignAndSum:
        centres = ops.Centres.of(np.eye(k, rows.width), rows.dtype)
        return ops.AssignAndSum(centres, Scale.for_terms(np.ones(rows.width + 1), rows.count))

    rows.expect(example)
