"""Kalman filters over many series, which lie end to end in a table: values, then regressors.

A model is A(B) Δ (y − trend − X β) = M(B) e, where Δ is the differencing. A and M are each the
product of a plain and a seasonal polynomial, given by reflection coefficients: any values between
−1 and 1 make A stationary and M invertible. The shocks' variance, the trend's one coefficient and
β have closed forms, by generalised least squares, so the filters solve for them.

No series is split between shards. Its owner writes the bits of its results and the others leave
zeros, so a sum collects them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpugnok.arrays import Array
from gpugnok.ops.base import Reduction

#: The columns of `Jobs.table`. The first four count a model's coefficients, in their order.
AR, MA, SEASONAL_AR, SEASONAL_MA, DIFFERENCES, SEASONAL_DIFFERENCES, INTERCEPT = range(7)
FIRST_ROW, LENGTH = 7, 8
#: Whether the filter carries the state's whole covariance. If it does not, each missing value gets
#: an indicator regressor, a pulse, which gives the same likelihood (Gómez, Maravall and Peña).
FULL_FILTER, PULSES = 9, 10
#: The autocorrelations in the Ljung–Box statistic.
LAGS = 11
COLUMNS = 12

#: The last axis of `Jobs.baselines`. A column is read as value × FACTOR − HEIGHT. The filters take
#: SLOPE times each regressor from the series, and its own SLOPE for each step.
FACTOR, HEIGHT, SLOPE = range(3)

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


class ScratchShape(NamedTuple):
    """What suffices for any one job: lines of one length, and further cells for its sums."""

    lines: int
    length: int
    cells: int


@dataclass(frozen=True, eq=False)
class Jobs:
    """Pairs of a series and a model's orders, in the order of their rows.

    Unless it resumes from a state, a series starts with a value that is present. Regressors are
    read only in the rows whose value is present.
    """

    #: int64, a row for each job.
    table: Array
    #: Of shape (jobs, columns, 3). What `Likelihoods` solves for is added to them, so they change
    #: no likelihood, but keep digits that the sums would cancel. A FACTOR of 0 drops a regressor.
    baselines: Array
    season: int

    def __len__(self) -> int:
        return len(self.table)

    def take(self, chosen: Array) -> "Jobs":
        return Jobs(self.table[chosen], self.baselines[chosen], self.season)

    def within(self, first_row: int, count: int) -> tuple[int, int]:
        """The range of the jobs whose series are among these rows."""
        first, stop = np.searchsorted(self.table[:, FIRST_ROW], (first_row, first_row + count))
        return int(first), int(stop)

    @property
    def width(self) -> int:
        return self.baselines.shape[1]

    @cached_property
    def sizes(self) -> Array:
        return state_sizes(self.table, self.season)

    @property
    def scratch_shape(self) -> ScratchShape:
        table = self.table
        covariance = (rows_lost(table, self.season) + self.sizes + 1) * table[:, FULL_FILTER]
        lines = LINES + int((covariance + table[:, PULSES]).max()) + self.width - 1
        terms = int(table[:, PULSES].max()) + self.width + 1
        cells = 3 * terms + terms * (terms + 1) // 2 + 3 * int(table[:, LAGS].max())
        return ScratchShape(lines, int(self.sizes.max()) + 1, cells)


class Probes(NamedTuple):
    """The last three axes of each are (2, axes, jobs): both sides of a point, along each axis.

    All are zero on the axes past a job's last, or past its first if it has no coefficients.
    """

    #: (log variance + mean log F) / 2, where F is a prediction's variance in units of the shocks'.
    #: That is the negative log-likelihood of one value, less a constant. It is infinite where
    #: rounding broke the filter.
    nll: Array
    #: What to add to the baselines: the trend, and then each regressor's SLOPE. The trend belongs
    #: to the series' SLOPE after differencing, and otherwise to its HEIGHT.
    solved: Array
    #: Their variances, or zero for one that is dropped. Without differencing, the first is that of
    #: the mean at which all regressors, before their HEIGHT is taken, are zero.
    variances: Array


@dataclass(frozen=True, eq=False)
class Likelihoods(Reduction[Probes]):
    """Each job's likelihood around a point."""

    jobs: Jobs
    #: Shape (3, axes, jobs): each reflection coefficient moved down, moved up, and in place.
    points: Array
    #: Without this, only the NLL is given.
    with_solution: bool = False
    #: A column is dropped if the earlier ones leave at most this share of its sum of squares, or at
    #: most `rounding` for each value.
    collinear: float = 1e-12
    rounding: float = 0.0
    divisible = False

    @property
    def n_accumulators(self) -> int:
        return self.points[:2].size * (1 + 2 * self.jobs.width * self.with_solution)

    def decode(self, accumulators: Array) -> Probes:
        cells, width = accumulators.view(np.float64), self.jobs.width
        fields = cells.reshape(-1, *self.points[:2].shape)
        return Probes(fields[0], fields[1 : 1 + width], fields[1 + width :])


class FilterResult(NamedTuple):
    variance: Array
    nll: Array
    #: The values that entered the likelihood.
    counted: Array
    #: Of the standardised residuals, with gaps closed up.
    ljung_box: Array
    #: For each job in turn, one step past its end: the state, over the series' FACTOR; a direction
    #: in which the series left the state unknown, or zeros; and the rows of the covariance's upper
    #: triangle.
    states: Array
    #: If asked for, the one-step errors of each job in turn; NaN where a value was not counted.
    residuals: Array


@dataclass(frozen=True, eq=False)
class FinalStates(Reduction[FilterResult]):
    """Filter each series, less its baselines, to its end. That gives all that forecasts need.

    It solves for nothing, and every job has FULL_FILTER set.
    """

    jobs: Jobs
    #: Reflection coefficients, of shape (axes, jobs).
    points: Array
    #: States to resume from, as in `FilterResult`. A value in the unknown direction of one is
    #: passed over, as a stored state has too little to learn from it.
    initial: Array | None = None
    #: Then no job may have LAGS.
    with_residuals: bool = False
    divisible = False

    @cached_property
    def offsets(self) -> Array:
        """Where each job's state begins, after the heads of all, and where the last ends. A second
        row has the same for the residuals."""
        counts = state_cells(self.jobs.sizes), self.jobs.table[:, LENGTH] * self.with_residuals
        ends = np.append(0, np.cumsum(counts)) + HEAD * len(self.jobs)
        return np.stack([ends[: len(self.jobs) + 1], ends[len(self.jobs) :]])

    @property
    def n_accumulators(self) -> int:
        return int(self.offsets[1, -1])

    def decode(self, accumulators: Array) -> FilterResult:
        heads, states, residuals = np.split(accumulators.view(np.float64), self.offsets[:, 0])
        variance, nll, count, ljung_box = heads.reshape(HEAD, -1)
        return FilterResult(variance, nll, count, ljung_box, states, residuals)
