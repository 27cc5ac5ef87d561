"""Tables with no more rows than columns.

Their Gram matrix would be larger than the rows themselves, singular, and cubic in the columns to
solve. So the rows come to the host, and least squares and PCA use their singular vectors.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from gpugnok.algos.linear.moments import LEAST_SHARE
from gpugnok.arrays import Array
from gpugnok.data.statistics import Statistics
from gpugnok.data.tables.base import Table
from gpugnok.engine.partitions import Partitions
from gpugnok.fixedpoint import AccumulatorOverflow
from gpugnok.ops.common.sampling import TakeRows

# Up to this width any solve is quick, and moments serve every shape.
_NARROW = 128


def suits(columns: Statistics) -> bool:
    return len(columns.mean) >= max(columns.rows, _NARROW + 1)


@dataclass(frozen=True, eq=False)
class FewRows:
    """Stands in for a `Summary`: the rows of positive weight, with any targets beside them."""

    rows: int
    weight: float
    mean: Array
    #: √w, and √w·(x − mean), for each row.
    roots: Array
    deviations: Array
    row_epsilon: float

    @classmethod
    def take(cls, rows: Partitions, targets: Table | None) -> Self:
        given = rows.placement.weights
        numbers = np.arange(rows.count) if given is None else np.flatnonzero(given)
        values, weights = rows.reduce(TakeRows(numbers, rows.width)).fetch()
        if targets is not None:
            beside = [targets.column(at)[numbers].astype(rows.dtype) for at in range(targets.width)]
            values = np.column_stack([values, *beside])
        weight, roots, first = float(weights.sum()), np.sqrt(weights), values[0].copy()
        with np.errstate(over="ignore", invalid="ignore"):
            values -= first  # a constant column becomes exactly zero
            offset = weights / weight @ values
            values -= offset
            values *= roots[:, None]
            if not np.isfinite(np.vdot(values, values)):
                raise AccumulatorOverflow
        epsilon = float(np.finfo(rows.dtype).eps)
        return cls(len(numbers), weight, first + offset, roots, values, epsilon)

    def weighted(self, centred: bool) -> Array:
        """The rows times √w, about their mean or about zero."""
        return self.deviations if centred else self.deviations + np.outer(self.roots, self.mean)


class Singular(NamedTuple):
    """`left * values @ right` is the matrix, as far as the vectors go."""

    left: Array
    #: All of them, largest first.
    values: Array
    right: Array


def singular(matrix: Array, count: int) -> Singular:
    """The first `count` vectors. The rows' Gram matrix is quicker, if it loses few digits."""
    squares, vectors = np.linalg.eigh(matrix @ matrix.T)
    squares, left = np.maximum(squares[::-1], 0), vectors[:, ::-1][:, :count].copy()
    if count and squares[count - 1] > LEAST_SHARE * squares[0] > np.finfo(np.float64).tiny:
        values = np.sqrt(squares)
        return Singular(left, values, left.T @ matrix / values[:count, None])
    right, values, left = np.linalg.svd(matrix.T, full_matrices=False)
    return Singular(left[:count].T, values, right.T[:count])
