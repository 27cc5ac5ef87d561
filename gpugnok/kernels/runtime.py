"""The small interface behind which real and emulated devices sit.

Everything above it is the same code for both. Failures come out as `DeviceFault`.
"""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.config import current_config
from gpugnok.errors import DeviceFault
from gpugnok.kernels.kernel import Kernel
from gpugnok.ops.base import Merge

#: A point in a queue's work. Only the runtime that made it knows what it is.
Event = Any


@dataclass(frozen=True)
class Buffer:
    """A run of device memory. The host cannot look inside it."""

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
        return replace(self, address=self.address + start * self.dtype.itemsize, size=stop - start)

    def view(self, dtype: DType | type) -> "Buffer":
        return replace(self, size=self.nbytes // np.dtype(dtype).itemsize, dtype=np.dtype(dtype))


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


class Queue(Protocol):
    """Work for one device, done in order. Only `download`, `finish` and `reach` block."""

    def zero(self, target: Buffer) -> None: ...

    def upload(self, target: Buffer, host: Array) -> None:
        """Ordinary memory may be reused on return; pinned memory only once the copy has run."""

    def copy(self, target: Buffer, source: Buffer) -> None:
        """The source may be on another device."""

    def launch(
        self, kernel: Kernel, blocks: int, arguments: Sequence[Any], touches: Sequence[Buffer]
    ) -> None:
        """Arguments are NumPy scalars of the parameters' exact types, and pointers are uint64."""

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
        """Copy once all work is done, and return with the bytes in place."""


class Collective(Protocol):
    """A library's all-reduce over a fixed list of devices."""

    def all_reduce(self, queues: Sequence[Queue], totals: Sequence[Buffer], merge: Merge) -> None:
        """Queue it on every rank."""

    def abort(self) -> None:
        """Release ranks that wait for one that failed."""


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
        self._ledger = threading.RLock()  # a collection may free a buffer while it is held

    def check(self) -> None:
        if self.failure is not None:
            raise DeviceFault(self.failure.kind, self.name, self.failure.detail)

    def allocate(self, size: int, dtype: DType | type) -> Buffer:
        """Memory with undefined content, aligned to 256 bytes, freed with its last `Buffer`."""
        self.check()
        dtype = np.dtype(dtype)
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

    def collective(self, ranks: Sequence["Device"]) -> Collective | None:
        """A library's all-reduce over `ranks`, of which this is the first, if there is one."""
        return None
