"""The cache of compiled CPU kernels is an optimisation: its failures never fail a call."""

import errno
import os
import runpy
import sys
import time
from functools import partial

import numpy as np
import pytest
from numba import typeof, types
from numba.core import config, event
from numba.core.caching import IndexDataCacheFile

import gpugnok as gg
from gpugnok.fallback.runtime import ahead
from gpugnok.fallback.runtime.jit import compiled
from gpugnok.fallback.tree.ahead import tree_kernels
from gpugnok.notices import announce_compiling
from gpugnok.ops.tree.gradients import LossKind


@pytest.fixture
def call_afresh(tmp_path, monkeypatch):
    """Call a kernel as a new process would, and say whether the cache had it."""
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(config, "CACHE_LOCATOR_CLASSES", "", raising=False)
    source = tmp_path / "kernel.py"
    source.write_text("def increment(x):\n    return x + 1\n")

    def call(x=1):
        kernel = compiled(runpy.run_path(str(source), run_name="__main__")["increment"])
        assert kernel(x) == x + 1
        return bool(kernel.stats.cache_hits)

    return call


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_file_is_compiled_again_and_repaired(call_afresh, tmp_path, suffix, share):
    assert not call_afresh()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert not call_afresh()
    assert call_afresh()


@pytest.mark.parametrize("step", ["_save_index", "_save_data"])
def test_a_full_disk_leaves_no_entry_behind(call_afresh, tmp_path, monkeypatch, step):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, step, full)
        assert not call_afresh()
    assert not list(tmp_path.rglob("*.nbi"))
    assert not call_afresh()
    assert call_afresh()


def test_code_of_another_signature_is_never_run(call_afresh, tmp_path):
    """As is left when two processes choose the same file at once."""
    call_afresh(1), call_afresh(1.5)
    for_ints, for_floats = sorted(tmp_path.rglob("*.nbc"))
    for_floats.write_bytes(for_ints.read_bytes())
    assert not call_afresh(1.5)
    assert call_afresh(1.5)


@pytest.mark.parametrize("terminal", [True, False])
def test_a_terminal_is_told_once(call_afresh, capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    announce_compiling.cache_clear()
    kernel = compiled(lambda x: x)
    kernel.py_func.__module__ = "gpugnok.example"
    kernel(1), kernel(1.5)
    assert capsys.readouterr().err.count("compiling") == terminal


_SHARED_KERNELS = """
import os, pathlib
from gpugnok.fallback.runtime.jit import compiled

taken = pathlib.Path(__file__).with_name("taken")
if os.getpid() != {parent}:
    taken.touch()
    {in_helper}

@compiled
def first(x):
    return x + 1

@compiled
def second(x):
    return x + 2
"""


@pytest.mark.parametrize(("in_helper", "hits"), [("pass", 1), ("os._exit(1)", 0)])
def test_a_helper_compiles_a_kernel_or_dies_harmlessly(
    call_afresh, tmp_path, monkeypatch, in_helper, hits
):
    name = f"shared_kernels_{hits}"
    source = _SHARED_KERNELS.format(parent=os.getpid(), in_helper=in_helper)
    (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("NUMBA_CACHE_LOCATOR_CLASSES", raising=False)
    wanted = [ahead.Wanted(name, own, (types.int64,)) for own in ("first", "second")]
    first, second = (own.kernel() for own in wanted)

    class Slow(event.Listener):
        def on_start(self, _):
            deadline = time.monotonic() + 60
            while not (tmp_path / "taken").exists() and time.monotonic() < deadline:
                time.sleep(0.01)

        def on_end(self, _):
            pass

    with event.install_listener("numba:compile", Slow()):
        ahead.compile_together(wanted, cores=2)
    assert (first(1), second(1)) == (2, 3)
    assert len(second.stats.cache_hits) == hits


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_signatures_compiled_ahead_are_those_called(dtype, monkeypatch):
    X = np.random.default_rng(0).normal(size=(200, 3)).astype(dtype)
    uncalled = {}
    for own in tree_kernels(np.dtype(dtype), LossKind.LOGISTIC, False, False):
        if own.name in ("_bin", "_add_trees"):
            uncalled[own.name] = own.signature
            monkeypatch.setattr(
                f"{own.module}.{own.name}", partial(_check, own, own.kernel(), uncalled)
            )
    with gg.config_context(threads=1):
        gg.GradientBoostingClassifier(n_estimators=2, device="cpu").fit(X, X[:, 0] > 0).predict(X)
    assert not uncalled


def _check(wanted, kernel, uncalled, *arguments):
    assert tuple(map(typeof, arguments)) == wanted.signature
    uncalled.pop(wanted.name, None)
    return kernel(*arguments)
