"""What the engine needs of a table. `gpugnok.data` supplies it."""

from typing import Protocol

from gpugnok.arrays import Array, DType
from gpugnok.kernels.runtime import Buffer, Device
from gpugnok.kernels.stream import Stream, Traffic


class HostSource(Protocol):
    """Rows that the host can read, any part at any time, from several threads."""

    @property
    def in_place(self) -> Array | None:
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
