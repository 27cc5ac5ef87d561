"""The metric that boosting's early stopping may watch in place of the loss."""

from collections.abc import Callable

import numpy as np

from gpugnok.algos.metrics import scoring
from gpugnok.engine.partitions import Partitions
from gpugnok.ops.base import RowBuffer
from gpugnok.ops.common.metrics import ResidualSums
from gpugnok.ops.tree.ensemble import ScaleSums
from gpugnok.ops.tree.gradients import LossKind, MarkValidationRows, TreeObjective

_LOG_LINKS = LossKind.POISSON, LossKind.TWEEDIE


def metric_of_sums(name: str, rows: Partitions, objective: TreeObjective) -> Callable[[], float]:
    """What it gives scores the rows' sums as they then are: those held out, if there are any."""
    marking = MarkValidationRows(objective)
    truth = marking.writes
    scale = ScaleSums(objective.base, 1, objective.kind in _LOG_LINKS, objective.has_offsets)
    rows.map(marking)
    weights = rows.fetch(truth[1])

    if name in scoring.OF_CLASSES:
        metric = scoring.class_scorer(name, rows, weights, True, truth)
    else:
        counted = np.flatnonzero(weights)
        targets, weights = (
            rows.fetch(truth[0])[counted].astype(float),
            weights[counted].astype(float),
        )
        deviations = targets - np.average(targets, weights=weights)
        total, variance = weights.sum(), np.array([np.average(deviations**2, weights=weights)])

        def metric(scores: RowBuffer, /) -> float:
            op = ResidualSums(scores, truth=truth)
            return scoring.of_residuals(name, rows, op, total, variance)

    rows.map(marking)  # a fetch takes its row buffer away

    def score() -> float:
        rows.map(scale)
        return metric(scale.output)

    return score
