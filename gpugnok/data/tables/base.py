"""What host and device tables share: named columns at known addresses, and an encoding."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import pyarrow as pa

from gpugnok.arrays import Array, DType
from gpugnok.data.encoding.schema import Encoding
from gpugnok.engine.memory.sparse_rows import SparseRows
from gpugnok.engine.memory.transfers import upload_rows
from gpugnok.engine.shards import Shard
from gpugnok.engine.source import HostSource, Portion
from gpugnok.errors import InputError, NoRows
from gpugnok.kernels.runtime.device import Buffer, Device
from gpugnok.kernels.runtime.stream import Stream, Traffic


class Table(ABC):
    """A `RowSource` over the user's own memory, which it never changes."""

    home: Device | None = None
    cluster: Any = None
    #: "y" for targets, to tell them from the features in messages.
    role = ""
    #: A frame's column labels as text, if it has no `names` because some labels are not text.
    labels: tuple[str, ...] | None = None
    #: The columns that hold places in a dictionary, or −1. No model reads those directly.
    dictionaries: Mapping[int, pa.Array] = MappingProxyType({})
    #: Those of them that the user called categorical.
    declared: frozenset[int] = frozenset()
    #: Their `Statistics` with no weights, where those are known without a pass.
    surveyed: Any = None
    #: The columns that hold dates, times or durations, as days.
    times: tuple[int, ...] = ()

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
        #: For each column of codes 0, 1, 2…, how many there are; 0 for the others.
        self.levels = (0,) * self.width
        self._source: Table | None = None

    @property
    def source(self) -> "Table":
        """The rows before any encoding."""
        return self._source or self

    @property
    def sparse(self) -> SparseRows | None:
        return None

    def suspect_columns(self) -> Iterable[int]:
        """In order, those that may hold a value that is infinite in the table's type."""
        return range(self.width)

    def doubles(self) -> HostSource:
        """The rows before any encoding, for the host to read as float64."""
        identity = Encoding.identity(self.source.width, np.dtype(np.float64))
        return self.source.encoded(identity).on_host(Traffic())

    def encoded(self, encoding: Encoding | None) -> Self:
        """The same rows, read through an encoding."""
        if encoding is None:
            return self
        table = copy.copy(self)
        table.encoding, table.rules, table.dtype = encoding, encoding.rules, encoding.dtype
        table._source, table.surveyed = self.source, None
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

    def portions(self, start: int, stop: int) -> Sequence[Portion]:
        return ()

    def at_home(self, stream: Stream) -> Buffer:
        """Rows that had to come to the host, to have their levels looked up, go back."""
        rows = stream.device.allocate(self.count * self.width, self.dtype)
        whole = Shard(0, self.count, stream.device.name)
        upload_rows(self.on_host(stream.traffic), self.width, [stream], [whole], [rows])
        return rows
