"""Running a search's trials on threads, as many at a time as were asked for or as fit."""

import copy
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from typing import Any

from sklearn.base import clone

from gpugnok.config import config_context, current_config
from gpugnok.engine.progress import Callback, stop_if_cancelled, with_callback
from gpugnok.errors import DeviceError
from gpugnok.estimators.interface import planned_rounds
from gpugnok.search.trials import Capacity, Family, TrialResult, Trials, run

# How often the search looks for a cancellation or its deadline.
_POLL_SECONDS = 0.02


@dataclass(eq=False)
class Candidate:
    """What is known of one candidate."""

    model: Any
    results: dict[int, TrialResult] = field(default_factory=dict)
    error: Exception | None = None


@dataclass(frozen=True)
class _Task:
    family: Family
    fold: int
    nbytes: int
    #: Whether others may run beside it. Then a lack of memory is the scheduler's to mend.
    shares_memory: bool = False


class Scheduler:
    def __init__(
        self,
        trials: Trials,
        records: Sequence[Candidate],
        parallelism: int,
        callback: Callback,
        train_scores: bool = False,
    ) -> None:
        """A `parallelism` of 0 adapts to the hardware and its memory."""
        self._trials, self._records, self._train_scores = trials, records, train_scores
        self._callback = replace(callback, cancel=threading.Event())
        self._limit, self._budget = (
            Capacity(parallelism, math.inf) if parallelism else trials.capacity()
        )
        self._waiting: deque[_Task] = deque()
        self._running: dict[Future[list[TrialResult]], _Task] = {}
        #: The most models that trained at once.
        self.most = 0
        self.faults: list[dict[str, Any]] = []

    def run(
        self, families: Sequence[Family], deadline: float, on_end: Callable[[int], None]
    ) -> None:
        """`on_end` hears of each candidate that finishes or fails. The deadline waits for one to
        finish. No thread outlives the call."""
        if self._limit > 1 and deadline == math.inf:  # so that the last to end are short
            families = sorted(families, key=self._likely_cost, reverse=True)
        for family in families:
            nbytes = self._trials.bytes_for(self._records[family.members[-1]].model)
            self._waiting += (_Task(family, fold, nbytes) for fold in range(self._trials.folds))
        with ThreadPoolExecutor(self._limit, "gpugnok-search") as pool:
            try:
                while self._waiting or self._running:
                    stop_if_cancelled()
                    if time.monotonic() > deadline and any(map(self.finished, self._records)):
                        return
                    self._admit(pool)
                    for future in wait(self._running, _POLL_SECONDS, FIRST_COMPLETED).done:
                        for member in self._collect(future):
                            on_end(member)
            finally:
                self._callback.cancel.set()
                self._running.clear()

    def _likely_cost(self, family: Family) -> int:
        model = self._records[family.members[-1]].model
        return self._trials.bytes_for(model) * planned_rounds(model).total

    def finished(self, record: Candidate) -> bool:
        return record.error is None and len(record.results) == self._trials.folds

    def _admit(self, pool: ThreadPoolExecutor) -> None:
        while self._waiting and len(self._running) < self._limit:
            task = self._waiting[0]
            family = task.family
            while family.members and self._records[family.members[-1]].error is not None:
                family = family.without_last()
            taken = sum(other.nbytes for other in self._running.values())
            if self._running and taken + task.nbytes > self._budget:
                return
            self._waiting.popleft()
            if family.members:
                shares_memory = self._limit > 1 and task.nbytes < self._budget
                task = replace(task, family=family, shares_memory=shares_memory)
                # The last few have the cores that the others have left.
                beside = min(self._limit, len(self._running) + 1 + len(self._waiting))
                if beside * task.nbytes > self._budget:
                    beside = max(int(self._budget // max(task.nbytes, 1)), 1)
                threads = max(current_config().thread_count // beside, 1)
                self._running[pool.submit(copy_context().run, self._work, task, threads)] = task
                self.most = max(self.most, len(self._running))

    def _work(self, task: _Task, threads: int) -> list[TrialResult]:
        model = clone(self._records[task.family.members[-1]].model)
        callback = replace(self._callback, gives_way=task.shares_memory)
        # A worker serves one model at a time, with all of its threads.
        share = {} if self._trials.on_cluster else {"threads": threads}
        with config_context(**share), with_callback(callback, alone=True):
            return run(self._trials, model, task.fold, task.family.stops, self._train_scores)

    def _collect(self, future: Future[list[TrialResult]]) -> list[int]:
        """Book a task's outcome, and give the candidates that it ends."""
        task, error = self._running.pop(future), future.exception()
        members = task.family.members
        if error is None:
            for member, result in zip(members, future.result(), strict=True):
                self._records[member].results[task.fold] = result
            return [member for member in members if self.finished(self._records[member])]
        if not isinstance(error, Exception):
            raise error
        error.__traceback__ = error.__context__ = None  # they hold the failed fit's memory
        no_room = isinstance(error, MemoryError) or getattr(error, "kind", None) == "oom"
        if no_room and task.shares_memory:
            self._lower_limit(getattr(error, "device", "cpu"))
            self._waiting.appendleft(task)
            return []
        if isinstance(error, DeviceError) and not no_room:
            raise copy.copy(error)  # its future is in the traceback: a cycle would hold the rows
        if len(members) > 1:  # a shorter model may end before whatever went wrong
            self._waiting.appendleft(replace(task, family=task.family.without_last()))
        record = self._records[members[-1]]
        known, record.error = record.error is not None, record.error or error
        return [] if known else [members[-1]]

    def _lower_limit(self, device: str) -> None:
        before, self._limit = self._limit, max(min(self._limit - 1, len(self._running)), 1)
        if self._limit < before:
            detail = f"the parallelism falls from {before} to {self._limit}"
            self.faults.append({"kind": "oom", "device": device, "iteration": 0, "detail": detail})
