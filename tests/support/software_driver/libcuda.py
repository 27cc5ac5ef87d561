"""The CUDA driver: modules and launches."""

import ctypes
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpugnok.kernels.emulator import execution
from gpugnok.kernels.runtime.kernel import Kernel
from tests.support.software_driver import cubin
from tests.support.software_driver.entry_points import (
    ILLEGAL_ADDRESS,
    INVALID_HANDLE,
    INVALID_VALUE,
    NOT_FOUND,
    NOT_SUPPORTED,
    Address,
    Handle,
    Int,
    IntOut,
    Size,
    SizeOut,
    Text,
    entry_point,
    needs_context,
    starts_cuda,
    static_text,
)
from tests.support.software_driver.machine import Card, machine

_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_PROCESSOR_SHARED_BYTES = 64 << 10

#: The emulator builds from source, so a cubin is traced to its kernel by its file's name.
_kernels = {}


def note_builds():
    fingerprint = Kernel.fingerprint

    def noted(kernel, *toolchain):
        _kernels[name := fingerprint(kernel, *toolchain)] = kernel, toolchain
        return name

    Kernel.fingerprint = noted


@dataclass
class _Module:
    kernel: Kernel
    image: bytes
    #: None once it is unloaded.
    card: Card | None


@dataclass
class _Function:
    module: _Module
    parameters: list
    shared_limit: int = 48 << 10


@entry_point
def cuGetErrorName(status: Int, text: SizeOut):
    text[0] = static_text(f"CUDA_ERROR_{status}")


@entry_point
def cuGetErrorString(status: Int, text: SizeOut):
    own = "the software driver does not run CuPy's own kernels"
    text[0] = static_text(own if status == NOT_SUPPORTED else f"status {status}")


@starts_cuda
def cuInit(flags: Int):
    """Starting is all that it does."""


@entry_point
def cuGetExportTable(table: SizeOut, identifier: Address):
    """NVRTC asks for the driver's cache of builds, and does without."""
    return NOT_SUPPORTED


@entry_point
def cuDriverGetVersion(version: IntOut):
    version[0] = machine.cuda_version


@needs_context
def cuModuleLoad(handle: SizeOut, file: Text):
    path = Path(file.decode())
    kernel, toolchain = _kernels[path.stem]
    assert f"-arch=sm_{machine.card.architecture}" in toolchain, "built for another card"
    handle[0] = machine.register(_Module(kernel, path.read_bytes(), machine.card))


@needs_context
def cuModuleLoadData(handle: SizeOut, image: Address):
    return NOT_SUPPORTED


@entry_point
def cuModuleUnload(handle: Handle):
    machine.objects[handle].card = None


@needs_context
def cuModuleGetFunction(handle: SizeOut, module_handle: Handle, name: Text):
    module = machine.objects[module_handle]
    if (parameters := cubin.parameters(module.image, name)) is None:
        return NOT_FOUND
    declared = [8 if p.pointer else p.dtype.itemsize for p in module.kernel.parameters]
    assert [size for _, size in parameters] == declared, "the host misreads the signature"
    handle[0] = machine.register(_Function(module, parameters))
    return 0


@needs_context
def cuFuncSetAttribute(handle: Handle, attribute: Int, value: Int):
    if attribute != _MAX_DYNAMIC_SHARED_BYTES or value > _PROCESSOR_SHARED_BYTES:
        return INVALID_VALUE
    machine.objects[handle].shared_limit = value
    return 0


@needs_context
def cuOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: IntOut, handle: Handle, threads: Int, shared: Size
):
    blocks[0] = min(2, _PROCESSOR_SHARED_BYTES // max(shared, 1))  # small grids emulate sooner


@needs_context
def cuLaunchKernel(
    handle: Handle,
    blocks: Int,
    grid_y: Int,
    grid_z: Int,
    threads: Int,
    block_y: Int,
    block_z: Int,
    shared: Int,
    stream_handle: Handle,
    pointers: SizeOut,
    extra: SizeOut,
):
    function, stream = machine.objects[handle], machine.stream(stream_handle)
    kernel, card = function.module.kernel, machine.card
    if not function.module.card is stream.card is card:
        return INVALID_HANDLE
    if blocks < 1 or shared > function.shared_limit or bool(pointers) == bool(extra):
        return INVALID_VALUE
    assert (grid_y, grid_z, block_y, block_z) == (1, 1, 1, 1)
    assert (threads, shared) == (kernel.threads, kernel.shared_bytes)
    arguments = _arguments(function.parameters, pointers, extra)
    card.launches += 1
    return stream.submit(lambda: run_launch(kernel, blocks, arguments, card))


def _arguments(parameters, pointers, extra):
    """Copies of them. There is a pointer to each, or `extra` names one buffer that holds all."""
    if pointers:
        places = [(pointers[i], size) for i, (_, size) in enumerate(parameters)]
    else:
        buffer_key, buffer, size_key, size_at, end = extra[:5]
        assert (buffer_key, size_key, end) == (1, 2, 0)
        assert Size.from_address(size_at).value >= sum(parameters[-1])
        places = [(buffer + offset, size) for offset, size in parameters]
    return [np.frombuffer(ctypes.string_at(*place), f"u{place[1]}")[0] for place in places]


def run_launch(kernel, blocks, arguments, card):
    if card.sticky_status:
        return
    # A kernel may reach all of its card's memory, and pinned memory. The emulator searches the
    # blocks in order, so those that the arguments point into come first.
    named = [machine.block_at(int(argument)) for argument in arguments]
    reachable = [b for b in dict.fromkeys(named + machine.blocks) if b and b.card in (card, None)]
    try:
        execution.execute(kernel, blocks, arguments, reachable)
    except execution.KernelError as error:
        print(error, file=sys.stderr)
        card.sticky_status = ILLEGAL_ADDRESS
