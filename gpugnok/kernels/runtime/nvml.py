"""What the NVIDIA driver says of the cards, through NVML. No CUDA context is created."""

from dataclasses import dataclass
from functools import cache

import pynvml


@dataclass(frozen=True)
class Card:
    name: str
    architecture: int
    #: None where the card does not tell, as with unified memory or a MIG parent.
    total_bytes: int | None
    free_bytes: int | None


@dataclass(frozen=True)
class Driver:
    version: str
    #: The newest CUDA that the driver runs, as (major, minor).
    cuda: tuple[int, int]
    cards: tuple[Card, ...]


def query_driver() -> Driver | str:
    """The driver and the cards that answer, visible to CUDA or not; or why NVML cannot say."""
    if (problem := _start()) is not None:
        return problem
    try:
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        cards = tuple(filter(None, map(_describe, range(pynvml.nvmlDeviceGetCount()))))
        return Driver(pynvml.nvmlSystemGetDriverVersion(), (cuda // 1000, cuda % 1000 // 10), cards)
    except pynvml.NVMLError as error:
        return str(error)


def is_mismatch(problem: str) -> bool:
    """Whether NVML failed because the libraries were upgraded under a running driver."""
    return problem == str(pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))


def free_bytes(pci_address: str) -> int | None:
    """A card's free memory. CUDA and NVML number cards differently, but agree on PCI addresses."""
    if _start() is not None:
        return None
    try:
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(pci_address)
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).free)
    except pynvml.NVMLError:
        return None


@cache
def _start() -> str | None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return str(error)
    return None


def _describe(index: int) -> Card | None:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        name = pynvml.nvmlDeviceGetName(handle)
    except pynvml.NVMLError:  # NVML also counts cards that are lost, or kept from this process
        return None
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
    except pynvml.NVMLError:
        total = free = None
    return Card(name, 10 * major + minor, total, free)
