"""Rows that outgrow a device stream through it, and give the same bits."""

import errno
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import gpugnok as gg
from gpugnok.doctor.parity import quick_checks
from gpugnok.engine.executors import base as executor
from gpugnok.engine.executors import host as host_executor
from gpugnok.engine.executors import streaming
from gpugnok.engine.memory import residence
from gpugnok.engine.memory.temporary import SpoolFile
from gpugnok.kernels.emulator.device import EmulatedQueue
from gpugnok.ops.mlp import batching
from gpugnok.testing import inject_fault
from tests.support.every_model import MODELS, bits, fitted, partitions, table
from tests.support.samples import first_device, from_device, on_device, traffic

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, Y, WEIGHTS = table(12_500)
LIMIT = 300_000


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    gc.collect()  # the limit counts what earlier tests left on the devices
    monkeypatch.setattr(batching, "_WINDOW_BYTES", 1)
    monkeypatch.setattr(batching, "_LEAST_WINDOW_BLOCKS", 1)


def lloyd(rows=X, iterations=2, **placement):
    return gg.KMeans(3, init=X[:3], max_iter=iterations, tol=0, **placement).fit(rows)


@pytest.mark.parametrize("name", MODELS)
def test_a_streamed_model_has_the_bits_of_a_resident_one(name, accelerator):
    expected = fitted(name, X, Y, WEIGHTS, device=accelerator)
    with gg.config_context(memory_limit=LIMIT):
        model = fitted(name, X, Y, WEIGHTS, device=accelerator)
        scores = (model.transform if name == "pca" else model.predict)(X)
    assert (partitions(expected, "streamed"), partitions(model, "streamed")) == ([False], [True])
    assert bits(model) == bits(expected)
    np.testing.assert_array_equal(scores, (model.transform if name == "pca" else model.predict)(X))


@pytest.mark.parametrize("name", ["kmeans", "forest", "mlp"])
def test_several_devices_stream_together(name):
    placement = {"device": "emulated:2", "partitions": 2}
    with gg.config_context(memory_limit=200_000):
        model = fitted(name, X, Y, **placement)
    assert partitions(model, "streamed") == [True, True]
    assert bits(model) == bits(fitted(name, X, Y, **placement))


@pytest.mark.parametrize(("parallelism", "lowered"), [(0, 0), (2, 1)])
def test_a_search_streams_one_model_at_a_time(parallelism, lowered, accelerator):
    model = gg.GradientBoostingRegressor(max_bins=15, device=accelerator)
    grid = {"n_estimators": [1, 2], "max_depth": [1, 2]}
    search = gg.GridSearch(model, grid, parallelism=parallelism)
    expected = search.fit(X, Y).cv_results_["mean_test_score"], bits(search.best_estimator_)
    with gg.config_context(memory_limit=LIMIT):
        search.fit(X, Y)
    np.testing.assert_array_equal(search.cv_results_["mean_test_score"], expected[0])
    assert bits(search.best_estimator_) == expected[1] and partitions(search, "streamed") == [True]
    assert len(search.report_.to_dict()["faults"]) == lowered


@pytest.mark.parametrize("family", ["kmeans", "linear", "metrics"])
def test_ops_agree_with_their_cpu_kernels_a_block_at_a_time(family, accelerator, monkeypatch):
    """At shapes for the fused kernels and for cuBLAS, and with every row buffer on the host."""
    monkeypatch.setattr("gpugnok.engine.partitions.RESIDENT", executor.MINIMAL)
    monkeypatch.setattr(streaming, "_MOST_PIECE_BYTES", 1)
    verdicts = dict(quick_checks(accelerator, family))
    assert verdicts == dict.fromkeys(verdicts) != {}


def test_what_fits_stays_on_the_device(accelerator):
    with gg.config_context(memory_limit=LIMIT):
        short, long = (traffic(lloyd(iterations=n, device=accelerator)) for n in (1, 3))
    sent = (long["bytes_to_device"] - short["bytes_to_device"]) / 2
    assert long["passes"] - short["passes"] == 2
    assert X.nbytes - LIMIT < sent < X.nbytes - 0.4 * LIMIT


