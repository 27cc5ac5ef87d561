"""The cache of compiled CPU kernels is an optimisation: its failures never fail a call."""

import errno
import runpy

import pytest
from numba.core import config
from numba.core.caching import IndexDataCacheFile

from gpugnok.fallback.runtime.jit import compiled


@pytest.fixture
def call_afresh(tmp_path, monkeypatch):
    """Call a kernel as a new process would, and say whether the cache had it."""
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))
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
