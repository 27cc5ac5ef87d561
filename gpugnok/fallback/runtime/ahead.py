"""Compiling several kernels side by side.

Numba holds one lock while it compiles, so threads cannot share that work. Helper processes take
some of the kernels, and leave them in the disk cache. Whatever a helper fails to leave there is
compiled when it is called, as it would have been without helpers.
"""

import gc
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numba
from numba.core.registry import cpu_target

from gpugnok.fallback.runtime.jit import is_missing

# The longest kernel is about a quarter of a fit's, so further helpers would only take memory.
_MOST_HELPERS = 3
_SERVE = f"from {__name__} import serve; serve()"


class Wanted(NamedTuple):
    """A kernel, named so that another process can find it."""

    module: str
    name: str
    signature: tuple[Any, ...]
    #: If there are any, the name is of a function that makes the kernel from them.
    options: tuple[Hashable, ...] = ()

    def kernel(self) -> Any:
        found = getattr(import_module(self.module), self.name)
        return found(*self.options) if self.options else found


def compile_together(wanted: Iterable[Wanted], cores: int) -> None:
    """Compile those that the cache lacks, in this order, which should put the slowest first."""
    # With another program as the executable, Python is embedded, and cannot be started by itself.
    if cores < 2 or not Path(sys.executable or "").name.lower().startswith("python"):
        return
    waiting = deque(own for own in wanted if is_missing(own.kernel(), own.signature))
    if len(waiting) < 2:
        return
    with ExitStack() as stack:
        if gc.isenabled():  # the compiler's many objects would have it scan the heap repeatedly
            gc.disable()
            stack.callback(gc.enable)
        helpers = []
        with suppress(OSError, RuntimeError):  # no further process or thread is to be had
            for _ in range(min(cores - 1, len(waiting) - 1, _MOST_HELPERS)):
                helpers.append(_Helper(waiting, stack))
        for own in _taken(waiting):
            own.kernel().compile(own.signature)
        for helper in helpers:
            helper.finish()


def _taken(waiting: deque[Wanted]) -> Iterator[Wanted]:
    with suppress(IndexError):
        while True:
            yield waiting.popleft()


class _Helper:
    """A process, and a thread that hands it a kernel whenever it is idle. `stack` ends both."""

    def __init__(self, waiting: deque[Wanted], stack: ExitStack) -> None:
        self._started = False
        settings = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "NUMBA_CACHE_DIR": numba.config.CACHE_DIR,  # type: ignore[attr-defined,unused-ignore]
            "OPENBLAS_NUM_THREADS": "1",
        }
        # Not `multiprocessing`, whose children import the user's script again.
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _SERVE],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | settings,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        self._feeder = threading.Thread(target=self._feed, args=(process, waiting), daemon=True)
        self._feeder.start()

    def _feed(self, process: Any, waiting: deque[Wanted]) -> None:
        with suppress(OSError, ValueError):  # the process has ended
            if not _awaits_work(process):
                return
            self._started = True
            for own in _taken(waiting):
                process.stdin.write(pickle.dumps(own))
                if not _awaits_work(process):
                    return

    def finish(self) -> None:
        """Wait for its last kernel. One that is still starting has none."""
        if self._started:
            self._feeder.join()


def _awaits_work(process: Any) -> bool:
    """Wait for a zero byte. Anything else was printed by the site's own start-up code."""
    return b"\0" in iter(lambda: process.stdout.read(1), b"")


def serve() -> None:
    """A helper's whole life, which ends when its input does."""
    gc.disable()
    cpu_target.target_context.refresh()  # imports the compiler
    while True:
        os.write(1, b"\0")
        own = pickle.load(sys.stdin.buffer)
        own.kernel().compile(own.signature)
