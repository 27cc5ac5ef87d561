"""BFGS on many small problems at once, with one evaluation of all of them a round.

Problems lie along the last axis. Each has its own step length and stops by itself. Sums run over
the first axis in order, so a problem's path depends neither on the others nor on trailing zeros.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np

from gpugnok.arrays import Array

#: Takes the numbers of some problems and a point for each; gives their values and gradients.
Objective = Callable[[Array, Array], tuple[Array, Array]]

# The share of the predicted decrease that a step must deliver (Armijo's rule).
_SUFFICIENT = 1e-4
# Values are of order 1, so a decrease below this is lost in their rounding.
_RESOLUTION = 1e-13


def total(terms: Array) -> Array:
    """The sum over the first axis. NumPy's own changes its order with the array's shape."""
    return reduce(np.add, terms)


class BatchedBfgs:
    """The axes should be scaled to curvatures near 1. No step exceeds `max_step` on any axis."""

    def __init__(self, objective: Objective, start: Array, tol: float, max_step: float) -> None:
        axes, count = start.shape
        #: Each problem's best point so far, and its value.
        self.points, self.values = start.copy(), np.full(count, np.inf)
        #: The problems that have not stopped. The arrays below cover only these.
        self.live = np.arange(count)
        self._objective, self._tol, self._max_step = objective, tol, max_step
        self._gradients, self._steps = np.zeros((2, axes, count))
        self._inverses = np.repeat(np.eye(axes)[:, :, None], count, axis=2)

    def advance(self) -> None:
        """Try every live problem's step: take it and plan the next, or shorten it."""
        live, steps = self.live, self._steps
        trial = self.points[:, live] + steps
        values, gradients = self._objective(live, trial)
        with np.errstate(all="ignore"):
            gain, predicted = self.values[live] - values, -total(self._gradients * steps)
            taken = (gain >= _SUFFICIENT * predicted) & np.isfinite(values)
            changes = np.where(taken, gradients - self._gradients, 0)
            self._update_inverses(np.where(taken, steps, 0), changes)
            self._gradients = gradients = np.where(taken, gradients, self._gradients)
            self.points[:, live[taken]], self.values[live[taken]] = trial[:, taken], values[taken]

            onward = -total(self._inverses * gradients[:, None])
            onward *= np.minimum(self._max_step / np.abs(onward).max(axis=0), 1)
            interpolated = np.fmin(np.fmax(predicted / (2 * (predicted - gain)), 0.1), 0.5)
            self._steps = np.where(taken, onward, steps * interpolated)
            going = np.abs(gradients).max(axis=0) > self._tol
            going &= -total(gradients * self._steps) > _RESOLUTION
        if not going.all():
            self.live, self._inverses = live[going], self._inverses.compress(going, axis=2)
            self._gradients = self._gradients.compress(going, axis=1)
            self._steps = self._steps.compress(going, axis=1)

    def _update_inverses(self, steps: Array, changes: Array) -> None:
        curvature = total(steps * changes)
        weight = np.where(curvature > 0, 1 / curvature, 0)
        pulled = total(self._inverses * changes[:, None])
        other = weight * (steps * ((1 + weight * total(changes * pulled)) / 2) - pulled)
        # Negative curvature allows no BFGS update, so the next step is lengthened instead.
        other = np.where(curvature < 0, steps * (-0.5 / total(steps * self._gradients)), other)
        update = steps[:, None] * other
        self._inverses += update + update.swapaxes(0, 1)
