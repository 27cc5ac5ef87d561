"""Real devices, through CuPy: with `nccl.py` and `cublas.py`, all that needs a GPU."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from gpugnok.arrays import Array
from gpugnok.errors import DeviceFault, FaultKind
from gpugnok.kernels import cublas, nccl, nvml, nvrtc
from gpugnok.kernels.kernel import Kernel
from gpugnok.kernels.runtime import Buffer, Collective, Device, Event, Matrices

# Status codes, which the runtime and the driver share.
_OUT_OF_MEMORY, _NOT_READY = 2, 600
_KILLS_THE_CONTEXT = {700, 710, 714, 715, 716, 717, 718, 719}  # illegal accesses and their kin
_REFUSED_CALL = {1, 9, 98, 200, 209, 218, 400, 500, 701}  # a bad argument, image or launch shape

# Values of cudaDeviceAttr for which CuPy has no name.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76

#: Freed memory that a device keeps for the next fit.
_SPARE_BYTES = 64 << 20


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        super().__init__(f"cuda:{index}")
        self.index = index
        # CuPy's default pool hands out memory that the user's queued work may still be using.
        self._pool = cupy.cuda.MemoryPool()
        self._functions: dict[Kernel, tuple[Any, int]] = {}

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
            runtime.setDevice(self.index)
            try:
                yield
            finally:
                if before != self.index:
                    self._go_back_to(before)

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

    def function(self, kernel: Kernel) -> tuple[Any, int]:
        """The loaded kernel, and how many of its blocks a multiprocessor holds."""
        if kernel not in self._functions:
            with self.current():
                module = cupy.RawModule(path=str(nvrtc.cubin_file(kernel, self.architecture)))
                function = module.get_function(kernel.name)
                function.max_dynamic_shared_size_bytes = kernel.shared_bytes
                blocks = driver.occupancyMaxActiveBlocksPerMultiprocessor(
                    function.kernel.ptr, kernel.threads, kernel.shared_bytes
                )
            self._functions[kernel] = function, max(blocks, 1)
        return self._functions[kernel]

    def resident_blocks(self, kernel: Kernel) -> int:
        return self.function(kernel)[1]

    def _allocate(self, nbytes: int) -> tuple[int, object]:
        # The pool keeps a free list for each stream; all of ours share the null stream's.
        with self.current(), cupy.cuda.Stream.null:
            memory = self._pool.malloc(nbytes) if self.pooled else cupy.cuda.Memory(nbytes)
        return memory.ptr, memory

    def free_bytes(self) -> int:
        with self.faults():
            free = nvml.free_bytes(runtime.deviceGetPCIBusId(self.index))
        if free is not None and not self._functions:
            return free  # spares a card that may not be chosen the cost of a context
        with self.current():
            return (runtime.memGetInfo()[0] if free is None else free) + self._pool.free_bytes()

    def queue(self) -> "CudaQueue":
        return CudaQueue(self)

    def pinned(self, nbytes: int) -> Array:
        with self.current():
            return np.frombuffer(cupy.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)

    def synchronize(self) -> None:
        with self.current():
            runtime.deviceSynchronize()

    def export(self, buffer: Buffer, shape: tuple[int, ...]) -> Any:
        with self.current():
            runtime.deviceSynchronize()  # the new array's memory may have had work queued on it
            array = cupy.empty(shape, buffer.dtype)
            runtime.memcpy(array.data.ptr, buffer.address, buffer.nbytes, runtime.memcpyDefault)
            runtime.deviceSynchronize()
        return array

    def trim(self) -> None:
        with self.current():
            if self._pool.free_bytes() > _SPARE_BYTES:
                self._pool.free_all_blocks()

    def collective(self, ranks: Sequence[Device]) -> Collective | None:
        return nccl.communicator(ranks)


class CudaQueue:
    def __init__(self, device: CudaDevice) -> None:
        self.device = device
        with device.current():
            self.stream = cupy.cuda.Stream(non_blocking=True)

    def _memcpy(self, target: int, source: int, nbytes: int) -> None:
        # With unified addressing CUDA tells host from device, and one device from another.
        with self.device.current():
            runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, self.stream.ptr)

    def zero(self, target: Buffer) -> None:
        with self.device.current():
            runtime.memsetAsync(target.address, 0, target.nbytes, self.stream.ptr)

    def upload(self, target: Buffer, host: Array) -> None:
        self._memcpy(target.address, host.ctypes.data, target.nbytes)

    def copy(self, target: Buffer, source: Buffer) -> None:
        self._memcpy(target.address, source.address, target.nbytes)

    def download(self, host: Array, source: Buffer) -> None:
        self._memcpy(host.ctypes.data, source.address, source.nbytes)
        self.finish(None)

    def launch(
        self, kernel: Kernel, blocks: int, arguments: Sequence[Any], touches: Sequence[Buffer]
    ) -> None:
        function, _ = self.device.function(kernel)
        with self.device.current(), self.stream:
            function((blocks,), (kernel.threads,), tuple(arguments), shared_mem=kernel.shared_bytes)

    def multiply(self, out: Matrices, left: Matrices, right: Matrices, batch: int) -> None:
        with self.device.current(), self.stream:
            cublas.multiply(out, left, right, batch)

    def record(self) -> Event:
        with self.device.current():
            return self.stream.record()

    def after(self, event: Event) -> None:
        with self.device.current():
            self.stream.wait_event(event)

    def reach(self, event: Event) -> None:
        with self.device.current():
            event.synchronize()

    def seconds_between(self, first: Event, last: Event) -> float:
        with self.device.current():
            return runtime.eventElapsedTime(first.ptr, last.ptr) / 1000

    def finish(self, deadline: float | None) -> None:
        began = time.monotonic()
        with self.device.current():
            # Stream.done would take a failed stream for a busy one.
            while deadline is not None and runtime.streamQuery(self.stream.ptr) == _NOT_READY:
                waited = time.monotonic() - began
                if waited > deadline:
                    raise DeviceFault("lost", self.device.name, f"no answer in {deadline:g} s")
                if waited > 0.002:  # a sleep costs more than a small all-reduce
                    time.sleep(waited / 50)
            self.stream.synchronize()


@cache
def devices() -> tuple[CudaDevice, ...]:
    """Every card that CUDA shows this process, in CUDA's order."""
    return tuple(map(CudaDevice, range(runtime.getDeviceCount())))


def device_holding(address: int) -> CudaDevice | None:
    attributes = runtime.pointerGetAttributes(address)
    on_device = attributes.type in (runtime.memoryTypeDevice, runtime.memoryTypeManaged)
    return devices()[attributes.device] if on_device else None
