"""Each op's kernel against its CPU kernel, and each CPU kernel against plain NumPy in float64."""

import inspect
import math
import os
import pkgutil
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest

from gpugnok import ops as ops_package
from gpugnok.data.tables.host import HostTable
from gpugnok.doctor import parity
from gpugnok.doctor.checks.kmeans import every_op
from gpugnok.doctor.parity import Shape
from gpugnok.engine.executors.device import DeviceExecutor
from gpugnok.engine.executors.host import HostExecutor
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.placement import Placement
from gpugnok.fixedpoint import AccumulatorOverflow, Scale
from gpugnok.kernels.kmeans import lloyd as launchers
from gpugnok.kernels.runtime.kernel import CUDA_FOLDER
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.base import Op
from gpugnok.ops.common.sampling import DrawRows, slots_for
from gpugnok.ops.kmeans import lloyd as kmeans

SHAPES = [
    Shape(1, 1, 1, "float32", False),
    Shape(31, 2, 3, "float32", True),
    Shape(1025, 3, 9, "float64", False),
    Shape(9001, 4, 8, "float32", False),
    Shape(2049, 1, 33, "float64", True),
    Shape(1500, 6, 17, "float32", True),
    Shape(3072, 32, 8, "float32", True),
    Shape(1100, 33, 5, "float32", False),
    Shape(1031, 64, 4, "float64", False),
    Shape(700, 140, 2, "float32", True),
    Shape(1200, 32, 11, "float32", False),
    Shape(2100, 32, 256, "float32", False),
    Shape(1300, 2, 600, "float32", True),
    Shape(1090, 31, 67, "float64", False),
    Shape(260, 1031, 3, "float32", True),
    Shape(70, 4096, 10, "float64", False),
]


def place(values, weights=None, device="cpu"):
    return Placement.plan(HostTable(values), weights, 1, device)


def test_the_doctors_checks_run_every_op_on_both_sides_and_launch_every_kernel(
    accelerator, monkeypatch
):
    seen = {Stream: set(), DeviceExecutor: set(), HostExecutor: set()}

    def spy(kind, method, note):
        real = getattr(kind, method)

        def watched(self, first, *arguments, **options):
            seen[kind].add(note(first))
            return real(self, first, *arguments, **options)

        monkeypatch.setattr(kind, method, watched)

    for method in ("launch", "prepare"):
        spy(Stream, method, lambda kernel: kernel.source)
    spy(DeviceExecutor, "run", type)
    spy(HostExecutor, "run", type)
    assert [verdict for verdict in parity.quick_checks(accelerator) if verdict[1]] == []
    assert seen[Stream] == set(CUDA_FOLDER.glob("*/*.cu"))

    def concrete(kind):
        below = kind.__subclasses__()
        return set().union(*map(concrete, below)) if below else {kind}

    for module in pkgutil.walk_packages(ops_package.__path__, "gpugnok.ops."):
        import_module(module.name)
    declared = {kind for kind in concrete(Op) if kind.__module__.startswith("gpugnok.ops.")}
    declared = {kind for kind in declared if not inspect.isabstract(kind)}
    assert seen[DeviceExecutor] == seen[HostExecutor] == declared


def test_the_shapes_reach_every_plan_of_the_one_pass_kernel():
    plans = set()
    for shape in SHAPES:
        kernel = launchers.fused_kernel(shape.k, shape.width, np.dtype(shape.dtype), shape.weighted)
        plans.add(kernel and (kernel.threads, dict(kernel.shape)["LANE_ROWS"]))
    assert plans == {(128, 2), (128, 1), (64, 2), (64, 1), None}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_kernels_agree_with_their_cpu_kernels(shape, accelerator):
    verdicts = parity.compare_ops(every_op, accelerator, shape)
    assert [verdict for verdict in verdicts if verdict[1]] == []


