"""Real devices, through CuPy: with `nccl.py` and `cublas.py`, all that needs a GPU."""

import ctypes
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial, wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from gpugnok.arrays import Array
from gpugnok.config import current_config
from gpugnok.errors import DeviceFault, FaultKind
from gpugnok.kernels.runtime import cublas, nccl, nvml, nvrtc
from gpugnok.kernels.runtime.device import (
    ARGUMENT_BYTES,
    Buffer,
    Collective,
    Device,
    Event,
    Launch,
    Matrices,
)
from gpugnok.kernels.runtime.kernel import Kernel
from gpugnok.kernels.runtime.memory_pool import MemoryPool

Method = TypeVar("Method", bound=Callable[..., Any])

# Status codes, which the runtime and the driver share.
_OUT_OF_MEMORY, _NOT_READY = 2, 600
_KILLS_THE_CONTEXT = {700, 710, 714, 715, 716, 717, 718, 719}  # illegal accesses and their kin
_REFUSED_CALL = {1, 9, 98, 200, 209, 218, 400, 500, 701}  # a bad argument, image or launch shape

# Values of cudaDeviceAttr for which CuPy has no name.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76

#: Freed memory that a device keeps for the next fit, and while one is running.
_SPARE_BYTES, _WORKING_SPARE_BYTES = 64 << 20, 1 << 30
#: Closed queues that it keeps, as a cuBLAS handle takes milliseconds to make.
_SPARE_QUEUES = 8
_MOST_ARGUMENTS = 64


class _Thread(threading.local):
    #: A new thread counts as being on card 0, but the driver's calls fail until it has chosen one.
    has_context = False


_thread = _Thread()


