"""Least squares for many groups of rows at once."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpugnok.algos.linear import moments
from gpugnok.algos.linear.least_squares import LeastSquaresProblem, Solution, normal_equations
from gpugnok.arrays import Array
from gpugnok.engine.partitions import Partitions
from gpugnok.fixedpoint import LOW_BITS, Scale
from gpugnok.ops.common.sampling import TakeRows
from gpugnok.ops.linear.gram import GroupGram, GroupReach, triangle

#: The most features and targets that the batched pass takes.
MOST_COLUMNS = 63

# Each thread or device holds 16 bytes for every sum. More groups than fit take further passes.
_MOST_SUMS = 4 << 20


class GroupSolutions(NamedTuple):
    """Arrays have a first axis over neighbouring groups."""

    first: int
    solutions: Solution
    #: False for a group that must be fitted alone: to refine it, or to learn what is wrong with it.
    reliable: Array
    rows: Array
    mean: Array
    gram: Array


def least_squares_by_group(
    rows: Partitions, problem: LeastSquaresProblem, first_rows: Array, first_targets: Array
) -> Iterator[GroupSolutions]:
    """A row's last target is its group's number.

    Each group is summed about its own first row and on its own scale, so that one group's wild
    values cost the others no digits.
    """
    scale, epsilon = Scale.for_terms(np.ones(1), rows.count), moments.EPSILON
    step = _MOST_SUMS // triangle(rows.width + first_targets.shape[1] + 1)
    for first in range(0, len(first_rows), step):
        taken = rows.reduce(TakeRows(first_rows[first : first + step], rows.width)).fetch()
        shifts = np.hstack([taken.values, first_targets[first : first + step]])
        reach = rows.reduce(GroupReach(first, shifts)).fetch()
        shrinks = np.ldexp(1.0, np.minimum(-np.frexp(reach)[1], 1000))
        sums, usable = rows.reduce(GroupGram(first, shifts, shrinks, scale)).fetch()
        lengths = np.column_stack([shrinks, np.ones(len(shrinks))])
        with np.errstate(all="ignore"):  # a group that goes wrong is not reliable
            # In a very long group, one wild value may leave the integers too coarse.
            squares = np.diagonal(sums, axis1=1, axis2=2)
            rounding = squares[:, -1:] * 2.0**-LOW_BITS / scale.factors
            usable &= np.all((rounding <= 100 * epsilon * squares[:, :-1]) | (reach == 0), axis=1)
            count, mean, gram = moments.centre(sums / lengths[:, None] / lengths[:, :, None])
            mean += shifts
            usable &= np.isfinite(gram).all(axis=(1, 2))
        solutions, reliable = normal_equations(problem, count, count, mean, gram, epsilon=epsilon)
        yield GroupSolutions(first, solutions, reliable & usable, count, mean, gram)
