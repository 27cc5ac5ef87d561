"""Real Dask workers on loopback. Starting one costs seconds, so tests share them, fewest first."""

import errno
import gc
import os
import pickle
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpugnok as gg
from gpugnok import cli
from gpugnok.data import frames
from gpugnok.data.tables import remote
from gpugnok.engine.cluster import link
from gpugnok.engine.cluster.loading import Loader
from gpugnok.engine.cluster.worker_group import _payload
from gpugnok.engine.progress import Callback, with_callback
from gpugnok.engine.shards import Shard
from tests.support.clusters import (
    DEADLINE,
    SPARSE,
    WEIGHTS,
    X,
    Y,
    environment,
    local_bits,
    on,
    one_fallback,
)
from tests.support.every_model import MODELS, bits, fitted, labels_for, partitions

dask = pytest.importorskip("dask")
pytest.importorskip("distributed")

import dask.array as da  # noqa: E402

from tests.support.forked_cluster import ForkedCluster  # noqa: E402

pytestmark = [
    pytest.mark.host_only,
    pytest.mark.usefixtures("time_limit"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]

COLUMNS = {f"x{at}": column for at, column in enumerate(X.T)}
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
LIBRARIES = {"GLOO_SOCKET_IFNAME": LOOPBACK}  # for the PyTorch example


@pytest.fixture(scope="module")
def started():
    with ForkedCluster(environment=environment({}) | LIBRARIES) as cluster:
        yield cluster
        link.disconnect()


@pytest.fixture
def cluster(started, request):
    started.scale(getattr(request, "param", 3))
    yield started
    assert_nothing_is_left(started)


def assert_nothing_is_left(cluster):
    def held(dask_worker):
        from gpugnok.engine.cluster.shard_actor import actors
        from gpugnok.engine.memory import capacity
        from gpugnok.kernels.emulator.device import devices

        on_devices = sum(device.held_bytes for device in devices(2))
        threads = sum(thread.name == "gpugnok-session" for thread in threading.enumerate())
        return (
            len(dask_worker.state.tasks) + len(actors) + capacity._held_bytes + on_devices + threads
        )

    for turn in range(400):
        if not any((found := cluster.client.run(held)).values()):
            return
        if turn % 100 == 3:  # a caught error's traceback may hold a Dataset
            gc.collect()
        time.sleep(0.05)
    pytest.fail(f"the workers still hold something: {found}")


@contextmanager
def at_iteration(number, action):
    def watch(progress):
        if progress.iteration == number:
            action()

    with with_callback(Callback(watch)):
        yield


@pytest.mark.parametrize("device", ["cpu", "emulated:2"])
@pytest.mark.parametrize("cluster", [1, 2, 3, 4], indirect=True)
def test_every_algorithm_has_the_same_bits_as_locally(cluster, device):
    # Six partitions among eight devices could leave a worker out.
    theirs = device.removesuffix(":2") if len(cluster.workers) == 4 else device
    for name in MODELS:
        expected = local_bits(name, device)  # first, or each worker would compile for itself
        with on(cluster):
            model = fitted(name, X, Y, WEIGHTS, device=theirs, partitions=6)
        assert set(partitions(model, "worker")) == set(cluster.workers), name
        assert bits(model) == expected, name


def forecasts(device):
    labels = np.arange(280) // 35
    model = gg.ARIMA((1, 0, 1), device=device).fit(Y[:280], labels, X=X[:280, :2])
    report = model.report_
    model.update(Y[280:288], np.arange(8), X=X[280:288, :2])
    return model, report, np.asarray(model.forecast_interval(2, X=X[:16, :2])).tobytes()


@contextmanager
def signal_inside_all_reduces(cluster, victim, number, fits):
    """The victim signals itself once so many fits are inside an all-reduce of their training.
    Meanwhile even the smallest sums are merged among the workers."""

    def arm(armed, dask_worker):
        from gpugnok.engine.cluster import worker_fit
        from gpugnok.engine.cluster.peers import Peers

        fit, training = worker_fit.WorkerFit, threading.local()
        saved = vars(dask_worker).setdefault(
            "saved", (worker_fit._GATHERED_BYTES, fit.run, Peers._receive)
        )
        worker_fit._GATHERED_BYTES, fit.run, Peers._receive = saved
        if armed:
            worker_fit._GATHERED_BYTES = 0
        if not armed or dask_worker.address != victim:
            return
        everyone = threading.Barrier(fits, lambda: os.kill(os.getpid(), number))

        def run(self, number, op, given):
            training.now = re.search("kmeans|linear|growth|mlp|arima", type(op).__module__)
            saved[1](self, number, op, given)

        def receive(self, rank):
            if training.now:
                everyone.wait(120)
                Peers._receive = saved[2]
            return saved[2](self, rank)

        fit.run, Peers._receive = run, receive

    cluster.client.run(arm, True)
    try:
        yield
    finally:
        if number == signal.SIGKILL:
            cluster.kill(victim)
            cluster.scale(len(cluster.workers))
        else:
            cluster.workers[victim].send_signal(signal.SIGCONT)
        cluster.client.run(arm, False)


@pytest.mark.filterwarnings("ignore::gpugnok.FallbackWarning")
@pytest.mark.parametrize(
    ("cluster", "device", "number"),
    [(4, "cpu", signal.SIGKILL), (3, "emulated:2", signal.SIGSTOP)],
    indirect=["cluster"],
)
def test_fits_that_share_workers_outlive_one_inside_their_all_reduces(cluster, device, number):
    def fit(name, rows):
        with on(cluster, on_fault="fallback"):
            if name == "arima":
                return forecasts(device)[1:]
            data = gg.Dataset(
                *(rows, labels_for(name, Y)),
                sample_weight=WEIGHTS,
                device=device,
                partitions=6,
                replicas=2 if rows is SPARSE or name == "mlp" else 1,
            )
            return (model := fitted(name, data)).report_, bits(model)

    cases = [*((name, X) for name in MODELS), ("arima", None), ("kmeans", SPARSE)]
    expected = [local_bits(name, device) for name in MODELS]
    expected += [forecasts(device)[2], local_bits("kmeans", device, True)]
    victim = min(cluster.workers)
    with (
        dask.config.set({DEADLINE: "8s"}),
        signal_inside_all_reduces(cluster, victim, number, len(cases)),
        ThreadPoolExecutor(len(cases)) as pool,
    ):
        found = list(pool.map(fit, *zip(*cases, strict=True)))
    link._silent.clear()
    for (name, _), (report, learnt), wanted in zip(cases, found, expected, strict=True):
        assert learnt == wanted, name
        facts = report.to_dict()
        assert [fault["device"] for fault in facts["faults"]] == [victim], name
        assert {p["worker"] for p in facts["partitions"]} <= set(cluster.workers) - {victim}


@pytest.mark.parametrize("device", ["cpu", "emulated:2"])
def test_workers_keep_sparse_rows(cluster, device):
    for name in ("logistic", "kmeans", "mlp"):
        expected = local_bits(name, device, True)
        with on(cluster):
            model = fitted(name, SPARSE, Y, WEIGHTS, device=device, partitions=6)
        assert bits(model) == expected
        assert "local" not in partitions(model, "worker")


def test_whole_series_spread_over_workers(cluster, device):
    expected = forecasts(device)[2]
    with on(cluster):
        model, _, found = forecasts(device)
    assert found == expected
    assert partitions(model, "rows") == [105, 70, 105]
    assert set(partitions(model, "worker")) == set(cluster.workers)


def test_histograms_never_reach_the_client(cluster):
    def cost(bins):
        """Of the rounds from the sixth to the ninth, the last of which begins another call."""
        tree = partial(gg.GradientBoostingRegressor, max_depth=2, max_bins=bins, device="cpu")
        with on(cluster):
            one, two = (tree(n_estimators=n).fit(X, Y).report_.to_dict()["network"] for n in (5, 9))
        sent = [two["worker_bytes"][w] - one["worker_bytes"][w] for w in cluster.workers]
        return *(two[n] - one[n] for n in ("client_calls", "allreduces", "client_bytes")), max(sent)

    (*rounds, client, sent), (*fine_rounds, fine_client, fine_sent) = map(cost, (15, 255))
    assert rounds == fine_rounds == [1, 4 * 3]  # for each tree's two levels, and for its loss
    assert fine_client == pytest.approx(client, abs=100)  # pickle spells large numbers longer
    histograms = 4 * 2 * 24 * 8 * (256 - 16)  # of three workers, the first sends to both others
    assert fine_sent - sent == pytest.approx(2 * histograms, abs=100)


@pytest.mark.parametrize(("device", "loss"), [("cpu", "absolute_error"), ("emulated", "poisson")])
def test_workers_run_rounds_of_boosting_by_themselves(cluster, device, loss):
    model = MODELS["boosting"](n_estimators=5, loss=loss, device=device)
    expected = bits(model.fit(X, abs(Y), sample_weight=WEIGHTS))
    with on(cluster):
        assert bits(model.fit(X, abs(Y), sample_weight=WEIGHTS)) == expected


def test_the_client_takes_over_from_workers_whose_arithmetic_differs(cluster):
    def skew(factor):
        from dataclasses import replace

        from gpugnok.algos.tree import losses

        loss = vars(losses).setdefault("saved", losses.LOSSES[losses.LossKind.POISSON])
        step = lambda *arguments: factor * loss.step(*arguments)  # noqa: E731
        losses.LOSSES[losses.LossKind.POISSON] = replace(loss, step=step)

    model = MODELS["boosting"](n_estimators=10, loss="poisson", device="cpu")
    expected, last = bits(model.fit(X, abs(Y))), [max(cluster.workers)]
    try:
        with on(cluster), at_iteration(4, lambda: cluster.client.run(skew, 1.001, workers=last)):
            assert bits(model.fit(X, abs(Y))) == expected
    finally:
        cluster.client.run(skew, 1.0)


def test_everything_listens_on_loopback_alone(cluster):
    import psutil

    for process in (cluster.scheduler, *cluster.workers.values()):
        assert {c.laddr.ip for c in psutil.Process(process.pid).net_connections()} == {"127.0.0.1"}


def test_deep_trees_and_validation_rows(cluster):
    deep = gg.GradientBoostingRegressor(
        n_estimators=2, max_depth=8, min_samples_leaf=2, early_stopping=True
    )
    expected = bits(deep.fit(X[:6000], Y[:6000], X_val=X[6000:], y_val=Y[6000:]))
    with on(cluster):
        assert bits(deep.fit(X[:6000], Y[:6000], X_val=X[6000:], y_val=Y[6000:])) == expected


def test_best_first_trees_under_constraints(cluster):
    model = gg.GradientBoostingRegressor(
        n_estimators=2, max_depth=None, max_leaf_nodes=40, monotonic_cst={0: 1}, device="cpu"
    )
    expected = bits(model.fit(X, Y))
    with on(cluster):
        assert bits(model.fit(X, Y)) == expected


def test_a_search_scores_as_locally_and_leaves_workers_their_threads(cluster, monkeypatch):
    model = gg.GradientBoostingRegressor(max_bins=15, device="cpu")
    search = gg.GridSearch(model, {"n_estimators": [1, 2], "max_depth": [1, 2]}, parallelism=0)
    expected = search.fit(X, Y).cv_results_["mean_test_score"], bits(search.best_estimator_)
    settings = []

    def noting(commands):
        settings.append(pickle.loads(payload := _payload(commands))[0])
        return payload

    monkeypatch.setattr("gpugnok.engine.cluster.worker_group._payload", noting)
    with on(cluster):
        search.fit(X, Y)
    np.testing.assert_array_equal(search.cv_results_["mean_test_score"], expected[0])
    assert bits(search.best_estimator_) == expected[1]
    assert set(partitions(search, "worker")) == set(cluster.workers)
    assert search.report_.to_dict()["parallelism"] == 2 and settings and not any(settings)


def test_the_sql_command_trains_on_the_workers(cluster, tmp_path, capsys):
    pytest.importorskip("duckdb")
    pq.write_table(pa.table(COLUMNS | {"label": Y}), path := tmp_path / "rows.parquet")
    script = (
        f"CREATE MODEL m TYPE 'linear_regression' OPTIONS (partitions = 3) AS FROM '{path}';"
        f" SELECT avg(prediction) FROM predict('m', '{path}'); DESCRIBE MODEL m"
    )
    assert cli.run(["sql", "--cluster", cluster.address, "--device", "cpu", "-c", script]) == 0
    printed = capsys.readouterr().out
    assert all(f"rows on cpu of {worker}" in printed for worker in cluster.workers)


def test_the_report_counts_what_workers_do(cluster):
    def report(iterations):
        model = gg.KMeans(3, init=X[:3], max_iter=iterations, tol=0, device="emulated")
        with on(cluster):
            return model.fit(X).report_

    short, long = report(1).to_dict(), report(2).to_dict()
    cost = {name: count - short["traffic"][name] for name, count in long["traffic"].items()}
    assert (cost["passes"], cost["launches"]) == (1, 3)
    assert cost["allreduce_bytes"] == 3 * 8 * (68 + 2 * 3 * 9)
    assert long["network"]["client_calls"] - short["network"]["client_calls"] == 1
    assert long["network"]["allreduces"] == 0  # sums so small go with the workers' answers
    assert [p["worker"] for p in long["partitions"]] == sorted(cluster.workers)
    assert [p["bytes"] for p in long["partitions"]] == [32 * 3072, 32 * 2048, 32 * 1880]
    assert all(p["seconds"] > 0 for p in long["partitions"])
    assert min(cluster.workers) in str(report(1))


def test_workers_with_no_rows(cluster):
    with on(cluster):
        model = fitted("kmeans", X[:900], partitions=5)
    assert bits(model) == bits(fitted("kmeans", X[:900]))


@pytest.mark.parametrize("device", ["cpu", "emulated"])
def test_workers_stream_and_spill(cluster, device):
    with on(cluster, memory_limit=100_000 if device == "emulated" else 5000):
        model = fitted("kmeans", X, device=device, partitions=2)
    assert partitions(model, "streamed") == [device == "emulated"] * 2
    assert bits(model) == bits(fitted("kmeans", X, device=device))


def test_workers_spill_to_the_temp_directory_if_they_have_it(cluster, tmp_path):
    def fill(disk):
        def full(file, *_):
            raise OSError(errno.ENOSPC, "No space left on device")

        os.reserve = getattr(os, "reserve", os.posix_fallocate)
        os.posix_fallocate = full if disk else os.reserve

    if not hasattr(os, "posix_fallocate"):
        pytest.skip("room is not reserved here")
    cluster.client.run(fill, True)
    try:
        for given, used in ((tmp_path, tmp_path), (tmp_path / "absent", cluster.folder)):
            message = rf"on worker tcp://.* under '{re.escape(str(used))}.*: No space left"
            with (
                on(cluster, memory_limit=5000, temp_directory=given),
                pytest.raises(OSError, match=message),
            ):
                gg.Dataset(X, device="cpu")
    finally:
        cluster.client.run(fill, False)


def not_here(*arguments):
    raise AssertionError("the client read the rows")


def written(folder):
    whole = pa.table({**COLUMNS, "y": Y})
    for number, top in enumerate(range(0, len(X), 2500)):
        pq.write_table(whole[top : top + 2500], folder / f"{number}.parquet", row_group_size=700)
    return gg.read(folder)


def test_workers_read_their_own_files(cluster, tmp_path, monkeypatch):
    source, expected = written(tmp_path), fitted("boosting", X, Y)
    monkeypatch.setattr(frames, "read_table", not_here)
    with on(cluster):
        data = gg.Dataset(source, label="y")
        model = fitted("boosting", data)
        np.testing.assert_array_equal(model.predict(source), expected.predict(X))
    assert bits(model) == bits(expected)
    local = gg.Dataset(X, partitions=3).shard_map
    assert [s.fingerprint for s in data.shard_map] == [s.fingerprint for s in local]


def test_a_file_that_a_worker_cannot_read_is_named(cluster, tmp_path):
    source = written(tmp_path).select(list(COLUMNS))
    with on(cluster):
        table = frames.as_frame(source).table(list(COLUMNS))
        (tmp_path / "2.parquet").unlink()
        with pytest.raises(gg.InputError, match=r"on worker tcp://.*2\.parquet.* is not there"):
            gg.PCA().fit(table)


def test_dask_arrays_and_frames_stay_on_the_workers(cluster, monkeypatch):
    import dask.dataframe as dd

    monkeypatch.setattr(remote, "_gathered", not_here)
    expected = fitted("logistic", X, Y)
    rows = cluster.client.persist(da.from_array(X, chunks=(1500, 5)))
    model = MODELS["logistic"]().fit(rows, da.from_array(Y, chunks=999) > 0)  # with no setting
    assert (bits(model), len(set(partitions(model, "worker")))) == (bits(expected), 3)
    np.testing.assert_array_equal(model.predict(rows), expected.predict(X))

    frame = dd.from_pandas(pa.table({**COLUMNS, "y": Y > 0}).to_pandas(), npartitions=4)
    with on(cluster):
        assert bits(fitted("logistic", gg.Dataset(frame, label="y"))) == bits(expected)
        unknown = (lazy := da.from_array(X, chunks=(2000, 8)))[lazy[:, 0] > 0]
        filtered = fitted("pca", unknown)
    assert bits(filtered) == bits(fitted("pca", X[X[:, 0] > 0]))


def test_a_shuffled_frame_keeps_its_labels_with_its_rows(cluster):
    import dask.dataframe as dd

    frame = pa.table({"key": np.arange(7000) % 7, **COLUMNS, "y": 3 * X[:, 0]}).to_pandas()
    with cluster.client.as_current():
        shuffled = dd.from_pandas(frame, npartitions=4).shuffle("key", shuffle_method="tasks")
        model = gg.LinearRegression().fit(gg.Dataset(shuffled, label="y", features=list(COLUMNS)))
    assert set(partitions(model, "worker")) == set(cluster.workers)
    np.testing.assert_allclose(model.coef_, [3, *[0] * 7], atol=1e-5)


def test_dask_rows_with_no_cluster_or_with_text_come_here():
    import dask.dataframe as dd

    assert bits(fitted("pca", da.from_array(X, chunks=2000))) == bits(fitted("pca", X))
    frame = pa.table({**COLUMNS, "sign": np.where(X[:, 0] > 0, "+", "-"), "y": Y}).to_pandas()
    models = [fitted("linear", gg.Dataset(f, label="y")) for f in (frame, dd.from_pandas(frame, 3))]
    assert bits(models[0]) == bits(models[1])


def test_bad_values_are_named_as_they_are_locally(cluster):
    rows = X.copy()
    rows[5000, 3] = np.nan
    with on(cluster), pytest.raises(gg.InputError, match=r"column 3 has 1 NaN .* row 5000"):
        gg.PCA().fit(da.from_array(rows, chunks=2000))
    with on(cluster), pytest.raises(gg.DeviceError, match=r"on worker tcp://.*cuda:77|no GPU"):
        gg.PCA(device="cuda:77").fit(X)


@pytest.mark.parametrize("device", ["cpu", "emulated"])
def test_a_dataset_stays_on_the_workers_as_it_grows(cluster, device, monkeypatch):
    loads, load, names = [], Loader._read, ["boosting", "linear", "mlp"]

    def counted(loader, order):
        loads.extend(run.start for run in order.runs if order.shape == (8,))
        load(loader, order)

    with on(cluster):
        data = gg.Dataset(X[:4096], Y[:4096], device=device)
    with pytest.raises(gg.InputError, match="infinite"):
        data.append(X[4096:] * np.inf, Y[4096:])
    monkeypatch.setattr(Loader, "_read", counted)
    data.append(X[4096:], Y[4096:])
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda name: bits(fitted(name, data)), names))
    assert loads == [4096, 5120, 6144]
    assert found == [bits(fitted(name, X, Y, device=device, partitions=6)) for name in names]
    assert bits(fitted("boosting", data.rebalance())) == found[0]
    assert (len(data.shard_map), data.shard_map.version) == (3, 3)
    assert data._placement.free_bytes() > X.nbytes


