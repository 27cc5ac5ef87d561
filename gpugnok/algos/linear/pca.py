"""Principal components, from moments."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from gpugnok.algos.linear import moments
from gpugnok.algos.linear.few_rows import FewRows, singular
from gpugnok.algos.linear.moments import LEAST_SHARE, Spectrum, Summary
from gpugnok.arrays import Array
from gpugnok.data.statistics import Statistics
from gpugnok.engine.partitions import Partitions

# With this many columns for each wanted component, it is quicker to find those alone.
_COLUMNS_A_COMPONENT = 8


class Components(NamedTuple):
    #: A row for each kept component.
    directions: Array
    #: Σ w·(projection)² for each, largest first, and for all the others together.
    squares: Array
    rest: float


def principal_components(
    summary: Summary | FewRows, wanted: int | float, source: tuple[Partitions, Statistics] | None
) -> Components:
    """`wanted` is a count, or the share of variance to exceed."""
    if isinstance(summary, FewRows):
        rows = summary.deviations
        if isinstance(wanted, float):
            wanted = _count(np.maximum(np.linalg.eigvalsh(rows @ rows.T)[::-1], 0), wanted)
        _, values, directions = singular(rows, wanted)
        return _leading(directions, np.square(values), wanted)

    squares, directions = _eigen(summary.products, wanted)
    if squares[_count(squares, wanted) - 1] < LEAST_SHARE * squares[0]:
        # Small components drown in an eigendecomposition's rounding, but not in a factor's.
        spectrum = Spectrum.of(summary.products, summary.sum_epsilon)
        factor, _ = spectrum.factor()
        if source and not moments.is_resolved(summary, summary.products, spectrum, source[1]):
            back, whiten = spectrum.whitening()
            found = moments.remeasure(*source, whiten, np.ones(len(whiten)))
            factor, _ = moments.refined_factor(found.gram, back)
        order = np.argsort(-np.diag(summary.products), kind="stable")  # graded, for small values
        _, values, ordered = np.linalg.svd(factor[:, order])
        squares, directions = np.square(values), ordered[:, np.argsort(order)]
    return _leading(directions, squares, _count(squares, wanted))


def _eigen(gram: Array, wanted: int | float) -> tuple[Array, Array]:
    """Values, largest first, and a row for each. Unwanted values may come as one last sum."""
    width = len(gram)
    if isinstance(wanted, int) and wanted * _COLUMNS_A_COMPONENT <= width:
        squares, vectors = linalg.eigh(gram, subset_by_index=(width - wanted, width - 1))
        if len(squares) == wanted:  # LAPACK can lose some of a cluster of equal values
            squares = np.append(squares[::-1], np.trace(gram) - squares.sum())
            return np.maximum(squares, 0), vectors.T[::-1]
    squares, vectors = np.linalg.eigh(gram)
    return np.maximum(squares[::-1], 0), vectors.T[::-1]


def _leading(directions: Array, squares: Array, count: int) -> Components:
    rest = float(squares[count:].sum())
    return Components(_with_stable_signs(directions[:count]), squares[:count], rest)


def _count(squares: Array, wanted: int | float) -> int:
    if isinstance(wanted, int):
        return wanted
    if not squares.any():
        return 1
    short = int(np.searchsorted(np.cumsum(squares), wanted * squares.sum(), "right"))
    return min(short + 1, len(squares))


def _with_stable_signs(directions: Array) -> Array:
    """The largest entry is made positive, as in scikit-learn; of near ties, the first."""
    sizes = np.abs(directions)
    leading = np.argmax(sizes >= (1 - 1e-4) * sizes.max(axis=1, keepdims=True), axis=1)
    return directions * np.sign(directions[np.arange(len(directions)), leading])[:, None]
