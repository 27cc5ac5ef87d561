"""What a running loop asks of its device, and the reuse of buffers that makes it so little."""

import threading
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

import gpugnok as gg
from gpugnok.data.inputs import as_table
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.placement import Placement
from gpugnok.engine.progress import Callback, with_callback
from gpugnok.fixedpoint import Scale
from gpugnok.kernels.emulator.device import EmulatedDevice, EmulatedQueue
from gpugnok.kernels.runtime import nvrtc
from gpugnok.kernels.runtime.device import Device
from gpugnok.kernels.runtime.memory_pool import MemoryPool
from gpugnok.kernels.runtime.stream import Stream, Traffic
from gpugnok.ops.kmeans.lloyd import AssignAndSum, Centres
from tests.support.samples import bits, blobs
from tests.support.software_driver import Card, isolated, plug_in

pytestmark = pytest.mark.host_only

X = blobs(2048, 32, 8, "float32", spread=0.1)
Y = X[:, 0] + X[:, 1] * X[:, 2] > np.median(X[:, 0] + X[:, 1] * X[:, 2])
FITS = {
    "fused": lambda **more: gg.KMeans(8, init=X[:8], max_iter=5, tol=0, **more).fit(X),
    "two kernels": lambda **more: gg.KMeans(64, init=X[:64], max_iter=5, tol=0, **more).fit(X),
    "logistic": lambda **more: gg.LogisticRegression(max_iter=30, tol=0, **more).fit(X, Y),
}


def iteration_costs(monkeypatch, fit, device):
    """The calls from the end of each iteration to the end of the next."""
    counts, costs = Counter(), []

    def count(owner, name):
        method = getattr(owner, name)

        def counted(*arguments):
            counts[name] += 1
            return method(*arguments)

        monkeypatch.setattr(owner, name, counted)

    def note(progress):
        costs.append(counts.copy())
        counts.clear()

    for name in ("upload", "finish", "record"):
        count(EmulatedQueue, name)
    count(Device, "allocate")
    count(Device, "select")
    count(EmulatedDevice, "pinned")
    count(Stream, "launch")
    with with_callback(Callback(note)):
        FITS[fit](device=device, partitions=2)
    return costs[1:]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("fit", FITS)
def test_an_iteration_is_one_upload_and_one_wait(monkeypatch, fit):
    """No allocation, no event, no choice of device, and no launch is checked again."""
    assert iteration_costs(monkeypatch, fit, "emulated")[:3] == [{"upload": 1, "finish": 1}] * 3


@pytest.mark.parametrize("fit", ["fused", "two kernels"])
def test_several_devices_allocate_nothing_and_get_one_upload_each(monkeypatch, fit):
    costs = iteration_costs(monkeypatch, fit, "emulated:2")[1:]
    assert [(c["allocate"], c["pinned"], c["upload"]) for c in costs] == [(0, 0, 2)] * 3


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_replayed_launches_give_the_bits_of_fresh_ones():
    for fit in ("fused", "two kernels"):
        assert bits(FITS[fit](device="emulated")) == bits(
            FITS[fit](device="emulated:2", partitions=2)
        )
    one, two = (
        FITS["logistic"](device=device, partitions=2).coef_ for device in ("emulated", "emulated:2")
    )
    np.testing.assert_array_equal(one, two)


def test_accumulators_that_are_still_held_are_not_overwritten():
    scale = Scale.for_terms(np.full(33, 1e3), len(X))
    ops = [AssignAndSum(Centres.of(X[at : at + 8], X.dtype), scale) for at in range(3)]
    with Partitions(Placement.plan(as_table(X), None, 1, "emulated")) as rows:
        one_by_one = [rows.reduce(op).fetch().inertia for op in ops]
        held = [rows.reduce(op) for op in ops]
        assert [pending.fetch().inertia for pending in held] == one_by_one
        rows.reduce(ops[1]).fetch()
        assert held[0].fetch().inertia == one_by_one[0]
    assert len(set(one_by_one)) == 3


@pytest.mark.parametrize("seed", range(5))
def test_sent_arrays_survive_any_order_of_sends_marks_and_waits(seed):
    generator, kept = np.random.default_rng(seed), []
    with closing(Stream(EmulatedDevice(0), Traffic(), batched=True)) as stream:
        for _ in range(200):
            size = int(2 ** generator.uniform(0, 13)) - 1
            values = generator.integers(0, 99, (2, size)).astype(generator.choice(["u1", "f8"])).T
            kept.append((stream.send(values), values.flatten()))
            values[:] = 100
            if generator.random() < 0.3:
                kept.pop(generator.integers(len(kept)))
            step = generator.integers(8)
            if step < 3:
                (stream.wait, stream.mark, lambda: stream.queue)[step]()
        for buffer, expected in kept:
            assert buffer.address % 256 == 0
            np.testing.assert_array_equal(stream.fetch(buffer), expected)


def test_scratch_is_reused_only_once_it_is_dropped_and_waited_for():
    with closing(Stream(EmulatedDevice(0), Traffic())) as stream:
        first = stream.zeros(100, np.int32).address
        held = stream.scratch(100, np.int32)
        assert held.address != first
        stream.wait()
        assert stream.scratch(100, np.int32).address == first
        assert stream.device.held_bytes == 800


def test_idle_scratch_gives_way_when_memory_runs_out():
    device = EmulatedDevice(0)
    with gg.config_context(memory_limit=1000), closing(Stream(device, Traffic())) as stream:
        stream.scratch(800, np.uint8)
        assert device.held_bytes == 800
        assert device.allocate(900, np.uint8).size == 900


def test_the_pool_reuses_whole_blocks_and_keeps_within_its_limit():
    sizes = []

    def malloc(nbytes):
        sizes.append(nbytes)
        return SimpleNamespace(ptr=len(sizes))

    pool = MemoryPool(malloc, lambda: 10_000)
    assert [pool.allocate(n).address for n in (4000, 4090, 100, 4000)] == [1, 1, 2, 1]
    assert (sizes, pool.free_bytes) == ([4096, 512], 4608)
    pool.allocate(20_000)
    assert pool.free_bytes == 4608
    pool.allocate(8192)
    assert pool.free_bytes == 8192


@isolated
def test_a_fits_kernels_compile_side_by_side():
    plug_in(Card())
    gg.set_config(threads=2)
    build, met = nvrtc.cubin_file, set()
    pairs = [("column_ranges", "column_spread"), ("draw_rows", "kmeans_assign_sum")]
    barriers = {
        name: barrier for pair in pairs for barrier in [threading.Barrier(2)] for name in pair
    }

    def meeting(kernel, architecture):
        if kernel.name in barriers and kernel.name not in met:
            met.add(kernel.name)
            barriers[kernel.name].wait(timeout=20)  # it breaks unless both are being built
        return build(kernel, architecture)

    nvrtc.cubin_file = meeting
    gg.KMeans(4, max_iter=2, random_state=0, device="cuda").fit(blobs(3000, 3, 4))
    assert met == set(barriers)