def test_a_search_groups_and_sql(cluster):
    def results():
        search = gg.GridSearch(MODELS["boosting"](), {"max_depth": [2, 3]}, cv=2, parallelism=2)
        scores = search.fit(X, Y).cv_results_["mean_test_score"].tolist()
        group = gg.fit_many(gg.LinearRegression(), X, Y, groups=np.arange(len(X)) % 3)[2]
        with gg.connect() as gate:
            gate.register("points", pa.table(COLUMNS))
            gate.sql("CREATE MODEL m TYPE 'kmeans' OPTIONS (k = 3, max_iters = 3) AS FROM points")
            models = search.best_estimator_, group, gate.model("m")
        workers = [set(partitions(model, "worker")) for model in models]
        return (scores, *map(bits, models)), workers

    expected, _ = results()
    with on(cluster):
        found, workers = results()
    assert found == expected
    assert workers == [set(cluster.workers)] * 3


@pytest.mark.parametrize("name", ["kmeans", "mlp"])
def test_cancelling(cluster, name):
    cancel = threading.Event()
    with (
        on(cluster),
        with_callback(Callback(lambda progress: cancel.set(), cancel)),
        pytest.raises(gg.TrainingCancelled),
    ):
        fitted(name, X, Y)


def test_a_workers_failed_device_hands_over_to_its_cpu(cluster):
    victim = min(cluster.workers)

    def fail(failing):
        from gpugnok.errors import DeviceFault
        from gpugnok.kernels.emulator.device import devices

        devices(2)[1].failure = DeviceFault("lost", "emulated:1", "injected") if failing else None

    try:
        with (
            on(cluster),
            one_fallback(f"emulated:1 of {victim} was lost (injected); that worker goes on"),
            at_iteration(1, lambda: cluster.client.run(fail, True, workers=[victim])),
        ):
            model = fitted("boosting", X, Y, device="emulated:2")
    finally:
        cluster.client.run(fail, False)
    assert partitions(model, "device") == ["cpu", "cpu", *["emulated:0", "emulated:1"] * 2]
    np.testing.assert_allclose(model.predict(X), fitted("boosting", X, Y).predict(X), atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "emulated:2"])
