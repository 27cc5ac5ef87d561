"""What the engine needs of a table. `gpugnok.data` supplies it."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.engine.memory.sparse_rows import SparseRows
from gpugnok.kernels.runtime.device import Buffer, Device
from gpugnok.kernels.runtime.stream import Stream, Traffic

STEP_BYTES = 16 << 20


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

    @property
    def cluster(self) -> Any:
        """The Dask client whose workers hold the rows, or None."""

    @property
    def sparse(self) -> SparseRows | None:
        """The rows' entries on the host, if devices and workers are to keep only those."""

    def portions(self, start: int, stop: int) -> Sequence["Portion"]:
        """The parts of this range that a worker can read for itself, in order."""

    def on_host(self, traffic: Traffic) -> HostSource: ...

    def at_home(self, stream: Stream) -> Buffer:
        """The rows on their own device, row-major and 16-byte aligned. It needs a `home`."""


@dataclass(frozen=True)
class Portion:
    """How a worker gets the rows from `start` up to `stop`."""

    start: int
    stop: int
    #: Gives them as tables, one after another. It is pickled, and is called with the chunk, if any.
    read: Callable[..., Iterator[RowSource]]
    #: A Dask `Delayed`.
    chunk: Any = None

    def without_chunk(self) -> Self:
        return replace(self, chunk=None)


@dataclass(frozen=True)
class ArraySource:
    """Values that are ready on the host, such as weights, as a table."""

    values: Sliced
    count: int
    width: int
    sparse: SparseRows | None = None
    home = cluster = None
    in_place = None

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    def portions(self, start: int, stop: int) -> Sequence[Portion]:
        return ()

    def on_host(self, traffic: Traffic) -> HostSource:
        return self

    def read_into(self, first: int, rows: Array) -> None:
        rows[:] = self.values[first : first + len(rows)].reshape(rows.shape)

    def at_home(self, stream: Stream) -> Buffer:
        raise NotImplementedError("these rows have no home")


def row_bytes(source: RowSource) -> int:
    """What a row takes where it is kept. For sparse rows it is the average."""
    sparse = source.sparse
    return source.width * source.dtype.itemsize if sparse is None else sparse.row_bytes


def table_bytes(source: RowSource) -> int:
    return source.count * row_bytes(source)


def in_steps(
    host: HostSource, source: RowSource, start: int, stop: int
) -> Iterator[tuple[int, Array]]:
    """A range of a table, some megabytes at a time: their first row's number, and their rows."""
    step = max(STEP_BYTES // (source.width * source.dtype.itemsize), 1)
    for top in range(start, stop, step):
        if host.in_place is not None:
            yield top, host.in_place[top : min(top + step, stop)]
        else:
            rows = np.empty((min(step, stop - top), source.width), source.dtype)
            host.read_into(top, rows)
            yield top, rows


def fingerprint(source: RowSource, start: int, stop: int) -> str:
    """The CRC-32 of a range of rows. It catches accidents, not forgeries."""
    if source.sparse is not None:
        return f"{source.sparse.checksum(start, stop):08x}"
    checksum = 0
    for _, rows in in_steps(source.on_host(Traffic()), source, start, stop):
        checksum = zlib.crc32(rows.data, checksum)
    return f"{checksum:08x}"
