"""A device may fail at any launch, and the model must still be right."""

import gc
import pickle
import warnings
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

import gpugnok as gg
from gpugnok.data.tables.host import HostTable
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.placement import Placement
from gpugnok.errors import DeviceFault
from gpugnok.kernels.emulator import device as emulator
from gpugnok.kernels.kmeans import lloyd as launchers
from gpugnok.kernels.runtime import discovery
from gpugnok.kernels.runtime.device import Device
from gpugnok.ops.kmeans import lloyd as ops
from gpugnok.testing import inject_fault
from tests.support.samples import blobs, first_device, from_device, on_device, traffic

X = blobs(2300, 3, 4, spread=1)


@contextmanager
def one_fallback(match="finishing on the CPU"):
    with warnings.catch_warnings(record=True) as caught, gg.config_context(on_fault="fallback"):
        warnings.simplefilter("always")
        yield
    assert [warning.category for warning in caught] == [gg.FallbackWarning]
    assert match in str(caught[0].message)
    assert caught[0].filename == __file__


def assert_same_model(model, expected):
    # Draws and labels are exact on both sides; only the order of float64 sums differs.
    np.testing.assert_array_equal(model.labels_, expected.labels_)
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_, atol=1e-13)
    losses = [fitted.report_.to_dict()["loss"] for fitted in (model, expected)]
    np.testing.assert_allclose(*losses, rtol=1e-13)


SETTINGS = {
    "seeded": {"n_clusters": 4},
    "random": {"n_clusters": 4, "init": "random", "n_init": 2},
    "two passes and an empty cluster": {"n_clusters": 90, "init": np.vstack([X[:89], [50] * 3])},
}


@pytest.mark.parametrize("kind", ["oom", "lost"])
@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_a_fault_at_every_launch_of_a_fit(settings, several, kind, accelerator):
    device = "emulated:2" if several else accelerator
    model = gg.KMeans(**settings, max_iter=3, random_state=0, partitions=2, device=device)
    expected = gg.KMeans(**model.get_params()).fit(X)
    iterations = []
    for after in range(traffic(expected)["launches"]):
        with one_fallback(), inject_fault(kind, after):
            model.fit(X)
        assert_same_model(model, expected)
        report = model.report_.to_dict()
        assert [fault["kind"] for fault in report["faults"]] == [kind]
        assert {partition["device"] for partition in report["partitions"]} == {"cpu"}
        iterations.append(report["faults"][0]["iteration"])
    assert set(iterations) == {0, 1, 2, 3}

    with inject_fault(kind, traffic(expected)["launches"]):
        assert model.fit(X).report_.to_dict()["faults"] == []


def test_the_cpu_takes_over_from_the_same_iteration(accelerator):
    model = gg.KMeans(4, init=X[:4], max_iter=6, tol=0, device=accelerator)
    passes = traffic(model.fit(X))["passes"]
    with one_fallback(), inject_fault("oom", after=2 + 4):
        model.fit(X)
    assert model.report_.to_dict()["faults"][0]["iteration"] == 4
    assert traffic(model)["passes"] == passes
    assert "oom on" in str(model.report_)


@pytest.mark.parametrize("kind", ["oom", "lost"])
@pytest.mark.parametrize(("method", "launches"), [("predict", 4), ("score", 4), ("transform", 6)])
def test_a_fault_at_every_launch_of_a_prediction(method, launches, kind):
    model = gg.KMeans(4, random_state=0, partitions=2, device="emulated:2").fit(X)
    expected = getattr(model, method)(X)
    for after in range(launches):
        with one_fallback(), inject_fault(kind, after):
            np.testing.assert_allclose(getattr(model, method)(X), expected, rtol=1e-13)
    with inject_fault(kind, launches):
        getattr(model, method)(X)


def test_memory_may_run_out_at_every_allocation(accelerator, monkeypatch):
    model = gg.KMeans(4, max_iter=2, random_state=0, device=accelerator)
    weights, allocate, made = np.arange(len(X)) % 3, Device.allocate, []

    def limited(self, size, dtype):
        made.append(size)
        if len(made) == failing:
            raise DeviceFault("oom", self.name, "no room")
        return allocate(self, size, dtype)

    monkeypatch.setattr(Device, "allocate", limited)
    failing = 0
    expected = gg.KMeans(**model.get_params()).fit(X, sample_weight=weights)
    for failing in range(1, len(made) + 1):  # noqa: B007
        made.clear()
        with one_fallback():
            assert_same_model(model.fit(X, sample_weight=weights), expected)


def test_results_not_yet_fetched_are_made_again_from_the_row_buffers_of_their_time(accelerator):
    first, second = (ops.Centres.of(X[at : at + 3], X.dtype) for at in (0, 3))

    def run():
        with Partitions(Placement.plan(HostTable(X), None, 1, accelerator)) as rows:
            pending = [rows.reduce(ops.Nearest(first)), rows.reduce(ops.Nearest(second, 3))]
            pending.append(rows.reduce(ops.Nearest(second)))
            return [result.fetch() for result in pending], rows.fetch(ops.LABELS)

    inertias, labels = run()
    for kind in ("oom", "lost"):
        for after in range(3):
            with one_fallback(), inject_fault(kind, after):
                recovered = run()
            np.testing.assert_allclose(recovered[0], inertias, rtol=1e-13)
            np.testing.assert_array_equal(recovered[1], labels)


