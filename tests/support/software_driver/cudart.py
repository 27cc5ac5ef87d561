"""The CUDA runtime: devices, memory, streams and events."""

import ctypes
import struct
from dataclasses import dataclass

from tests.support.software_driver.entry_points import (
    INVALID_DEVICE,
    INVALID_HANDLE,
    INVALID_VALUE,
    NOT_READY,
    OUT_OF_MEMORY,
    Address,
    FloatOut,
    Handle,
    Int,
    IntOut,
    Size,
    SizeOut,
    entry_point,
    needs_context,
    open_context,
    starts_cuda,
    static_text,
    write_text,
)
from tests.support.software_driver.machine import Card, Mark, machine

_ERROR_NAMES = {
    1: "InvalidValue",
    2: "MemoryAllocation",
    3: "InitializationError",
    100: "NoDevice",
    101: "InvalidDevice",
    400: "InvalidResourceHandle",
    700: "IllegalAddress",
    801: "NotSupported",
    803: "SystemDriverMismatch",
}
_NON_BLOCKING, _DISABLE_TIMING = 1, 2


@entry_point
def cudaGetErrorName(status: Int):
    return static_text(f"cudaError{_ERROR_NAMES.get(status, 'Unknown')}")


@entry_point
def cudaGetErrorString(status: Int):
    return static_text(f"status {status}")


@entry_point
def cudaGetLastError():
    """Every call has returned its own error."""


@entry_point
def cudaDriverGetVersion(version: IntOut):
    version[0] = machine.cuda_version


@entry_point
def cudaRuntimeGetVersion(version: IntOut):
    version[0] = 13000


@starts_cuda
def cudaGetDeviceCount(count: IntOut):
    count[0] = len(machine.cards)


@starts_cuda
def cudaGetDevice(index: IntOut):
    index[0] = machine.current


@starts_cuda
def cudaSetDevice(index: Int):
    if not 0 <= index < len(machine.cards):
        return INVALID_DEVICE
    machine.current = index
    return open_context(machine.card)


@starts_cuda
def cudaDeviceGetAttribute(value: IntOut, attribute: Int, index: Int):
    card = machine.cards[index]
    major, minor = divmod(card.architecture, 10)
    memory_pools = 115
    value[0] = {16: card.processors, 75: major, 76: minor, memory_pools: 0}[attribute]


@starts_cuda
def cudaDeviceGetPCIBusId(text: Address, length: Int, index: Int):
    write_text(text, f"0000:{machine.installed.index(machine.cards[index]):02X}:00.0")


@needs_context
def cudaDeviceSynchronize():
    return machine.synchronize(machine.card)


@needs_context
def cudaMemGetInfo(free: SizeOut, total: SizeOut):
    free[0], total[0] = machine.card.free, machine.card.capacity


@needs_context
def cudaMalloc(address: SizeOut, nbytes: Size):
    if nbytes > machine.card.free:
        return OUT_OF_MEMORY
    address[0] = machine.allocate(nbytes, machine.card) if nbytes else 0
    return 0


@needs_context
def cudaHostAlloc(address: SizeOut, nbytes: Size, flags: Int):
    address[0] = machine.allocate(nbytes, None) if nbytes else 0


@needs_context
def cudaFree(address: Address):
    if address:
        machine.free(machine.block_at(address))


@needs_context
def cudaFreeHost(address: Address):
    cudaFree(address)


@starts_cuda
def cudaPointerGetAttributes(attributes: Address, address: Address):
    if (block := machine.block_at(address)) is None:
        fields = 0, -2, 0, 0
    elif block.card is None:
        fields = 1, 0, address, address
    else:
        fields = 2, machine.cards.index(block.card), address, 0
    packed = struct.pack("iiQQ", *fields)  # the type, the device, and the address on each side
    ctypes.memmove(attributes, packed, len(packed))


def _overruns(address, nbytes):
    block = machine.block_at(address)
    return block is not None and address + nbytes > block.address + block.nbytes