def test_a_function_runs_beside_each_devices_rows(cluster, device):
    def look(worker):
        total = worker.allreduce(worker.X.sum(axis=0, dtype=float))
        own = worker.X, worker.y, worker.sample_weight
        return worker.rank, worker.world_size, worker.device, worker.rendezvous, total, own

    labels = np.where(Y > 0, "up", "down")
    with on(cluster):
        data = gg.Dataset(X, labels, sample_weight=WEIGHTS, device=device)
    ranks, sizes, devices, addresses, totals, rows = zip(*gg.run(look, data), strict=True)
    assert (ranks, set(sizes)) == (tuple(range(len(data.shard_map))), {len(ranks)})
    assert list(devices) == [shard.device for shard in data.shard_map]
    assert len(set(addresses)) == 1 and addresses[0][0] == "127.0.0.1"
    assert len({total.tobytes() for total in totals}) == 1
    np.testing.assert_allclose(totals[0], X.sum(axis=0, dtype=float), rtol=1e-12)
    for parts, whole in zip(zip(*rows, strict=True), (X, labels, WEIGHTS), strict=True):
        np.testing.assert_array_equal(np.concatenate(parts), whole)


def test_a_rank_that_raises_releases_the_others(cluster, tmp_path):
    def stumble(worker):
        with (tmp_path / f"began {worker.rank}").open("x"):
            worker.allreduce(0)
        if worker.rank == 1:
            raise KeyError("no such layer")
        if worker.rank == 2:  # it is in another library's collective, and cannot be stopped
            while not (tmp_path / "answered").exists():
                time.sleep(0.05)
        with pytest.raises(gg.TrainingCancelled):
            worker.allreduce(0)
        (tmp_path / f"released {worker.rank} {worker.cancelled}").touch()

    with on(cluster):
        data = gg.Dataset(X, device="cpu")
    with pytest.raises(KeyError, match="no such layer") as caught:
        gg.run(stumble, data)
    (tmp_path / "answered").touch()
    (note,) = caught.value.__notes__
    assert note.startswith(f"Raised by rank 1, on cpu of {data.shard_map[1].worker}:\nTraceback")
    assert "in stumble" in note
    assert (tmp_path / "released 0 True").exists()

    with pytest.raises(gg.InputError, match="rank 2 has returned without joining"):
        gg.run(lambda worker: worker.rank == 2 or worker.allreduce(1), data)
    with pytest.raises(RuntimeError, match="SystemExit: 3"):
        gg.run(lambda worker: sys.exit(3), data)
    with pytest.raises(TypeError, match="cannot pickle"):
        gg.run(lambda worker: threading.Lock(), data)
    assert gg.run(lambda worker: len(worker.X), data) == [3072, 2048, 1880]


