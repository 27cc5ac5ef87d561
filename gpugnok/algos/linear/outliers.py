"""Columns whose variance comes from a few far values.

Such rows supply nearly all of the loss's curvature along their column, but only until they are
fitted well, and then they supply none. Until then Newton's method takes tiny steps and sees a tiny
decrement, however much the other rows have to gain. So these columns get a centre and a scale from
their typical values, and a fit that seems to have converged tries a step of that scale.
"""

from typing import NamedTuple, Self

import numpy as np

from gpugnok.algos.linear.moments import Basis
from gpugnok.arrays import Array
from gpugnok.data.statistics import Statistics
from gpugnok.engine.partitions import Partitions
from gpugnok.ops.common.sampling import TakeRows

# A column is sampled if a value lies this many deviations out, or its mean this near to an end.
_FAR, _LOPSIDED = 7.0, 0.6
# It has outliers if its deviation is this many times its typical distance from the median.
_INFLATED = 16.0
# Where the sample shows no spread, a range this many times the usual column's marks outliers.
_WIDER_THAN_USUAL = 1000.0
_SAMPLE_ROWS, _WIDEST_SAMPLED = 256, 2500
# Sums are scaled for values up to this many typical distances, as long as those do not overflow.
_FINE_REACH = 2.0**24
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def sample_rows(rows: Partitions, count: int) -> tuple[Array, Array]:
    """The values and weights of up to `count` rows of positive weight, spread with no period."""
    weights = rows.placement.weights
    numbers = None if weights is None else np.flatnonzero(weights)
    total = rows.count if numbers is None else len(numbers)
    chosen = np.arange(min(count, total))
    if count < total:
        chosen = np.unique((chosen * _GOLDEN_RATIO % 1 * total).astype(np.int64))
    return rows.reduce(TakeRows(chosen if numbers is None else numbers[chosen], rows.width)).fetch()


class Outliers(NamedTuple):
    columns: Array
    medians: Array
    #: The median of the distances from the median that are not zero.
    scales: Array
    #: The greatest distance, in those scales.
    reaches: Array

    @classmethod
    def find(cls, rows: Partitions, columns: Statistics) -> Self:
        above, below = columns.high - columns.mean, columns.mean - columns.low
        far = np.maximum(above, below) > _FAR * columns.deviation
        suspects = np.flatnonzero(far | (np.minimum(above, below) < _LOPSIDED * columns.deviation))
        if not len(suspects):
            return cls(suspects, *np.empty((3, 0)))
        low, high = columns.low[suspects], columns.high[suspects]
        medians, scales = np.clip(0, low, high), np.zeros(len(suspects))
        if rows.width <= _WIDEST_SAMPLED:
            values = np.sort(sample_rows(rows, _SAMPLE_ROWS)[0].T[suspects])
            medians, count = values[:, values.shape[1] // 2], values.shape[1]
            distances = np.sort(np.abs(values - medians[:, None]))
            middles = (np.count_nonzero(distances == 0, axis=1) + count - 1) // 2
            scales = distances[np.arange(len(suspects)), middles]

        ranges = columns.high - columns.low
        usual = np.quantile(ranges[ranges > 0], 0.5, method="lower")
        scales[(scales == 0) & (high - low > _WIDER_THAN_USUAL * usual)] = usual
        found = (scales > 0) & (columns.deviation[suspects] > _INFLATED * scales)
        reaches = np.maximum(high - medians, medians - low)[found] / scales[found]
        return cls(suspects[found], medians[found], scales[found], reaches)

    def bases(self, plain: Basis) -> list[Basis]:
        """The last covers every value. Any before it resolves the typical values better."""
        if not len(self.columns):
            return [plain]
        shift, wide = plain.shift.copy(), plain.shrink.copy()
        shift[self.columns] = self.medians
        wide[self.columns] /= 2  # a median is at most twice as far from an end
        if self.reaches.max() <= _FINE_REACH:
            return [Basis(shift, wide)]
        fine = wide.copy()
        typical = np.ldexp(1.0, -np.frexp(_FINE_REACH * self.scales)[1])
        fine[self.columns] = np.maximum(wide[self.columns], typical)
        return [Basis(shift, fine), Basis(shift, wide)]
