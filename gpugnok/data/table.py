"""What host and device tables share: named columns at known addresses, and an encoding."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.data.encoding import Encoding
from gpugnok.engine.source import HostSource
from gpugnok.errors import InputError, NoRows
from gpugnok.kernels.runtime import Buffer, Device
from gpugnok.kernels.stream import Stream, Traffic


class Table(ABC):
    """A `RowSource` over the user's own memory, which it never changes."""

    home: Device | None = None
    #: "y" for targets, to tell them from the features in messages.
    role = ""

    def __init__(self, count: int, types: Sequence[DType], names: Sequence[str] | None) -> None:
        if count == 0 or not types:
            what = "sample" if count == 0 else "feature"
            raise (NoRows if count == 0 else InputError)(
                f"Found array with 0 {what}(s) (shape=({count}, {len(types)})) "
                "while a minimum of 1 is required."
            )
        self.count, self.width = count, len(types)
        self.names = None if names is None else tuple(names)
        self._types = tuple(types)
        self.dtype: DType = np.dtype("f4" if set(types) == {np.dtype("f4")} else "f8")
        #: None where rows are used as they are.
        self.encoding: Encoding | None = None
        self.rules = Encoding.identity(self.width, self.dtype).rules

    def encoded(self, encoding: Encoding | None) -> Self:
        """The same rows, read through an encoding."""
        if encoding is None:
            return self
        table = copy.copy(self)
        table.encoding, table.rules, table.dtype = encoding, encoding.rules, encoding.dtype
        return table

    def title(self, column: int) -> str:
        """How a message names a column."""
        if self.role and self.names is None:
            return self.role if self.width == 1 else f"column {column} of {self.role}"
        return f"column {column if self.names is None else self.names[column]!r}"

    def columns_by_type(self) -> dict[DType, Array]:
        codes = np.array([dtype.str for dtype in self._types])
        return {dtype: np.flatnonzero(codes == dtype.str) for dtype in dict.fromkeys(self._types)}

    @abstractmethod
    def column(self, column: int) -> Array:
        """One column on the host, in float64 and not encoded."""

    @abstractmethod
    def on_host(self, traffic: Traffic) -> HostSource: ...

    def at_home(self, stream: Stream) -> Buffer:
        raise TypeError("these rows are on the host")
