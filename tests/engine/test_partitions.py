"""The same bits, however the rows are split."""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpugnok as gg
from gpugnok.engine.executors.allreduce import ring
from gpugnok.engine.memory import transfers
from gpugnok.engine.shards import Owner, ShardMap
from gpugnok.kernels.emulator import device as emulator
from gpugnok.kernels.runtime.stream import Stream, Traffic
from tests.support.samples import bits, blobs

COUNTS = (1, 2, 3, 7, 16)


def fit(X, k=5, weights=None, **settings):
    model = gg.KMeans(k, random_state=3, max_iter=3, tol=0, **settings)
    return model.fit(X, sample_weight=weights)


def weights_for(X, weighted):
    return np.random.default_rng(1).choice([0, 0.1, 1, 30], len(X)) if weighted else None


@pytest.mark.host_only
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_on_the_cpu_at_any_thread_count(dtype, weighted):
    X = blobs(70_001, 13, 5, dtype, spread=1)
    weights = weights_for(X, weighted)
    expected = bits(fit(X, weights=weights, device="cpu"))
    for partitions in COUNTS:
        for threads in (1, 2, 5):
            with gg.config_context(threads=threads):
                assert bits(fit(X, 5, weights, device="cpu", partitions=partitions)) == expected


@pytest.mark.parametrize(
    ("dtype", "k", "weighted"), [("float32", 5, False), ("float64", 5, True), ("float32", 70, True)]
)
def test_on_one_to_four_devices(dtype, k, weighted, accelerator):
    X = blobs(16_500, 3, 5, dtype, spread=1)
    weights = weights_for(X, weighted)
    start = {"init": X[:k]} if k > 5 else {}  # seeding is the same code at any k
    expected = bits(fit(X, k, weights, device=accelerator, **start))
    several = [f"emulated:{n}" for n in (2, 3, 4)] if accelerator == "emulated" else []
    for device in (accelerator, *several):
        for partitions in COUNTS:
            model = fit(X, k, weights, device=device, partitions=partitions, **start)
            assert bits(model) == expected, (device, partitions)


@pytest.mark.parametrize("device", ["cpu", "emulated:4"])
def test_partitions_and_devices_without_rows(device):
    X = blobs(1500, 3, 5)
    model = fit(X, device=device, partitions=16)
    sizes = [partition["rows"] for partition in model.report_.to_dict()["partitions"]]
    assert (len(sizes), sum(sizes), sizes.count(0)) == (16, 1500, 14)
    assert bits(model) == bits(fit(X, device=device))


@pytest.mark.parametrize("device", ["cpu", "emulated:3"])
def test_sorted_rows_so_that_each_partition_lacks_most_clusters(device):
    X = blobs(4096, 3, 5)
    X = X[np.argsort(X[:, 0])]
    assert bits(fit(X, device=device, partitions=4)) == bits(fit(X, device=device))


@pytest.mark.parametrize("device", ["cpu", "emulated:2"])
def test_k_above_one_partitions_rows(device):
    X = blobs(1024 + 6, 3, 5)
    model = fit(X, 20, device=device, partitions=2)
    assert model.report_.to_dict()["partitions"][1]["rows"] == 6
    assert len(set(model.labels_)) == 20
    assert bits(model) == bits(fit(X, 20, device=device))


def test_transfers_in_many_pieces(monkeypatch, accelerator):
    X = blobs(5000, 3, 5)
    expected = bits(fit(X, device=accelerator))
    monkeypatch.setattr(transfers, "_STAGING_BYTES", 7000)
    monkeypatch.setattr(transfers, "_PIECE_BYTES", 1000)
    assert bits(fit(np.asfortranarray(X), device=accelerator)) == expected


def test_shards_are_runs_of_whole_blocks_that_cover_the_rows():
    generator = np.random.default_rng(0)
    for _ in range(300):
        rows, partitions = int(generator.integers(1, 60_000)), int(generator.integers(1, 20))
        names = [f"d{i}" for i in range(generator.integers(1, partitions + 1))]
        shards = list(ShardMap.of(rows, partitions, [Owner("local", name) for name in names]))
        assert [shard.start for shard in shards] == [0, *(shard.stop for shard in shards[:-1])]
        assert (len(shards), shards[-1].stop) == (partitions, rows)
        assert all(shard.start % 1024 == 0 for shard in shards if shard.rows)
        assert np.ptp([-(-shard.rows // 1024) for shard in shards]) <= 1
        assert list(dict.fromkeys(shard.device for shard in shards)) == names


def test_auto_gives_each_device_a_partition():
    data = gg.Dataset(blobs(4096, 2, 2), device="emulated:3", partitions="auto")
    assert [shard.device for shard in data.shard_map] == [f"emulated:{i}" for i in range(3)]


def test_few_partitions_go_to_the_devices_with_most_room():
    held = [device.allocate(1 << 24, np.uint8) for device in emulator.devices(3)[:2]]
    assert gg.Dataset(blobs(9, 2, 2), device="emulated:3").shard_map[0].device == "emulated:2"
    del held


@pytest.mark.parametrize("merge", ["sum", "max"])
@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_the_ring_leaves_the_total_on_every_rank(ranks, merge):
    partials = np.random.default_rng(ranks).integers(0, 2**64, (ranks, 1001), np.uint64)
    streams = [Stream(device, Traffic()) for device in emulator.devices(ranks)]
    accumulators = [stream.send(partial) for stream, partial in zip(streams, partials, strict=True)]
    ring(streams, accumulators, merge)
    for rank in np.random.default_rng(ranks).permutation(ranks):
        np.testing.assert_array_equal(
            streams[rank].fetch(accumulators[rank]), getattr(partials, merge)(0)
        )


def test_fits_from_several_threads_share_one_dataset(device):
    data = gg.Dataset(blobs(60_000 if device == "cpu" else 3000, 5, 4), device=device)
    expected = [bits(fit(data, k)) for k in (2, 5)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda k: bits(fit(data, k)), [2, 5] * 3)) == expected * 3


@pytest.mark.host_only
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_trains_on_threads_of_its_own():
    gg.set_config(threads=2)
    X = blobs(60_000, 5, 4)
    expected = bits(fit(X, device="cpu"))

    def child():
        import threading

        same = bits(fit(X, device="cpu")) == expected
        sys.exit(0 if same and threading.active_count() > 1 else 1)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
