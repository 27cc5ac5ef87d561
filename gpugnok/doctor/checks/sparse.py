"""The passes on sparse rows, and their expansion for the other passes."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy import sparse

from gpugnok.arrays import Array
from gpugnok.data.tables.host import HostTable
from gpugnok.data.tables.sparse import SparseTable
from gpugnok.doctor.parity import Shape, Verdict, classes_for, difference, run_ops, sample
from gpugnok.engine.placement import Placement
from gpugnok.fixedpoint import Scale
from gpugnok.ops.base import Op
from gpugnok.ops.common.columns import ColumnRanges, ColumnSpread, Ranges
from gpugnok.ops.common.sampling import TakeRows
from gpugnok.ops.common.scores import Score, affine
from gpugnok.ops.linear.gram import ClassPair, Gram
from gpugnok.ops.linear.logistic import LossAndGradient, probabilities_row_buffer
from gpugnok.ops.linear.sparse import SparseGram, SparseLossAndGradient

# Sparse kernels sum in float64, so they differ by little more than the rounding of their results.
_ROUNDING_UNITS = 64


def sparse_sample(shape: Shape) -> tuple[Array, Array | None]:
    """Its first column is full and far from zero, and the later ones are ever rarer."""
    values, weights = sample(shape)
    kept = np.random.default_rng(shape.k).random(values.shape) < 2 / np.arange(2, shape.width + 2)
    values *= kept
    values[:, 0] += 20
    return values, weights


def every_op(values: Array, k: int) -> list[Op]:
    (n, width), generator = values.shape, np.random.default_rng(k)
    scored = 1 if k == 2 else k
    slopes = generator.normal(0, 0.2, (scored, width))
    origin = values.mean(axis=0, dtype=np.float64)
    coefficients = affine(origin, slopes, generator.normal(size=scored), values.dtype)
    low, high = (ends.astype(np.float64) for ends in (values.min(axis=0), values.max(axis=0)))
    ranges, dtype = Ranges(low, high, np.isfinite(low)), values.dtype
    scale = Scale.for_terms(np.full(width + 1, 7 * 32), n)
    loss = LossAndGradient(coefficients, generator.uniform(0.5, 1, k).astype(dtype), scale, True)
    shift, shrink = np.append(origin, 1.0), np.full(width + 1, 1 / 32)
    scale, pair = Scale.for_term(7.0, n), ClassPair(probabilities_row_buffer(k), 0, k - 1)
    return [
        ColumnRanges(width),
        ColumnSpread.within(ranges, n, 7.0),
        Score(coefficients, flat=scored == 1),
        TakeRows(np.arange(0, n, 97), width),
        Gram(shift.astype(dtype), shrink.astype(dtype), scale),  # on expanded rows
        SparseLossAndGradient.of(loss),
        SparseGram.of(Gram(shift, shrink, scale), ranges),
        SparseGram.of(Gram(shift[:-1], shrink[:-1], scale, pair=pair), ranges),
    ]


def place(values: Array, weights: Array | None, k: int, device: str) -> Placement:
    targets = HostTable(classes_for(len(values), k).astype(values.dtype)[:, None])
    table = SparseTable.of_matrix(sparse.csr_array(values))
    return Placement.plan(table, weights, "auto", device).with_targets(targets)


def _check(shape: Shape, device: str) -> Iterator[Verdict]:
    values, weights = sparse_sample(shape)
    ops, tolerance = every_op(values, shape.k), _ROUNDING_UNITS * float(np.finfo(shape.dtype).eps)
    found, expected = (run_ops(ops, place(values, weights, shape.k, d)) for d in (device, "cpu"))
    for op, ours, theirs in zip(ops, found, expected, strict=True):
        problems = (difference(*pair, tolerance) for pair in zip(ours, theirs, strict=True))
        name = f"{type(op).__name__} on sparse rows ({shape.dtype}, k={shape.k})"
        yield name, next(filter(None, problems), None)


# The second has more sums than a thread block has slots for.
SHAPES = [Shape(1100, 40, 2, "float32", False), Shape(1100, 230, 5, "float64", True)]
CHECKS = [partial(_check, shape) for shape in SHAPES]