@contextmanager
def frozen_at(iteration, process):
    try:
        with at_iteration(iteration, lambda: process.send_signal(signal.SIGSTOP)):
            yield
    finally:
        process.send_signal(signal.SIGCONT)


def test_cancelling_does_not_wait_for_a_frozen_worker(cluster):
    cancel, process = threading.Event(), next(iter(cluster.workers.values()))
    with (
        on(cluster),
        frozen_at(1, process),
        at_iteration(1, threading.Timer(0.3, cancel.set).start),
        with_callback(Callback(cancel=cancel)),
        pytest.raises(gg.TrainingCancelled),
    ):
        fitted("kmeans", X)


def test_a_frozen_workers_shards_are_rebuilt_within_the_deadline(cluster, monkeypatch):
    (victim, process), marks = next(iter(cluster.workers.items())), []
    expected = bits(fitted("mlp", X, Y, partitions=6))
    with (
        dask.config.set({DEADLINE: "4s"}),
        on(cluster),
        frozen_at(1, process),
        at_iteration(1, lambda: marks.append(time.monotonic())),
        one_fallback(f"{victim} was lost (no answer in 4 s); its shards are rebuilt"),
    ):
        model = fitted("mlp", X, Y, partitions=6)
    assert 4 < time.monotonic() - marks[0] < 20
    assert bits(model) == expected
    assert set(partitions(model, "worker")) == set(cluster.workers) - {victim}

    process.send_signal(signal.SIGSTOP)  # the scheduler still lists it, and would give it tasks
    try:
        with on(cluster):
            later = fitted("pca", da.from_array(X, chunks=500) * 1)
    finally:
        process.send_signal(signal.SIGCONT)
    assert bits(later) == bits(fitted("pca", X))
    assert set(partitions(later, "worker")) == set(cluster.workers) - {victim}

    monkeypatch.setattr(link, "_RETRY_SECONDS", 30)  # a busy machine may be slow to wake it
    monkeypatch.setattr(link, "_POLL_SECONDS", 30)  # so it answers every call before any ping
    with on(cluster):
        assert victim in partitions(fitted("pca", X), "worker")
    assert victim not in link._silent  # or its next pause of a second would lose it


