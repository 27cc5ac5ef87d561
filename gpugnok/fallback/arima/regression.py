"""Generalised least squares on filtered columns, as in `kernels/arima/regression.cuh`.

The terms are in this order: a pulse for each missing value, the trend, the regressors, and last
the series itself. Each cell is a register, with a lane for each model.
"""

from typing import Any, NamedTuple

from gpugnok.fallback.runtime.jit import inner
from gpugnok.fallback.runtime.simd import REGISTER_BYTES, advance, fma, load, multiply, store

LANES = REGISTER_BYTES // 8


class Regression(NamedTuple):
    pulses: int
    regressors: int
    #: The series' place among the terms.
    last: int
    #: A cell for each term: its error in this step, and its coefficient.
    errors: Any
    solved: Any
    #: The row of each pulse. These are plain numbers.
    gaps: Any
    #: The rows of a lower triangle: sums of the products of two terms' errors, over the variance.
    gram: Any


@inner
def get(values: Any, at: int) -> Any:
    return load(values, at * LANES)


@inner
def put(values: Any, at: int, register: Any) -> None:
    store(values, at * LANES, register)


@inner
def regression_in(cells: Any, pulses: int, regressors: int) -> Regression:
    last = pulses + 1 + regressors
    step = (last + 1) * LANES
    solved, gaps, gram = advance(cells, step), advance(cells, 2 * step), advance(cells, 3 * step)
    return Regression(pulses, regressors, last, cells, solved, gaps, gram)


@inner
def cell(row: int, column: int) -> int:
    return row * (row + 1) // 2 + column


@inner
def clear_gram(terms: Regression) -> None:
    for at in range(cell(terms.last + 1, 0) * LANES):
        terms.gram[at] = 0.0


@inner
def add_errors(terms: Regression, error: Any, trend_error: Any, inverse: Any) -> None:
    """The other terms' errors are in their cells already."""
    put(terms.errors, terms.pulses, trend_error)
    put(terms.errors, terms.last, error)
    at = 0
    for i in range(terms.last + 1):
        weighted = multiply(get(terms.errors, i), inverse)
        for j in range(i + 1):
            put(terms.gram, at, fma(weighted, get(terms.errors, j), get(terms.gram, at)))
            at += 1


@inner
def eliminate(terms: Regression, lane: int, collinear: float, least: float) -> None:
    """Gaussian elimination. The diagonal is left with the pivots' inverses, or with zero for a term
    that is dropped, and ends with the residual sum of squares."""
    gram, squares = advance(terms.gram, lane), advance(terms.errors, lane)
    for j in range(terms.last):
        squares[j * LANES] = gram[cell(j, j) * LANES]
    for j in range(terms.last):
        pivot = gram[cell(j, j) * LANES]
        kept = pivot > collinear * squares[j * LANES] and pivot > least
        inverse = 1 / pivot if kept else 0.0
        gram[cell(j, j) * LANES] = inverse
        for i in range(j + 1, terms.last + 1):
            ratio = gram[cell(i, j) * LANES] * inverse
            for k in range(j + 1, i + 1):
                gram[cell(i, k) * LANES] -= ratio * gram[cell(k, j) * LANES]


@inner
def substitute(terms: Regression, lane: int) -> None:
    """After elimination, the coefficients of the trend and the regressors."""
    gram, solved = advance(terms.gram, lane), advance(terms.solved, lane)
    for j in range(terms.last - 1, terms.pulses - 1, -1):
        left = gram[cell(terms.last, j) * LANES]
        for i in range(j + 1, terms.last):
            left -= gram[cell(i, j) * LANES] * solved[i * LANES]
        solved[j * LANES] = left * gram[cell(j, j) * LANES]


@inner
def variance_ratio(terms: Regression, lane: int, first: int) -> float:
    """After elimination, the variance of a weighted sum of coefficients, over that of the shocks.
    The weights, from the term `first` on, are in the errors' cells, which this overwrites."""
    gram, weights, total = advance(terms.gram, lane), advance(terms.errors, lane), 0.0
    for j in range(first, terms.last):
        scaled = weights[j * LANES] * gram[cell(j, j) * LANES]
        total += scaled * weights[j * LANES]
        for i in range(j + 1, terms.last):
            weights[i * LANES] -= gram[cell(i, j) * LANES] * scaled
    return total
