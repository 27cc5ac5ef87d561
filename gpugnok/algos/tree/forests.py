"""Trees that are grown apart and averaged. A decision tree is a forest of one."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpugnok.algos.tree import leaves
from gpugnok.algos.tree.binning import Binning
from gpugnok.algos.tree.grower import Grower
from gpugnok.algos.tree.monotone import clip_leaves, clip_shares
from gpugnok.algos.tree.quantization import Quantizer, peak_and_bulk
from gpugnok.algos.tree.threads import map_on_threads
from gpugnok.arrays import Array, ceil_div
from gpugnok.config import current_config
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History
from gpugnok.ops.tree.ensemble import AddTrees, Trees
from gpugnok.ops.tree.gradients import ComputeGradients, LossKind, ScoreUpdate, TreeObjective
from gpugnok.ops.tree.growth import COUNT, GRADIENT, HESSIAN, GrownTrees

# At most one row in 100,000 would be drawn more often than this.
_MOST_DRAWS = 7

# A batch has this many trees for each thread, unless their nodes could take more than these bytes.
_BATCH_TREES, _BATCH_BYTES = 8, 64 << 20
# A thread turns about this much of grown nodes into stored ones at a time.
_PART_BYTES = 2 << 20


def bootstrap_thresholds(share: float) -> Array:
    """Drawing this share of the rows with replacement gives each a Poisson count of that mean."""
    chances = [math.exp(-share) * share**k / math.factorial(k) for k in range(_MOST_DRAWS)]
    return np.rint(np.cumsum(chances) * 2**32).astype(np.uint64)


class Forest(NamedTuple):
    batches: list[Trees]
    #: For each feature, the sum of its shares of each tree's gain.
    gains: Array
    #: For each tree, the key of its draw of rows.
    row_keys: Array


class _Finished(NamedTuple):
    trees: Trees
    #: For each tree: its gain by feature, and its loss.
    gains: Array
    losses: list[float]


def forest(
    rows: Partitions,
    grower: Grower,
    objective: TreeObjective,
    min_leaf_weight: float,
    numbers: range,
    history: History,
) -> Forest:
    """The trees with these numbers.

    A tree's loss is its own: the Gini impurity of its leaves, or its mean squared error.
    """
    builder = _ForestBuilder(rows, grower, objective, min_leaf_weight)
    batches, shares = [], np.zeros(len(grower.binning.cuts))

    def losses() -> Iterator[float]:
        for first in range(0, len(numbers), step := _batch_size(grower)):
            for part in builder.grow(numbers[first : first + step]):
                batches.append(part.trees)
                for gains in part.gains:
                    shares[:] += gains / (gains.sum() or 1)
                yield from part.losses

    turns = rows.iterations(len(numbers), history)
    for record, loss, number in zip(turns, losses(), numbers, strict=True):
        record.done(loss=loss, converged=number == numbers[-1])
    return Forest(batches, shares, np.array(builder.row_keys, np.uint64))


def out_of_bag_means(rows: Partitions, binning: Binning, trees: Trees, draws: Array) -> Array:
    """Each row's mean leaf over the trees that did not draw it, or NaN. `draws` has each tree's
    key and first threshold."""
    counting = replace(trees, values=np.pad(trees.values, ((0, 0), (0, 1)), constant_values=1))
    binning.apply(rows)
    op = AddTrees(counting, len(binning.cuts), counting.values.shape[1], True, out_of_bag=draws)
    rows.map(op)
    sums = rows.fetch(op.writes[0])
    with np.errstate(invalid="ignore"):
        return sums[:, :-1] / sums[:, -1:].astype(np.float64)


def _batch_size(grower: Grower) -> int:
    growth, depth, threads = (
        grower.growth,
        grower.parameters.max_depth,
        current_config().thread_count,
    )
    nodes = min(growth.n_rows, 2 ** (depth + 1) if 0 <= depth < 62 else growth.n_rows)
    fitting = _BATCH_BYTES // (nodes * 8 * (growth.channels + 8))
    return min(max(fitting // threads, 1), _BATCH_TREES) * threads


class _ForestBuilder:
    """All the trees of a forest have the same gradient pairs, and each draws from them."""

    def __init__(
        self, rows: Partitions, grower: Grower, objective: TreeObjective, min_leaf_weight: float
    ) -> None:
        self._rows, self._grower, self._objective = rows, grower, objective
        quantizer = Quantizer.of(rows, objective, len(grower.growth.draw_thresholds), boosts=False)
        self.row_keys: list[int] = []
        peak = bulk = 1.0
        if objective.kind == LossKind.SQUARED:
            self._clear_sums()
            peak, bulk = peak_and_bulk(rows.reduce(ComputeGradients(objective)).fetch().magnitudes)
        self._units = quantizer.units(peak, bulk, None)
        self._clips = objective.kind == LossKind.SQUARED and quantizer.clips(self._units, peak)
        rows.reduce(ComputeGradients(objective, None, self._units)).fetch()
        min_hessian = min_leaf_weight * self._units.hessian_scale
        min_gain = grower.parameters.min_gain
        if objective.kind == LossKind.SQUARED and min_gain:
            scale = self._units.gradient_scale * objective.unit / self._units.hessian_scale
            min_gain = min_gain * scale * scale
        self._parameters = grower.parameters._replace(
            min_child_hessian=min_hessian, min_gain=min_gain
        )

    def grow(self, numbers: range) -> list[_Finished]:
        """The trees with these numbers, in parts."""
        grown, seeds = self._grow_on_some_rows(numbers)
        self.row_keys += seeds["row_key"].tolist()
        if self._objective.kind == LossKind.CLASSES:
            count = min(ceil_div(grown.nodes.nbytes, _PART_BYTES), len(seeds))
            return map_on_threads(self._with_shares, _parts(grown, count))
        trees = _parts(grown, len(seeds))
        return [self._with_means(*own) for own in zip(trees, seeds, strict=True)]

    def _with_shares(self, grown: GrownTrees) -> _Finished:
        """Give each leaf its classes' shares of its weight."""
        sums = grown.nodes["sums"][np.flatnonzero(grown.nodes["left_child"] == 0)]
        weights, n_leaves = sums[:, HESSIAN].astype(np.float64), grown.extents["n_nodes"] // 2 + 1
        shares = sums[:, GRADIENT:] / weights[:, None]
        impurities = weights * (1 - np.einsum("lc,lc->l", shares, shares))
        firsts = np.cumsum(n_leaves) - n_leaves
        losses = np.add.reduceat(impurities, firsts) / np.add.reduceat(weights, firsts)
        gains = grown.nodes["gain"] / self._units.hessian_scale
        shares = clip_shares(self._grower.growth, grown, shares)
        return self._finished(grown, shares.astype(self._rows.dtype), gains, losses.tolist())

    def _finished(
        self, grown: GrownTrees, values: Array, gains: Array, losses: list[float]
    ) -> _Finished:
        nodes, sizes = grown.nodes, grown.extents["n_nodes"]
        n_features = len(self._grower.binning.cuts)
        cells = np.repeat(np.arange(len(sizes)) * n_features, sizes) + nodes["feature"]
        by_feature = np.bincount(cells, nodes["gain"], len(sizes) * n_features)
        covers = nodes["sums"][:, HESSIAN] / self._units.hessian_scale
        trees = leaves.stored(grown, values, covers, gains)
        return _Finished(trees, by_feature.reshape(len(sizes), -1), losses)

    def _grow_on_some_rows(self, numbers: range) -> tuple[GrownTrees, Array]:
        """Of very few rows, none may be drawn. Such a tree draws again."""
        grower, attempts = self._grower, np.zeros(len(numbers), np.int64)
        while True:
            each = zip(numbers, attempts.tolist(), strict=True)
            seeds = np.concatenate([grower.seeds(number, attempt=k) for number, k in each])
            grown = leaves.without_gaps(grower.grow(self._rows, seeds, self._parameters).fetch())
            if not (empty := grown.nodes["sums"][grown.extents["first_node"], COUNT] == 0).any():
                return grown, seeds
            attempts += empty

    def _with_means(self, tree: GrownTrees, seed: np.void) -> _Finished:
        """Give one tree's leaves their means. Its mean squared error is over all rows."""
        rows, objective, units = self._rows, self._objective, self._units
        sums, is_leaf = tree.nodes["sums"], tree.nodes["left_child"] == 0
        gradients = sums[:, GRADIENT].astype(np.float64)
        if self._clips:
            _, numbers = leaves.assign_leaves(
                rows, self._grower, objective, tree.nodes, seed["row_key"]
            )
            gradients[is_leaf] += leaves.clipped_gradients(rows, objective, units, numbers)
        factor = units.hessian_scale / units.gradient_scale / objective.unit
        means = (gradients / sums[:, HESSIAN] * factor).astype(rows.dtype)
        means = clip_leaves(self._grower.growth, tree, means)
        update = ScoreUpdate(self._grower.growth.layout, tree, means)
        loss = rows.reduce(ComputeGradients(objective, update)).fetch().loss
        self._clear_sums()
        with np.errstate(over="ignore"):
            in_source = np.float64(1 / units.gradient_scale) / objective.unit
            gains = tree.nodes["gain"] * units.hessian_scale * in_source * in_source
        losses = [2 * loss / objective.unit / objective.unit]
        return self._finished(tree, means[is_leaf, None], gains, losses)

    def _clear_sums(self) -> None:
        self._rows.map(AddTrees(Trees.none(), len(self._grower.binning.cuts), 1, fresh=True))


def _parts(grown: GrownTrees, count: int) -> list[GrownTrees]:
    parts = []
    for extents in np.array_split(grown.extents.copy(), count):
        first = int(extents["first_node"][0])
        extents["first_node"] -= first
        parts.append(GrownTrees(extents, grown.nodes[first : first + extents["n_nodes"].sum()]))
    return parts
