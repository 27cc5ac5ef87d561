"""How an op finds its launcher, and what the launcher is handed."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, singledispatch
from typing import Any

from gpugnok.arrays import Array, DType
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.kernel import Kernel
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.base import Known, Op, Rounds, RowBuffer, import_backend


@dataclass(frozen=True)
class DeviceCsr:
    """Sparse rows in one device's memory, laid out as `Csr`."""

    starts: Buffer
    columns: Buffer
    values: Buffer

    def part(self, start: int, stop: int) -> "DeviceCsr":
        """A range of the rows."""
        return DeviceCsr(self.starts.part(start, stop + 1), self.columns, self.values)


#: How a device keeps some rows of a table.
Stored = Buffer | DeviceCsr


@dataclass(frozen=True)
class DeviceRows:
    """Consecutive rows in one device's memory, starting at a block and aligned to 16 bytes."""

    values: Buffer
    weights: Buffer | None
    first_row: int
    count: int
    width: int
    #: The rows of the whole table, on all devices.
    table_rows: int
    #: Row-major values to predict, or class numbers, in the rows' type.
    targets: Buffer | None = None
    #: Where the rows are sparse, `values` is empty.
    sparse: DeviceCsr | None = None

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    def of_targets(self) -> "DeviceRows":
        assert self.targets is not None
        return replace(self, values=self.targets, width=self.targets.size // self.count)


#: Rows and their row buffers, ready for one launch.
Piece = tuple[DeviceRows, Mapping[RowBuffer, Buffer]]


@dataclass(slots=True)
class DevicePass:
    stream: Stream
    rows: DeviceRows
    row_buffers: Mapping[RowBuffer, Buffer]
    #: Zeroed accumulators, if the op has any.
    accumulators: Buffer | None
    #: This device's read-only copies of the earlier accumulators that the op was given.
    given: Sequence[Buffer] = ()
    #: This device's rank in the all-reduce.
    rank: int = 0
    #: For `Rounds` on rows that are not resident: queues the upload of the blocks with these global
    #: numbers, and gives them end to end, `BLOCK_ROWS` apart. They serve until the next call.
    page: Callable[[Array], DeviceRows] | None = None
    #: This device's copies of the arrays that `parameters` gave for the op.
    parameters: Sequence[Buffer] = ()


@singledispatch
def launch(op: Op, on: DevicePass) -> int:
    """Queue an op's kernels, without waiting for them. Return how often they scan the rows."""
    raise NotImplementedError(f"{type(op).__name__} has no launcher")


#: A key, and arrays.
Parameters = tuple[Hashable | None, Sequence[Array]]


@singledispatch
def parameters(op: Op, rows: DeviceRows) -> Parameters:
    """The arrays to hand to the launcher of an accumulating op that a loop repeats.

    Ops of one type and key must make the same launches, with the same numbers and row buffers,
    and differ only in these arrays' values. Then the launcher may run once, and its launches be
    replayed. With None for a key it runs every time.
    """
    return None, ()


@singledispatch
def launch_rounds(op: Rounds[Any], on: DevicePass) -> Iterator[Buffer]:
    """Queue each round's kernels, and yield the accumulators to sum before the next."""
    raise NotImplementedError(f"{type(op).__name__} has no launcher")


@singledispatch
def upcoming(op: Op, rows: DeviceRows) -> Iterable[Kernel]:
    """Kernels that a fit with this op is about to need. They compile while the op's first does."""
    return ()


@launch.register
def _(op: Known, on: DevicePass) -> int:
    assert on.accumulators is not None
    on.stream.copy(on.accumulators, on.stream.send(op.accumulators))
    return 0


Launcher = Callable[[Op, DevicePass], int]


def launcher(op: Op) -> Launcher:
    kind: type = type(op)
    return _launcher(kind)


@cache
def _launcher(kind: type) -> Launcher:
    """An op's launcher, from the module whose path below `kernels` is the op's below `ops`."""
    import_backend(kind, "gpugnok.kernels", launch.registry)
    return launch.dispatch(kind)