def test_a_worker_that_dask_has_paused_is_not_waited_for_without_end(cluster):
    def pause(paused, dask_worker):
        from distributed import Status

        dask_worker.memory_manager.memory_pause_fraction = False  # or Dask would resume it
        dask_worker.status = Status.paused if paused else Status.running

    victim, expected = min(cluster.workers), bits(fitted("pca", X))
    with dask.config.set({DEADLINE: "3s"}), on(cluster):
        data = gg.Dataset(X[:4096])
        cluster.client.run(pause, True, workers=[victim])
        try:
            with one_fallback(f"{victim} was lost (Dask has paused it for 3 s"):
                data.append(da.from_array(X[4096:], chunks=1000))
        finally:
            cluster.client.run(pause, False, workers=[victim])
    assert victim not in {shard.worker for shard in data.shard_map}
    assert bits(fitted("pca", data)) == expected


def test_a_killed_workers_shards_are_rebuilt(cluster, tmp_path, monkeypatch):
    victim, boosting = sorted(cluster.workers)[1], partial(MODELS["boosting"], n_estimators=5)
    expected = boosting(device="emulated").fit(X, Y)
    with on(cluster):
        data = gg.Dataset(written(tmp_path), label="y", partitions=6, device="emulated")
        idle, listed = gg.Dataset(X), sorted(cluster.workers)
        copied = gg.Dataset(X, partitions=6, device="cpu", replicas=2)
    with one_fallback(f"{victim} was lost"), at_iteration(4, lambda: cluster.kill(victim)):
        model = boosting().fit(data)  # the workers ran its third and fourth rounds by themselves
    assert bits(model) == bits(expected)
    assert partitions(model, "moves") == partitions(model, "retries") == [0, 0, 1, 1, 0, 0]
    assert set(partitions(model, "worker")) == set(cluster.workers)
    report = model.report_.to_dict()
    assert [(f["kind"], f["device"], f["iteration"]) for f in report["faults"]] == [
        ("lost", victim, 4)
    ]
    assert report["shard_map_version"] == data.shard_map.version == 2
    assert fitted("linear", data).report_.to_dict()["faults"] == []

    with monkeypatch.context() as patch, one_fallback("taken over from their copies"):
        patch.setattr(Loader, "_read", not_here)
        assert bits(fitted("pca", copied)) == bits(fitted("pca", X, device="cpu"))
    loader, shard_map = copied._placement.loader, copied._placement.shard_map
    standbys = loader.standbys(copied._placement.holdings.rows.name, shard_map)
    for at, shard in enumerate(shard_map):  # every shard has a copy again
        assert {shard.worker, standbys[at]} == set(cluster.workers)

    # The scheduler lists a worker that dies just then, and one that restarts at the same address.
    while idle._placement.group._actors[victim].status != "error":
        time.sleep(0.05)
    monkeypatch.setattr(link.Link, "workers", lambda *_: listed)
    assert set(partitions(fitted("pca", idle.rebalance()), "worker")) == set(cluster.workers)


