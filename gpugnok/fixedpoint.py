"""Turning float partial sums into integers, so that they merge the same in any order.

A pass leaves its result in one array of 64-bit integers, its *accumulators*. This module defines
the formats and decodes them; kernels/common/accumulators.cuh and fallback/common/accumulators.py
write them.

*Scaled sums* serve values with a known bound. A sum is multiplied by a power of two and kept in
two accumulators: its nearest integer, and `LOW_BITS` bits of the remainder.

*Exact sums* serve the odd scalar with no useful bound, such as a loss. A float64 is spread over
`EXACT_DIGITS` digits of 32 bits that span its whole range, so nothing is rounded.

*Ordered keys* are float64 bit patterns that sort as unsigned integers, for merging by maximum.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from gpugnok.arrays import Array

LOW_BITS = 28
EXACT_DIGITS = 66

#: Summed accumulators begin with a count of the partials that broke their bound or were not finite.
OVERFLOW_OFFSET = 0

_HIGH_BITS = 62
_INT64, _DOUBLE = np.dtype(np.int64), np.dtype(np.float64)
# NumPy converts a Python number at every use, which takes as long as a small operation.
_LOW_UNIT = np.array(2.0**-LOW_BITS)
_EXACT_ONE = 1 << 1075
_SIGN = np.uint64(1 << 63)


class AccumulatorOverflow(ArithmeticError):
    """A partial sum was not finite, or larger than the bound from which its scale was set."""


@dataclass(frozen=True)
class Scale:
    """The scaling of some sums over rows.

    A partial sum of r rows, times its factor, may be at most r × `row_limit`. Writers check
    that, and it alone proves that no total wraps.
    """

    factors: Array
    row_limit: float

    @classmethod
    def for_terms(cls, bounds: Array, rows: int) -> Self:
        """The finest scale for sums of `rows` terms, each at most its bound in size."""
        limit_exponent = _HIGH_BITS - rows.bit_length()
        _, exponents = np.frexp(np.asarray(bounds, np.float64))
        # One spare bit covers the rounding of the terms and of their float sums.
        powers = np.minimum(np.maximum(limit_exponent - 1 - exponents, -1000), 1000)
        return cls(np.ldexp(1.0, powers), 2.0**limit_exponent)

    @staticmethod
    @lru_cache(maxsize=16)
    def for_term(bound: float, rows: int) -> "Scale":
        """A scale with one factor for all sums."""
        return Scale.for_terms(np.array([bound]), rows)

    def decode(self, accumulators: Array) -> Array:
        """Read scaled sums, laid out as all high parts and then all low parts.

        The result has one row for each run of `len(factors)` sums.
        """
        half = len(accumulators) // 2
        parts = accumulators.view(_INT64).astype(_DOUBLE)
        sums = parts[half:] * _LOW_UNIT
        sums += parts[:half]
        return sums.reshape(-1, len(self.factors)) / self.factors


def check_overflow(accumulators: Array) -> None:
    if accumulators.item(OVERFLOW_OFFSET):
        raise AccumulatorOverflow


def decode_exact(accumulators: Array) -> float:
    """The float64 nearest to an exact sum."""
    digits, whole = accumulators.view(_INT64), 0
    for place in digits.nonzero()[0].tolist():
        whole += digits.item(place) << 32 * place
    try:
        return whole / _EXACT_ONE
    except OverflowError:
        raise AccumulatorOverflow from None


def decode_ordered(keys: Array) -> Array:
    return np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(np.float64)
