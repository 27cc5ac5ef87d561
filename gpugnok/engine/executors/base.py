"""What `Partitions` needs of the place where its rows are."""

from collections.abc import Generator, Sequence
from typing import Any, Protocol, TypeVar

from gpugnok.arrays import Array
from gpugnok.engine.memory.host_rows import HostRows
from gpugnok.engine.progress import stop_if_cancelled
from gpugnok.errors import DeviceFault
from gpugnok.ops.base import Op, Rounds, RowBuffer

Accumulators = TypeVar("Accumulators")

#: The memory modes: a fit keeps everything on the device, as much as fits, or nothing.
RESIDENT, STREAMED, MINIMAL = range(3)


class OutOfMemory(DeviceFault):
    """A device ran out of memory, but the fit may succeed there in the given `memory_mode`."""

    def __init__(self, device: str, detail: str, memory_mode: int) -> None:
        super().__init__("oom", device, detail)
        self.args = device, detail, memory_mode
        self.memory_mode = memory_mode


class Executor(Protocol):
    """One fit's workspace on a placement. Any call may raise `DeviceFault`, except `close`."""

    def run(self, op: Op, given: Sequence[Any]) -> Any:
        """Start an op on every shard. It returns a handle to the op's accumulators."""

    def fetch_accumulators(self, started: Any) -> Array: ...

    def fetch_all(self, started: Sequence[Any]) -> Sequence[Array]:
        """The accumulators of several ops, after one wait."""

    def fetch_row_buffer(self, row_buffer: RowBuffer) -> HostRows:
        """A row buffer on the host, with one run for each of the placement's spans."""

    def forget(self, row_buffer: RowBuffer) -> None: ...

    def close(self) -> None:
        """Free the workspace."""


class LocalExecutor(Executor, Protocol):
    """An executor whose shards are in this process, which may be one worker among several."""

    def lend(self, row_buffer: RowBuffer) -> Any:
        """A finished row buffer for other fits to read, or None if it cannot be shared."""

    def borrow(self, row_buffer: RowBuffer, lent: Any) -> bool:
        """Use a row buffer that another executor has lent, if it is in the same place."""

    def rounds(
        self, op: Rounds[Any], given: Sequence[Any], shared: bool
    ) -> Generator[Array, None, Any]:
        """Run an op of rounds, pausing at each. If they are `shared` with other processes, it
        yields this process's partial sums, which the caller replaces by their total."""


def run_alone(rounds: Generator[Array, None, Accumulators]) -> Accumulators:
    try:
        while True:
            next(rounds)
            stop_if_cancelled()
    except StopIteration as end:
        return end.value
    finally:
        rounds.close()
