"""Telling whoever waits at a terminal why nothing seems to happen."""

import multiprocessing
import sys
from contextlib import suppress
from functools import cache


@cache
def announce_compiling() -> None:
    """Once in a process, and not in a worker, whose parent has the terminal."""
    with suppress(AttributeError, OSError, ValueError):  # standard error is absent or closed
        if sys.stderr.isatty() and multiprocessing.parent_process() is None:
            print(
                "gpugnok: compiling kernels, which are kept for later runs "
                "(`gpugnok warm` compiles them ahead)",
                file=sys.stderr,
                flush=True,
            )
