"""Writing files so that a reader sees the old one or the new one, never a part."""

import os
import secrets
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_PREFIX, _SUFFIX = ".gpugnok-", ".part"
# A new draft is empty until its writer has locked it.
_EMPTY_SECONDS = 60


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`. On any failure the earlier file is left as it was."""
    path = path.resolve()  # write through a symbolic link, as open() would
    draft = path.with_name(f"{_PREFIX}{secrets.token_hex(8)}{_SUFFIX}")
    with suppress(OSError):
        _clear_drafts(path.parent)
    try:
        with draft.open("xb") as file:
            is_locked = _lock(file, wait=True)
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            if not is_locked:  # Windows renames no open file
                file.close()
            draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _clear_drafts(folder: Path) -> None:
    """Remove those whose writers were killed, and so no longer hold their locks."""
    for draft in folder.glob(f"{_PREFIX}*{_SUFFIX}"):
        with suppress(OSError), draft.open("r+b") as file:
            status = os.fstat(file.fileno())
            is_begun = status.st_size or time.time() - status.st_mtime > _EMPTY_SECONDS
            if is_begun and _lock(file, wait=False):
                draft.unlink()


def _lock(file: BinaryIO, wait: bool) -> bool:
    """False if another has the lock, or if the system has no such locks."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False