def test_trees_stream_their_bins_and_not_the_rows(accelerator):
    wide, settings = np.tile(X, 4).astype("float64"), {"max_depth": 2, "max_bins": 4}
    # Half of the limit is for pieces. The other holds both layouts of the bins, but not the rows.
    with gg.config_context(memory_limit=wide.nbytes * 7 // 8):
        costs = [
            traffic(
                gg.GradientBoostingRegressor(n_estimators=n, **settings, device=accelerator).fit(
                    wide, Y
                )
            )
            for n in (1, 2)
        ]
    assert costs[1]["bytes_to_device"] - costs[0]["bytes_to_device"] < 0.05 * wide.nbytes


@pytest.mark.host_only
def test_a_piece_is_sent_before_the_last_kernel_is_waited_for(monkeypatch):
    log, upload, reach = [], EmulatedQueue.upload, EmulatedQueue.reach
    launch = EmulatedQueue.launch

    def logged(method, describe):
        def call(queue, *arguments):
            if entry := describe(*arguments):
                log.append((entry, queue))
            return method(queue, *arguments)

        return call

    is_piece = lambda target, host: target.nbytes >= 32_768 and "send"  # noqa: E731
    monkeypatch.setattr(EmulatedQueue, "upload", logged(upload, is_piece))
    monkeypatch.setattr(EmulatedQueue, "launch", logged(launch, lambda *_: "launch"))
    monkeypatch.setattr(EmulatedQueue, "reach", logged(reach, lambda event: "wait"))
    with gg.config_context(memory_limit=LIMIT):
        gg.Dataset(X, device="emulated")
    (kernels,), (copies,) = ({q for e, q in log if e == kind} for kind in ("launch", "send"))
    assert kernels is not copies
    steps = "".join(e[0] for e, queue in log if e == "send" or queue is kernels)
    # At most two sends in all come with no kernel under way: those of the part that is kept.
    assert steps.count("s") > 10
    assert steps.count("wsl") + steps.count("lsl") >= steps.count("s") - 2


def test_rows_that_fit_make_way_for_row_buffers_that_do_not(accelerator):
    card, expected = first_device(accelerator), fitted("boosting", X, Y, device=accelerator)
    with gg.config_context(memory_limit=card.held_bytes + X.nbytes + 150_000):
        data = gg.Dataset(X, Y, device=accelerator)
        model = fitted("boosting", data)
        assert partitions(lloyd(data), "streamed") == [False]
    assert bits(model) == bits(expected)
    assert (partitions(model, "streamed"), partitions(model, "retries")) == ([True], [1])
    assert model.report_.to_dict()["faults"] == []
    assert "streamed, retries 1" in str(model.report_)


def test_running_out_of_memory_streams_then_keeps_nothing_then_takes_the_cpu(accelerator):
    expected = lloyd(device=accelerator)
    with gg.config_context(memory_limit=2 * X.nbytes):
        with inject_fault("oom", 3):
            streamed = lloyd(device=accelerator)
        with inject_fault("oom", 3), inject_fault("oom", 4):
            minimal = lloyd(device=accelerator)
        with (
            gg.config_context(on_fault="fallback"),
            pytest.warns(gg.FallbackWarning, match="finishing on the CPU"),
            inject_fault("oom", 3),
            inject_fault("oom", 4),
            inject_fault("oom", 5),
        ):
            fallen = lloyd(device=accelerator)
    assert bits(streamed) == bits(minimal) == bits(expected)
    assert traffic(minimal)["bytes_to_device"] > traffic(streamed)["bytes_to_device"]
    assert [partitions(fallen, key) for key in ("device", "retries", "moves")] == [
        ["cpu"],
        [3],
        [1],
    ]
    np.testing.assert_array_equal(fallen.labels_, expected.labels_)


def test_a_device_lost_while_it_streams_frees_its_memory(accelerator):
    card, expected = first_device(accelerator), lloyd(device=accelerator)
    before = card.held_bytes
    with gg.config_context(memory_limit=LIMIT, on_fault="fallback"):
        launches = traffic(lloyd(device=accelerator))["launches"]
        for after in (0, launches // 2, launches - 1):
            with pytest.warns(gg.FallbackWarning, match="lost"), inject_fault("lost", after):
                np.testing.assert_array_equal(lloyd(device=accelerator).labels_, expected.labels_)
            assert card.held_bytes == before


def test_rows_on_a_device_stream_when_their_row_buffers_do_not_fit(accelerator):
    rows, expected = on_device(X, accelerator), fitted("boosting", X, Y, device=accelerator)
    with gg.config_context(memory_limit=first_device(accelerator).held_bytes + LIMIT):
        model = fitted("boosting", rows, Y)
        scores = from_device(model.predict(rows))
    assert partitions(model, "streamed") == [True]
    np.testing.assert_array_equal(scores, expected.predict(X))


@pytest.mark.host_only
@pytest.mark.parametrize("name", ["kmeans", "logistic", "forest", "boosting"])
def test_row_buffers_that_outgrow_the_host_go_to_a_file_with_no_name(name, tmp_path, monkeypatch):
    mapped, map_file = [], SpoolFile.mapped
    monkeypatch.setattr(SpoolFile, "mapped", lambda *given: mapped.append(1) or map_file(*given))
    monkeypatch.setattr(host_executor, "_SPILLED_CHUNK_BYTES", 100_000)
    expected = fitted(name, X, Y, WEIGHTS, device="cpu")
    assert not mapped
    with gg.config_context(memory_limit=20_000, temp_directory=tmp_path):
        model = fitted(name, X, Y, WEIGHTS, device="cpu")
        scores = model.predict(X)
    assert mapped
    assert list(tmp_path.iterdir()) == []
    assert bits(model) == bits(expected)
    np.testing.assert_array_equal(scores, expected.predict(X))


@pytest.mark.host_only
def test_small_nodes_gather_their_rows_from_several_pieces(monkeypatch):
    monkeypatch.setattr(host_executor, "_SPILLED_CHUNK_BYTES", 100_000)
    deep = gg.DecisionTreeRegressor(max_depth=9, device="cpu")
    expected = bits(deep.fit(X, Y))
    with gg.config_context(memory_limit=20_000):
        assert bits(deep.fit(X, Y)) == expected


@pytest.mark.host_only
@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="room is not reserved here")
def test_a_full_disk_is_an_error_that_names_the_remedy(monkeypatch, tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    with (
        gg.config_context(memory_limit=1000, temp_directory=tmp_path),
        pytest.raises(OSError, match=r"No space left.*set temp_directory"),
    ):
        lloyd(device="cpu")


def test_fits_that_start_together_upload_the_rows_once(accelerator, monkeypatch):
    frame = {f"x{at}": column for at, column in enumerate(X[:3000].T)}
    frame["colour"] = np.array(["red", "blue"])[(Y[:3000] > 0).astype(int)]
    data = gg.Dataset(pa.table(frame), Y[:3000], device=accelerator)
    uploads, upload, together = [], residence.upload_rows, threading.Barrier(4, timeout=60)

    def counted(host, width, *rest):
        uploads.append(width)
        threading.Event().wait(0.05)
        upload(host, width, *rest)

    def fit(_):
        together.wait()
        return bits(gg.LinearRegression().fit(data))

    monkeypatch.setattr(residence, "upload_rows", counted)
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(fit, range(4))
    assert uploads == [9, 1]
    assert others == [first] * 3


def test_free_bytes_leave_out_the_rows(accelerator):
    held = first_device(accelerator).held_bytes
    with gg.config_context(memory_limit=held + X.nbytes + 100_000):
        assert gg.Dataset(X, device=accelerator)._placement.free_bytes() == 100_000
        assert gg.Dataset(np.tile(X, (2, 1)), device=accelerator)._placement.free_bytes() == 0
    with gg.config_context(memory_limit=12_345):
        assert gg.Dataset(X, device="cpu")._placement.free_bytes() == 12_345
    assert gg.Dataset(X, device="cpu")._placement.free_bytes() > 1 << 20
