"""Forks, killed processes, and requests that no machine could meet."""

import multiprocessing
import os
import signal
import threading
import time
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from numba.core.compiler_lock import global_compiler_lock

import gpugnok as gg
from gpugnok.data.tables.host import HostTable
from gpugnok.engine.memory import capacity
from gpugnok.files import write_atomically

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

X = pd.DataFrame(np.random.default_rng(0).normal(size=(5000, 2)), columns=["a", "b"]).assign(n=1)
Y = X.a - X.b
FORK = multiprocessing.get_context("fork")


def exit_code(call):
    """Of a forked child; None if it hangs."""
    child = FORK.Process(target=call, daemon=True)
    child.start()
    child.join(30)
    code = child.exitcode
    child.kill()
    return code


@contextmanager
def held_by_another_thread(lock):
    taken = threading.Event()

    def hold():
        with lock:
            taken.set()
            time.sleep(0.3)

    (thread := threading.Thread(target=hold)).start()
    taken.wait()
    yield
    thread.join()


@pytest.mark.parametrize(
    "lock",
    [
        capacity._accounting,
        global_compiler_lock,
        getattr(HostTable._pieces, "lock", threading.Lock()),
    ],
    ids=["accounting", "compiler", "cached_property"],
)
def test_a_child_forked_while_another_thread_holds_a_lock_predicts(lock):
    model = gg.Ridge(device="cpu").fit(X, Y)
    expected = model.predict(X)

    def child():
        with global_compiler_lock:  # as a kernel's first call takes it
            np.testing.assert_array_equal(model.predict(X), expected)

    with held_by_another_thread(lock):
        assert exit_code(child) == 0


def test_the_next_save_clears_what_a_killed_one_left(tmp_path):
    model = gg.Ridge(device="cpu").fit(X, Y)
    model.save(path := tmp_path / "model")
    before = path.read_bytes()

    def child():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        model.set_params(alpha=2).save(path)

    assert exit_code(child) == -signal.SIGKILL
    assert (path.read_bytes(), len(list(tmp_path.iterdir()))) == (before, 2)
    model.save(tmp_path / "other")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model", "other"]


def test_a_save_leaves_the_draft_of_one_in_progress(tmp_path, monkeypatch):
    def save_another(_):
        monkeypatch.undo()
        write_atomically(tmp_path / "b", b"second")

    monkeypatch.setattr(os, "fsync", save_another)
    write_atomically(tmp_path / "a", b"first")
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {"a": b"first", "b": b"second"}


HUGE_GRID = {"alpha": range(1000), "max_iter": range(1, 1001), "tol": np.arange(1000.0)}


@pytest.mark.parametrize(
    ("model", "limit"),
    [
        (gg.GridSearch(gg.Lasso(), HUGE_GRID, max_runtime_secs=2), "1,000,000;"),
        (gg.GridSearch(gg.Ridge(), {"alpha": range(10**12)}), "1,000,000;"),
        (gg.GridSearch(gg.Lasso(), HUGE_GRID, strategy="random", max_models=10**8), "1,000,000;"),
        (gg.MLPRegressor((40_000, 40_000)), "1,000,000,000"),
        (gg.RandomForestRegressor(10**30), "1,000,000$"),
        (gg.GradientBoostingRegressor(n_estimators=10**30, early_stopping=False), "1,000,000$"),
        (gg.GradientBoostingRegressor(n_estimators=10**30, early_stopping=True), "9,223,"),
    ],
)
def test_a_huge_request_is_refused_with_the_limit(model, limit):
    with pytest.raises(gg.InputError, match=f"the limit is {limit}"):
        model.fit(X, Y)


def test_a_network_is_refused_if_memory_cannot_hold_it(monkeypatch):
    monkeypatch.setattr(capacity, "_available_bytes", lambda: 40_000_000)
    with pytest.raises(gg.InputError, match="1,000,000 in the memory that is free"):
        gg.MLPRegressor((1000, 1000)).fit(X, Y)


@pytest.mark.parametrize("strategy", ["grid", "random"])
def test_a_part_of_a_huge_grid_is_searched(strategy):
    search = gg.GridSearch(gg.Ridge(), {"alpha": range(1, 10**12)}, strategy=strategy, max_models=3)
    alphas = [each["alpha"] for each in search.fit(X, Y).cv_results_["params"]]
    assert alphas == [1, 2, 3] if strategy == "grid" else len(set(alphas)) == 3