def test_a_memory_limit_below_one_block_is_an_out_of_memory_fault(accelerator):
    with one_fallback("memory_limit is 10,000"), gg.config_context(memory_limit=10_000):
        model = gg.KMeans(4, random_state=0, device=accelerator).fit(X)
    assert_same_model(model, gg.KMeans(4, random_state=0, device="cpu").fit(X))


def test_rows_that_cannot_fit_are_not_uploaded(monkeypatch):
    monkeypatch.setattr(emulator.EmulatedDevice, "free_bytes", lambda self: 1000)
    with one_fallback("24,576 bytes do not fit"):
        model = gg.KMeans(4, device="emulated").fit(X)
    assert traffic(model)["bytes_to_device"] == 0


def test_a_kernel_that_does_not_build_is_reported_as_our_bug(monkeypatch):
    sound = launchers.fused_kernel(4, 3, X.dtype, False)
    cramped = replace(sound, shared_bytes=64)
    monkeypatch.setattr(launchers, "fused_kernel", lambda *shape: cramped)
    with one_fallback("hit a bug in gpugnok"):
        model = gg.KMeans(4, init=X[:4], device="emulated").fit(X)
    assert_same_model(model, gg.KMeans(4, init=X[:4], device="cpu").fit(X))


@pytest.mark.parametrize("kind", ["oom", "lost"])
def test_on_fault_raise_keeps_the_earlier_model(kind, accelerator):
    model = gg.KMeans(4, random_state=0, device=accelerator).fit(X)
    before = model.cluster_centers_.copy()
    with pytest.raises(gg.DeviceError, match="injected") as caught, inject_fault(kind, 5):
        model.fit(X + 9)
    np.testing.assert_array_equal(model.cluster_centers_, before)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_bad_input_is_never_a_reason_to_fall_back(accelerator):
    with gg.config_context(on_fault="fallback"), pytest.raises(gg.InputError):
        gg.KMeans(2, device=accelerator).fit([[0.0], [np.nan], [1.0]])


def test_device_rows_are_brought_back_when_memory_runs_out(accelerator):
    rows, model = on_device(X.astype("int16"), accelerator), gg.KMeans(4, init=X[:4], max_iter=2)
    expected = gg.KMeans(**model.get_params()).fit(rows)
    for after in range(traffic(expected)["launches"]):
        with one_fallback(), inject_fault("oom", after):
            assert_same_model(model.fit(rows), expected)
    with one_fallback(), inject_fault("oom", 1):
        labels = model.predict(rows)
    np.testing.assert_array_equal(from_device(labels), expected.labels_)
    with one_fallback(), gg.config_context(memory_limit=1):
        np.testing.assert_array_equal(model.predict(rows), expected.labels_)


def test_losing_the_only_copy_of_the_rows_is_an_error_that_says_so(accelerator):
    rows = on_device(X, accelerator)
    with (
        gg.config_context(on_fault="fallback"),
        pytest.raises(gg.DeviceError, match="only copy of the rows was on"),
        inject_fault("lost", 3),
    ):
        gg.KMeans(4).fit(rows)


def test_a_dataset_outlives_a_fault_in_one_of_its_fits(accelerator):
    data, model = gg.Dataset(X, device=accelerator), gg.KMeans(4, random_state=0)
    with one_fallback(), inject_fault("lost", 4):
        recovered = gg.KMeans(**model.get_params()).fit(data)
    assert_same_model(recovered, model.fit(data))
    assert model.report_.to_dict()["partitions"][0]["device"] != "cpu"


def test_a_dataset_that_fell_back_says_so_in_every_report(accelerator):
    with one_fallback(), inject_fault("oom", 0):
        data = gg.Dataset(X, device=accelerator)
    assert data.shard_map[0].device == "cpu"
    for _ in range(2):
        assert len(gg.KMeans(4).fit(data).report_.to_dict()["faults"]) == 1


def test_device_memory_is_freed_however_a_fit_ends(accelerator):
    card, model = first_device(accelerator), gg.KMeans(4, random_state=0, device=accelerator)
    gc.collect()
    before = card.held_bytes
    gc.disable()  # nothing may wait for a collection
    try:
        model.fit(X).predict(X)
        assert card.held_bytes == before
        for kind in ("oom", "lost"):
            with one_fallback(), inject_fault(kind, 9):
                model.fit(X)
            assert card.held_bytes == before
            with pytest.raises(gg.DeviceError), inject_fault(kind, 9):
                model.fit(X)
            assert card.held_bytes == before
    finally:
        gc.enable()


@pytest.fixture
def no_gpu(monkeypatch):
    absent = discovery.Gpus({}, discovery.Obstacle("no driver", "install it"), present=False)
    monkeypatch.setattr(discovery, "find_gpus", lambda: absent)


def test_without_a_gpu_auto_is_the_cpu_and_cuda_is_an_error(no_gpu):
    report = gg.KMeans(4).fit(X).report_.to_dict()
    assert (report["partitions"][0]["device"], report["faults"]) == ("cpu", [])
    with pytest.raises(gg.DeviceError, match="no driver; install it"):
        gg.KMeans(4, device="cuda").fit(X)


def test_a_pickled_gpu_model_predicts_where_there_is_none(no_gpu):
    model = gg.KMeans(4, device="cpu").fit(X).set_params(device="cuda")
    with one_fallback("scoring on the CPU"):
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.labels_)


@pytest.mark.parametrize("arguments", [("melted", 0), ("oom", -1), ("oom", 1.5)])
def test_inject_fault_checks_its_arguments(arguments):
    with pytest.raises(gg.InputError):
        inject_fault(*arguments)
