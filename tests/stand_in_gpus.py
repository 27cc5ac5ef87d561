"""Stand-ins for the parts of CuPy, cuBLAS and NVML that need a driver, backed by host memory.

They let the host code of the real runtime run end to end: cubins are really built, and kernels run
on the emulator. They encode our reading of those libraries, so they are no proof against a card.
"""

import ctypes
import itertools
import sys
from functools import partial
from types import SimpleNamespace

import cupy
import numpy as np
import pynvml
from cupy.cuda import driver, runtime

from gpugnok.kernels import cublas, nccl, nvml, nvrtc
from gpugnok.kernels.emulator import execution

GIB = 1 << 30


class Machine:
    def __init__(self, patch, cards, with_nccl):
        """`cards` lists (architecture, free bytes) in CUDA's order. NVML's is the reverse."""
        self.cards, self.current = cards, 0
        self.memory, self.streams, self.kernels = [], {}, {}
        self.failing_status = None  # what the next wait reports
        self.hanging = False
        self.all_reduces = self.aborts = 0
        self._numbers, self._entered, self._group = itertools.count(1), [], None
        self._patch_nvml(patch)
        self._patch_cupy(patch)
        patch.setattr(cublas, "library", lambda: (self._cublas(), lambda: self.current))
        patch.setattr(nccl, "library", lambda: self._nccl() if with_nccl else None)
        patch.setattr(nccl, "_communicators", {})

    def _patch_nvml(self, patch):
        last = len(self.cards) - 1
        calls = {
            "SystemGetDriverVersion": lambda: "580.1",
            "SystemGetCudaDriverVersion": lambda: 13000,
            "DeviceGetCount": lambda: len(self.cards),
            "DeviceGetHandleByIndex": lambda index: self.cards[last - index],
            "DeviceGetHandleByPciBusId": lambda address: self.cards[int(address[5:7], 16)],
            "DeviceGetName": lambda card: "Stand-in",
            "DeviceGetCudaComputeCapability": lambda card: divmod(card[0], 10),
            "DeviceGetMemoryInfo": lambda card: SimpleNamespace(total=8 * GIB, free=card[1]),
        }
        for name, call in calls.items():
            patch.setattr(pynvml, f"nvml{name}", call)
        patch.setattr(nvml, "_start", lambda: None)

    def _patch_cupy(self, patch):
        machine, build = self, nvrtc.cubin_file

        def set_device(index):
            if not self.cards[index][1]:  # there is no room for a context
                raise runtime.CUDARuntimeError(2)
            self.current = index

        class Stream:
            def __init__(self, non_blocking=False):
                self.ptr, self.device = next(machine._numbers), machine.current
                machine.streams[self.ptr] = self

            def __enter__(self):
                assert self is Stream.null or self.device == machine.current
                machine._entered.append(self)

            def __exit__(self, *exception):
                machine._entered.pop()

            def record(self):
                assert self.device == machine.current
                return SimpleNamespace(ptr=next(machine._numbers), synchronize=lambda: None)

            def wait_event(self, event):
                assert event.ptr

            def synchronize(self):
                if machine.failing_status:
                    raise runtime.CUDARuntimeError(machine.failing_status)

        Stream.null = Stream()
        pool = SimpleNamespace(malloc=self._malloc, free_bytes=lambda: 0)

        def cubin_file(kernel, architecture):
            assert architecture == self.cards[self.current][0]
            path = build(kernel, architecture)
            self.kernels[str(path)] = kernel
            return path

        def attribute(which, index):
            major, minor = divmod(self.cards[index][0], 10)
            return {16: 3, 75: major, 76: minor}[which]

        def memcpy(target, source, nbytes, kind, stream=None):
            assert stream is None or self.streams[stream].device == self.current
            ctypes.memmove(target, source, nbytes)

        calls = {
            "getDevice": lambda: self.current,
            "setDevice": set_device,
            "getDeviceCount": lambda: len(self.cards),
            "deviceGetAttribute": attribute,
            "deviceGetPCIBusId": lambda index: f"0000:{index:02X}:00.0",
            "deviceSynchronize": lambda: None,
            "pointerGetAttributes": self._pointer_attributes,
            "memcpy": memcpy,
            "memcpyAsync": memcpy,
            "memsetAsync": lambda at, value, nbytes, stream: ctypes.memset(at, value, nbytes),
            "eventElapsedTime": lambda first, last: 0.001 * (last - first),
            "streamQuery": lambda stream: 600 if self.hanging else self.failing_status or 0,
        }
        for name, call in calls.items():
            patch.setattr(runtime, name, call)
        patch.setattr(driver, "occupancyMaxActiveBlocksPerMultiprocessor", lambda f, t, s: 1)
        patch.setattr(cupy.cuda, "Stream", Stream)
        patch.setattr(cupy.cuda, "MemoryPool", lambda: pool)
        patch.setattr(cupy.cuda, "alloc_pinned_memory", bytearray)
        patch.setattr(cupy, "RawModule", self._module)
        patch.setattr(cupy, "empty", self.empty)
        patch.setattr(nvrtc, "cubin_file", cubin_file)

    def _malloc(self, nbytes):
        if nbytes > self.cards[self.current][1]:
            raise cupy.cuda.memory.OutOfMemoryError(nbytes, 0)
        block = np.full(nbytes, 0xFF, np.uint8)
        self.memory.append(
            SimpleNamespace(address=block.ctypes.data, nbytes=nbytes, device=self.current, of=block)
        )
        return SimpleNamespace(ptr=block.ctypes.data)

    def empty(self, shape, dtype):
        memory = self._malloc(int(np.prod(shape)) * dtype.itemsize)
        interface = {"shape": shape, "typestr": dtype.str, "data": (memory.ptr, False)}
        return SimpleNamespace(data=memory, __cuda_array_interface__=interface)

    def _pointer_attributes(self, address):
        for block in self.memory:
            if 0 <= address - block.address < block.nbytes:
                return SimpleNamespace(type=runtime.memoryTypeDevice, device=block.device)
        return SimpleNamespace(type=runtime.memoryTypeUnregistered, device=-2)

    def _module(self, *, path):
        machine, kernel, home = self, self.kernels[path], self.current

        class Function:
            kernel = SimpleNamespace(ptr=1)
            max_dynamic_shared_size_bytes = 48 << 10

            def __call__(self, grid, block, arguments, *, shared_mem):
                assert machine._entered[-1].device == machine.current == home
                assert (block, shared_mem) == ((kernel.threads,), kernel.shared_bytes)
                assert shared_mem <= self.max_dynamic_shared_size_bytes
                assert all(isinstance(argument, np.generic) for argument in arguments)
                local = [block for block in machine.memory if block.device == home]
                execution.execute(kernel, *grid, arguments, local[::-1])

        return SimpleNamespace(get_function={kernel.name: Function()}.__getitem__)

    def _cublas(self):
        def product(dtype, handle, turn_a, turn_b, m, n, k, alpha, *rest):
            """gemmStridedBatched: C = alpha op(A) op(B), of column-major matrices."""
            assert self._entered[-1].device == self.current == handle
            a, b, (beta, *c, batch) = rest[:3], rest[3:6], rest[6:]
            scalar, size = np.ctypeslib.as_ctypes_type(dtype), np.dtype(dtype).itemsize
            assert (scalar.from_address(alpha).value, scalar.from_address(beta).value) == (1, 0)

            def view(address, leading, stride, rows, columns, turned=False):
                shape = (batch, columns, rows) if turned else (batch, rows, columns)
                assert leading >= shape[1]
                block = next(b for b in self.memory[::-1] if 0 <= address - b.address < b.nbytes)
                assert block.device == handle
                strides = stride * size, size, leading * size
                array = np.ndarray(shape, dtype, block.of, address - block.address, strides)
                return array.mT if turned else array

            view(*c, m, n)[:] = view(*a, m, k, turn_a) @ view(*b, k, n, turn_b)

        return SimpleNamespace(
            sgemmStridedBatched=partial(product, np.float32),
            dgemmStridedBatched=partial(product, np.float64),
            CUBLAS_OP_N=0,
            CUBLAS_OP_T=1,
            CUBLASError=type("CUBLASError", (RuntimeError,), {}),
        )

    def _nccl(self):
        def rank(index):
            def all_reduce(source, target, count, dtype, how, stream):
                assert (source, dtype, self.streams[stream].device) == (target, "uint64", index)
                cells = np.ctypeslib.as_array((ctypes.c_uint64 * count).from_address(source))
                self._group.append((cells, how))

            def abort():
                assert self._group is not None
                self.aborts += 1

            return SimpleNamespace(allReduce=all_reduce, abort=abort)

        def group_end():
            group, self._group = self._group, None
            if group:
                total = group[0][1].reduce([cells for cells, _ in group])
                for cells, _ in group:
                    cells[:] = total
                self.all_reduces += 1

        return SimpleNamespace(
            NcclCommunicator=SimpleNamespace(initAll=lambda indices: list(map(rank, indices))),
            NcclError=type("NcclError", (RuntimeError,), {}),
            NCCL_SUM=np.add,
            NCCL_MAX=np.maximum,
            NCCL_UINT64="uint64",
            groupStart=lambda: setattr(self, "_group", []),
            groupEnd=group_end,
            get_version=lambda: 22707,
        )


def forget_devices():
    from gpugnok.kernels import discovery

    discovery.find_gpus.cache_clear()
    if (loaded := sys.modules.get("gpugnok.kernels.cupy_runtime")) is not None:
        loaded.devices.cache_clear()
