"""Writing accumulators in the formats of fixedpoint.py, as kernels/common/accumulators.cuh does."""

from typing import Any

import numpy as np
from numpy import int64, uint64

from gpugnok.fallback.runtime.jit import inner
from gpugnok.fallback.runtime.simd import bits_of
from gpugnok.fixedpoint import LOW_BITS, OVERFLOW_OFFSET

Pointer = Any


@inner
def add_scaled(
    accumulators: Pointer, at: int, low_offset: int, sums: Pointer, factors: Pointer, count: int,
    limit: float,
) -> None:  # fmt: skip
    """Add `count` sums to the accumulators from `at` on, and clear them, with no branch."""
    overflows = 0
    for i in range(count):
        scaled = sums[i] * factors[i]
        sums[i] = 0
        fits = abs(scaled) <= limit
        overflows += not fits
        scaled = scaled if fits else 0.0
        whole = np.rint(scaled)
        accumulators[at + i] += uint64(int64(whole))
        accumulators[at + low_offset + i] += uint64(
            int64(np.rint((scaled - whole) * 2.0**LOW_BITS))
        )
    accumulators[OVERFLOW_OFFSET] += uint64(overflows)


@inner
def add_exact(accumulators: Pointer, at: int, value: float) -> None:
    bits = int64(bits_of(value))
    exponent = bits >> 52 & 0x7FF
    if exponent == 0x7FF:
        accumulators[OVERFLOW_OFFSET] += uint64(1)
        return
    mantissa = bits & (1 << 52) - 1 | (1 << 52 if exponent else 0)
    place = exponent if exponent else 1
    above = mantissa >> 32 - place % 32
    sign, digit = -1 if bits < 0 else 1, at + place // 32
    accumulators[digit] += uint64(sign * (mantissa << place % 32 & 0xFFFFFFFF))
    accumulators[digit + 1] += uint64(sign * (above & 0xFFFFFFFF))
    accumulators[digit + 2] += uint64(sign * (above >> 32))


@inner
def raise_to_key(accumulators: Pointer, at: int, value: float) -> None:
    """Keep the greater of an accumulator and the ordered key of `value`."""
    bits, sign = bits_of(value), uint64(1) << uint64(63)
    key = ~bits if bits & sign else bits | sign
    if key > accumulators[at]:
        accumulators[at] = key
