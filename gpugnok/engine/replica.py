"""A worker's own copy of a stretch of an algorithm, which needs no word from the client.

Every worker runs it, and fetches the same sums. The client is then told which ops it ran, so that
they can be replayed after a fault.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from gpugnok.arrays import Array, DType
from gpugnok.ops.base import Op, Reduction, Rounds

Result = TypeVar("Result")
Other = TypeVar("Other")


class Merging(Protocol):
    """A worker's part of a fit, whose results are merged over all workers."""

    def start(self, op: Op, given: Sequence[Any]) -> Any: ...

    def fetch_merged(self, started: Sequence[Any]) -> Sequence[Array]: ...


@dataclass
class _Pending(Generic[Result]):
    started: Any
    decode: Callable[[Array], Result]
    _fit: Merging

    def fetch(self) -> Result:
        return self.decode(self._fit.fetch_merged([self.started])[0])


class Replica:
    """What such a stretch may use of `Partitions`. No op can be given another's accumulators."""

    def __init__(self, fit: Merging, count: int, width: int, dtype: DType, ranks: int) -> None:
        self.count, self.width, self.dtype, self.ranks = count, width, dtype, ranks
        self.ops: list[Op] = []
        self._fit = fit

    def map(self, op: Op) -> None:
        self._start(op)

    def reduce(self, op: Reduction[Result] | Rounds[Result]) -> _Pending[Result]:
        return _Pending(self._start(op), op.decode, self._fit)

    chain = reduce

    def fetch_all(self, first: _Pending[Result], second: _Pending[Other]) -> tuple[Result, Other]:
        found = self._fit.fetch_merged([first.started, second.started])
        return first.decode(found[0]), second.decode(found[1])

    def _start(self, op: Op) -> Any:
        self.ops.append(op)
        return self._fit.start(op, ())


class Replicated(NamedTuple):
    """What a worker says of its copy. Only the first has the result and the ops."""

    checksum: int
    result: Any = None
    ops: Sequence[Op] = ()


class Stretch(NamedTuple):
    function: Callable[[Any], Any]
    checksum: Callable[[Any], int]
    #: What `Replica` knows of the whole table.
    table: tuple[int, int, DType, int]

    def run(self, fit: Merging, is_first: bool) -> Replicated:
        result = self.function(replica := Replica(fit, *self.table))
        checksum = self.checksum(result)
        return Replicated(checksum, result, replica.ops) if is_first else Replicated(checksum)
