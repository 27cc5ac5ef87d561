"""The threads that run CPU passes.

Numba's `parallel=True` is avoided: depending on its threading layer, it kills forked children or
aborts when Python threads call it at once.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

# A ceiling only: the executor starts a thread when a task finds none idle.
_MAX_THREADS = 1024

_executor = ThreadPoolExecutor(_MAX_THREADS, "gpugnok")


def _renew() -> None:
    global _executor
    _executor = ThreadPoolExecutor(_MAX_THREADS, "gpugnok")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)  # a child inherits none of the threads


def share_out(
    tasks: Iterable[Task], work: Callable[[Iterator[Task]], Result], threads: int
) -> list[Result]:
    """Call `work` on up to `threads` threads, this one included, all drawing on the same tasks.

    After an error or Ctrl-C the remaining tasks are dropped, and no thread outlives the call.
    """
    queue = deque(tasks)

    def take() -> Iterator[Task]:
        while True:
            try:
                yield queue.popleft()
            except IndexError:
                return

    def run() -> Result:
        try:
            return work(take())
        finally:
            queue.clear()

    helpers = []
    try:
        for _ in range(min(threads, len(queue)) - 1):
            helpers.append(_executor.submit(run))
        results = [run()]
    finally:
        queue.clear()
        helpers = [helper for helper in helpers if not helper.cancel()]
        wait(helpers)
    return results + [helper.result() for helper in helpers]
