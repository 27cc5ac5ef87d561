"""Which ops made the state that a fit still needs, so that it can be made again after a fault.

Retrying only the op that failed would be wrong: it may read fields that were lost with the
device, or have half written its own.
"""

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

from gpugnok.ops.base import Field, Op


@dataclass(eq=False)
class Step:
    number: int
    op: Op
    #: The steps that wrote the fields which this one reads.
    inputs: tuple["Step", ...]
    #: What the executor gave for it.
    started: Any = None


class Lineage:
    """A step lives while a field that it wrote, its unfetched result or a later step needs it."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._writers: dict[Field, Step] = {}
        self._live: weakref.WeakSet[Step] = weakref.WeakSet()

    def add(self, op: Op) -> Step:
        step = Step(next(self._numbers), op, tuple(self._writers[field] for field in op.reads))
        self._writers.update(dict.fromkeys(op.writes, step))
        self._live.add(step)
        return step

    def forget(self, field: Field) -> None:
        self._writers.pop(field, None)

    def steps(self) -> list[Step]:
        """The steps to run again, in their order."""
        return sorted(self._live, key=lambda step: step.number)
