"""Trees that are grown independently and averaged. A decision tree is a forest of one."""

import math
from collections.abc import Iterator
from itertools import count

import numpy as np

from gpugnok.algos.tree.builder import Bounds, Plan, build_tree, max_row_weight
from gpugnok.arrays import Array
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History
from gpugnok.ops.tree.ensemble import AddTrees, Trees
from gpugnok.ops.tree.gradients import Kind, TreeLoss, TreeObjective
from gpugnok.ops.tree.histograms import GRADIENTS, HESSIAN

# Drawing n of n rows with replacement gives each a count that is Poisson, of mean one. Counts stop
# at seven, which one row in 100,000 would pass.
_POISSON_BELOW = np.cumsum([math.exp(-1) / math.factorial(times) for times in range(7)])
BOOTSTRAP = np.rint(_POISSON_BELOW * 2**32).astype(np.uint64)


def forest(
    rows: Partitions,
    plan: Plan,
    objective: TreeObjective,
    reach: float,
    min_hessian: float,
    numbers: range,
    history: History,
) -> Iterator[tuple[Trees, Array]]:
    """The trees with these numbers, each with its columns' gains.

    No target is further than `reach` from the base. A tree's loss is its own: the Gini impurity
    of its leaves, or its mean squared error over all rows.
    """
    bounds = Bounds(max_row_weight(rows, objective), reach * objective.unit)
    for record, number in zip(rows.iterations(len(numbers), history), numbers, strict=True):
        # Of very few rows, none may be drawn.
        attempts = (
            build_tree(rows, plan, objective, bounds, number, min_hessian=min_hessian, attempt=k)
            for k in count()
        )
        built = next(built for built in attempts if built.tree.sums[:, HESSIAN].any())
        weights = built.tree.sums[:, HESSIAN].astype(np.float64)
        means = built.tree.sums[:, GRADIENTS:] / weights[:, None]
        if objective.kind == Kind.CLASSES:
            tree = built.tree.with_values(means.astype(rows.dtype))
            loss = np.average(1 - (means * means).sum(axis=1), weights=weights)
        else:
            means *= built.hessian_scale / built.gradient_scale / objective.unit
            tree = built.tree.with_values(means.astype(rows.dtype))
            rows.map(AddTrees(tree, rows.width, 1, True, True, built.tree.from_nodes))
            half = rows.reduce(TreeLoss(objective)).fetch().trained
            loss = 2 * half / objective.unit / objective.unit
        record.done(loss=loss, converged=number == numbers[-1])
        yield tree, built.tree.gains
