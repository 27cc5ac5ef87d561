"""Many fits in one process leave it as they found it, and fits on several threads are right."""

import gc
import itertools
import tempfile
import threading
import time
import tracemalloc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpugnok as gg
from gpugnok.engine import progress
from gpugnok.engine.executors import host as host_executor
from gpugnok.engine.memory import capacity
from gpugnok.engine.progress import Callback, with_callback
from gpugnok.testing import inject_fault
from tests.support.every_model import MODELS, bits, fitted, table
from tests.support.samples import first_device

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore::gpugnok.errors.FallbackWarning"),
    pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="it reads /proc"),
]

X, Y, WEIGHTS = table(1500)
GROUPS = np.arange(len(X)) % 2
# The threads that run CPU passes stay for the next fit, so only their number is bounded.
POOL, THREADS = "gpugnok_", 3


@pytest.fixture(autouse=True)
def shared_passes(monkeypatch):
    """Rows as few as these would otherwise never leave the calling thread."""
    monkeypatch.setattr(host_executor, "_LEAST_THREAD_SECONDS", 1e-12)
    gg.set_config(threads=THREADS)


def partitioned(name, X, device):
    return bits(fitted(name, X, Y, WEIGHTS, device=device, partitions=2))


def arima(X, device):
    model = gg.ARIMA((0, 1, 1), max_iter=4, device=device).fit(X[:80, 0], GROUPS[:80])
    return model.forecast(2).tobytes()


def many(X, device):
    models = gg.fit_many(gg.LinearRegression(device=device), X, Y, groups=GROUPS)
    return [model.coef_.tobytes() for model in models.values()]


def search(X, device):
    grid = {"alpha": [0.0, 1e4]}
    found = gg.GridSearch(gg.LinearRegression(device=device), grid, cv=2, parallelism=2).fit(X, Y)
    return found.cv_results_["mean_test_score"].tobytes()


def from_file(path, X, device):
    dataset = gg.Dataset(gg.read(path), label="y", partitions=2, device=device)
    return bits(gg.LinearRegression().fit(dataset))


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Each takes rows and a device, and gives the bits of what it learnt."""
    path = tmp_path_factory.mktemp("rows") / "rows.parquet"
    pq.write_table(pa.table([*X.T, Y], [*"abcdefgh", "y"]), path)
    others = {"arima": arima, "many": many, "search": search, "file": partial(from_file, path)}
    return {name: partial(partitioned, name) for name in MODELS} | others


class CancelledLater(threading.Event):
    """Is set once it has been asked so many times, which puts it between any two passes."""

    def __init__(self, asks):
        super().__init__()
        self._left = itertools.count(asks, -1)

    def is_set(self):
        if next(self._left) <= 0:
            self.set()
        return super().is_set()


def interrupted(_):
    raise KeyboardInterrupt


def fault(kind, on_fault, when):
    stack = ExitStack()
    stack.enter_context(gg.config_context(on_fault=on_fault))
    stack.enter_context(inject_fault(kind, when))
    return stack


def cancelled(when):
    return with_callback(Callback(cancel=CancelledLater(when)))


#: Whether each runs on the CPU, and its context, given how far into the fit it strikes.
TROUBLES = {
    "none": (False, lambda _: nullcontext()),
    "cancelled": (False, cancelled),
    "cancelled on the CPU": (True, cancelled),
    "interrupted": (False, lambda _: with_callback(Callback(on_iteration=interrupted))),
    "no room": (False, partial(fault, "oom", "fallback")),
    "lost": (False, partial(fault, "lost", "fallback")),
    "lost, and raised": (False, partial(fault, "lost", "raise")),
    "spilled": (True, lambda _: gg.config_context(memory_limit=1000)),
}


def holdings(folder, device):
    for thread in threading.enumerate():
        if thread.name.startswith("gpugnok-read"):  # told to end, but not waited for
            thread.join(30)
    descriptors = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            descriptors.append(link.readlink())
    return {
        "device bytes": device.held_bytes,
        "host bytes": capacity._held_bytes,
        "Arrow bytes": pa.total_allocated_bytes(),
        "threads": {t.name for t in threading.enumerate() if not t.name.startswith(POOL)},
        "descriptors": Counter(descriptors),
        "files": list(folder.iterdir()),
        "mapped files": Path("/proc/self/maps").read_text().count(str(folder)),
        "callbacks": progress._callbacks.get(),
    }


def pool_size():
    return sum(thread.name.startswith(POOL) for thread in threading.enumerate())


def test_two_hundred_fits_leave_nothing_behind(jobs, accelerator, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gc.collect()
    card, stopped = first_device(accelerator), Counter()
    expected = {name: job(X, accelerator) for name, job in jobs.items()}
    held, idle = card.held_bytes, pool_size()

    def go_round(when):
        for name, trouble in itertools.product(jobs, TROUBLES):
            (on_cpu, context), given = TROUBLES[trouble], weakref.ref(rows := X.copy())
            try:
                with context(when):
                    jobs[name](rows, "cpu" if on_cpu else accelerator)
            except (gg.TrainingCancelled, gg.DeviceError, KeyboardInterrupt):
                stopped[trouble] += 1
            del rows
            deadline = time.monotonic() + 10  # a pool's thread drops its task just after the pass
            while given() is not None or card.held_bytes > held:
                assert time.monotonic() < deadline, f"{name}, {trouble} at {when}: memory is held"
                time.sleep(0.001)

    go_round(3)  # compiles, and fills every cache
    gc.collect()
    before = holdings(tmp_path, card)
    tracemalloc.start()
    gc.disable()  # gigabytes cannot wait for the collector, which counts only objects
    try:
        for when in (1, 2, 5):
            go_round(when)
        assert holdings(tmp_path, card) == before
        gc.collect()
        grown, _ = tracemalloc.get_traced_memory()
    finally:
        gc.enable()
        tracemalloc.stop()

    fits = 3 * len(jobs) * len(TROUBLES)
    assert fits >= 200 and grown < 500 * fits  # less than a report for each
    assert 0 < pool_size() <= max(idle, THREADS)
    assert set(stopped) == {"cancelled", "cancelled on the CPU", "interrupted", "lost, and raised"}
    assert {name: job(X, accelerator) for name, job in jobs.items()} == expected


def test_fits_of_every_family_on_several_threads_give_their_own_bits(jobs, accelerator):
    work = list(itertools.product(jobs, ["cpu", accelerator]))
    expected = {(name, device): jobs[name](X, device) for name, device in work}
    together = threading.Barrier(4)

    def run(seed):
        together.wait(60)
        for at in np.random.default_rng(seed).permutation(len(work)):
            name, device = work[at]
            if at % 4 == seed:  # which must stop no other thread's fit
                with pytest.raises(gg.TrainingCancelled), cancelled(1):
                    jobs[name](X, device)
            assert jobs[name](X, device) == expected[name, device], work[at]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(4)))
