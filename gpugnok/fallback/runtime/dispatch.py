"""How an op finds its CPU kernel, and what the CPU kernel is handed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, singledispatch
from typing import Any

from gpugnok.arrays import Array, DType
from gpugnok.ops.base import Known, Op, Rounds, RowBuffer, import_backend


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
    row_buffers: Mapping[RowBuffer, Array]
    #: This thread's own accumulators; empty unless the op has any.
    accumulators: Array
    #: The accumulators of earlier ops that this one was given. They must not be changed.
    given: Sequence[Array] = ()
    #: This process's rank in the all-reduce. Its threads share one rank.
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


#: Runs an op on a chunk, and returns how many times it scanned the rows.
CpuKernel = Callable[[Chunk], int]


@dataclass(frozen=True)
class Whole:
    """A CPU kernel that takes the largest chunks available, and does its own threading.

    It suits work that divides by something other than rows, and accumulators too large to copy for
    each thread. Every derivation's CPU kernel is one.
    """

    run: CpuKernel

    def __call__(self, chunk: Chunk) -> int:
        return self.run(chunk)


@singledispatch
def cpu_kernel(op: Op, width: int, dtype: DType) -> CpuKernel:
    """Prepare an op for one thread, with working memory of its own."""
    raise NotImplementedError(f"{type(op).__name__} has no CPU kernel")


@singledispatch
def cpu_rounds(op: Rounds[Any], chunk: Chunk) -> Iterator[Array]:
    """Run each round on all the rows, and yield the accumulators to sum before the next."""
    raise NotImplementedError(f"{type(op).__name__} has no CPU kernel")


@cpu_kernel.register
def _(op: Known, width: int, dtype: DType) -> CpuKernel:
    def run(chunk: Chunk) -> int:
        chunk.accumulators[:] = op.accumulators
        return 0

    return Whole(run)


def prepare_kernel(op: Op, width: int, dtype: DType) -> CpuKernel:
    kind: type = type(op)
    return _maker(kind)(op, width, dtype)


@cache
def _maker(kind: type) -> Callable[[Op, int, DType], CpuKernel]:
    """Find an op's CPU kernel, in the module that has the op's path below `fallback`."""
    import_backend(kind, "gpugnok.fallback", cpu_kernel.registry)
    return cpu_kernel.dispatch(kind)
