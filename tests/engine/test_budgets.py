"""Counted costs, which stand in for timings where there is no GPU."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import gpugnok as gg
from gpugnok.kernels.runtime.device import Device
from gpugnok.kernels.runtime.stream import Stream
from tests.support.samples import blobs, first_device, from_device, on_device, traffic

ROWS = 8192
X = blobs(ROWS, 32, 8, "float32", spread=0.1)


def as_arrow(values):
    return pa.table({f"x{j}": column for j, column in enumerate(values.T)})


def cost_of_an_iteration(k, device, partitions, count=traffic):
    """The difference between fits of one and of three iterations, on rows placed beforehand."""
    data, costs = gg.Dataset(X, device=device, partitions=partitions), []
    for iterations in (1, 3):
        before = count(None) if count is not traffic else {}
        model = gg.KMeans(k, init=X[:k], max_iter=iterations, tol=0).fit(data)
        assert model.n_iter_ == iterations
        costs.append({name: value - before.get(name, 0) for name, value in count(model).items()})
    return {name: (costs[1][name] - costs[0][name]) / 2 for name in costs[0]}


@pytest.mark.parametrize("partitions", [1, 4])
def test_an_iteration_at_k_8_on_one_device(accelerator, partitions):
    cost = cost_of_an_iteration(8, "cuda:0" if accelerator == "cuda" else accelerator, partitions)
    assert (cost["passes"], cost["launches"], cost["syncs"]) == (1, 1, 1)
    assert cost["bytes_to_device"] + cost["bytes_from_device"] < 8192  # centres out, sums back
    assert cost["allreduce_bytes"] == 0


@pytest.mark.parametrize("devices", [2, 4])
@pytest.mark.parametrize(("k", "passes", "kernels"), [(8, 1, 1), (256, 2, 3)])
def test_an_iteration_on_several_devices(devices, k, passes, kernels):
    cost = cost_of_an_iteration(k, f"emulated:{devices}", 8)
    assert cost["passes"] == passes
    assert cost["launches"] == (kernels + 1) * devices  # and one to merge
    assert cost["syncs"] <= 2 * devices
    assert cost["allreduce_bytes"] == devices * 8 * (68 + 2 * k * 33)


@pytest.mark.host_only
def test_one_pass_really_reads_the_rows_once():
    card = first_device("emulated")
    cost = cost_of_an_iteration(8, "emulated", 1, lambda model: {"read": card.bytes_read})
    assert X.nbytes <= cost["read"] <= 1.03 * X.nbytes


def test_k_256_needs_no_rows_by_k_buffer(accelerator, monkeypatch):
    data, sizes, allocate = gg.Dataset(X, device=accelerator), [], Device.allocate

    def spy(self, size, dtype):
        sizes.append(size)
        return allocate(self, size, dtype)

    monkeypatch.setattr(Device, "allocate", spy)
    gg.KMeans(256, init=X[:256], max_iter=1).fit(data)
    assert max(sizes) < 3 * ROWS


def test_rows_are_uploaded_once_and_only_labels_come_back(accelerator):
    rows = blobs(30_000, 32, 4, "float32")
    cost = traffic(gg.KMeans(4, random_state=0, device=accelerator).fit(rows))
    small = 0.1 * rows.nbytes  # centres, sums and seeding's draws, whatever the row count
    assert rows.nbytes <= cost["bytes_to_device"] < rows.nbytes + small
    assert cost["bytes_from_device"] < 4 * len(rows) + small


def test_rows_on_a_device_never_visit_the_host(accelerator, monkeypatch):
    rows, model = on_device(X, accelerator), gg.KMeans(8, init=X[:8], max_iter=2)
    cost = traffic(model.fit(rows))
    assert cost["bytes_to_device"] < 8192
    assert cost["bytes_from_device"] < 4 * ROWS + 16_384

    fetched, fetch = [], Stream.fetch

    def spy(self, source, **options):
        fetched.append(source.nbytes)
        return fetch(self, source, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Stream, "fetch", spy)
        labels = model.predict(rows)
    assert sum(fetched) < 1024
    np.testing.assert_array_equal(from_device(labels), model.labels_)


@pytest.mark.host_only
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, as_arrow])
def test_the_cpu_makes_no_copy_of_the_rows(layout):
    values = blobs(200_000, 32, 8, "float32")
    rows, model = layout(values), gg.KMeans(random_state=0, max_iter=2, device="cpu")
    gg.set_config(threads=8)
    model.fit(rows)  # compiling allocates too; and this leaves idle threads in the pool
    gg.set_config(threads=2)
    tracemalloc.start()
    try:
        model.fit(rows)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.2 * values.nbytes
