"""What every op has in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Generic, Literal, TypeVar

import numpy as np

from gpugnok.arrays import Array, DType

Result = TypeVar("Result", covariant=True)
Merge = Literal["sum", "max"]


@dataclass(frozen=True)
class Field:
    """A value for each row, which a fit keeps beside the rows it belongs to."""

    name: str
    #: None stands for the rows' own float type.
    dtype: str | None = None
    #: The shape of one row's value.
    shape: tuple[int, ...] = ()

    def dtype_beside(self, rows_dtype: DType) -> DType:
        return rows_dtype if self.dtype is None else np.dtype(self.dtype)


class Op:
    """One pass over rows, with its parameters.

    An op never changes once made, and its effect depends only on the rows and on the fields it
    reads. So the engine can run it again, elsewhere, after a fault.
    """

    @property
    def reads(self) -> tuple[Field, ...]:
        return ()

    @property
    def writes(self) -> tuple[Field, ...]:
        return ()


class Reduction(Op, ABC, Generic[Result]):
    """An op that also leaves totals: uint64 cells that start at zero and merge cell by cell."""

    merge: ClassVar[Merge] = "sum"

    @property
    @abstractmethod
    def cells(self) -> int:
        """The length of the totals."""

    @abstractmethod
    def decode(self, totals: Array) -> Result:
        """Read the merged totals."""
