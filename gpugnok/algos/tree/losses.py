"""The losses of boosting, in one table. A row's gradient and hessian are in the kernels, under its
`LossKind`; all else that differs between losses is here."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpugnok.arrays import Array
from gpugnok.ops.tree.gradients import LossKind, TreeObjective

_LONGEST_LOG_ODDS = 30.0


@dataclass(frozen=True)
class Loss:
    #: Makes leaves' values from their Newton steps. None takes a quantile of their residuals.
    step: Callable[[Array, TreeObjective], Array] | None
    #: Bounds a row's hessian, given a bound on the sizes that the pass counts. None where it is 1.
    max_hessian: Callable[[float], float] | None = None
    #: Whether gradients are within those sizes, rather than within 1.
    is_unbounded: bool = False
    #: Whether outliers are clipped in the search for splits, and made good in the leaves.
    clips: bool = False
    #: Whether a leaf's quantile is followed by one step along the gradient there (Friedman, 2001).
    steps_from_quantile: bool = False
    #: The powers of the objective's unit that the loss and the hessian are multiplied by.
    loss_power: int = 0
    hessian_power: int = 0
    #: Where the loss is nearly flat, a Newton step is far too long. So a leaf needs this hessian,
    #: for each unit of a typical row's weight.
    min_hessian: float = 0.0


def _mean_residual(steps: Array, objective: TreeObjective) -> Array:
    return steps / objective.unit


def _log_of_mean(steps: Array, objective: TreeObjective) -> Array:
    """Upwards Newton overshoots, and the exact step is known."""
    return np.where(steps > 0, np.log1p(np.abs(steps)), steps)


def _shortest_step(steps: Array, objective: TreeObjective) -> Array:
    """The shortest of Newton's step, Fisher scoring's and the exact one. Each follows from the
    first. In a leaf of zeros, the others would drive the mean down too fast."""
    power, tiny = objective.parameter, 2.0**-52
    fisher = np.maximum(steps / np.maximum(1 - (power - 1) * steps, tiny), -1.0)
    return np.where(steps > 0, np.minimum(steps, _log_of_mean(fisher, objective)), fisher)


def _log_odds(steps: Array, objective: TreeObjective) -> Array:
    if (outputs := len(objective.base)) > 1:
        # Every class steps at once, and only their differences count (Friedman, 2001).
        steps = steps * ((outputs - 1) / outputs)
    return np.minimum(np.maximum(steps, -_LONGEST_LOG_ODDS), _LONGEST_LOG_ODDS)


_LOG_LOSS = Loss(_log_odds, lambda peak: 0.25, min_hessian=1e-3)

LOSSES = {
    LossKind.SQUARED: Loss(_mean_residual, is_unbounded=True, clips=True, loss_power=2),
    LossKind.QUANTILE: Loss(None, loss_power=1),
    LossKind.POISSON: Loss(_log_of_mean, lambda peak: 2 * peak, is_unbounded=True, hessian_power=1),
    LossKind.HUBER: Loss(None, is_unbounded=True, steps_from_quantile=True, loss_power=2),
    LossKind.TWEEDIE: Loss(
        _shortest_step, lambda peak: 2 * peak, is_unbounded=True, hessian_power=1
    ),
    LossKind.LOGISTIC: _LOG_LOSS,
    LossKind.SOFTMAX: _LOG_LOSS,
}
