"""Which ops made the state that a fit still needs, so that it can be made again after a fault.

Retrying only the op that failed would be wrong: it may read fields that were lost with the
device, or have half written its own.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpugnok.ops.base import Field, Op


@dataclass(eq=False, frozen=True)
class Step:
    number: int
    op: Op
    #: The steps that wrote the fields which this one reads.
    writers: tuple["Step", ...]
    #: The steps whose totals it was given.
    given: tuple["Step", ...]


@dataclass(eq=False)
class Held:
    """A step's totals, where the executor has them. They are freed with this, not with the step."""

    step: Step
    totals: Any


class Lineage:
    """A step lives while a field that it wrote, its totals or a later step needs it."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._writers: dict[Field, Step] = {}
        self._live: weakref.WeakSet[Step] = weakref.WeakSet()
        self._held: weakref.WeakSet[Held] = weakref.WeakSet()

    def add(self, op: Op, given: Sequence[Held], totals: Any) -> Held:
        writers = tuple(self._writers[field] for field in op.reads)
        step = Step(next(self._numbers), op, writers, tuple(held.step for held in given))
        self._writers.update(dict.fromkeys(op.writes, step))
        self._live.add(step)
        held = Held(step, totals)
        self._held.add(held)
        return held

    def restate(self, held: Held, op: Op) -> None:
        """Let `op`, which needs no earlier step, stand for the steps that made these totals."""
        held.step = Step(next(self._numbers), op, (), ())
        self._live.add(held.step)

    def forget(self, field: Field) -> None:
        self._writers.pop(field, None)

    def release(self) -> None:
        """Let go of all totals, as their executor has closed."""
        for held in self._held:
            held.totals = None

    def replay(self, run: Callable[[Op, list[Any]], Any]) -> None:
        """Run the live steps again, in their order, and renew the totals that are still held."""
        steps = sorted(self._live, key=lambda step: step.number)
        holders = {held.step: held for held in self._held}
        last_users = {source: step for step in steps for source in (step, *step.given)}
        made: dict[Step, Any] = {}
        for step in steps:
            made[step] = run(step.op, [made[source] for source in step.given])
            if step in holders:
                holders[step].totals = made[step]
            for source in {step, *step.given}:
                if last_users[source] is step:
                    del made[source]
