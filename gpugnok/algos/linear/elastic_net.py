"""The minimum of a quadratic under an elastic-net penalty, to rounding.

Coordinate descent finds roughly which coefficients are not zero, but crawls where columns are
correlated. With their signs fixed the objective is a quadratic, so Newton steps then finish the
work, and drop each coefficient that reaches zero. The two alternate until the optimality (KKT)
conditions hold for every coefficient.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from gpugnok.algos.linear.moments import column_lengths
from gpugnok.arrays import Array
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.jit import compiled

# A gradient's rounding, for each unit of the terms that it adds.
_ROUNDING = 16 * float(np.finfo(np.float64).eps)

# Coordinate descent stops at this relative change, or after this many sweeps. One sweep in
# `_FULL_SWEEP` also visits the coefficients that are zero.
_ROUGH, _SWEEPS, _FULL_SWEEP = 1e-4, 100, 10

# Added to a unit diagonal, so that dependent columns have a Newton step too. It falls with each
# iteration, so that nearly dependent ones converge.
_FIRST_DAMPING, _LEAST_DAMPING, _DAMPING_STEP = 1e-8, 1e-14, 16.0

# Tried beyond the first coefficient that reaches zero, to drop many at once.
_LONGER_STEPS = (1.0, 0.5, 0.25, 0.125)


class Minimum(NamedTuple):
    coefficients: Array
    iterations: int
    converged: bool


def minimise_quadratic(
    gram: Array,
    linear: Array,
    l1: Array | float,
    l2: Array | float,
    *,
    positive: bool = False,
    start: Array | None = None,
    max_iter: int = 1000,
) -> Minimum:
    """Minimise b·gram·b / 2 − linear·b + Σ l1·|b| + Σ l2·b² / 2. `gram` may be singular."""
    lengths = column_lengths(np.diag(gram) + l2)
    lines = np.ascontiguousarray(gram / lengths / lengths[:, None])
    problem = _Problem(lines, linear / lengths, False, lengths, l1, l2, positive)
    return problem.minimise(start, max_iter)


def minimise_residual(
    x: Array,
    y: Array,
    l1: Array | float,
    l2: Array | float,
    *,
    positive: bool = False,
    start: Array | None = None,
    max_iter: int = 1000,
) -> Minimum:
    """The same for |y − x·b|² / 2. However wide `x` is, no matrix is larger than it."""
    lengths = column_lengths(np.einsum("ij,ij->j", x, x) + l2)
    lines = np.divide(x.T, lengths[:, None], order="C")
    return _Problem(lines, y, True, lengths, l1, l2, positive).minimise(start, max_iter)


class _Problem:
    """A problem whose columns have unit length, their L2 penalty included.

    `lines` has a row for each coefficient: that of the Gram matrix or, `by_rows`, the column of x.
    So `wanted − b·lines` is the negative gradient in the first case, and the residual in the other.
    """

    def __init__(
        self,
        lines: Array,
        wanted: Array,
        by_rows: bool,
        lengths: Array,
        l1: Array | float,
        l2: Array | float,
        positive: bool,
    ) -> None:
        self._lines, self._wanted, self._by_rows = lines, np.ascontiguousarray(wanted), by_rows
        self._lengths, self._positive = lengths, positive
        self._l1, self._l2 = l1 / lengths, l2 / lengths / lengths
        self._squares = np.einsum("ij,ij->i", lines, lines) if by_rows else np.diag(lines).copy()
        self._size = (
            np.sqrt(self._squares.max()) * np.linalg.norm(wanted)
            if by_rows
            else np.abs(wanted).max()
        )

    def minimise(self, start: Array | None, max_iter: int) -> Minimum:
        b = np.zeros(len(self._lines)) if start is None else start * self._lengths
        b[(self._squares <= 0) | ~np.isfinite(b) | (self._positive & (b < 0))] = 0
        if self._by_rows and not b.any():
            self._follow_path(b)
        damping = _FIRST_DAMPING
        for iteration in range(1, max_iter + 1):
            self._descend_coordinates(b, self._l1)
            self._descend_support(b, damping)
            b[np.abs(b) <= self._rounding(b) / 16] = 0
            if self._is_optimal(b):
                return Minimum(b / self._lengths, iteration, True)
            damping = max(damping / _DAMPING_STEP, _LEAST_DAMPING)
        return Minimum(b / self._lengths, max_iter, False)

    def _remainder(self, b: Array) -> Array:
        support = np.flatnonzero(b)
        return self._wanted - b[support] @ self._lines[support]

    def _pull(self, b: Array) -> Array:
        """The negative gradient of all but the L1 penalty."""
        remainder = self._remainder(b)
        return (self._lines @ remainder if self._by_rows else remainder) - self._l2 * b

    def _rounding(self, b: Array) -> float:
        return float(_ROUNDING * (self._size + np.abs(b).sum()))

    def _is_optimal(self, b: Array) -> bool:
        pull = self._pull(b)
        at_zero = (pull if self._positive else np.abs(pull)) - self._l1
        excess = np.where(b == 0, at_zero, np.abs(pull - self._l1 * np.sign(b)))
        return bool(excess.max() <= 2 * self._rounding(b))

    def _follow_path(self, b: Array) -> None:
        """Lower the penalty by halves, which keeps the support from outgrowing the rows."""
        ratios = np.abs(self._pull(b)) / np.where(self._l1 > 0, self._l1, np.inf)
        highest = int(np.frexp(ratios.max())[1]) - 2
        for power in range(highest, max(highest - 16, 0), -1):
            self._descend_coordinates(b, np.ldexp(self._l1, power))

    def _descend_coordinates(self, b: Array, l1: Array) -> None:
        _sweep(
            *(self._lines, self._remainder(b), self._by_rows, self._squares),
            *(l1, self._l2, self._positive, self._rounding(b), b),
        )

    def _descend_support(self, b: Array, damping: float) -> None:
        """Newton steps on the coefficients that are not zero, until one keeps all their signs."""
        support = np.flatnonzero(b)
        pull = self._pull(b)[support] - self._l1[support] * np.sign(b[support])
        while len(support) and np.abs(pull).max() > self._rounding(b):
            now, (times, solve) = b[support], self._hessian(support, damping)
            step = solve(pull)
            step += solve(pull - times(step))  # this takes out most of the damping's effect
            has_kink = (self._l1[support] > 0) | self._positive
            with np.errstate(divide="ignore", over="ignore"):
                reach = np.where(has_kink & (np.sign(step) == -np.sign(now)), -now / step, np.inf)
            first = min(float(reach.min()), 1.0)
            sizes = [first, *(size for size in _LONGER_STEPS if size > first)]
            moves = [np.where(reach <= size, -now, size * step) for size in sizes]
            move = max(moves, key=lambda move: move @ (pull - times(move) / 2))
            b[support] += move
            if first == 1:
                return
            kept = b[support] != 0
            if kept.all():  # only a step that is not finite drops nothing
                return
            support, pull = support[kept], (pull - times(move))[kept]

    def _hessian(
        self, support: Array, damping: float
    ) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
        """Functions that multiply by the Hessian of these coefficients, and divide by it."""
        lines, l2 = self._lines[support], self._l2[support]
        if self._by_rows and len(support) > lines.shape[1]:  # the Woodbury identity
            diagonal = l2 + max(damping, _FIRST_DAMPING**1.5)
            divided = lines / diagonal[:, None]
            inner = _solver(lines.T @ divided, 1.0)
            return (
                lambda v: lines @ (v @ lines) + l2 * v,
                lambda v: v / diagonal - divided @ inner(v @ divided),
            )
        hessian = lines @ lines.T if self._by_rows else lines[:, support]
        hessian.flat[:: len(support) + 1] += l2
        return hessian.dot, _solver(hessian, damping)


def _solver(matrix: Array, damping: float) -> Callable[[Array], Array]:
    """Rounding may have left the matrix a little indefinite, which more damping cures."""
    while True:
        damped = matrix.copy(order="F")
        damped.flat[:: len(matrix) + 1] += damping
        factor, failed = lapack.dpotrf(damped, overwrite_a=True, clean=False)
        if not failed or not np.isfinite(damping):
            return lambda v, factor=factor: lapack.dpotrs(factor, v)[0]  # type: ignore[misc]
        damping *= _DAMPING_STEP


@compiled
def _sweep(
    lines: Array, remainder: Array, by_rows: bool, squares: Array, l1: Array, l2: Array,
    positive: bool, rounding: float, b: Array,
) -> None:  # fmt: skip
    """Cyclic coordinate descent. A pull within rounding of the L1 penalty leaves an exact zero."""
    length, left, settled = lines.shape[1], simd.pointer_to(remainder), False
    for sweep in range(_SWEEPS):
        full, largest, change = settled or sweep % _FULL_SWEEP == 0, 0.0, 0.0
        for j in range(len(b)):
            if squares[j] <= 0 or (b[j] == 0 and not full):
                continue
            line = simd.advance(simd.pointer_to(lines), j * length)
            if by_rows:
                sums = simd.load_first(line, 0, 0)
                for i in range(0, length, simd.lanes(line)):
                    x, r = (
                        simd.load_first(line, i, length - i),
                        simd.load_first(left, i, length - i),
                    )
                    sums = simd.fma(x, r, sums)
                pull = simd.total(sums) + squares[j] * b[j]
            else:
                pull = left[j] + squares[j] * b[j]
            excess = (pull if positive else abs(pull)) - l1[j]
            best = (excess if pull > 0 else -excess) / (squares[j] + l2[j])
            best = best if excess > rounding else 0.0
            if best != b[j]:
                moved = best - b[j]
                for i in range(length):
                    left[i] -= moved * line[i]
                b[j], change = best, max(change, abs(moved))
            largest = max(largest, abs(best))
        settled = change <= _ROUGH * largest
        if settled and full:
            return