class _Function(NamedTuple):
    pointer: int
    #: How many of its blocks a multiprocessor holds.
    resident_blocks: int
    #: Keeps its module loaded.
    owner: object


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        super().__init__(f"cuda:{index}")
        self.index = index
        # CuPy's pools follow the user's current stream, and split large blocks for small requests.
        self._pool = MemoryPool(self._malloc, self._spare_limit)
        self._functions: dict[Kernel, _Function] = {}
        self._builds: dict[Kernel, Future[Path]] = {}
        self._idle_queues: list[CudaQueue] = []
        self._has_context = False

    @contextmanager
    def faults(self) -> Iterator[None]:
        """Turn CuPy's errors into faults, and retire the device after a fatal one."""
        try:
            yield
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise DeviceFault("oom", self.name, str(error)) from None
        except nvrtc.CompileError as error:
            raise DeviceFault("bug", self.name, str(error)) from None
        except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
            if error.status == _OUT_OF_MEMORY:
                raise DeviceFault("oom", self.name, str(error)) from None
            if error.status in _REFUSED_CALL:
                raise DeviceFault("bug", self.name, str(error)) from None
            kind: FaultKind = "bug" if error.status in _KILLS_THE_CONTEXT else "lost"
            self.failure = self.failure or DeviceFault(kind, self.name, str(error))
            self.check()

    @contextmanager
    def current(self) -> Iterator[None]:
        with self.faults():
            before = runtime.getDevice()
            if before != self.index or not (_thread.has_context and self._has_context):
                self._set_current()
            try:
                yield
            finally:
                if before != self.index:
                    self._go_back_to(before)

    def select(self) -> Callable[[], None]:
        with self.faults():
            before, thread = runtime.getDevice(), threading.get_ident()
            self._set_current()

        def undo() -> None:
            if before != self.index and threading.get_ident() == thread:
                with suppress(runtime.CUDARuntimeError):
                    self._go_back_to(before)

        return undo

    def _set_current(self) -> None:
        runtime.setDevice(self.index)
        _thread.has_context = self._has_context = True

    def _go_back_to(self, index: int) -> None:
        """Choosing a card makes a context on it. A thread starts on card 0, which may be full or
        another program's; that is no fault of this card, which then stays current."""
        try:
            runtime.setDevice(index)
        except runtime.CUDARuntimeError:
            runtime.setDevice(self.index)

    def _attribute(self, which: int) -> int:
        with self.faults():
            return runtime.deviceGetAttribute(which, self.index)

    @cached_property
    def architecture(self) -> int:
        major = self._attribute(_CAPABILITY_MAJOR)
        return 10 * major + self._attribute(_CAPABILITY_MINOR)

    @cached_property
    def processors(self) -> int:
        return self._attribute(runtime.cudaDevAttrMultiProcessorCount)

    def build_ahead(self, kernels: Iterable[Kernel]) -> None:
        wanted = {k for k in kernels if k not in self._functions and k not in self._builds}
        if wanted:
            threads = ThreadPoolExecutor(current_config().thread_count, "gpugnok-nvrtc")
            target = self.architecture
            with suppress(RuntimeError):  # no thread starts once the interpreter is shutting down
                for kernel in wanted:
                    self._builds[kernel] = threads.submit(nvrtc.cubin_file, kernel, target)
            threads.shutdown(wait=False)

    def function(self, kernel: Kernel) -> _Function:
        return self._functions.get(kernel) or self._functions.setdefault(kernel, self._load(kernel))

    def _load(self, kernel: Kernel) -> _Function:
        if (build := self._builds.pop(kernel, None)) is not None and not build.cancel():
            build.exception()  # only waits; a build that failed fails again below
        with self.current():
            module = cupy.RawModule(path=str(nvrtc.cubin_file(kernel, self.architecture)))
            function = module.get_function(kernel.name)
            function.max_dynamic_shared_size_bytes = kernel.shared_bytes
            pointer = function.kernel.ptr
            blocks = driver.occupancyMaxActiveBlocksPerMultiprocessor(
                pointer, kernel.threads, kernel.shared_bytes
            )
        return _Function(pointer, max(blocks, 1), function)

    def resident_blocks(self, kernel: Kernel) -> int:
        return self.function(kernel).resident_blocks

    def _allocate(self, nbytes: int) -> tuple[int, object]:
        if not self.pooled:
            memory = self._malloc(nbytes)
            return memory.ptr, memory
        block = self._pool.allocate(nbytes)
        return block.address, block

    def _malloc(self, nbytes: int) -> Any:
        return self.with_room(partial(cupy.cuda.Memory, nbytes))

    def with_room(self, make: Callable[[], Any]) -> Any:
        """Call something that takes device memory. If there is none, free the pool and retry."""
        try:
            with self.current():
                return make()
        except DeviceFault as fault:
            if fault.kind != "oom":
                raise
        with self.current():
            self._pool.release()
            return make()

    def _spare_limit(self) -> float:
        if self.failure is not None:
            return math.inf  # freeing would fail too
        return _WORKING_SPARE_BYTES if self._workspaces else _SPARE_BYTES

    def free_bytes(self) -> int:
        """Under MIG or MPS, NVML tells of the whole card and CUDA of this process's share."""
        with self.faults():
            free = nvml.free_bytes(runtime.deviceGetPCIBusId(self.index))
        if free is not None and not self._has_context and len(devices()) > 1:
            return free  # spares a card that may not be chosen the cost of a context
        with self.current():
            own = runtime.memGetInfo()[0]
        return (own if free is None else min(own, free)) + self._pool.free_bytes

    def queue(self) -> "CudaQueue":
        with suppress(IndexError):
            return self._idle_queues.pop()
        return CudaQueue(self)

    def keep(self, queue: "CudaQueue") -> None:
        if len(self._idle_queues) < _SPARE_QUEUES:
            self._idle_queues.append(queue)

    def pinned(self, nbytes: int) -> Array:
        with self.current():
            return np.frombuffer(cupy.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)

    def synchronize(self) -> None:
        with self.current():
            runtime.deviceSynchronize()

    def export(self, buffer: Buffer, shape: tuple[int, ...]) -> Any:
        with self.current():
            runtime.deviceSynchronize()  # the new array's memory may have had work queued on it
            array = self.with_room(partial(cupy.empty, shape, buffer.dtype))
            runtime.memcpy(array.data.ptr, buffer.address, buffer.nbytes, runtime.memcpyDefault)
            runtime.deviceSynchronize()
        return array

    def trim(self) -> None:
        if self._pool.free_bytes > _SPARE_BYTES:
            with self.current():
                self._pool.release()

    def collective(self, ranks: Sequence[Device]) -> Collective | None:
        return nccl.communicator(ranks)


def _on_its_device(method: Method) -> Method:
    """Like `CudaDevice.current` around a queue's method, but next to free where that is so."""

    @wraps(method)
    def call(queue: "CudaQueue", *arguments: Any) -> Any:
        try:
            if runtime.getDevice() == queue.device.index and _thread.has_context:
                return method(queue, *arguments)
        except (runtime.CUDARuntimeError, driver.CUDADriverError):
            with queue.device.faults():
                raise
        with queue.device.current():
            return method(queue, *arguments)

    return cast(Method, call)


class _Arguments:
    """A launch takes a list of its arguments' addresses, and has copied them when it returns."""

    def __init__(self, packed: bytes) -> None:
        room = ctypes.create_string_buffer(packed, len(packed))
        first = ctypes.addressof(room)
        self.packed = memoryview(room).cast("B")
        addresses = range(first, first + len(packed), ARGUMENT_BYTES)
        self._addresses = (ctypes.c_void_p * len(addresses))(*addresses)
        self.pointer = ctypes.addressof(self._addresses)


