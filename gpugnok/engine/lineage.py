"""Which ops made the state that a fit still needs, so that it can be made again after a fault.

Retrying only the op that failed would be wrong: it may read row buffers that were lost with the
device, or have half written its own.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpugnok.ops.base import Op, RowBuffer


@dataclass(eq=False, slots=True)
class Step:
    number: int
    op: Op
    #: The steps that wrote the row buffers which this one reads.
    writers: tuple["Step", ...]
    #: The steps whose accumulators it was given.
    given: tuple["Step", ...]


@dataclass(eq=False, slots=True, weakref_slot=True)
class StepResult:
    """A step's accumulators in the executor. They are freed with this, not with the step."""

    step: Step
    accumulators: Any


class Lineage:
    """A step lives while a row buffer that it wrote, its accumulators or a later step needs it."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._writers: dict[RowBuffer, Step] = {}
        # A WeakSet would run Python code each time a result is freed.
        self._results: set[weakref.ref[StepResult]] = set()

    def add(self, op: Op, given: Sequence[StepResult], accumulators: Any) -> StepResult:
        reads = op.reads
        writers = tuple([self._writers[row_buffer] for row_buffer in reads]) if reads else ()
        sources = tuple([result.step for result in given]) if given else ()
        step = Step(next(self._numbers), op, writers, sources)
        for row_buffer in op.writes:
            self._writers[row_buffer] = step
        result = StepResult(step, accumulators)
        self._results.add(weakref.ref(result, self._results.discard))
        return result

    def replace_step(self, result: StepResult, op: Op) -> None:
        """Let `op`, which needs no earlier step, replace the steps that made this result."""
        result.step = Step(next(self._numbers), op, (), ())

    def forget(self, row_buffer: RowBuffer) -> None:
        self._writers.pop(row_buffer, None)

    def release(self) -> None:
        """Let go of all accumulators, as their executor has closed."""
        for result in self._live_results():
            result.accumulators = None

    def replay(self, run: Callable[[Op, list[Any]], Any]) -> None:
        """Run the live steps again in order, and renew the results that are still in use."""
        results = {result.step: result for result in self._live_results()}
        steps = _ancestry([*results, *self._writers.values()])
        last_users = {source: step for step in steps for source in (step, *step.given)}
        made: dict[Step, Any] = {}
        for step in steps:
            made[step] = run(step.op, [made[source] for source in step.given])
            if step in results:
                results[step].accumulators = made[step]
            for source in {step, *step.given}:
                if last_users[source] is step:
                    del made[source]

    def _live_results(self) -> list[StepResult]:
        return [result for ref in self._results.copy() if (result := ref()) is not None]


def _ancestry(needed: list[Step]) -> list[Step]:
    """These steps and all that they depend on, in the order in which they ran."""
    found: set[Step] = set()
    while needed:
        if (step := needed.pop()) not in found:
            found.add(step)
            needed += [*step.writers, *step.given]
    return sorted(found, key=lambda step: step.number)