def test_the_comparison_can_fail():
    assert parity.difference([1.0, np.nan], [1.0, np.nan], 1e-3)
    assert parity.difference([1.0, 2.01], [1.0, 2.0], 1e-3)
    assert parity.difference([3], [4], 1.0)
    assert parity.difference([1.0], [1.0, 1.0], 1.0)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_cpu_kernels_agree_with_numpy(shape):
    values, weights = parity.sample(shape)
    ops = every_op(values, shape.k)
    found = dict(zip(ops, parity.run_ops(ops, place(values, weights)), strict=True))
    ranges, spread, assign, nearest, nearer, label_weights, _, take, distances = ops
    x = values.astype(np.float64)
    w = np.ones(len(x)) if weights is None else weights.astype(np.float64)

    def check(results, *expected):
        # A float sum of up to 1,024 terms, against the largest value of its kind.
        tolerance = 128 * np.finfo(shape.dtype).eps
        for result, value in zip(results, expected, strict=True):
            assert parity.difference(result, value, tolerance) is None

    assert np.array_equal(found[ranges], [x[w > 0].min(0), x[w > 0].max(0), np.ones(shape.width)])
    mean = np.average(x, axis=0, weights=w)
    weight, found_mean, deviation = found[spread]
    check([weight, found_mean], w.sum(), mean)
    np.testing.assert_allclose(deviation**2, np.average((x - mean) ** 2, 0, w), atol=1e-12)

    first = assign.centres.positions()
    both = np.concatenate([first, nearer.centres.positions()])
    squared = np.stack([((x - centre) ** 2).sum(1) for centre in both], axis=1)
    check(found[distances], np.sqrt(squared[:, : shape.k]))
    check(found[nearest], w @ squared[:, : shape.k].min(1))
    inertia, labels, least = found[nearer]
    # Near a tie either centre is right, so labels are judged by the distance that they give.
    check([inertia, least], w @ squared.min(1), squared.min(1))
    check([squared[np.arange(len(x)), labels]], squared.min(1))
    check(found[label_weights], np.bincount(labels, w, 2 * shape.k))
    check(found[take], x[take.numbers], w[take.numbers])

    labels = parity.run_ops([nearest], place(values))[0][1]
    residuals = np.zeros_like(first)
    np.add.at(residuals, labels, w[:, None] * (x - first[labels]))
    check(found[assign][:3], residuals, np.bincount(labels, w, shape.k), found[nearest][0])


@pytest.mark.host_only
def test_cpu_kernels_are_right_with_256_bit_vectors():
    features = "+avx2,+fma" if "avx2" in _cpu_flags() else ""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    done = subprocess.run(
        [*command, "-k", "test_cpu_kernels_agree_with_numpy"],
        env={**os.environ, "NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features},
        capture_output=True,
        text=True,
    )
    assert f"{len(SHAPES)} passed" in done.stdout, done.stdout


def _cpu_flags():
    from llvmlite import binding

    return {name for name, present in binding.get_host_cpu_features().items() if present}


def test_ties_go_to_the_first_centre(device):
    centres = kmeans.Centres.of(np.tile([[1.0], [-1.0]], (70, 1)), np.dtype("float32"))
    values = np.tile(np.float32([[0], [2], [-2]]), (50, 1))
    labels = parity.run_ops([kmeans.Nearest(centres)], place(values, device=device))[0][1]
    assert labels.tolist() == [0, 0, 1] * 50


def test_the_inertia_is_summed_exactly_across_the_whole_float_range(device):
    # One row in each block is off the centre, so every block's float sum is exact.
    gaps = 2.0 ** np.array([-537, -530, -100, 0, 7, 26, 27, 53, 200])
    for chosen in (gaps[:2], gaps[2:6], gaps[3:8], gaps):
        values = np.zeros((1024 * len(chosen), 1))
        values[::1024, 0] = chosen * 1.25
        op = kmeans.Nearest(kmeans.Centres.of(np.zeros((1, 1)), values.dtype))
        inertia = parity.run_ops([op], place(values, device=device))[0][0]
        assert inertia == math.fsum(values.ravel() ** 2)


@pytest.mark.parametrize("k", [2, 400])
def test_a_sum_beyond_its_bound_is_detected_and_never_wraps(device, k):
    values = np.full((2000, 2), 100.0)
    centres = kmeans.Centres.of(np.zeros((k, 2)), values.dtype)
    with Partitions(place(values, device=device)) as rows:
        sums = rows.reduce(kmeans.AssignAndSum(centres, Scale.for_terms(np.full(3, 100), 2000)))
        assert sums.fetch().residuals[0].tolist() == [200_000, 200_000]
        with pytest.raises(AccumulatorOverflow):
            rows.reduce(kmeans.AssignAndSum(centres, Scale.for_terms(np.ones(3), 2000))).fetch()


def test_rows_are_drawn_in_proportion_to_their_weight():
    weights = np.tile([0.0, 1.0, 3.0], 20_000)
    with Partitions(place(np.zeros((len(weights), 1)), weights)) as rows:
        draws = [
            rows.reduce(DrawRows(50, slots_for(50, rows.count), None, key)).fetch()
            for key in range(80)
        ]
    assert all(len(set(drawn)) == 50 for drawn in draws)
    drawn = np.concatenate(draws)
    # 4,000 draws: one standard deviation of a share is below 0.008.
    np.testing.assert_allclose(np.bincount(drawn % 3) / 4000, [0, 0.25, 0.75], atol=0.03)
    np.testing.assert_allclose(np.bincount(drawn // 15_000) / 4000, 0.25, atol=0.03)
