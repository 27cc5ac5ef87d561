"""Where a binary logistic fit would end if its rows were normally distributed.

The log loss is the mean of log(1 + exp(score)) less the mean of y × score. Moments give the second
term exactly, and the first depends only on how the scores are spread. A score is a sum over many
columns, so it is often nearly normal, and then that term is an integral in one dimension. Its
minimum costs no pass, and is a far better start than coefficients of zero.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from gpugnok.algos.linear.lbfgs import Preconditioner
from gpugnok.arrays import Array

# Past this deviation of the scores, the fit hangs on the few rows near the border, not on moments.
_WIDEST_SCORES = 8.0
_MOST_STEPS = 12
_TOLERANCE = 1e-4

# The trapezoid rule over a standard normal: good to ten digits for scores up to the widest.
_NODES = np.linspace(-8, 8, 161)
_MASSES = np.exp(-np.square(_NODES) / 2) / np.exp(-np.square(_NODES) / 2).sum()


class Guess(NamedTuple):
    position: Array
    #: By the Hessian that normal rows would have there.
    precondition: Preconditioner


def guess(
    mean: Array,
    covariance: Array,
    with_label: Array,
    ridge: Array,
    start: Array,
    solver: Callable[[Array], Preconditioner],
) -> Guess | None:
    """Newton's method, given the moments of x and the mean of y·x. None where no normal rows
    could part the classes so well."""
    position = start
    for _ in range(_MOST_STEPS):
        along = covariance @ position
        deviation = np.sqrt(max(along @ position, 0.0))
        if not deviation <= _WIDEST_SCORES:
            break
        probabilities = special.expit(mean @ position + deviation * _NODES)
        hessians = _MASSES * probabilities * (1 - probabilities)
        hessian, first, second = hessians.sum(), hessians @ _NODES, hessians @ np.square(_NODES)

        # A row is the mean, plus `axis` times its standardised score, plus an independent rest.
        axis = along / (deviation or 1.0)
        cross = np.outer(axis, first * mean + (second - hessian) / 2 * axis)
        solve = solver(
            hessian * (covariance + np.outer(mean, mean)) + cross + cross.T + np.diag(ridge)
        )
        gradient = _MASSES @ probabilities * mean + hessian * along - with_label + ridge * position
        step = solve(gradient)
        position = position - step
        if step @ gradient <= _TOLERANCE**2:
            return Guess(position, solve)
    return None
