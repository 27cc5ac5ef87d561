"""What every op has in common."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass
from importlib import import_module
from typing import ClassVar, Generic, Literal, TypeVar

import numpy as np

from gpugnok.arrays import Array, DType

Result = TypeVar("Result", covariant=True)
Merge = Literal["sum", "max"]


@dataclass(frozen=True)
class RowBuffer:
    """A value for each row, which a fit keeps beside the rows it belongs to."""

    name: str
    #: None stands for the rows' own float type.
    dtype: str | None = None
    #: The shape of one row's value.
    shape: tuple[int, ...] = ()

    def __hash__(self) -> int:
        # Every op looks row buffers up many times, and a string caches its hash.
        return hash(self.name)

    def dtype_beside(self, rows_dtype: DType) -> DType:
        return rows_dtype if self.dtype is None else np.dtype(self.dtype)


class Op:
    """One pass over rows, with its parameters.

    An op never changes once made, and its effect depends only on the rows, the row buffers it reads
    and the accumulators it is given. So the engine can run it again, elsewhere, after a fault.
    """

    #: Whether it may be run on a part of the rows at a time, adding to the same accumulators.
    divisible: ClassVar[bool] = True

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return ()

    @property
    def writes(self) -> tuple[RowBuffer, ...]:
        return ()

    # The members below are hints: they save transfers of streamed rows, or set their batch size.

    @property
    def scans_rows(self) -> bool:
        """Whether it reads the rows' values, not just their row buffers, targets and weights."""
        return True

    def touches(self, start: int, stop: int) -> bool:
        """Whether any row in this range matters to it."""
        return True

    def scratch_bytes(self, rows: int) -> int:
        """The most that its launcher allocates for the sake of this many rows."""
        return 4 * rows


class OnRowBuffers(Op):
    """An op that never reads the rows' values."""

    @property
    def scans_rows(self) -> bool:
        return False


class Accumulating(Op, ABC, Generic[Result]):
    """An op that fills uint64 accumulators, which start at zero. Later ops may be given them."""

    @property
    @abstractmethod
    def n_accumulators(self) -> int:
        """The length of the accumulators."""

    @abstractmethod
    def decode(self, accumulators: Array) -> Result:
        """Read the accumulators."""


class Reduction(Accumulating[Result]):
    """A pass whose accumulators merge over all shards, element by element."""

    merge: ClassVar[Merge] = "sum"


class Derivation(Accumulating[Result]):
    """Work on earlier accumulators, not on rows. Each device does all of it, so nothing merges."""


class Rounds(Accumulating[Result]):
    """A chain of small passes, each of which needs the merged sums of the one before.

    Its launcher and its CPU kernel are generators. Each round yields accumulators, which the engine
    replaces by their sum over all ranks before it resumes. Every rank yields equally often, and
    ends with the same accumulators. The rounds of one op count as one pass.
    """


@dataclass(frozen=True, eq=False)
class Known(Derivation[Array]):
    """Accumulators that the host has, for later ops to be given."""

    #: uint64 values, which must not change afterwards.
    accumulators: Array

    @property
    def n_accumulators(self) -> int:
        return len(self.accumulators)

    def decode(self, accumulators: Array) -> Array:
        return accumulators


def import_backend(kind: type[Op], package: str, registered: Container[type]) -> None:
    """Import the module of a back end that implements this op, and so registers it."""
    home = package + kind.__module__.removeprefix("gpugnok.ops")
    # Another thread may be half-way through the module; importing it again waits for that thread.
    if home in sys.modules or kind not in registered:
        import_module(home)
