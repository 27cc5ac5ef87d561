"""Trees that are grown apart and averaged. A decision tree is a forest of one."""

import math
from collections.abc import Iterator

import numpy as np

from gpugnok.algos.tree import leaves
from gpugnok.algos.tree.grower import Grower
from gpugnok.algos.tree.quantization import Quantizer, peak_and_bulk
from gpugnok.arrays import Array
from gpugnok.config import current_config
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History
from gpugnok.ops.tree.ensemble import AddTrees, Trees
from gpugnok.ops.tree.gradients import ComputeGradients, LossKind, ScoreUpdate, TreeObjective
from gpugnok.ops.tree.growth import COUNT, GRADIENT, HESSIAN, GrownTrees

# Drawing n of n rows with replacement gives each a count that is Poisson, of mean one. Counts stop
# at seven, which one row in 100,000 would pass.
_POISSON_BELOW = np.cumsum([math.exp(-1) / math.factorial(times) for times in range(7)])
BOOTSTRAP = np.rint(_POISSON_BELOW * 2**32).astype(np.uint64)

# A batch has this many trees for each thread, unless their nodes could take more than these bytes.
_BATCH_TREES, _BATCH_BYTES = 8, 64 << 20


def forest(
    rows: Partitions,
    grower: Grower,
    objective: TreeObjective,
    min_leaf_weight: float,
    numbers: range,
    history: History,
) -> tuple[list[Trees], Array]:
    """The trees with these numbers, in batches, and the sum of each one's shares of its gain.

    A tree's loss is its own: the Gini impurity of its leaves, or its mean squared error.
    """
    builder = _ForestBuilder(rows, grower, objective, min_leaf_weight)
    batches, shares = [], np.zeros(len(grower.binning.cuts))

    def losses() -> Iterator[float]:
        for first in range(0, len(numbers), step := _batch_size(grower)):
            trees, gains, own = builder.grow(numbers[first : first + step])
            batches.append(trees)
            for tree_gains in gains:
                shares[:] += tree_gains / (tree_gains.sum() or 1)
            yield from own

    turns = rows.iterations(len(numbers), history)
    for record, loss, number in zip(turns, losses(), numbers, strict=True):
        record.done(loss=loss, converged=number == numbers[-1])
    return batches, shares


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
        peak = bulk = 1.0
        if objective.kind == LossKind.SQUARED:
            self._clear_sums()
            peak, bulk = peak_and_bulk(rows.reduce(ComputeGradients(objective)).fetch().magnitudes)
        self._units = quantizer.units(peak, bulk, None)
        self._clips = objective.kind == LossKind.SQUARED and quantizer.clips(self._units, peak)
        rows.reduce(ComputeGradients(objective, None, self._units)).fetch()
        min_hessian = min_leaf_weight * self._units.hessian_scale
        self._parameters = grower.parameters._replace(min_child_hessian=min_hessian)

    def grow(self, numbers: range) -> tuple[Trees, Array, list[float]]:
        """The trees with these numbers, each one's gain by feature, and each one's loss."""
        grown, seeds = self._grow_on_some_rows(numbers)
        nodes, sizes, units = grown.nodes, grown.extents["n_nodes"], self._units
        leaf_sums = nodes["sums"][np.flatnonzero(nodes["left_child"] == 0)]
        weights, gains = leaf_sums[:, HESSIAN].astype(np.float64), nodes["gain"].copy()
        n_features = len(self._grower.binning.cuts)
        cells = np.repeat(np.arange(len(sizes)) * n_features, sizes) + nodes["feature"]
        by_feature = np.bincount(cells, gains, len(sizes) * n_features).reshape(len(sizes), -1)

        if self._objective.kind == LossKind.CLASSES:
            means = leaf_sums[:, GRADIENT:] / weights[:, None]
            impurities = weights * (1 - np.einsum("lc,lc->l", means, means))
            firsts = np.cumsum(sizes // 2 + 1) - (sizes // 2 + 1)
            losses = (
                np.add.reduceat(impurities, firsts) / np.add.reduceat(weights, firsts)
            ).tolist()
            values, gains = means.astype(self._rows.dtype), gains / units.hessian_scale
        else:
            each = [self._means(own, seed) for own, seed in zip(_each(grown), seeds, strict=True)]
            values, losses = (
                np.concatenate([means for means, _ in each]),
                [loss for _, loss in each],
            )
            with np.errstate(over="ignore"):
                factor = np.float64(1 / units.gradient_scale) / self._objective.unit
                gains = gains * units.hessian_scale * factor * factor
        covers = nodes["sums"][:, HESSIAN] / units.hessian_scale
        return leaves.stored(grown, values, covers, gains), by_feature, losses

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

    def _means(self, tree: GrownTrees, seed: np.void) -> tuple[Array, float]:
        """One tree's leaf values, and its mean squared error over all rows."""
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
        update = ScoreUpdate(self._grower.growth.layout, tree, means)
        loss = rows.reduce(ComputeGradients(objective, update)).fetch().loss
        self._clear_sums()
        return means[is_leaf, None], 2 * loss / objective.unit / objective.unit

    def _clear_sums(self) -> None:
        self._rows.map(AddTrees(Trees.none(), len(self._grower.binning.cuts), 1, fresh=True))


def _each(grown: GrownTrees) -> Iterator[GrownTrees]:
    for first, size, depth in grown.extents.tolist():
        extents = np.array([(0, size, depth)], grown.extents.dtype)
        yield GrownTrees(extents, grown.nodes[first : first + size])
