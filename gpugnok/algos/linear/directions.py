"""Quasi-Newton steps: each rule refines an estimate of the Hessian from the steps already taken."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpugnok.algos.linear.elastic_net import minimise_quadratic
from gpugnok.arrays import Array

# L-BFGS remembers this many steps, or fewer where they would take more than this many bytes.
_MOST_PAIRS, _LEAST_PAIRS, _PAIRS_BYTES = 30, 5, 1 << 27
# The sharpest curvature of these last steps sets the scale; one flat step would make it overshoot.
_SCALING_PAIRS = 3


class Preconditioner(NamedTuple):
    """An estimate of the Hessian."""

    #: Multiplies by its inverse.
    solve: Callable[[Array], Array]
    #: Under an L1 penalty this is given, unless the estimate is diagonal.
    matrix: Array | None = None
    #: Whether it ignores how the columns are correlated.
    diagonal: bool = False


class Lbfgs:
    """For a smooth objective."""

    def __init__(self, preconditioner: Preconditioner, size: int) -> None:
        self._solve = preconditioner.solve
        #: Nocedal's correction pairs: a step s, the gradient's change y over it, and s·y.
        self._pairs: deque[tuple[Array, Array, float]] = deque(
            maxlen=min(max(_PAIRS_BYTES // (16 * size), _LEAST_PAIRS), _MOST_PAIRS)
        )
        self._scalings: deque[float] = deque(maxlen=_SCALING_PAIRS)

    def step(self, position: Array, gradient: Array) -> tuple[Array, float]:
        """The step, and its first-order change of the objective: minus the squared decrement."""
        step = self._two_loops(gradient)
        return step, float(step.dot(gradient))

    def move(self, position: Array, step: Array) -> Array:
        return position + step

    def learn(self, moved: Array, change: Array, curvature: float) -> None:
        self._pairs.append((moved, change, curvature))
        self._scalings.append(curvature / change.dot(self._solve(change)))

    def _two_loops(self, gradient: Array) -> Array:
        """−H⁻¹g."""
        weights = []
        for moved, change, curvature in reversed(self._pairs):
            weights.append(weight := moved.dot(gradient) / curvature)
            gradient = gradient - change * weight
        step = self._solve(gradient) * -min(self._scalings or (1.0,))
        for moved, change, curvature in self._pairs:
            step -= moved * (weights.pop() + change.dot(step) / curvature)
        return step


class OrthantWise(Lbfgs):
    """For an L1 penalty with no matrix: Andrew and Gao's OWL-QN. A step stops at each zero.

    Only an unknown that leaves zero must follow its own slope. Making the others do so too, as the
    original does, would undo what L-BFGS has learnt of their correlations.
    """

    def __init__(self, preconditioner: Preconditioner, l1: Array) -> None:
        super().__init__(preconditioner, len(l1))
        self._l1, self._free = l1, l1 >= 0

    def step(self, position: Array, gradient: Array) -> tuple[Array, float]:
        slopes, at_zero = steepest_slopes(position, gradient, self._l1), position == 0
        step = self._two_loops(slopes)
        step[at_zero & (step * slopes >= 0) & (self._l1 > 0)] = 0
        self._free = ~at_zero | (step != 0)
        return step, float(step.dot(slopes))

    def move(self, position: Array, step: Array) -> Array:
        moved = position + step
        moved[(moved * position < 0) & (self._l1 > 0)] = 0
        return moved

    def learn(self, moved: Array, change: Array, curvature: float) -> None:
        """The curvature that matters is that among the unknowns that can move."""
        super().learn(moved, change * self._free, curvature)


class ProximalNewton(Lbfgs):
    """For an L1 penalty with a matrix: a step minimises the BFGS model plus the penalty exactly."""

    def __init__(self, preconditioner: Preconditioner, l1: Array) -> None:
        assert preconditioner.matrix is not None
        self._matrix, self._l1 = preconditioner.matrix, l1

    def step(self, position: Array, gradient: Array) -> tuple[Array, float]:
        linear = self._matrix @ position - gradient
        best = minimise_quadratic(self._matrix, linear, self._l1, 0.0, start=position)[0]
        step = best - position
        return step, float(step.dot(gradient) + self._l1.dot(np.abs(best) - np.abs(position)))

    def learn(self, moved: Array, change: Array, curvature: float) -> None:
        expected = self._matrix @ moved
        if (own := expected.dot(moved)) > 0:
            # The model is scaled down, never up: too little curvature only costs a backtrack.
            scaling = min(curvature / own, 1.0) ** 0.5
            removed = np.outer(expected, expected / own)
            self._matrix = scaling * (self._matrix - removed) + np.outer(change, change / curvature)


def steepest_slopes(position: Array, gradient: Array, l1: Array | None) -> Array:
    """The subgradient of least size, which is zero at the minimum."""
    if l1 is None:
        return gradient
    return gradient + np.where(position == 0, np.clip(-gradient, -l1, l1), l1 * np.sign(position))


def direction_rule(preconditioner: Preconditioner, l1: Array | None, size: int) -> Lbfgs:
    if l1 is None:
        return Lbfgs(preconditioner, size)
    return (OrthantWise if preconditioner.matrix is None else ProximalNewton)(preconditioner, l1)