@pytest.mark.parametrize("hosts", [(1, 1, 1, 1), (1, 1, 2, 2), (1, 1, 1, 2)])
def test_copies_go_to_another_host_where_there_is_one(hosts):
    workers = {f"tcp://127.0.0.{host}:{port}": host for port, host in enumerate(hosts, 1)}
    loader = Loader(SimpleNamespace(workers=list(workers)), replicas=2)
    standbys = [loader._standby(Shard(at, at + 1, "cpu", w)) for at, w in enumerate(workers)]
    for worker, standby in zip(workers, standbys, strict=True):
        assert standby != worker
        assert (workers[standby] != workers[worker]) == (2 in hosts)
    assert len(set(standbys)) == (2 if hosts.count(2) == 1 else 4)


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/run" / name))["train"]


@pytest.mark.parametrize("cluster", [2], indirect=True)
def test_the_xgboost_example(cluster):
    pytest.importorskip("xgboost")
    with on(cluster):
        boosters = gg.run(example("xgboost_workers.py"), gg.Dataset(X, Y, device="cpu"))
    assert boosters[0].save_raw() == boosters[1].save_raw()  # so each has seen the other's rows
    assert np.var(boosters[0].inplace_predict(X) - Y) < 0.3 * np.var(Y)


@pytest.mark.skipif(not find_spec("torch"), reason="it needs PyTorch")
@pytest.mark.parametrize("cluster", [2], indirect=True)
def test_the_pytorch_example(cluster):
    slopes = np.where(np.arange(len(X)) < 4096, 1, 3).astype("float32")
    with on(cluster):
        found = gg.run(example("torch_ddp.py"), gg.Dataset(X, slopes * X[:, 0], device="cpu"))
    np.testing.assert_array_equal(*found)
    np.testing.assert_allclose(found[0], [2, *[0] * 7], atol=0.15)  # between the ranks' slopes


