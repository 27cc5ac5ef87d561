"""`gg.run` in this process. The cluster's tests run it on workers."""

import socket
import threading

import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse

import gpugnok as gg
from gpugnok.engine.progress import Callback, with_callback
from tests.support.every_model import table

pytestmark = [pytest.mark.host_only, pytest.mark.usefixtures("time_limit")]

X, Y, WEIGHTS = table(5000)


def on_three(rows=X, *arguments, **options):
    return gg.Dataset(rows, *arguments, partitions=3, device="emulated:3", **options)


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 1), ("emulated:3", 3)])
def test_each_device_gets_its_rows(device, ranks):
    def look(worker):
        if worker.rank == 0:
            socket.create_server(worker.rendezvous).close()
        assert (worker.world_size, worker.cancelled) == (ranks, False)
        assert worker.rendezvous[0] == "127.0.0.1"
        np.testing.assert_array_equal(worker.allreduce(worker.X.min(axis=0), "min"), X.min(axis=0))
        assert worker.allreduce(True) == ranks
        return worker.X, worker.y, worker.sample_weight

    data = gg.Dataset(X, Y, sample_weight=WEIGHTS, partitions=3, device=device)
    for parts, whole in zip(zip(*gg.run(look, data), strict=True), (X, Y, WEIGHTS), strict=True):
        np.testing.assert_array_equal(np.concatenate(parts), whole, strict=True)


def test_rows_that_do_not_fit_on_the_device_are_refused():
    with gg.config_context(memory_limit=X.nbytes * 3 // 4):
        data = gg.Dataset(X, device="emulated")
        with pytest.raises(gg.DeviceError, match="rows need 160,000 bytes"):
            gg.run(lambda worker: worker.X, data)


def test_appended_rows_keep_their_targets():
    data = on_three(X[:3500], X[:3500, 0]).append(X[3500:], X[3500:, 0])
    found = gg.run(lambda worker: (worker.X[:, 0], worker.y), data)
    for column, y in found:
        np.testing.assert_array_equal(column, y)
    np.testing.assert_array_equal(np.sort(np.concatenate([y for _, y in found])), np.sort(X[:, 0]))


def test_sparse_rows_and_categories():
    parts = gg.run(lambda worker: worker.X, on_three(sparse.csr_array(X * (X > 1))))
    np.testing.assert_array_equal(sparse.vstack(parts).toarray(), X * (X > 1))
    frame = pa.table({"sign": np.where(Y > 0, "+", "-"), "x": X[:, 0], "y": Y})
    rows = np.concatenate(gg.run(lambda worker: worker.X, on_three(frame, label="y")))
    np.testing.assert_array_equal(rows[:, 0] == rows[0, 0], (Y > 0) == (Y[0] > 0))
    np.testing.assert_array_equal(rows[:, 1], X[:, 0])


@pytest.mark.parametrize("device", ["cpu", "emulated"])
def test_a_function_cannot_change_the_dataset(device):
    def scribble(worker):
        for values in (worker.X, worker.y, worker.sample_weight):
            if values.flags.writeable:
                values[:] = 1

    data = gg.Dataset(X.copy(), Y.copy(), sample_weight=WEIGHTS.copy(), device=device)
    gg.run(scribble, data)
    (found,) = gg.run(lambda worker: (worker.X, worker.y, worker.sample_weight), data)
    for values, given in zip(found, (X, Y, WEIGHTS), strict=True):
        np.testing.assert_array_equal(values, given)


def test_a_rank_that_raises_releases_the_others_and_is_not_run_again():
    began, released = [], []

    def stumble(worker):
        began.append(worker.rank)
        if worker.rank == 1:
            raise KeyError("no such layer")
        try:
            worker.allreduce(0)
        except gg.TrainingCancelled:
            released.append(worker.cancelled)
            raise

    with gg.config_context(on_fault="fallback"), pytest.raises(KeyError) as caught:
        gg.run(stumble, on_three())
    assert caught.value.__notes__ == ["Raised by rank 1, on emulated:1"]
    assert caught.traceback[-1].name == "stumble"
    assert (sorted(began), released) == ([0, 1, 2], [True, True])


def test_cancelling_reaches_every_rank():
    cancel, data, stopped = threading.Event(), on_three(), []

    def loop(worker):
        cancel.set()
        while not worker.cancelled:
            threading.Event().wait(0.01)
        stopped.append(worker.rank)

    with with_callback(Callback(cancel=cancel)), pytest.raises(gg.TrainingCancelled):
        gg.run(loop, data)
    assert sorted(stopped) == [0, 1, 2]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (None, "function must be callable"),
        (lambda worker: worker.allreduce(1, "mean"), "op must be"),
        (lambda worker: worker.allreduce("text"), "real numbers"),
        (lambda worker: worker.allreduce([0] * (1 + worker.rank)), "ranks differ"),
    ],
)
def test_misuse_is_named(function, message):
    with pytest.raises(gg.InputError, match=message):
        gg.run(function, on_three())


def test_rows_must_be_a_dataset_with_one_or_two_replicas():
    with pytest.raises(gg.InputError, match=r"must be a gpugnok\.Dataset, not ndarray"):
        gg.run(print, X)
    for replicas in (0, 3, 1.5, "2"):
        with pytest.raises(gg.InputError, match="replicas must be 1 or 2"):
            gg.Dataset(X, replicas=replicas)
