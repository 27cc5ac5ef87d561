"""What forests and boosting share: a tree's parameters, and its gradient pairs' integer units."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpugnok.algos.tree.binning import Binning
from gpugnok.algos.tree.grower import GrownTree, Limits, grow
from gpugnok.arrays import Array
from gpugnok.draws import derive_key
from gpugnok.engine.partitions import Partitions
from gpugnok.ops.tree.gradients import (
    GRADIENT_BITS,
    HESSIAN_BITS,
    GradientPairs,
    Kind,
    TreeObjective,
)
from gpugnok.ops.tree.histograms import HistogramLayout
from gpugnok.ops.tree.splits import SplitParameters

#: For `GradientPairs`: every row is drawn once.
EVERY_ROW = np.empty(0, np.uint64)
_layout = lru_cache(HistogramLayout)  # with the sizes that it has worked out


@dataclass(frozen=True, eq=False)
class Plan:
    """How each tree of a model is grown."""

    binning: Binning
    limits: Limits
    leaf_rows: int
    #: The columns searched at each node.
    features: int
    #: How often a row is drawn for a tree, as `GradientPairs` takes it.
    thresholds: Array
    seed: int


class Bounds(NamedTuple):
    """Upper bounds on a row's weight, and on its gradient and hessian at a weight of one."""

    weight: float
    gradient: float
    hessian: float = 1.0


class BuiltTree(NamedTuple):
    tree: GrownTree
    #: The factors that turned gradients and hessians into integers.
    gradient_scale: float
    hessian_scale: float

    @property
    def gains(self) -> Array:
        return self.tree.gains * (self.hessian_scale / self.gradient_scale) / self.gradient_scale


def power_of_two_under(limit: float, bound: float) -> float:
    """The largest power of two that keeps `bound` below `limit`, itself a power of two."""
    return limit * 2.0 ** -min(max(math.frexp(bound)[1], -900), 1023)


def max_row_weight(rows: Partitions, objective: TreeObjective) -> float:
    weights, by_class = rows.placement.weights, objective.class_weights
    return float(1 if weights is None else weights.max()) * float(max(by_class, default=1))


def scales(rows: Partitions, bounds: Bounds) -> tuple[float, float]:
    """The finest integer units for gradients and for hessians, in which no sum can wrap."""
    spare_bits = 62 - rows.count.bit_length()
    return (
        power_of_two_under(2.0 ** min(GRADIENT_BITS, spare_bits), bounds.weight * bounds.gradient),
        power_of_two_under(2.0 ** min(HESSIAN_BITS, spare_bits), bounds.weight * bounds.hessian),
    )


def build_tree(
    rows: Partitions,
    plan: Plan,
    objective: TreeObjective,
    bounds: Bounds,
    number: int,
    output: int | None = None,
    *,
    penalty: float = 0.0,
    min_hessian: float = 0.0,
    attempt: int = 0,
) -> BuiltTree:
    """Grow a tree for this round and output. A round's outputs are grown on the same rows."""
    drawn = bounds._replace(weight=bounds.weight * max(len(plan.thresholds), 1))
    gradient_scale, hessian_scale = scales(rows, drawn)
    key = derive_key(plan.seed, "rows", number, attempt)
    rows.map(GradientPairs(objective, output, gradient_scale, hessian_scale, plan.thresholds, key))

    classes = len(objective.base) if objective.kind == Kind.CLASSES else 0
    # Shuffling also breaks ties at random, which decorrelates trees on drawn rows.
    shuffled = plan.features < rows.width or len(plan.thresholds)
    parameters = SplitParameters(
        _layout(rows.width, plan.binning.bins, classes),
        plan.binning.categorical,
        plan.leaf_rows,
        min_hessian * hessian_scale,
        penalty * hessian_scale,
        plan.features,
        derive_key(plan.seed, "columns", number, output or 0) if shuffled else None,
    )
    assign_leaves = objective.kind == Kind.QUANTILE  # its leaves' values come from their rows
    tree = grow(rows, parameters, plan.limits, assign_leaves)
    return BuiltTree(tree, gradient_scale, hessian_scale)
