"""Scores, Gram matrices and the log loss: CUDA against CPU kernels, and those against NumPy."""

import math

import numba
import numpy as np
import pytest
from scipy import special

from gpugnok.doctor import parity
from gpugnok.doctor.checks.linear import every_op
from gpugnok.doctor.parity import Shape
from gpugnok.fallback.common.exponentials import exp, log1p
from gpugnok.fallback.runtime import simd
from gpugnok.fixedpoint import AccumulatorOverflow, Scale
from gpugnok.kernels.linear import batches, gram, logistic
from gpugnok.ops.common.scores import ChooseClass, Score, Softmax, affine
from gpugnok.ops.linear.gram import Gram, GroupGram, GroupReach
from gpugnok.ops.linear.logistic import LossAndGradient
from tests.support.linear_samples import gap

# The doctor's checks add 32 columns with 8 classes, and 19 with 90.
KERNEL_SHAPES = [
    Shape(1, 1, 2, "float32", False),
    Shape(7200, 5, 3, "float64", True),  # a thread block takes several blocks of rows
    Shape(1025, 34, 2, "float32", True),
    Shape(1100, 70, 5, "float32", False),  # the widest fused Gram matrix
    Shape(1030, 131, 2, "float64", True),
]
CPU_KERNEL_SHAPES = [
    *KERNEL_SHAPES,
    Shape(31, 7, 4, "float32", True),
    Shape(2049, 16, 33, "float64", False),
    Shape(3072, 32, 10, "float32", False),
    Shape(70, 521, 3, "float32", True),
    Shape(1061, 203, 2, "float32", True),  # scored along its rows
    Shape(1029, 256, 2, "float64", False),
    Shape(2100, 263, 2, "float32", True),  # several blocks of a wide Gram matrix
]


@pytest.mark.parametrize("shape", KERNEL_SHAPES, ids=str)
def test_kernels_agree_with_cpu_kernels(shape, accelerator):
    verdicts = dict(parity.compare_ops(every_op, accelerator, shape))
    assert {"Score", "Softmax", "ChooseClass", "LossAndGradient", "Gram"} <= set(verdicts)
    assert not any(verdicts.values()), verdicts


def test_the_blas_path_agrees_across_tiles_and_batches(accelerator, monkeypatch):
    monkeypatch.setattr(gram, "fused_kernel", lambda *shape: None)
    monkeypatch.setattr(logistic, "fused_kernel", lambda *shape: None)
    monkeypatch.setattr(gram, "_TILE", 3)
    monkeypatch.setattr(batches, "_BATCH_BYTES", 3 * 1024 * 7 * 8)
    verdicts = dict(parity.compare_ops(every_op, accelerator, KERNEL_SHAPES[1]))
    assert not any(verdicts.values()), verdicts


def in_numpy(ops, X, weights, labels):
    """What `parity.run_ops` should give, in float64."""
    joined, ones = np.column_stack([X, labels]), np.ones((len(X), 1))
    coefficients = next(op.coefficients for op in ops if isinstance(op, Score))
    scores = coefficients.offsets - (X - coefficients.origin) @ coefficients.lines.T.astype(float)
    full = np.hstack([0 * ones, scores]) if len(coefficients) == 1 else scores
    logs = special.log_softmax(full, axis=1)
    for op in ops:
        match op:
            case Score():
                yield op, [scores[:, 0] if op.flat else scores]
            case Softmax():
                yield op, [logs if op.logarithm else np.exp(logs)]
            case ChooseClass():
                yield op, [op.labels[full.argmax(axis=1)]]
            case LossAndGradient():
                w, truth = weights * op.constants[labels], np.eye(op.classes)[labels]
                residuals = (w[:, None] * (np.exp(logs) - truth))[:, -len(coefficients) :]
                gradient = residuals.T @ np.hstack([X - coefficients.origin, ones])
                probabilities = np.sqrt(w)[:, None] * np.exp(logs)
                yield op, [-w @ (logs * truth).sum(axis=1), gradient, probabilities]
            case Gram():
                z = np.hstack([(joined[:, : op.size - 1] - op.shift) * op.shrink, ones])
                z = z if op.transform is None else z @ op.transform.T
                w = probabilities[:, op.pair[1:]].prod(axis=1) if op.pair else weights
                # Some BLAS kernels add in one long chain, which in float64 loses more than we do.
                z = z.astype(np.longdouble if op.dtype == np.float64 else float)
                yield op, [(z.T * w @ z).astype(float)]
            case GroupReach():
                numbered = enumerate(op.shifts, op.first_group)
                gaps = [np.abs(X[labels == group] - shift) for group, shift in numbered]
                yield op, [np.array([each.max(axis=0, initial=0) for each in gaps])]
            case GroupGram():
                sums, bases = [], zip(op.shifts, op.shrinks, strict=True)
                for group, (shift, shrink) in enumerate(bases, op.first_group):
                    z = np.hstack([(X - shift) * shrink, ones])[labels == group]
                    sums.append(z.T @ z)
                yield op, [np.array(sums), np.ones(len(sums))]


