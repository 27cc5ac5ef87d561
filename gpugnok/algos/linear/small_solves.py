"""Keeps BLAS to one thread while a fit solves small systems.

OpenBLAS shares out even a 30 × 30 inverse, and its threads spin while they wait for each other. On
a busy machine that turns microseconds into whole time slices, many times in one call.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  (its BLAS must be loaded before the libraries are listed)
from threadpoolctl import ThreadpoolController

from gpugnok.forks import freed_at_fork

# Up to this many unknowns a factorisation takes a few milliseconds on one thread.
_MOST_UNKNOWNS = 512


@cache
def _libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_threads(library: Any, count: int) -> None:
    """From threadpoolctl 3.8 on, OpenBLAS heeds one controlling thread and ignores the others.
    A solve's last bits would then depend on which thread runs the fit. So take the control, and
    leave it free afterwards."""
    clear = getattr(library, "clear_controlling_thread", lambda force: None)
    clear(force=True)
    library.set_num_threads(count)
    clear(force=False)


class _OneThread:
    """The setting belongs to the process, so the last of overlapping fits restores it."""

    def __init__(self) -> None:
        self._lock, self._holders = freed_at_fork(threading.Lock()), 0
        self._before: list[int] = []

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._before = [library.get_num_threads() for library in _libraries()]
                for library in _libraries():
                    _set_threads(library, 1)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    for library, count in zip(_libraries(), self._before, strict=True):
                        _set_threads(library, count)


_ONE_THREAD = _OneThread()


def blas_threads_for(unknowns: int) -> AbstractContextManager[None]:
    return _ONE_THREAD.held() if unknowns <= _MOST_UNKNOWNS else nullcontext()
