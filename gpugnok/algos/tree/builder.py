"""What forests and boosting share: a tree's settings, and the integer units of its pairs."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpugnok.algos.tree.binning import Binning
from gpugnok.algos.tree.grower import Grown, Limits, grow
from gpugnok.arrays import Array
from gpugnok.draws import derive_key
from gpugnok.engine.partitions import Partitions
from gpugnok.ops.tree.gradients import VALUE_BITS, WEIGHT_BITS, GradientPairs, Kind, TreeObjective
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
    bars: Array
    seed: int


class Bounds(NamedTuple):
    """The most that one row's weight, and its value and curvature for a weight of one, can be."""

    weight: float
    value: float
    curvature: float = 1.0


class BuiltTree(NamedTuple):
    tree: Grown
    #: Integer units to one of a value, and of a weight.
    value_scale: float
    weight_scale: float

    @property
    def gains(self) -> Array:
        return self.tree.gains * (self.weight_scale / self.value_scale) / self.value_scale


def power_of_two_under(limit: float, bound: float) -> float:
    """The largest power of two that keeps `bound` below `limit`, itself a power of two."""
    return limit * 2.0 ** -min(max(math.frexp(bound)[1], -900), 1023)


def heaviest_row(rows: Partitions, objective: TreeObjective) -> float:
    weights, by_class = rows.placement.weights, objective.class_weights
    return float(1 if weights is None else weights.max()) * float(max(by_class, default=1))


def scales(rows: Partitions, bounds: Bounds) -> tuple[float, float]:
    """The finest integer units for values and for weights, in which no sum can wrap."""
    spare_bits = 62 - rows.count.bit_length()
    return (
        power_of_two_under(2.0 ** min(VALUE_BITS, spare_bits), bounds.weight * bounds.value),
        power_of_two_under(2.0 ** min(WEIGHT_BITS, spare_bits), bounds.weight * bounds.curvature),
    )


def plant(
    rows: Partitions,
    plan: Plan,
    objective: TreeObjective,
    bounds: Bounds,
    number: int,
    output: int | None = None,
    *,
    penalty: float = 0.0,
    least_weight: float = 0.0,
    attempt: int = 0,
) -> BuiltTree:
    """Grow a tree for this round and output. A round's outputs are grown on the same rows."""
    drawn = bounds._replace(weight=bounds.weight * max(len(plan.bars), 1))
    value_scale, weight_scale = scales(rows, drawn)
    key = derive_key(plan.seed, "rows", number, attempt)
    rows.map(GradientPairs(objective, output, value_scale, weight_scale, plan.bars, key))

    classes = len(objective.base) if objective.kind == Kind.CLASSES else 0
    # Shuffling also settles ties by chance, which keeps trees on drawn rows apart.
    shuffled = plan.features < rows.width or len(plan.bars)
    search = SplitParameters(
        _layout(rows.width, plan.binning.bins, classes),
        plan.binning.categorical,
        plan.leaf_rows,
        least_weight * weight_scale,
        penalty * weight_scale,
        plan.features,
        derive_key(plan.seed, "columns", number, output or 0) if shuffled else None,
    )
    settle = objective.kind == Kind.QUANTILE  # its leaves' values come from their rows
    return BuiltTree(grow(rows, search, plan.limits, settle), value_scale, weight_scale)
