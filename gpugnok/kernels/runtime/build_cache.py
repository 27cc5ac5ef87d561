"""Compiled kernels, kept on disk between processes."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from gpugnok.files import write_atomically


def cached_file(name: str, build: Callable[[], bytes]) -> Path:
    """The cache's file of this name, built first if it is not there."""
    path = cache_folder() / name
    if not path.is_file():
        write_atomically(path, build())
    return path


def cache_folder() -> Path:
    """`gpugnok` in the user's cache folder or, where that cannot be written, a temporary one."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpugnok"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except (OSError, RuntimeError):
        pass
    return _temporary_folder()


@cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="gpugnok-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
