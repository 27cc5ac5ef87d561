"""Compiled kernels, kept on disk between processes."""

import atexit
import os
import shutil
import struct
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from gpugnok.files import write_atomically
from gpugnok.notices import announce_compiling

# A 64-bit header gives its two tables' offsets, and then each one's entry size and count.
_ELF_MAGIC, _ELF_TABLES = b"\x7fELF", struct.Struct("<32x 2Q 6x 4H")

#: Where this process has put the files for which the cache had no room.
_displaced: dict[Path, Path] = {}


def cached_file(name: str, build: Callable[[], bytes]) -> Path:
    """The cache's file of this name, built first if it is not there or was cut short."""
    path = _displaced.get(wanted := cache_folder() / name, wanted)
    if _is_whole(path):
        return path
    announce_compiling()
    content = build()
    with suppress(OSError):
        write_atomically(wanted, content)
        return wanted
    # The disk is full. Temporary files are often on the same one, and shared memory is not.
    try:
        write_atomically(path := _temporary_folder() / name, content)
    except OSError:
        write_atomically(path := _temporary_folder("/dev/shm") / name, content)
    _displaced[wanted] = path
    return path


def _is_whole(path: Path) -> bool:
    """Cubins and libraries are ELF files, which end with a table that the header names."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    if not _ELF_MAGIC.startswith(content[:4]):
        return True
    if len(content) < _ELF_TABLES.size:
        return False
    segments, sections, *sizes = _ELF_TABLES.unpack_from(content)
    return bool(len(content) >= max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]))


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
def _temporary_folder(parent: str | None = None) -> Path:
    folder = tempfile.mkdtemp(prefix="gpugnok-", dir=parent)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
