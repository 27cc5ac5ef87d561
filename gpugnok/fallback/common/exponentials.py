"""exp and log1p on vectors, good to a unit or two in the last place. libm would not vectorise."""

import math
from typing import Any

from llvmlite import ir

from gpugnok.fallback.runtime.simd import broadcast, fused_multiply_add, typed_intrinsic

# ln 2 in two parts, the first so short that its product with any exponent is exact.
_LN2_HIGH = 45426 / 65536
_LN2_LOW = 1.4286068203094172321e-06


class _Floats:
    """Arithmetic on one vector type, where a Python number stands for a constant."""

    def __init__(self, builder: Any, vector: Any) -> None:
        self.builder, self.vector = builder, vector
        self.double = isinstance(vector.element, ir.DoubleType)
        self.integers = ir.VectorType(ir.IntType(64 if self.double else 32), vector.count)
        self.fraction_bits, self.bias = (52, 1023) if self.double else (23, 127)

    def of(self, number: Any) -> Any:
        if not isinstance(number, int | float):
            return number
        return broadcast(self.builder, self.vector.element(number), self.vector.count)

    def whole(self, number: int) -> Any:
        return broadcast(self.builder, self.integers.element(number), self.vector.count)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return fused_multiply_add(self.builder, *map(self.of, (a, b, c)))

    def polynomial(self, x: Any, coefficients: list[float]) -> Any:
        value: Any = coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            value = self.fma(value, x, coefficient)
        return value

    @property
    def rounder(self) -> float:
        """Adding this leaves a small number's nearest integer in the low bits."""
        return 1.5 * 2.0**self.fraction_bits

    def power_of_two(self, exponent_bits: Any) -> Any:
        biased = self.builder.add(exponent_bits, self.whole(self.bias))
        return self.builder.bitcast(
            self.builder.shl(biased, self.whole(self.fraction_bits)), self.vector
        )


@typed_intrinsic
def exp(_: Any, x: Any) -> Any:
    """For x ≤ 0. Where the result would be subnormal it is 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x, floats = values[0], _Floats(builder, values[0].type)
        rounded = floats.fma(x, 1 / math.log(2), floats.rounder)
        n = builder.fsub(rounded, floats.of(floats.rounder))
        rest = floats.fma(n, -_LN2_LOW, floats.fma(n, -_LN2_HIGH, x))
        series = [1 / math.factorial(i) for i in range(14 if floats.double else 8)]
        power = floats.power_of_two(builder.bitcast(rounded, floats.integers))
        result = builder.fmul(floats.polynomial(rest, series), power)
        vanishes = builder.fcmp_ordered("<", x, floats.of((2 - floats.bias) * math.log(2)))
        return builder.select(vanishes, floats.of(0.0), result)

    return x(x), emit


@typed_intrinsic
def log1p(_: Any, x: Any) -> Any:
    """For x ≥ 0. With 1 + x = 2ⁿ·m and m near 1, it is n·ln 2 + 2·atanh((m − 1) / (m + 1))."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x, floats = values[0], _Floats(builder, values[0].type)
        bits = builder.bitcast(floats.fma(x, math.sqrt(2), math.sqrt(2)), floats.integers)
        n = builder.sub(
            builder.lshr(bits, floats.whole(floats.fraction_bits)), floats.whole(floats.bias)
        )
        shrink = floats.power_of_two(builder.sub(floats.whole(0), n))
        above = floats.fma(x, shrink, builder.fsub(shrink, floats.of(1.0)))  # m − 1
        u = builder.fdiv(above, builder.fadd(above, floats.of(2.0)))
        series = [2 / (2 * i + 1) for i in range(11 if floats.double else 5)]
        atanh = builder.fmul(u, floats.polynomial(builder.fmul(u, u), series))
        narrow = ir.VectorType(ir.IntType(32), x.type.count)
        count = builder.sitofp(builder.trunc(n, narrow) if floats.double else n, x.type)
        return floats.fma(count, math.log(2), atanh)

    return x(x), emit
