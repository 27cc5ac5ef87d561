"""Files under `temp_directory`, for what does not fit in memory."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpugnok.config import current_config


def temp_directory() -> str:
    return os.fspath(current_config().temp_directory or tempfile.gettempdir())


@contextmanager
def writing_under(directory: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot write temporary data under {directory!r}: {error.strerror}; "
            "set temp_directory to a folder that has room",
        ) from None


class SpoolFile:
    """A file with no name, so it goes even if the process is killed. Threads may read at once."""

    def __init__(self) -> None:
        self._directory, self._size = temp_directory(), 0
        with writing_under(self._directory):
            self._file = tempfile.TemporaryFile(buffering=0, dir=self._directory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, content: Any) -> tuple[int, int]:
        """Write `content` at the end, and return its offset and length."""
        rest, start = memoryview(content).cast("B"), self._size
        with writing_under(self._directory):
            while len(rest):
                written = os.pwrite(self._file.fileno(), rest, self._size)
                rest, self._size = rest[written:], self._size + written
        return start, self._size - start

    def read_into(self, offset: int, target: Any) -> None:
        """Read by copying, because mapped pages would count as the process's memory."""
        rest = memoryview(target).cast("B")
        while len(rest):
            if not (got := os.preadv(self._file.fileno(), [rest], offset)):
                raise OSError(f"a temporary file under {self._directory!r} was cut short")
            rest, offset = rest[got:], offset + got

    def mapped(self, nbytes: int) -> mmap.mmap:
        """The file at this size, for values that change in place. The mapping keeps it."""
        with writing_under(self._directory):
            self._file.truncate(nbytes)
            if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process later
                os.posix_fallocate(self._file.fileno(), 0, nbytes)
            return mmap.mmap(self._file.fileno(), nbytes)
