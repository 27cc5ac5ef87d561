"""The Hessian of a model's mean loss, by its unknowns: exactly, or from a sample of the rows."""

import math
from contextlib import suppress
from itertools import combinations

import numpy as np
from scipy import special

from gpugnok.algos.linear import moments
from gpugnok.algos.linear.objective import Objective
from gpugnok.arrays import Array, DType
from gpugnok.fixedpoint import AccumulatorOverflow
from gpugnok.ops.linear.gram import ClassPair
from gpugnok.ops.linear.logistic import probabilities_row_buffer

#: Past this many unknowns a matrix costs more to hold and factor than it saves.
LARGEST_MATRIX = 2500
# The exact Hessian takes a pass for each pair of classes, and is not made past this many.
_MOST_PAIRS = math.comb(50, 2)
# With more classes than that there are few rows to an unknown, so a smaller matrix is the limit.
_LARGEST_SAMPLED = 1000


def fits_matrix(objective: Objective) -> bool:
    """Whether a matrix of all the unknowns is worth its cost."""
    few = math.comb(objective.classes, 2) <= _MOST_PAIRS
    return len(objective.ridges) <= min(LARGEST_MATRIX, math.inf if few else _LARGEST_SAMPLED)


def exact_passes(objective: Objective) -> int | None:
    """None where the exact Hessian is out of reach."""
    passes = max(math.comb(objective.classes, 2), 1)
    return passes if passes <= _MOST_PAIRS and fits_matrix(objective) else None


def exact_hessian(objective: Objective, dtype: DType) -> Array:
    """At the point that was last evaluated `for_hessian`, summed in `dtype`.

    It is a sum of Gram matrices, one for each pair of classes, so nothing cancels.
    """
    classes, size = objective.classes, objective.size
    row_buffer = probabilities_row_buffer(classes)
    if classes <= 2:
        return _gram(objective, ClassPair(row_buffer, 0, classes - 1), dtype) / objective.weight
    blocks = np.zeros((classes, classes, size, size))
    for a, b in combinations(range(classes), 2):
        gram = _gram(objective, ClassPair(row_buffer, a, b), dtype)
        blocks[a, b] = blocks[b, a] = -gram
    blocks[np.diag_indices(classes)] = -blocks.sum(axis=1)
    return _by_contrasts(objective, blocks) / objective.weight


def sampled_hessian(objective: Objective, position: Array, values: Array, weights: Array) -> Array:
    """For several classes, on the host: one product in place of a pass for each pair."""
    classes, size, dtype = objective.classes, objective.size, objective.rows.dtype
    design, shares = _sampled(objective, position, values, weights)
    lengths = moments.column_lengths(np.square(design).sum(axis=0))
    design = (design / lengths).astype(dtype)

    spread = (shares.astype(dtype)[:, :, None] * design[:, None, :]).reshape(len(design), -1)
    blocks = -(spread.T @ spread).astype(float).reshape(classes, size, classes, size).swapaxes(1, 2)
    blocks[np.diag_indices(classes)] = 0
    blocks[np.diag_indices(classes)] = -blocks.sum(axis=1)
    return _by_contrasts(objective, blocks * np.outer(lengths, lengths))


def sampled_blocks(objective: Objective, position: Array, values: Array, weights: Array) -> Array:
    """Only each class's own block of that, before the contrasts."""
    design, shares = _sampled(objective, position, values, weights)
    shares *= 1 - shares
    return np.stack([shares.T @ (design * column[:, None]) for column in design.T], axis=1)


def _sampled(
    objective: Objective, position: Array, values: Array, weights: Array
) -> tuple[Array, Array]:
    """The rows, times the roots of their shares of the weight; and their probabilities."""
    centred = np.column_stack([values - objective.origin, np.ones(len(values))])
    shares = special.softmax(centred @ objective.scores_at(position).T, axis=1)
    shares[shares < 1e-7] = 0  # their products would be subnormal, and slow
    if objective.null.class_weights is not None:  # the rows' classes are not at hand
        weights = weights * (shares @ objective.null.class_weights)
    return objective.by_unknowns(centred) * np.sqrt(weights / weights.sum())[:, None], shares


def _by_contrasts(objective: Objective, blocks: Array) -> Array:
    """One matrix, from a block for each two classes."""
    if objective.rotated:
        for _ in range(2):
            blocks = np.tensordot(objective.contrasts, blocks, (0, 1))
    return blocks.swapaxes(1, 2).reshape(len(objective.ridges), -1)


def _gram(objective: Objective, pair: ClassPair, dtype: DType) -> Array:
    def summed(basis: moments.Basis) -> Array:
        basis = moments.Basis(basis.shift.astype(dtype), basis.shrink.astype(dtype))
        gram = objective.gram(basis, objective.max_weight, pair)
        return objective.by_unknowns(objective.by_unknowns(gram).T)

    for fine in objective.bases[:-1]:
        with suppress(AccumulatorOverflow):
            return summed(fine)
    return summed(objective.bases[-1])