@needs_context
def cudaMemcpyAsync(target: Address, source: Address, nbytes: Size, kind: Int, handle: Handle):
    if _overruns(target, nbytes) or _overruns(source, nbytes):
        return INVALID_VALUE
    stream = machine.stream(handle)
    if machine.block_at(source) is None and not machine.reads_pageable_late:
        source = ctypes.string_at(source, nbytes)
    stream.submit(lambda: ctypes.memmove(target, source, nbytes))
    return stream.drain() if machine.block_at(target) is None else 0


@needs_context
def cudaMemcpy(target: Address, source: Address, nbytes: Size, kind: Int):
    """Between devices it does not wait."""
    on_cards = all((block := machine.block_at(at)) and block.card for at in (target, source))
    status = cudaMemcpyAsync(target, source, nbytes, kind, 0)
    return status if status or on_cards else machine.stream(0).drain()


@needs_context
def cudaMemsetAsync(target: Address, value: Int, nbytes: Size, handle: Handle):
    if nbytes and (machine.block_at(target) is None or _overruns(target, nbytes)):
        return INVALID_VALUE
    return machine.stream(handle).submit(lambda: ctypes.memset(target, value, nbytes))


@needs_context
def cudaMemset(target: Address, value: Int, nbytes: Size):
    return cudaMemsetAsync(target, value, nbytes, 0)


@needs_context
def cudaStreamCreateWithFlags(handle: SizeOut, flags: Int):
    handle[0] = machine.new_stream(blocking=not flags & _NON_BLOCKING)


@needs_context
def cudaStreamCreateWithPriority(handle: SizeOut, flags: Int, priority: Int):
    cudaStreamCreateWithFlags(handle, flags)


@starts_cuda
def cudaStreamDestroy(handle: Handle):
    machine.destroy_stream(handle)


@starts_cuda
def cudaStreamSynchronize(handle: Handle):
    stream = machine.stream(handle)
    stream.submit(lambda: None)
    return stream.drain()


@starts_cuda
def cudaStreamQuery(handle: Handle):
    stream = machine.stream(handle)
    busy = stream.card.hanging or stream.is_held_up()
    return NOT_READY if busy else cudaStreamSynchronize(handle)


@starts_cuda
def cudaStreamIsCapturing(handle: Handle, capturing: IntOut):
    capturing[0] = 0


@dataclass
class _Event:
    card: Card
    timed: bool
    #: None until it is recorded.
    mark: Mark | None = None


@needs_context
def cudaEventCreateWithFlags(handle: SizeOut, flags: Int):
    handle[0] = machine.register(_Event(machine.card, timed=not flags & _DISABLE_TIMING))


@needs_context
def cudaEventCreate(handle: SizeOut):
    cudaEventCreateWithFlags(handle, 0)


@starts_cuda
def cudaEventDestroy(handle: Handle):
    del machine.objects[handle]


@starts_cuda
def cudaEventRecord(handle: Handle, stream_handle: Handle):
    event, stream = machine.objects[handle], machine.stream(stream_handle)
    if event.card is not stream.card:
        return INVALID_HANDLE
    stream.submit(lambda: None)
    event.mark = stream.mark()
    return stream.card.sticky_status


@starts_cuda
def cudaStreamWaitEvent(stream: Handle, handle: Handle, flags: Int):
    if mark := machine.objects[handle].mark:
        machine.stream(stream).submit(mark.reach)


@starts_cuda
def cudaEventSynchronize(handle: Handle):
    if (event := machine.objects[handle]).mark:
        event.mark.reach()
    return event.card.sticky_status or event.card.wait_status


@starts_cuda
def cudaEventQuery(handle: Handle):
    return NOT_READY if machine.objects[handle].card.hanging else cudaEventSynchronize(handle)


@starts_cuda
def cudaEventElapsedTime(milliseconds: FloatOut, start: Handle, end: Handle):
    first, last = machine.objects[start], machine.objects[end]
    if not (first.timed and first.mark and last.timed and last.mark):
        return INVALID_HANDLE
    if None in (first.mark.reached_at, last.mark.reached_at):
        return NOT_READY
    milliseconds[0] = 1000 * (last.mark.reached_at - first.mark.reached_at)
    return 0