@pytest.mark.parametrize("shape", CPU_KERNEL_SHAPES, ids=str)
def test_cpu_kernels_agree_with_numpy(shape):
    values, weights = parity.sample(shape)
    ops, labels = every_op(values, shape.k), parity.classes_for(shape.rows, shape.k)
    results = parity.run_ops(ops, parity.place(values, weights, shape.k, "cpu"))
    found = dict(zip(ops, results, strict=True))
    weights = np.ones(shape.rows) if weights is None else weights.astype(float)
    checked = dict(in_numpy(ops, values.astype(float), weights, labels))
    assert len(checked) == len(ops) - 1  # all but the ranges
    for op, expected in checked.items():
        for part, wanted in zip(found[op], expected, strict=True):
            # A score or a block's sum gathers the rounding of up to a thousand terms.
            assert gap(part, wanted) <= 32 * np.finfo(shape.dtype).eps, op


@pytest.mark.parametrize("transform", [None, np.eye(7)], ids=["fused", "transformed"])
def test_a_sample_sums_its_runs_alone_at_any_split(transform, device):
    (X, weights), labels = parity.sample(KERNEL_SHAPES[1]), parity.classes_for(7200, 3)
    runs, scale = (range(1024, 2048), range(3072, 6144)), Scale.for_terms(np.array([28]), 7200)
    op = Gram(np.full(6, 3.0), np.full(6, 1 / 32), scale, transform, sample=runs)
    several = "emulated:2" if device == "emulated" else device
    one, two = (
        parity.run_ops([op], parity.place(X, weights, 3, at))[0][0] for at in (device, several)
    )
    taken = np.concatenate(runs)
    z = np.column_stack([(np.column_stack([X, labels]) - 3) / 32, np.ones(7200)])[taken]
    # Some BLAS kernels add the rows one after another, and err by more than the bound themselves.
    exact = [[math.fsum(left * weights[taken] * right) for right in z.T] for left in z.T]
    assert gap(one, exact) < 1e-14 and np.array_equal(one, two)


def test_a_sum_that_breaks_its_bound_is_an_error(device):
    values, _ = parity.sample(Shape(1100, 5, 3, "float64", False))
    tight, lines = Scale.for_terms(np.full(6, 1e-3), len(values)), np.ones((3, 5))
    coefficients = affine(np.zeros(5), lines, np.arange(3.0), values.dtype)
    for op in (
        Gram(np.zeros(5), np.ones(5), Scale(tight.factors[:1], tight.row_limit)),
        LossAndGradient(coefficients, np.ones(3), tight),
        Score(affine(np.zeros(5), 1e308 * lines, np.zeros(3), values.dtype)),
    ):
        with pytest.raises(AccumulatorOverflow):
            parity.run_ops([op], parity.place(values, None, 3, device))


@numba.njit
def _exp_and_log1p(values, powers, logarithms):
    x = simd.pointer_to(values)
    for at in range(0, len(values), simd.lanes(x)):
        some = simd.load(x, at)
        simd.store(simd.pointer_to(powers), at, exp(simd.subtract(simd.splat(0, some), some)))
        simd.store(simd.pointer_to(logarithms), at, log1p(some))


@pytest.mark.host_only
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_vector_exponentials_are_right_to_the_last_places(dtype):
    limits = np.finfo(dtype)
    sizes = np.concatenate([[0], np.geomspace(1e-30, 5000, 4095), np.linspace(0, 750, 8192)])
    values = sizes.astype(dtype)
    powers, logarithms = np.empty_like(values), np.empty_like(values)
    _exp_and_log1p(values, powers, logarithms)
    exact = values.astype(np.longdouble)
    np.testing.assert_allclose(powers, np.exp(-exact), rtol=2 * limits.eps, atol=2 * limits.tiny)
    np.testing.assert_allclose(logarithms, np.log1p(exact), rtol=2 * limits.eps)
    assert (powers[0], logarithms[0]) == (1, 0)