class CudaQueue:
    """Every call names its stream, so that CuPy's current one, which is the user's, stays."""

    def __init__(self, device: CudaDevice) -> None:
        self.device = device
        with device.current():
            self.stream = cupy.cuda.Stream(non_blocking=True)
        self._pointer: int = self.stream.ptr
        self._last_host: Callable[[], Array | None] = lambda: None
        self._last_address = 0
        self._blas = cublas.Handle()
        self._arguments = _Arguments(bytes(_MOST_ARGUMENTS * ARGUMENT_BYTES))

    @_on_its_device
    def zero(self, target: Buffer) -> None:
        runtime.memsetAsync(target.address, 0, target.nbytes, self._pointer)

    # With unified addressing CUDA tells host from device, and one device from another.

    @_on_its_device
    def upload(self, target: Buffer, host: Array) -> None:
        kind = runtime.memcpyDefault
        runtime.memcpyAsync(target.address, _address(host), target.nbytes, kind, self._pointer)

    @_on_its_device
    def copy(self, target: Buffer, source: Buffer) -> None:
        kind = runtime.memcpyDefault
        runtime.memcpyAsync(target.address, source.address, target.nbytes, kind, self._pointer)

    @_on_its_device
    def download(self, host: Array, source: Buffer) -> None:
        if self._last_host() is not host:  # a loop's accumulators keep arriving in one array
            self._last_host, self._last_address = weakref.ref(host), _address(host)
        kind = runtime.memcpyDefault
        runtime.memcpyAsync(self._last_address, source.address, source.nbytes, kind, self._pointer)
        runtime.streamSynchronize(self._pointer)

    @_on_its_device
    def launch(
        self, kernel: Kernel, blocks: int, arguments: bytes, touches: Sequence[Buffer]
    ) -> None:
        self._arguments.packed[: len(arguments)] = arguments
        driver.launchKernel(*self._configuration(kernel, blocks, self._arguments))

    def _configuration(self, kernel: Kernel, blocks: int, arguments: _Arguments) -> tuple[int, ...]:
        function, shared = self.device.function(kernel).pointer, kernel.shared_bytes
        stream, threads = self._pointer, kernel.threads
        return function, blocks, 1, 1, threads, 1, 1, shared, stream, arguments.pointer, 0

    def prepare(
        self, target: Buffer, pinned: Array, work: Sequence[Launch | Buffer]
    ) -> Callable[[], None]:
        stream, kind = self._pointer, runtime.memcpyDefault
        upload = target.address, _address(pinned), target.nbytes, kind, stream
        calls: list[Callable[[], object]] = [partial(runtime.memcpyAsync, *upload)]
        held: list[object] = [pinned]
        for step in work:
            if isinstance(step, Buffer):
                calls.append(partial(runtime.memsetAsync, step.address, 0, step.nbytes, stream))
            else:
                held.append(arguments := _Arguments(step.arguments))
                configuration = self._configuration(step.kernel, step.blocks, arguments)
                calls.append(partial(driver.launchKernel, *configuration))
        return partial(self._play, calls, held)

    @_on_its_device
    def _play(self, calls: Sequence[Callable[[], object]], held: object) -> None:
        for call in calls:
            call()

    @_on_its_device
    def multiply(self, out: Matrices, left: Matrices, right: Matrices, batch: int) -> None:
        # CuPy's cuBLAS takes the current stream. Leaving a `with` would undo a user's `use()`.
        users = cupy.cuda.get_current_stream()
        try:
            self.stream.use()
            self.device.with_room(partial(self._blas.multiply, out, left, right, batch))
        finally:
            users.use()

    @_on_its_device
    def record(self) -> Event:
        return self.stream.record()

    @_on_its_device
    def after(self, event: Event) -> None:
        self.stream.wait_event(event)

    @_on_its_device
    def reach(self, event: Event) -> None:
        event.synchronize()

    @_on_its_device
    def seconds_between(self, first: Event, last: Event) -> float:
        return runtime.eventElapsedTime(first.ptr, last.ptr) / 1000

    @_on_its_device
    def finish(self, deadline: float | None) -> None:
        began = time.monotonic()
        # Stream.done would take a failed stream for a busy one.
        while deadline is not None and runtime.streamQuery(self._pointer) == _NOT_READY:
            waited = time.monotonic() - began
            if waited > deadline:
                raise DeviceFault("lost", self.device.name, f"no answer in {deadline:g} s")
            if waited > 0.002:  # a sleep costs more than a small all-reduce
                time.sleep(waited / 50)
        runtime.streamSynchronize(self._pointer)

    @_on_its_device
    def close(self) -> None:
        if runtime.streamQuery(self._pointer) == 0:  # or it is stuck in an all-reduce
            self.device.keep(self)


def _address(host: Array) -> int:
    """Of a contiguous array. `host.ctypes` takes three times as long."""
    if host.flags.writeable and host.size:
        return ctypes.addressof(ctypes.c_char.from_buffer(host.data))
    return host.ctypes.data


@cache
def devices() -> tuple[CudaDevice, ...]:
    """Every card that CUDA shows this process, in CUDA's order."""
    return tuple(map(CudaDevice, range(runtime.getDeviceCount())))


def device_holding(address: int) -> CudaDevice | None:
    attributes = runtime.pointerGetAttributes(address)
    on_device = attributes.type in (runtime.memoryTypeDevice, runtime.memoryTypeManaged)
    return devices()[attributes.device] if on_device else None
