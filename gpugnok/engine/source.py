"""What the engine needs of a table. `gpugnok.data` supplies it."""

from dataclasses import dataclass
from typing import Protocol, Self

from gpugnok.arrays import Array, DType
from gpugnok.kernels.runtime import Buffer, Device
from gpugnok.kernels.stream import Stream, Traffic


class Sliced(Protocol):
    """An array, or something that gives the parts of one by their global row numbers."""

    @property
    def dtype(self) -> DType: ...

    def __getitem__(self, rows: slice, /) -> Array: ...


class HostSource(Protocol):
    """Rows that the host can read, any part at any time, from several threads."""

    @property
    def in_place(self) -> Sliced | None:
        """All the rows, where they already are row-major and of the type to compute in."""

    def read_into(self, first: int, rows: Array) -> None:
        """Fill a row-major array with the rows from number `first` on."""


class RowSource(Protocol):
    """A table of `count` rows, to be computed in float32 or float64."""

    @property
    def count(self) -> int: ...

    @property
    def width(self) -> int: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def home(self) -> Device | None:
        """The device that holds the rows; None for the host."""

    def on_host(self, traffic: Traffic) -> HostSource: ...

    def at_home(self, stream: Stream) -> Buffer:
        """The rows on their own device, row-major and on 16 bytes. Only where there is a home."""


@dataclass(frozen=True)
class ArraySource:
    """Values that are ready on the host, such as weights, as a table."""

    values: Sliced
    count: int
    width: int
    home = None
    in_place = None

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    def on_host(self, traffic: Traffic) -> Self:
        return self

    def read_into(self, first: int, rows: Array) -> None:
        rows[:] = self.values[first : first + len(rows)].reshape(rows.shape)

    def at_home(self, stream: Stream) -> Buffer:
        raise NotImplementedError("these rows have no home")
