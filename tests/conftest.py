import os
import signal
from pathlib import Path

import pytest

import gpugnok as gg

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
TIME_LIMIT = 300


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="emulated",
        choices=["emulated", "cuda"],
        help="where the tests run the kernels; tests of several devices always emulate them too",
    )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A file's tests stay in one process, as they share clusters and compiled code."""
    from xdist.scheduler import LoadFileScheduling

    return LoadFileScheduling(config, log) if config.getoption("dist") == "load" else None


def pytest_configure(config):
    """An xdist worker keeps to its share of the cores, which caps every library's threads."""
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        share = max(len(cores) // config.workerinput["workercount"], 1)
        first = int(config.workerinput["workerid"].removeprefix("gw")) * share
        # Some tests need two threads.
        os.sched_setaffinity(0, {cores[(first + at) % len(cores)] for at in range(max(share, 2))})


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Only a test that asks for the device runs its kernels on a GPU."""
    for item in items:
        on_cpu = hasattr(item, "callspec") and item.callspec.params.get("device") == "cpu"
        if on_cpu or "accelerator" not in item.fixturenames:
            item.add_marker(pytest.mark.host_only)


def pytest_runtest_logreport(report):
    """ci/gpu may end a run before pytest's summary, so there a failure is told at once."""
    in_worker = "PYTEST_XDIST_WORKER" in os.environ
    if report.failed and "GPUGNOK_INSIDE_CI_GPU" in os.environ and not in_worker:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext[-2000:]}", flush=True)


@pytest.fixture
def time_limit():
    """For tests that wait on other threads or processes: a hang fails, and shows where it was."""

    def expire(*_):
        pytest.fail(f"the test took more than {TIME_LIMIT} s")

    before = signal.signal(signal.SIGALRM, expire)
    signal.alarm(TIME_LIMIT)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, before)


@pytest.fixture(scope="session", autouse=True)
def ctrl_c():
    """A shell's background jobs ignore SIGINT, and so would every process that a test starts."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_fallback():
    """A fault fails the test, unless the test asks for recovery."""
    gg.set_config(on_fault="raise")
    yield
    gg.set_config(on_fault="raise", memory_limit=None, threads=None)


@pytest.fixture(scope="session")
def accelerator(request):
    """The device that runs the kernels."""
    return request.config.getoption("--device")


@pytest.fixture(params=["cpu", "kernels"])
def device(request, accelerator):
    return "cpu" if request.param == "cpu" else accelerator


@pytest.fixture(scope="session")
def shared_file():
    def find(name):
        if not (SHARED_DATA / name).is_file():
            pytest.skip(f"the public data set {name} is not beside the checkout")
        return SHARED_DATA / name

    return find


@pytest.fixture(scope="session")
def missing_tool():
    """Skip for want of a tool, except in CI, where every check must run."""

    def report(reason):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    return report
