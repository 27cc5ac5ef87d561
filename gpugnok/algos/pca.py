"""Principal components, from moments."""

from typing import NamedTuple

import numpy as np

from gpugnok.algos import moments
from gpugnok.algos.moments import Spectrum, Summary
from gpugnok.arrays import Array
from gpugnok.data.statistics import Statistics
from gpugnok.engine.partitions import Partitions

# As for least squares, three digits may be lost to the columns' correlations before a second pass.
_LEAST_SHARE = 1e-3


class Components(NamedTuple):
    #: A row for each kept component.
    directions: Array
    #: Σ w·(projection)² for every component, kept or not, largest first.
    squares: Array


def principal_components(
    summary: Summary, wanted: int | float, source: tuple[Partitions, Statistics] | None
) -> Components:
    """`wanted` is a count, or the share of variance to exceed."""
    squares, vectors = np.linalg.eigh(summary.products)
    squares, directions = np.maximum(squares[::-1], 0), vectors.T[::-1]
    if squares[_count(squares, wanted) - 1] < _LEAST_SHARE * squares[0]:
        # Small components drown in an eigendecomposition's rounding, but not in a factor's.
        spectrum = Spectrum.of(summary.products, summary.sum_epsilon)
        factor, _ = spectrum.factor()
        if source is not None and spectrum.least_share < _LEAST_SHARE:
            back, whiten = spectrum.whitening()
            found = moments.remeasure(*source, whiten, np.ones(len(whiten)))
            factor, _ = moments.refined_factor(found.products, back)
        order = np.argsort(-np.diag(summary.products), kind="stable")  # graded, for small values
        _, values, ordered = np.linalg.svd(factor[:, order])
        squares, directions = np.square(values), ordered[:, np.argsort(order)]
    return Components(_with_stable_signs(directions[: _count(squares, wanted)]), squares)


def _count(squares: Array, wanted: int | float) -> int:
    if isinstance(wanted, int):
        return wanted
    if not squares.any():
        return 1
    return min(
        int(np.searchsorted(np.cumsum(squares), wanted * squares.sum(), "right")) + 1, len(squares)
    )


def _with_stable_signs(directions: Array) -> Array:
    """The largest entry is made positive, as in scikit-learn; of near ties, the first."""
    sizes = np.abs(directions)
    leading = np.argmax(sizes >= (1 - 1e-4) * sizes.max(axis=1, keepdims=True), axis=1)
    return directions * np.sign(directions[np.arange(len(directions)), leading])[:, None]
