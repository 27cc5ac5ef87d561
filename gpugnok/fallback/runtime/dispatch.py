"""How an op finds its CPU twin, and what the twin is handed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, singledispatch
from typing import Any

from gpugnok.arrays import Array, DType
from gpugnok.ops.base import Field, Known, Op, Rounds, import_backend


@dataclass(slots=True)
class Chunk:
    """Consecutive rows, starting at a block: one thread's next piece of a pass."""

    first_row: int
    count: int
    #: Gives the rows in a range of global numbers: read-only, row-major, valid until this thread
    #: calls it again.
    read: Callable[[int, int], Array]
    read_targets: Callable[[int, int], Array] | None
    #: Read-only, and empty when every row weighs one.
    weights: Array
    fields: Mapping[Field, Array]
    #: This thread's own totals; empty unless the op has any.
    totals: Array
    #: The totals of earlier ops that this one was given. They must not be changed.
    given: Sequence[Array] = ()
    #: Which of the places that merge totals this is. A process's threads count as one.
    rank: int = 0
    #: Whether `read` gives any range without converting or loading it.
    in_place: bool = False

    @property
    def values(self) -> Array:
        return self.read(self.first_row, self.first_row + self.count)

    @property
    def targets(self) -> Array:
        assert self.read_targets is not None
        return self.read_targets(self.first_row, self.first_row + self.count)


#: Runs an op on a chunk, and gives the times that it scanned the rows.
Twin = Callable[[Chunk], int]


@dataclass(frozen=True)
class Whole:
    """A twin that takes rows in the largest chunks there are, and shares them among threads itself.

    It suits work that divides by something other than rows, and totals too large to copy for each
    thread. Every derivation's twin is one.
    """

    run: Twin

    def __call__(self, chunk: Chunk) -> int:
        return self.run(chunk)


@singledispatch
def twin(op: Op, width: int, dtype: DType) -> Twin:
    """Prepare an op for one thread, with working memory of its own."""
    raise NotImplementedError(f"{type(op).__name__} has no CPU twin")


@singledispatch
def twin_rounds(op: Rounds[Any], chunk: Chunk) -> Iterator[Array]:
    """Run each round on all the rows, and yield the cells to be summed before the next."""
    raise NotImplementedError(f"{type(op).__name__} has no CPU twin")


@twin.register
def _(op: Known, width: int, dtype: DType) -> Twin:
    def run(chunk: Chunk) -> int:
        chunk.totals[:] = op.totals
        return 0

    return Whole(run)


@cache
def twin_maker(kind: type[Op]) -> Callable[[Op, int, DType], Twin]:
    """From the module whose path below `fallback` is the op's below `ops`."""
    import_backend(kind, "gpugnok.fallback", twin.registry)
    return twin.dispatch(kind)
