"""A quasi-Newton loop on top of a preconditioner that can be renewed. Renewed at every step, it
is Newton's method."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from gpugnok.algos.linear.directions import Lbfgs, Preconditioner, direction_rule
from gpugnok.arrays import Array
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History

_MOST_TRIALS = 30
# The decrement falls unevenly, so its rate is estimated from at least this many steps.
_RATE_STEPS = 5
# A diagonal preconditioner can miss a flat direction for a while, so this many decrements in a row
# must be small.
_DIAGONAL_STEPS = 3
# Two values that differ by less than this many roundings tell nothing.
_NOISE = 16


class Point(NamedTuple):
    """Positions and gradients are vectors. The value includes any L1 penalty; the gradient not."""

    position: Array
    value: float
    gradient: Array


class Convex(Protocol):
    #: The relative rounding of the rows' type.
    epsilon: float
    #: The L1 penalty on each unknown, if there is one.
    l1: Array | None

    def evaluate(self, position: Array, for_hessian: bool) -> Point:
        """The value is infinite where it cannot be computed."""

    def dispersion(self, value: float) -> float:
        """The unit in which the squared decrement is measured."""

    def rounding(self, value: float) -> float: ...


class Preconditioners(Protocol):
    def renewal_cost(self, iteration: int) -> int | None:
        """In evaluations, roughly. None if this iteration is to keep the one that it has."""

    def is_exact(self, iteration: int) -> bool:
        """Whether it would get the exact Hessian, for which the evaluation before must prepare."""

    def at(self, iteration: int, position: Array) -> Preconditioner:
        """At the point that was evaluated last."""


class Minimum(NamedTuple):
    point: Point
    #: The step that would come next, and the objective's slope along it.
    step: Array
    slope: float
    #: Where that step leads.
    beyond: Array


def minimise(
    rows: Partitions, objective: Convex, preconditioners: Preconditioners, start: Point,
    history: History, *, max_iter: int, tol: float,
) -> Minimum:  # fmt: skip
    """Stops when the Newton decrement, √(gᵀH⁻¹g), is at most `tol`, or only rounding is left.

    Unlike the size of the gradient, the decrement does not depend on the columns' units.
    `history` may hold earlier iterations, which count towards `max_iter`.
    """
    here, first, size = start, len(history.loss), len(start.position)
    estimate = preconditioners.at(first, here.position)
    rule, decrements = direction_rule(estimate, objective.l1, size), []
    for iteration, record in enumerate(rows.iterations(max_iter - first, history), first):
        goal = tol**2 * objective.dispersion(here.value)
        step, slope = rule.step(here.position, here.gradient)
        decrements.append(-slope)
        cost = preconditioners.renewal_cost(iteration) if iteration > first else None
        if cost is not None and not _ends_within(cost // 2, decrements, goal):
            estimate = preconditioners.at(iteration, here.position)
            rule = direction_rule(estimate, objective.l1, size)
            step, slope = rule.step(here.position, here.gradient)
            decrements = [-slope]
        decrement = max(decrements[-_DIAGONAL_STEPS:]) if estimate.diagonal else -slope
        if record.done(loss=here.value, converged=decrement <= goal or not slope):
            continue

        for_hessian = preconditioners.is_exact(iteration + 1)
        there = _line_search(objective, rule, here, step, slope, for_hessian)
        if there is None:
            record.converged = -slope <= max(goal, _NOISE * objective.rounding(here.value))
            break
        moved, change = there.position - here.position, there.gradient - here.gradient
        if (curvature := moved.dot(change)) > 0:
            if (ratio := _curvature_ratio(objective, here, there, moved)) != 1:
                change *= ratio
                curvature *= ratio
            rule.learn(moved, change, curvature)
        here = there
    return Minimum(here, step, slope, rule.move(here.position, step))


def _ends_within(steps: int, decrements: list[float], goal: float) -> bool:
    """Whether the squared decrement has reached the goal, or will if it keeps its recent rate."""
    now = decrements[-1]
    if now <= goal or not _RATE_STEPS <= steps < len(decrements):
        return now <= goal
    return now * now <= goal * decrements[-1 - steps]


def _curvature_ratio(objective: Convex, here: Point, there: Point, moved: Array) -> float:
    """The curvature at a step's end over its mean along the step, from a cubic through both ends.

    A log loss flattens as the coefficients grow, so the mean would keep every step too short.
    """
    drop = here.value - there.value
    if drop < 1e3 * objective.rounding(here.value):  # the values have too few digits to tell
        return 1.0
    if objective.l1 is not None:
        drop -= objective.l1.dot(np.abs(here.position) - np.abs(there.position))
    before, after = moved.dot(here.gradient), moved.dot(there.gradient)
    return float(min(max(1 + (6 * drop + 3 * (before + after)) / (after - before), 0.3), 1.0))


def slope_on_arrival(objective: Convex, here: Point, there: Point) -> float:
    """At the end of the line between two points, per its length. The objective is convex, so it
    has changed along that line by at most this."""
    moved = there.position - here.position
    if objective.l1 is None:
        return float(moved.dot(there.gradient))
    signs = np.sign(np.where(there.position == 0, here.position, there.position))
    return float(moved.dot(there.gradient + objective.l1 * signs))


def _line_search(
    objective: Convex, rule: Lbfgs, here: Point, step: Array, slope: float, for_hessian: bool
) -> Point | None:
    """Backtrack to a point that is better, or give None where rounding hides whether any is."""
    length, noise = 1.0, _NOISE * objective.rounding(here.value)
    for _ in range(_MOST_TRIALS):
        position = rule.move(here.position, step if length == 1 else length * step)
        there = objective.evaluate(position, for_hessian)
        rise = there.value - here.value
        if rise < min(1e-4 * length * slope, -noise):  # Armijo's condition
            return there
        slope_there = slope_on_arrival(objective, here, there) / length
        if rise <= noise:  # values cannot tell the points apart, but slopes still may
            clear = -slope > noise * objective.epsilon**0.5  # of the gradient's own rounding
            if abs(slope_there) <= -0.9 * slope or (clear and slope < slope_there < 0):
                return there
            if slope_there < 0 or (length < 0.1 and not clear):
                return None
        # The slope's zero, if it is linear in between.
        share = slope / (slope - slope_there) if math.isfinite(rise) and slope_there > 0 else 0.1
        length *= min(max(share, 0.1), 0.5)
    return None
