"""L-BFGS on top of a preconditioner that can be renewed. Renewed at every step, it is
Newton's method."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from gpugnok.arrays import Array
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History

#: Multiplies by an estimate of the inverse Hessian.
Preconditioner = Callable[[Array], Array]

_MEMORY = 30
_MOST_TRIALS = 30
# The sharpest curvature of these last steps sets the scale; one flat step would make it overshoot.
_SCALING_PAIRS = 3
# The decrement falls unevenly, so its rate is estimated from at least this many steps.
_RATE_STEPS = 5


class Point(NamedTuple):
    """Positions and gradients are vectors."""

    position: Array
    value: float
    gradient: Array


#: Nocedal's correction pair: a step s, the gradient's change y over it, and the curvature s·y.
_Correction = tuple[Array, Array, float]


class Objective(Protocol):
    #: The relative rounding of a value.
    epsilon: float

    def evaluate(self, position: Array, for_hessian: bool) -> Point:
        """The value is infinite where it cannot be computed."""


class Preconditioners(Protocol):
    #: The iterations that may have a new preconditioner. The first has one in any case.
    renewals: range
    #: About how many evaluations a new one costs.
    renewal_cost: int
    #: Whether a new one is the exact Hessian, for which the evaluation before it must prepare.
    exact: bool

    def at(self, iteration: int) -> Preconditioner:
        """At the point that was evaluated last."""


class Minimum(NamedTuple):
    position: Array
    value: float
    history: History
    #: The last step, and the objective's slope along it.
    step: Array
    slope: float


def minimise(
    rows: Partitions, objective: Objective, preconditioners: Preconditioners, start: Point,
    *, max_iter: int, tol: float,
) -> Minimum:  # fmt: skip
    """Stops when the Newton decrement, √(gᵀH⁻¹g), is at most `tol`, or only rounding is left.

    Unlike the size of the gradient, the decrement does not depend on the columns' units.
    """
    history, here, goal = History(), start, tol**2
    corrections: deque[_Correction] = deque(maxlen=_MEMORY)
    scalings: deque[float] = deque(maxlen=_SCALING_PAIRS)
    decrements: list[float] = []
    precondition, renewals = preconditioners.at(0), preconditioners.renewals
    for iteration, record in enumerate(rows.iterations(max_iter, history)):
        step = _direction(here.gradient, corrections, precondition, min(scalings or (1.0,)))
        slope = float(step.dot(here.gradient))
        decrements.append(-slope)
        if iteration in renewals and not _ends_within(
            preconditioners.renewal_cost // 2, decrements, goal
        ):
            for memory in (corrections, scalings, decrements):
                memory.clear()
            precondition = preconditioners.at(iteration)
            step = -precondition(here.gradient)
            slope = float(step.dot(here.gradient))
        if record.done(loss=here.value, converged=-slope <= goal):
            if tol < 1e-2:  # so short a step needs no check
                here = here._replace(position=here.position + step)
            continue

        for_hessian = preconditioners.exact and iteration + 1 in renewals
        there = _line_search(objective, here, step, slope, for_hessian)
        if there is None:
            record.converged = -slope <= 1000 * objective.epsilon * here.value
            break
        moved, change = there.position - here.position, there.gradient - here.gradient
        if (curvature := moved.dot(change)) > 0:
            if (ratio := _curvature_ratio(here, there, moved, objective.epsilon)) != 1:
                change *= ratio
                curvature = moved.dot(change)
            corrections.append((moved, change, curvature))
            scalings.append(curvature / change.dot(precondition(change)))
        here = there
    return Minimum(here.position, here.value, history, step, slope)


def _ends_within(steps: int, decrements: list[float], goal: float) -> bool:
    """Whether the squared decrement has reached the goal, or will if it keeps its recent rate."""
    now = decrements[-1]
    if now <= goal or not _RATE_STEPS <= steps < len(decrements):
        return now <= goal
    return now * now <= goal * decrements[-1 - steps]


def _curvature_ratio(here: Point, there: Point, moved: Array, epsilon: float) -> float:
    """The curvature at a step's end over its mean along the step, from a cubic through both ends.

    A log loss flattens as the coefficients grow, so the mean would keep every step too short.
    """
    drop = here.value - there.value
    if drop < 1e3 * epsilon * here.value:  # the values have too few digits to tell
        return 1.0
    before, after = moved.dot(here.gradient), moved.dot(there.gradient)
    return float(min(max(1 + (6 * drop + 3 * (before + after)) / (after - before), 0.3), 1.0))


def _direction(
    gradient: Array, corrections: deque[_Correction], precondition: Preconditioner, scaling: float
) -> Array:
    """−H⁻¹g by the two-loop recursion. `scaling` fits the preconditioner to recent curvature."""
    weights = []
    for moved, change, curvature in reversed(corrections):
        weights.append(weight := moved.dot(gradient) / curvature)
        gradient = gradient - change * weight
    step = precondition(gradient) * -scaling
    for moved, change, curvature in corrections:
        step -= moved * (weights.pop() + change.dot(step) / curvature)
    return step


def _line_search(
    objective: Objective, here: Point, step: Array, slope: float, for_hessian: bool
) -> Point | None:
    """Backtrack to a point that is better, or give None where rounding hides whether any is."""
    length, noise = 1.0, 16 * objective.epsilon * here.value
    for _ in range(_MOST_TRIALS):
        position = here.position + (step if length == 1 else length * step)
        there = objective.evaluate(position, for_hessian)
        rise = there.value - here.value
        if rise < min(1e-4 * length * slope, -noise):  # Armijo's condition
            return there
        slope_there = float(step.dot(there.gradient))
        if rise <= noise:  # values cannot tell the points apart, but slopes still may
            if abs(slope_there) <= -0.9 * slope:
                return there
            if slope_there < 0 or length < 0.1:
                return None
        # The slope's zero, if it is linear in between.
        share = slope / (slope - slope_there) if math.isfinite(rise) and slope_there > 0 else 0.1
        length *= min(max(share, 0.1), 0.5)
    return None
