"""Callbacks that follow a run, and can cancel it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gpugnok.engine.interrupts import stop_if_interrupted
from gpugnok.errors import TrainingCancelled

if TYPE_CHECKING:  # it brings NumPy, which SHOW MODELS does without
    from gpugnok.engine.report import RunCounters


@dataclass(frozen=True)
class Progress:
    run_id: str
    algorithm: str
    iteration: int
    max_iterations: int
    loss: float


@dataclass(frozen=True)
class Callback:
    """Called after each iteration, on the run's thread. Any thread may set `cancel`."""

    on_iteration: Callable[[Progress], None] = lambda progress: None
    cancel: threading.Event = field(default_factory=threading.Event)
    #: Called with what each run cost, even one that only scored rows.
    on_end: Callable[["RunCounters"], None] = lambda counters: None
    #: Whether a run that has no room should fail at once, to be tried again when others have ended.
    gives_way: bool = False


_callbacks: ContextVar[tuple[Callback, ...]] = ContextVar("callbacks", default=())


@contextmanager
def with_callback(callback: Callback, alone: bool = False) -> Iterator[None]:
    """Attach a callback to every run that this thread makes inside the block."""
    token = _callbacks.set((callback,) if alone else (*_callbacks.get(), callback))
    try:
        yield
    finally:
        _callbacks.reset(token)


def has_callback() -> bool:
    return bool(_callbacks.get())


def announce(progress: Progress) -> None:
    for callback in _callbacks.get():
        callback.on_iteration(progress)


def conclude(counters: "RunCounters") -> None:
    for callback in _callbacks.get():
        callback.on_end(counters)


def must_give_way() -> bool:
    return any(callback.gives_way for callback in _callbacks.get())


def stop_if_cancelled() -> None:
    stop_if_interrupted()
    for callback in _callbacks.get():
        if callback.cancel.is_set():
            raise TrainingCancelled("training was cancelled")


@contextmanager
def progress_bar(title: str) -> Iterator[None]:
    """Draw the iterations and the loss on standard error."""
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn(title),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.description}"),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=None)

        def draw(now: Progress) -> None:
            loss = f"loss {now.loss:.6g}"
            bar.update(task, completed=now.iteration, total=now.max_iterations, description=loss)

        with with_callback(Callback(draw)):
            yield
