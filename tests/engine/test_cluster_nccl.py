"""Dask workers on the software driver, which merge through CuPy's real NCCL bindings."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import gpugnok as gg
from gpugnok.engine.cluster import link
from tests.support.clusters import (
    DEADLINE,
    WEIGHTS,
    X,
    Y,
    environment,
    local_bits,
    on,
    one_fallback,
)
from tests.support.every_model import MODELS, bits, fitted, partitions
from tests.support.software_driver.linking import obstacle

dask = pytest.importorskip("dask")
pytest.importorskip("distributed")

from bench.loopback import LoopbackCluster  # noqa: E402

pytestmark = [
    pytest.mark.host_only,
    pytest.mark.usefixtures("time_limit"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, missing_tool):
    if reason := obstacle():
        missing_tool(reason)
    settings = environment(
        {"distributed.worker.preload": ["tests.support.software_driver.dask_worker"]}
    )
    settings["SOFTWARE_NCCL_FOLDER"] = str(tmp_path_factory.mktemp("nccl"))
    with LoopbackCluster(environment=settings) as started:
        started.scale(1)  # first, or each worker would compile the same kernels for itself
        for name in ("boosting", "mlp"):
            fit(started, name, "cuda")
        started.scale(3)
        yield started
        link.disconnect()


def calls(cluster, name):
    def count():
        from tests.support.software_driver import machine

        return machine.calls[name]

    return np.array(list(cluster.client.run(count).values()))


def fit(cluster, name, device="cuda:1", **settings):
    expected = local_bits(name, "emulated:2")
    with on(cluster, **settings):
        model = fitted(name, X, Y, WEIGHTS, device=device, partitions=6)
    assert bits(model) == expected
    return model


@pytest.mark.parametrize("device", ["cuda:1", "cuda"])
@pytest.mark.parametrize("name", ["boosting", "mlp"])
def test_sums_go_through_nccl_and_keep_their_bits(cluster, name, device):
    names = "ncclCommInitRankConfig", "ncclCommAbort", "ncclAllReduce"
    before = [calls(cluster, name) for name in names]
    network = fit(cluster, name, device).report_.to_dict()["network"]
    joined, left, merged = (calls(cluster, n) - b for n, b in zip(names, before, strict=True))
    assert set(joined) == set(left) == {1}
    assert min(merged) >= network["allreduces"] > 0
    assert max(network["worker_bytes"].values()) < 1000  # the communicator's name alone


def test_rounds_that_workers_run_by_themselves_go_through_nccl(cluster):
    boosting = partial(MODELS["boosting"], n_estimators=4, max_depth=2)
    with on(cluster):
        model = boosting(device="cuda").fit(X, Y)
    assert bits(model) == bits(boosting(device="emulated:2").fit(X, Y))
    assert max(model.report_.to_dict()["network"]["worker_bytes"].values()) < 1000


def test_fits_that_share_workers_do_not_deadlock(cluster):
    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(lambda name: fit(cluster, name), ["boosting", "mlp", "boosting"]))
    assert [model.report_.to_dict()["faults"] for model in models] == [[]] * 3


def test_a_function_gets_cupy_arrays_on_its_card(cluster):
    def look(worker):
        import cupy

        total = worker.allreduce(cupy.asarray([len(worker.X)]))
        places = {own.device.id for own in (worker.X, worker.y, worker.sample_weight, total)}
        return worker.device, places, total.get()[0], worker.X.get()

    with on(cluster):
        data = gg.Dataset(X, Y, sample_weight=WEIGHTS, device="cuda")
    *facts, rows = zip(*gg.run(look, data), strict=True)
    assert list(zip(*facts, strict=True)) == [("cuda:0", {0}, 7000), ("cuda:1", {1}, 7000)] * 3
    np.testing.assert_array_equal(np.concatenate(rows), X)


@contextmanager
def in_an_all_reduce(cluster, victim, trouble):
    def arm():
        from gpugnok.kernels.runtime import nccl
        from tests.support.software_driver import machine

        real, nccl.released = nccl.Member.all_reduce, threading.Event()

        def once(member, *arguments):
            nccl.Member.all_reduce = real
            rank = machine.objects[member._rank.comm]
            rank.cut_off, rank.status = trouble == "silence", 6 * (trouble == "error")
            if trouble == "death":
                os.kill(os.getpid(), signal.SIGKILL)
            return nccl.released.wait() if trouble == "block" else real(member, *arguments)

        nccl.Member.all_reduce = once

    def release():
        from gpugnok.kernels.runtime import nccl

        nccl.released.set()

    cluster.client.run(arm, workers=[victim])
    try:
        yield
    finally:
        if trouble == "death":
            cluster.kill(victim)
        else:
            cluster.client.run(release, workers=[victim])


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [("error", "NCCL_ERROR_REMOTE_ERROR"), ("silence", "in 4 s"), ("block", "in 4 s")],
)
def test_when_nccl_fails_every_worker_goes_on_without_it(cluster, trouble, cause):
    with (
        dask.config.set({DEADLINE: "4s"}),
        in_an_all_reduce(cluster, min(cluster.workers), trouble),
        one_fallback(cause),
    ):
        model = fit(cluster, "boosting")
    (fault,) = model.report_.to_dict()["faults"]
    assert fault["device"] == "NCCL among the workers"
    assert set(partitions(model, "worker")) == set(cluster.workers)


def test_the_group_forms_again_without_a_killed_worker(cluster):
    victim, before = min(cluster.workers), min(calls(cluster, "ncclCommInitRankConfig"))
    with in_an_all_reduce(cluster, victim, "death"), one_fallback(f"{victim} was lost"):
        model = fit(cluster, "boosting")
    assert set(partitions(model, "worker")) == set(cluster.workers)
    assert set(calls(cluster, "ncclCommInitRankConfig")) == {before + 2}
    assert set(calls(cluster, "ncclCommAbort")) == {before + 2}
