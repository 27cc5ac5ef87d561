"""Kalman filters over many series, which lie end to end in one float64 column.

A model is A(B) Δ (y − trend) = M(B) e, where Δ is the differencing. A and M are each the product
of a plain and a seasonal polynomial, given by reflection coefficients: any values between −1 and
1 make A stationary and M invertible. The shocks' variance and the trend's one coefficient have
closed forms, so the filters solve for them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpugnok.arrays import Array
from gpugnok.ops.base import Reduction

#: The columns of `Jobs.table`. The first four count a model's coefficients, in their order.
AR, MA, SEASONAL_AR, SEASONAL_MA, DIFFERENCES, SEASONAL_DIFFERENCES, INTERCEPT = range(7)
FIRST_ROW, LENGTH, HAS_GAPS = range(7, 10)
COLUMNS = 10

#: Series are scaled to about 1, so a variance below this is rounding.
LEAST_VARIANCE = 1e-28
#: Lines of working memory that either filter needs, each one longer than the state.
LINES = 8
#: The cells before each state in the accumulators of `FinalStates`.
HEAD = 4


def rows_lost(orders: Array, season: int) -> Array:
    """The degree of the differencing: how many values only fix where a series starts."""
    return orders[:, DIFFERENCES] + season * orders[:, SEASONAL_DIFFERENCES]


def state_sizes(orders: Array, season: int) -> Array:
    past = orders[:, AR] + season * orders[:, SEASONAL_AR] + rows_lost(orders, season)
    return np.maximum(past, orders[:, MA] + season * orders[:, SEASONAL_MA] + 1)


def state_cells(sizes: Array) -> Array:
    """The values in a stored state: two vectors and a triangle."""
    return 2 * sizes + sizes * (sizes + 1) // 2


@dataclass(frozen=True, eq=False)
class Jobs:
    """Pairs of a series and a model's orders. A series starts with a value that is present."""

    #: int64, a row for each job.
    table: Array
    #: For each job, the height and slope of a line to take from the series first. It changes no
    #: result but the trend's coefficient, and keeps digits that the sums would cancel.
    baselines: Array
    season: int

    def __len__(self) -> int:
        return len(self.table)

    def take(self, chosen: Array) -> "Jobs":
        return Jobs(self.table[chosen], self.baselines[chosen], self.season)

    @cached_property
    def sizes(self) -> Array:
        return state_sizes(self.table, self.season)

    def scratch_shape(self, with_covariance: Array | bool) -> tuple[int, int]:
        """The count and the length of the lines that suffice for any one job."""
        extra = (rows_lost(self.table, self.season) + self.sizes + 1) * with_covariance
        return LINES + int(extra.max()), int(self.sizes.max()) + 1


@dataclass(frozen=True, eq=False)
class Likelihoods(Reduction[Array]):
    """Each job's NLL on both sides of a point, along each axis: shape (2, axes, jobs).

    The NLL is (log variance + mean log F) / 2, where F is a prediction's variance in units of
    the shocks'. That is the negative log-likelihood of one value, less a constant. It is infinite
    where rounding broke the filter, and zero on the axes past a job's last, or past its first
    if it has no coefficients.
    """

    jobs: Jobs
    #: Shape (3, axes, jobs): each reflection coefficient moved down, moved up, and in place.
    points: Array
    divisible = False

    @property
    def n_accumulators(self) -> int:
        return self.points[:2].size

    def decode(self, accumulators: Array) -> Array:
        return accumulators.view(np.float64).reshape(self.points[:2].shape)


class FilterResult(NamedTuple):
    variance: Array
    nll: Array
    #: The values that entered the likelihood.
    counted: Array
    #: The trend, added to the baseline's slope after differencing, and otherwise to its height.
    trend: Array
    #: For each job in turn, one step past its end: the state; a direction in which the series
    #: left the state unknown, or zeros; and the rows of the covariance's upper triangle.
    states: Array


@dataclass(frozen=True, eq=False)
class FinalStates(Reduction[FilterResult]):
    """Filter each series to its end, which gives all that forecasts need."""

    jobs: Jobs
    #: Reflection coefficients, of shape (axes, jobs).
    points: Array
    divisible = False

    @cached_property
    def offsets(self) -> Array:
        """Where each job's state begins, after the heads of all, and where the last ends."""
        return np.append(0, np.cumsum(state_cells(self.jobs.sizes))) + HEAD * len(self.jobs)

    @property
    def n_accumulators(self) -> int:
        return int(self.offsets[-1])

    def decode(self, accumulators: Array) -> FilterResult:
        heads, states = np.split(accumulators.view(np.float64), self.offsets[:1])
        variance, nll, count, trend = heads.reshape(HEAD, -1)
        return FilterResult(variance, nll, count, trend, states)
