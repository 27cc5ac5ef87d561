"""NVML. It numbers the cards in the reverse of CUDA's order, as the two need not agree."""

from tests.support.software_driver.entry_points import (
    Address,
    Handle,
    Int,
    IntOut,
    SizeOut,
    Text,
    entry_point,
    write_text,
)
from tests.support.software_driver.machine import machine

_NO_PERMISSION = 4


@entry_point
def nvmlInitWithFlags(flags: Int):
    return machine.nvml_status


@entry_point
def nvmlSystemGetCudaDriverVersion(version: IntOut):
    version[0] = machine.cuda_version


@entry_point
def nvmlSystemGetDriverVersion(text: Address, length: Int):
    write_text(text, "580.1")


@entry_point
def nvmlDeviceGetCount_v2(count: IntOut):
    count[0] = len(machine.installed)


def _open(card, handle):
    handle[0] = machine.register(card)
    return 0 if card.permitted else _NO_PERMISSION


@entry_point
def nvmlDeviceGetHandleByIndex_v2(index: Int, handle: SizeOut):
    return _open(machine.installed[-1 - index], handle)


@entry_point
def nvmlDeviceGetHandleByPciBusId_v2(address: Text, handle: SizeOut):
    return _open(machine.installed[int(address.split(b":")[1], 16)], handle)


@entry_point
def nvmlDeviceGetCudaComputeCapability(handle: Handle, major: IntOut, minor: IntOut):
    major[0], minor[0] = divmod(machine.objects[handle].architecture, 10)


@entry_point
def nvmlDeviceGetName(handle: Handle, text: Address, length: Int):
    write_text(text, "Software card")


@entry_point
def nvmlDeviceGetMemoryInfo(handle: Handle, memory: SizeOut):
    card = machine.objects[handle]
    memory[0], memory[1] = card.capacity + card.withheld, card.free + card.withheld
    memory[2] = card.used