@pytest.mark.parametrize("cluster", [2], indirect=True)
def test_copies_take_over_and_a_function_is_not_run_again(cluster, tmp_path):
    def die(worker):
        with (tmp_path / f"began {worker.rank}").open("x"):
            worker.allreduce(0)
        if worker.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        worker.allreduce(0)

    (survivor, victim), changing = sorted(cluster.workers), X[:5000].copy()
    (folder := tmp_path / "rows").mkdir()
    with on(cluster):
        data = gg.Dataset(written(folder), label="y", partitions=4, device="cpu", replicas=2)
        shortened = gg.Dataset(changing, device="cpu").append(X[5000:])
    shutil.rmtree(folder)
    with pytest.raises(gg.DeviceError, match=f"rank 1: {victim} was lost .* not run again"):
        gg.run(die, data)
    cluster.kill(victim)
    with one_fallback("its shards are taken over from their copies"):
        model = fitted("boosting", data)
    assert bits(model) == bits(fitted("boosting", X, Y, device="cpu"))
    assert set(partitions(model, "worker")) == {survivor}
    np.testing.assert_array_equal(*gg.run(lambda worker: worker.X, data), X)

    changing[4000, 0] += 1
    with (
        gg.config_context(on_fault="fallback"),
        pytest.raises(gg.InputError, match=r"from 3,072 up to 4,096 .* have changed"),
    ):
        fitted("pca", shortened)


