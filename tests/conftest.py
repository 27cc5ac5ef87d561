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
