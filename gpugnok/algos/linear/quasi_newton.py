"""L-BFGS on top of a preconditioner that the objective may renew. Renewed at every step, it is
Newton's method."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from gpugnok.arrays import Array
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History

#: Multiplies by an estimate of the inverse Hessian.
Preconditioner = Callable[[Array], Array]

_MEMORY = 30
_MOST_TRIALS = 30
# The sharpest curvature of these last steps sets the scale; one flat step would make it overshoot.
_SCALING_PAIRS = 3
# The decrement falls unevenly, so fewer steps than these show no pace.
_PACE_STEPS = 5


class Point(NamedTuple):
    """Positions and gradients are vectors."""

    position: Array
    value: float
    gradient: Array


class _Pair(NamedTuple):
    """A step, and the change of the gradient over it."""

    moved: Array
    change: Array
    #: Their dot product.
    curvature: float
    #: What the preconditioner must be multiplied by to match that curvature.
    scaling: float


class Objective(Protocol):
    #: The relative rounding of a value.
    epsilon: float
    #: About how many evaluations a new preconditioner costs.
    renewal_cost: int

    def renews(self, iteration: int) -> bool:
        """Whether this iteration may have a new preconditioner. The first has one in any case."""

    def evaluate(self, position: Array, iteration: int) -> Point:
        """The value is infinite where it cannot be computed."""

    def preconditioner(self, iteration: int) -> Preconditioner:
        """At the point that was evaluated last."""


class Minimum(NamedTuple):
    position: Array
    value: float
    history: History
    #: The last step, and the objective's slope along it.
    step: Array
    slope: float


def minimise(
    rows: Partitions, objective: Objective, start: Point, *, max_iter: int, tol: float
) -> Minimum:
    """Stops when the Newton decrement, √(gᵀH⁻¹g), is at most `tol`, or only rounding is left.

    Unlike the size of the gradient, the decrement does not depend on the columns' units.
    """
    history, here = History(), start
    pairs: deque[_Pair] = deque(maxlen=_MEMORY)
    precondition = objective.preconditioner(0)
    decrements: list[float] = []
    for iteration, record in enumerate(rows.iterations(max_iter, history)):
        step = -_two_loops(here.gradient, pairs, precondition)
        decrements.append(-float(np.add.reduce(step * here.gradient)))
        if objective.renews(iteration) and not _ends_within(
            objective.renewal_cost // 2, decrements, tol**2
        ):
            decrements.clear()
            precondition = objective.preconditioner(iteration)
            pairs.clear()
            step = -precondition(here.gradient)
        slope = float(step.dot(here.gradient))
        if record.done(loss=here.value, converged=-slope <= tol**2):
            if tol < 1e-2:  # so short a step needs no check
                here = here._replace(position=here.position + step)
            continue

        there = _search(objective, here, step, slope, iteration + 1)
        if there is None:
            record.converged = -slope <= 1000 * objective.epsilon * here.value
            break
        moved, change = there.position - here.position, there.gradient - here.gradient
        if (curvature := moved.dot(change)) > 0:
            if (bend := _bend(here, there, moved, objective.epsilon)) != 1:
                change *= bend
                curvature = moved.dot(change)
            scaling = curvature / change.dot(precondition(change))
            pairs.append(_Pair(moved, change, curvature, scaling))
        here = there
    return Minimum(here.position, here.value, history, step, slope)


def _ends_within(steps: int, decrements: list[float], goal: float) -> bool:
    """Whether the squared decrement has reached the goal, or will if it keeps its recent pace."""
    now = decrements[-1]
    if now <= goal or not _PACE_STEPS <= steps < len(decrements):
        return now <= goal
    return now * now <= goal * decrements[-1 - steps]


def _bend(here: Point, there: Point, moved: Array, epsilon: float) -> float:
    """The curvature at a step's end over its mean along the step, from a cubic through both ends.

    A log loss flattens as the slopes grow, so the mean would keep every next step too short.
    """
    drop = here.value - there.value
    if drop < 1e3 * epsilon * here.value:  # the values have too few digits to tell
        return 1.0
    before, after = moved.dot(here.gradient), moved.dot(there.gradient)
    return float(min(max(1 + (6 * drop + 3 * (before + after)) / (after - before), 0.3), 1.0))


def _two_loops(gradient: Array, pairs: deque[_Pair], precondition: Preconditioner) -> Array:
    """Nocedal's recursion, with the preconditioner rescaled to recent curvature."""
    weights = []
    for moved, change, curvature, _ in reversed(pairs):
        weights.append(moved.dot(gradient) / curvature)
        gradient = gradient - weights[-1] * change
    result = precondition(gradient)
    if pairs:
        result = result * min([pair.scaling for pair in list(pairs)[-_SCALING_PAIRS:]])
    for (moved, change, curvature, _), weight in zip(pairs, reversed(weights), strict=True):
        result = result + (weight - change.dot(result) / curvature) * moved
    return result


def _search(
    objective: Objective, here: Point, step: Array, slope: float, iteration: int
) -> Point | None:
    """Backtrack to a point that is better, or give None where rounding hides whether any is."""
    length, noise = 1.0, 16 * objective.epsilon * here.value
    for _ in range(_MOST_TRIALS):
        there = objective.evaluate(
            here.position + (step if length == 1 else length * step), iteration
        )
        rise, slope_there = there.value - here.value, float(step.dot(there.gradient))
        if rise < min(1e-4 * length * slope, -noise):
            return there
        if rise <= noise:  # values cannot tell the points apart, but slopes still may
            if abs(slope_there) <= -0.9 * slope:
                return there
            if slope_there < 0 or length < 0.1:
                return None
        # The slope's zero, if it is linear in between.
        share = slope / (slope - slope_there) if math.isfinite(rise) and slope_there > 0 else 0.1
        length *= min(max(share, 0.1), 0.5)
    return None
