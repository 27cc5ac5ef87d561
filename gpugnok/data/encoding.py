"""Imputing and scaling, learnt from training rows and applied as rows are read."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.errors import InputError


@dataclass(frozen=True, eq=False)
class Encoding:
    """A value becomes ((fill if it is missing, else itself) − shift) × factor, of type `dtype`."""

    #: A row for each column: fill, shift, factor.
    rules: Array
    dtype: DType

    @classmethod
    def identity(cls, width: int, dtype: DType) -> Self:
        return cls(np.tile([np.nan, 0.0, 1.0], (width, 1)), dtype)

    @property
    def factors(self) -> Array:
        return self.rules[:, 2]

    def encode(self, points: Array) -> Array:
        return (points - self.rules[:, 1]) * self.rules[:, 2]

    def decode(self, points: Array) -> Array:
        return points / self.rules[:, 2] + self.rules[:, 1]


def learn_encoding(
    columns: Iterable[tuple[str, Array]], weights: Array | None, standardize: bool, dtype: DType
) -> tuple[Encoding, int]:
    """Fill with the weighted mean and, if asked, scale to unit variance. Also counts the fills.

    Columns come as (how to name it in an error, float64 values without infinities).
    """
    rules, missing = [], 0
    for title, values in columns:
        known = ~np.isnan(values)
        missing += len(values) - int(np.count_nonzero(known))
        if weights is not None:
            known &= weights > 0
        if not known.any():
            raise InputError(f"{title} is NULL in every training row; leave it out")
        mean, deviation = _spread(values[known], None if weights is None else weights[known])
        scaled = standardize and deviation > np.finfo(np.float64).tiny
        rules.append((mean, mean if standardize else 0.0, 1 / deviation if scaled else 1.0))
    return Encoding(np.array(rules), dtype), missing


def _spread(values: Array, weights: Array | None) -> tuple[float, float]:
    low, high = values.min(), values.max()
    if low == high:  # a rounded mean would leave a deviation that scaling blows up
        return low, 0.0
    size = max(-low, high)
    unit = values / size  # squares of these neither overflow nor vanish
    mean = np.average(unit, weights=weights)
    return mean * size, np.sqrt(np.average((unit - mean) ** 2, weights=weights)) * size
