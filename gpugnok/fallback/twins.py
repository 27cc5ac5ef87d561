"""How an op finds its CPU twin, and what the twin is handed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import singledispatch

from gpugnok.arrays import Array, DType
from gpugnok.ops.base import Field, Op


@dataclass(slots=True)
class Chunk:
    """Consecutive rows, starting at a block: one thread's next piece of a pass."""

    first_row: int
    count: int
    #: Gives the rows in a range of global numbers: read-only, row-major, valid until the next call.
    read: Callable[[int, int], Array]
    #: Read-only, and empty when every row weighs one.
    weights: Array
    fields: Mapping[Field, Array]
    #: This thread's own totals; empty unless the op is a reduction.
    totals: Array

    @property
    def values(self) -> Array:
        return self.read(self.first_row, self.first_row + self.count)


#: Runs an op on a chunk, and gives the times that it scanned the rows.
Twin = Callable[[Chunk], int]


@singledispatch
def twin(op: Op, width: int, dtype: DType) -> Twin:
    """Prepare an op for one thread, with working memory of its own."""
    raise NotImplementedError(f"{type(op).__name__} has no CPU twin")
