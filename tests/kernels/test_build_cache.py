"""The cache of built CUDA kernels is an optimisation: its failures never fail a call."""

import errno
import sys
import tempfile

import numpy as np
import pytest

from gpugnok.kernels.common.sampling import take_kernel
from gpugnok.kernels.emulator.compiler import library_file
from gpugnok.kernels.runtime import build_cache

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cubins exist only on Linux")


@pytest.fixture
def library(tmp_path, monkeypatch):
    content = library_file(take_kernel(np.dtype("float32")), False).read_bytes()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return content


@pytest.mark.parametrize("kept", [0, 2, 40, 1000, -1])
def test_a_file_cut_short_is_built_again(library, kept):
    build_cache.cached_file("kernel", lambda: library).write_bytes(library[:kept])
    assert build_cache.cached_file("kernel", lambda: library).read_bytes() == library
    assert build_cache.cached_file("kernel", pytest.fail).read_bytes() == library


@pytest.mark.parametrize("temporary_too", [False, True])
def test_a_full_disk_builds_once_and_goes_on(library, tmp_path, monkeypatch, temporary_too):
    write, full = build_cache.write_atomically, tempfile.gettempdir() if temporary_too else tmp_path

    def write_elsewhere(path, content):
        if path.is_relative_to(full) or path.is_relative_to(tmp_path):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    monkeypatch.setattr(build_cache, "write_atomically", write_elsewhere)
    assert build_cache.cached_file("kernel", lambda: library).read_bytes() == library
    assert build_cache.cached_file("kernel", pytest.fail).read_bytes() == library
