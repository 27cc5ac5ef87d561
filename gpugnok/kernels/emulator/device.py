"""Emulated devices, which are as unforgiving to host code as a card.

Fresh memory holds poison. Queues put off their work, and its errors, until something waits for
it, so a missing wait or event gives a wrong answer here too.
"""

import ctypes
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpugnok.arrays import Array, round_up
from gpugnok.errors import DeviceFault
from gpugnok.kernels.emulator import execution
from gpugnok.kernels.runtime.device import (
    ALIGNMENT,
    ARGUMENT_BYTES,
    Buffer,
    Device,
    Launch,
    Matrices,
)
from gpugnok.kernels.runtime.kernel import Kernel
from gpugnok.kernels.runtime.nvrtc import CompileError

CAPACITY_BYTES = 16 << 30

_POISON = 0xFF  # NaN as a float, -1 as an integer


class EmulatedDevice(Device):
    def __init__(self, index: int) -> None:
        super().__init__(f"emulated:{index}")
        self.index = index
        #: What kernels have read from global memory: the evidence behind a count of passes.
        self.bytes_read = 0
        self._memory: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self._pinned: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self._queues: weakref.WeakSet[EmulatedQueue] = weakref.WeakSet()

    @property
    def processors(self) -> int:
        return 2 + self.index % 3  # devices differ, as a result must not depend on the grid

    def resident_blocks(self, kernel: Kernel) -> int:
        return 1

    def _allocate(self, nbytes: int) -> tuple[int, object]:
        if nbytes > self.free_bytes():
            raise DeviceFault("oom", self.name, f"{nbytes:,} bytes do not fit")
        try:
            memory = np.full(nbytes + ALIGNMENT, _POISON, np.uint8)
        except MemoryError:
            raise DeviceFault("oom", self.name, f"the host cannot lend {nbytes:,} bytes") from None
        with execution.lock:
            self._memory[memory.ctypes.data] = memory
        return round_up(memory.ctypes.data, ALIGNMENT), memory

    def holds(self, address: int) -> bool:
        with execution.lock:
            return any(0 <= address - at < len(memory) for at, memory in self._memory.items())

    def free_bytes(self) -> int:
        return CAPACITY_BYTES - self.held_bytes

    def queue(self) -> "EmulatedQueue":
        queue = EmulatedQueue(self)
        with execution.lock:
            self._queues.add(queue)
        return queue

    def pinned(self, nbytes: int) -> Array:
        memory = np.full(nbytes, _POISON, np.uint8)
        self._pinned[memory.ctypes.data] = memory
        return memory

    def is_pinned(self, host: Array) -> bool:
        whole = host.base if isinstance(host.base, np.ndarray) else host
        return whole.ctypes.data in self._pinned

    def synchronize(self) -> None:
        with execution.lock:
            for queue in list(self._queues):
                queue.finish(None)

    def export(self, buffer: Buffer, shape: tuple[int, ...]) -> "EmulatedArray":
        return EmulatedArray(buffer, shape)

    def trim(self) -> None:
        """Freed memory goes straight back to the host."""


@dataclass(eq=False)
class _Event:
    queue: "EmulatedQueue"
    reached_at: float | None = None


class EmulatedQueue:
    def __init__(self, device: EmulatedDevice) -> None:
        self._device = device
        self._work: deque[Callable[[], object]] = deque()

    def zero(self, target: Buffer) -> None:
        self._work.append(lambda: ctypes.memset(target.address, 0, target.nbytes))

    def upload(self, target: Buffer, host: Array) -> None:
        source = host if self._device.is_pinned(host) else host.copy()
        self._work.append(lambda: ctypes.memmove(target.address, source.ctypes.data, target.nbytes))

    def copy(self, target: Buffer, source: Buffer) -> None:
        self._work.append(lambda: ctypes.memmove(target.address, source.address, target.nbytes))

    def download(self, host: Array, source: Buffer) -> None:
        self.finish(None)
        ctypes.memmove(host.ctypes.data, source.address, source.nbytes)

    def launch(
        self, kernel: Kernel, blocks: int, arguments: bytes, touches: Sequence[Buffer]
    ) -> None:
        device = self._device
        values = [
            np.frombuffer(arguments, np.uint64 if p.pointer else p.dtype, 1, at * ARGUMENT_BYTES)[0]
            for at, p in enumerate(kernel.parameters)
        ]

        def run() -> None:
            if device.failure is not None:
                return
            try:
                device.bytes_read += execution.execute(kernel, blocks, values, touches)
            except CompileError as error:
                raise DeviceFault("bug", device.name, str(error)) from None
            except execution.KernelError as error:
                # As on a card, nothing more runs on the device after an illegal access.
                device.failure = DeviceFault("bug", device.name, str(error))

        self._work.append(run)

    def prepare(
        self, target: Buffer, pinned: Array, work: Sequence[Launch | Buffer]
    ) -> Callable[[], None]:
        def play() -> None:
            self.upload(target, pinned)
            for step in work:
                if isinstance(step, Buffer):
                    self.zero(step)
                else:
                    self.launch(*step)

        return play

    def multiply(self, out: Matrices, left: Matrices, right: Matrices, batch: int) -> None:
        def view(part: Matrices) -> Array:
            memory: Any = (ctypes.c_char * part.buffer.nbytes).from_address(part.buffer.address)
            strides = np.array([part.stride, part.pitch, 1]) * part.buffer.dtype.itemsize
            array: Array = np.ndarray((batch, *part.shape), part.buffer.dtype, memory, 0, strides)
            return array.mT if part.transposed else array

        def run() -> None:
            with np.errstate(all="ignore"):  # a card raises nothing at an overflow either
                view(out)[:] = view(left) @ view(right)

        self._work.append(run)

    def record(self) -> _Event:
        event = _Event(self)
        self._work.append(lambda: setattr(event, "reached_at", time.perf_counter()))
        return event

    def after(self, event: _Event) -> None:
        self._work.append(lambda: self.reach(event))

    def reach(self, event: _Event) -> None:
        with execution.lock:
            while event.reached_at is None:
                event.queue._work.popleft()()

    def seconds_between(self, first: _Event, last: _Event) -> float:
        if first.reached_at is None or last.reached_at is None:
            raise DeviceFault("bug", self._device.name, "an event was read before it was reached")
        return last.reached_at - first.reached_at

    def finish(self, deadline: float | None) -> None:
        with execution.lock:
            while self._work:
                self._work.popleft()()

    def close(self) -> None:
        """It has nothing that another could use."""


@dataclass(frozen=True, eq=False)
class EmulatedArray:
    """What a CuPy array is to a GPU: it shows its memory only by the CUDA array interface."""

    buffer: Buffer
    shape: tuple[int, ...]

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.buffer.dtype.str,
            "data": (self.buffer.address, False),
            "strides": None,
        }

    def get(self) -> Array:
        """A copy on the host."""
        host = np.empty(self.shape, self.buffer.dtype)
        self.buffer.device.queue().download(host, self.buffer)
        return host


_devices: list[EmulatedDevice] = []


def devices(count: int) -> list[EmulatedDevice]:
    """The process's first `count` emulated devices."""
    with execution.lock:
        _devices.extend(map(EmulatedDevice, range(len(_devices), count)))
        return _devices[:count]


def device_holding(address: int) -> EmulatedDevice | None:
    return next((device for device in _devices if device.holds(address)), None)