@pytest.mark.parametrize("cluster", [1], indirect=True)
def test_with_every_worker_killed_the_run_finishes_here(cluster):
    rows, changing = da.from_array(X, chunks=2000), X.copy()
    with on(cluster):
        strict, changed = gg.Dataset(X), gg.Dataset(changing, partitions=2)
        persisted = gg.Dataset(cluster.client.persist(rows + 1))
        with one_fallback("finishing on this machine"), at_iteration(2, lambda: cluster.scale(0)):
            model = fitted("kmeans", rows, device="emulated", partitions=2)
    assert bits(model) == bits(fitted("kmeans", X, device="emulated"))
    assert (partitions(model, "worker"), partitions(model, "moves")) == (["local"] * 2, [1, 1])

    with pytest.raises(gg.DeviceError, match=r"tcp://.* was lost"):
        fitted("kmeans", strict)
    changing[6000, 0] += 1
    with gg.config_context(on_fault="fallback"):
        with pytest.raises(gg.InputError, match=r"from 4,096 up to 7,000 .* have changed"):
            fitted("kmeans", changed)
        with pytest.raises(gg.DeviceError, match="only copy of the rows was on workers"):
            fitted("kmeans", persisted)


@pytest.mark.parametrize("cluster", [0], indirect=True)
def test_with_no_worker_or_no_scheduler_a_run_is_local(cluster):
    link.Link(cluster.address)  # connecting has the same deadline
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        absent = f"tcp://127.0.0.1:{unheard.getsockname()[1]}"
        cases = (cluster.address, "3s", "no worker"), (absent, "0.3s", "Timed out")
        for address, deadline, cause in cases:
            with gg.config_context(cluster=address), dask.config.set({DEADLINE: deadline}):
                with pytest.raises(gg.DeviceError, match=cause):
                    fitted("pca", X)
                with one_fallback("finishing on this machine"):
                    model = fitted("pca", gg.Dataset(X))
            assert bits(model) == bits(fitted("pca", X))
            assert [address in f["device"] for f in model.report_.to_dict()["faults"]] == [True]


def test_failing_to_connect_leaves_no_thread_behind():
    def loops():
        return {thread for thread in threading.enumerate() if thread.name == "IO loop"}

    before = loops()
    with socket.socket() as unheard, dask.config.set({DEADLINE: "0.1s"}):
        unheard.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unheard.getsockname()[1]}"
        for address, cause in [(place, "was lost")] * 3 + [(f"foo://{place}", "unknown address")]:
            with pytest.raises((gg.DeviceError, gg.InputError), match=cause):
                link.Link(address)
    assert len(loops() - before) <= 1


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_tls_and_a_scheduler_lost_in_mid_run(tmp_path):
    key, cert = str(tmp_path / "key.pem"), str(tmp_path / "cert.pem")
    request = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost"
    subprocess.run(
        ["openssl", *request.split(), "-keyout", key, "-out", cert], check=True, capture_output=True
    )
    settings = {"distributed.comm.require-encryption": True, "distributed.comm.tls.ca-file": cert}
    for role in ("client", "scheduler", "worker"):
        settings |= {
            f"distributed.comm.tls.{role}.key": key,
            f"distributed.comm.tls.{role}.cert": cert,
        }
    with dask.config.set(settings), ForkedCluster(environment=environment(settings)) as cluster:
        cluster.scale(2)
        with on(cluster):
            data = gg.Dataset(X, device="cpu", replicas=2)  # both go from worker to worker
            assert gg.run(lambda worker: worker.allreduce(len(worker.X)), data) == [len(X)] * 2
            assert all(shard.worker.startswith("tls://127.0.0.1") for shard in data.shard_map)

            def crash():
                cluster.scheduler.kill()
                for process in cluster.workers.values():
                    process.wait(60)  # workers end with their scheduler

            with one_fallback("finishing on this machine"), at_iteration(1, crash):
                model = fitted("kmeans", X)
        link.disconnect()
    assert bits(model) == bits(fitted("kmeans", X))


@pytest.mark.parametrize("address", [8786, "", ["tcp://127.0.0.1:1"]])
def test_a_cluster_is_an_address_or_a_client(address):
    with pytest.raises(gg.InputError, match="cluster must be"):
        gg.set_config(cluster=address)
