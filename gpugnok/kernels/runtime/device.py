"""The small interface behind which real and emulated devices sit.

Everything above it is the same code for both. Failures come out as `DeviceFault`.
"""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.config import current_config
from gpugnok.errors import DeviceFault
from gpugnok.kernels.runtime.kernel import Kernel
from gpugnok.ops.base import Merge

#: A point in a queue's work. Only the runtime that made it knows what it is.
Event = Any

#: Every allocation and every sent array begins at a multiple of this many bytes.
ALIGNMENT = 256
#: The room for each of a launch's packed arguments.
ARGUMENT_BYTES = 8


# Not frozen, since that makes one several times as slow to create, and each launch needs a few.
@dataclass(slots=True, weakref_slot=True, unsafe_hash=True)
class Buffer:
    """A run of device memory. The host cannot look inside it. It is never changed once made."""

    device: "Device"
    address: int
    size: int
    dtype: DType
    #: Keeps the memory allocated.
    owner: object = field(repr=False, compare=False)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def part(self, start: int, stop: int) -> "Buffer":
        if not 0 <= start <= stop <= self.size:
            raise IndexError(f"[{start}, {stop}) lies outside a buffer of {self.size}")
        address = self.address + start * self.dtype.itemsize
        return Buffer(self.device, address, stop - start, self.dtype, self.owner)

    def view(self, dtype: DType | type) -> "Buffer":
        dtype = np.dtype(dtype)
        return Buffer(self.device, self.address, self.nbytes // dtype.itemsize, dtype, self.owner)


@dataclass(frozen=True)
class Matrices:
    """A batch of row-major matrices in one buffer, from its start on."""

    buffer: Buffer
    shape: tuple[int, int]
    #: Elements from one row to the next, and from one matrix to the next.
    pitch: int
    stride: int
    #: Whether a product takes each matrix's transpose.
    transposed: bool = False

    @property
    def used_shape(self) -> tuple[int, int]:
        return self.shape[::-1] if self.transposed else self.shape


class Launch(NamedTuple):
    """What `Queue.launch` takes."""

    kernel: Kernel
    blocks: int
    arguments: bytes
    touches: Sequence[Buffer]


class Queue(Protocol):
    """Work for one device, done in order. Only `download`, `finish` and `reach` block."""

    def zero(self, target: Buffer) -> None: ...

    def upload(self, target: Buffer, host: Array) -> None:
        """Fill the target from the start of `host`, which must last until the copy has run."""

    def copy(self, target: Buffer, source: Buffer) -> None:
        """The source may be on another device."""

    def launch(
        self, kernel: Kernel, blocks: int, arguments: bytes, touches: Sequence[Buffer]
    ) -> None:
        """Each argument has its parameter's exact type, at the start of `ARGUMENT_BYTES`."""

    def prepare(
        self, target: Buffer, pinned: Array, work: Sequence[Launch | Buffer]
    ) -> Callable[[], None]:
        """Gives a call that queues an upload and then this work, in which a buffer is zeroed."""

    def multiply(self, out: Matrices, left: Matrices, right: Matrices, batch: int) -> None:
        """The same shapes and batch must give the same bits."""

    def record(self) -> Event: ...

    def after(self, event: Event) -> None:
        """Hold later work until `event`, which may be another device's, is reached."""

    def reach(self, event: Event) -> None: ...

    def seconds_between(self, first: Event, last: Event) -> float: ...

    def finish(self, deadline: float | None) -> None:
        """Wait for all work, for at most `deadline` seconds."""

    def download(self, host: Array, source: Buffer) -> None:
        """Copy to the start of `host` once all work is done, and return with the bytes there."""

    def close(self) -> None:
        """Say that all its work has been waited for, and that no more will come."""


class Collective(Protocol):
    """A library's all-reduce over a fixed list of devices."""

    def all_reduce(
        self, queues: Sequence[Queue], accumulators: Sequence[Buffer], merge: Merge
    ) -> None:
        """Queue it on every rank."""

    def abort(self) -> None:
        """Release ranks that wait for one that failed."""


class Cache(Protocol):
    def clear(self) -> None: ...


class _Allocation:
    def __init__(self, memory: object) -> None:
        self.memory = memory


class Device(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        #: Set once the device must no longer be used.
        self.failure: DeviceFault | None = None
        self.held_bytes = 0
        #: Cleared for sanitizers, which cannot see the bounds of blocks inside a pool.
        self.pooled = True
        #: One for each open stream. Their idle buffers are freed when memory runs out.
        self._workspaces: weakref.WeakSet[Cache] = weakref.WeakSet()
        self._ledger = threading.RLock()  # a collection may free a buffer while it is held

    def check(self) -> None:
        if self.failure is not None:
            raise DeviceFault(self.failure.kind, self.name, self.failure.detail)

    def allocate(self, size: int, dtype: DType | type) -> Buffer:
        """Memory with undefined content, freed with its last `Buffer`. For what a launcher needs
        at every iteration there is `Stream.scratch`."""
        self.check()
        try:
            return self._new_buffer(size, np.dtype(dtype))
        except DeviceFault as fault:
            if fault.kind != "oom":
                raise
        with self._ledger:
            workspaces = list(self._workspaces)
        for workspace in workspaces:
            workspace.clear()
        return self._new_buffer(size, np.dtype(dtype))

    def attach(self, workspace: Cache) -> None:
        with self._ledger:
            self._workspaces.add(workspace)

    def detach(self, workspace: Cache) -> None:
        with self._ledger:
            self._workspaces.discard(workspace)

    def _new_buffer(self, size: int, dtype: DType) -> Buffer:
        nbytes, limit = size * dtype.itemsize, current_config().memory_limit
        if limit is not None and self.held_bytes + nbytes > limit:
            detail = f"{self.held_bytes + nbytes:,} bytes needed, and memory_limit is {limit:,}"
            raise DeviceFault("oom", self.name, detail)
        address, memory = self._allocate(max(nbytes, 1))
        owner = _Allocation(memory)
        self._book(nbytes)
        weakref.finalize(owner, self._book, -nbytes)
        return Buffer(self, address, size, dtype, owner)

    def _book(self, nbytes: int) -> None:
        with self._ledger:
            self.held_bytes += nbytes

    @abstractmethod
    def _allocate(self, nbytes: int) -> tuple[int, object]:
        """An address, and the object whose end frees it."""

    @property
    @abstractmethod
    def processors(self) -> int:
        """The number of multiprocessors."""

    @abstractmethod
    def resident_blocks(self, kernel: Kernel) -> int:
        """How many of the kernel's thread blocks one multiprocessor runs at once."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def queue(self) -> Queue: ...

    @abstractmethod
    def pinned(self, nbytes: int) -> Array:
        """Host bytes from which uploads overlap other work."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work on the device, other libraries' included."""

    @abstractmethod
    def export(self, buffer: Buffer, shape: tuple[int, ...]) -> Any:
        """A device array for the user, with the content of a buffer that is no longer written."""

    @abstractmethod
    def trim(self) -> None:
        """Give large freed allocations back, so that other programs can have them."""

    def select(self) -> Callable[[], None]:
        """Make this the thread's current device, so that no call has to. Gives what undoes it."""
        return lambda: None

    def build_ahead(self, kernels: Iterable[Kernel]) -> None:  # noqa: B027
        """Start to compile, side by side, kernels that will soon be launched."""

    def collective(self, ranks: Sequence["Device"]) -> Collective | None:
        """A library's all-reduce over `ranks`, of which this is the first, if there is one."""
        return None
