"""The threads that run CPU passes.

Numba's `parallel=True` is avoided: depending on its threading layer, it kills forked children or
aborts when Python threads call it at once.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")


class _Pool:
    """As many threads as have ever been wanted at once.

    `ThreadPoolExecutor` starts one whenever none is idle yet, so it would grow with every pass
    that ends before its helpers wake.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._lock, self._size, self._wanted = threading.Lock(), 0, 0

    @contextmanager
    def reserved(self, count: int) -> Iterator[None]:
        try:
            with self._lock:
                self._wanted += count
                while self._size < self._wanted:
                    name = f"gpugnok_{self._size}"
                    threading.Thread(target=self._serve, name=name, daemon=True).start()
                    self._size += 1
            yield
        finally:
            with self._lock:
                self._wanted -= count

    def submit(self, future: Future[Result], call: Callable[[], Result]) -> None:
        self._calls.put((future, call))

    def _serve(self) -> None:
        while True:
            _answer(*self._calls.get())


def _answer(future: Future[Result], call: Callable[[], Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future  # the error has this frame: a cycle would hold the pass's arrays


_pool = _Pool()


def _renew() -> None:
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)  # a child inherits none of the threads


def share_out(
    tasks: Iterable[Task], work: Callable[[Iterator[Task]], Result], threads: int
) -> list[Result]:
    """Call `work` on up to `threads` threads, this one included, all drawing on the same tasks.

    After an error or Ctrl-C the remaining tasks are dropped, and no thread outlives the call.
    """
    queue, held = deque(tasks), [work]

    def take() -> Iterator[Task]:
        while True:
            try:
                yield queue.popleft()
            except IndexError:
                return

    def run() -> Result:
        try:
            return held[0](take())
        finally:
            queue.clear()

    helpers = [Future[Result]() for _ in range(min(threads, len(queue)) - 1)]
    if not helpers:
        return [run()]
    try:
        with _pool.reserved(len(helpers)):
            try:
                for helper in helpers:
                    _pool.submit(helper, run)
                results = [run()]
            finally:
                queue.clear()
                helpers = [helper for helper in helpers if not helper.cancel()]
                wait(helpers)
        while helpers:
            results.append(helpers.pop(0).result())
        return results
    finally:
        helpers.clear()  # a helper's error has this frame too
        held.clear()  # a helper that is yet to wake would keep the pass's rows alive
