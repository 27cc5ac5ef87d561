"""Finding the GPUs that can be used, or saying why there are none and how to mend that."""

import ctypes
import os
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

from gpugnok.errors import DeviceError, DeviceFault
from gpugnok.kernels.emulator import device as emulator
from gpugnok.kernels.runtime import nvml, nvrtc
from gpugnok.kernels.runtime.device import Device


@dataclass(frozen=True)
class Obstacle:
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


@dataclass(frozen=True)
class Gpus:
    #: By CUDA's number.
    usable: dict[int, Device]
    #: Why there are none, or why some are left out.
    obstacle: Obstacle | None
    #: Whether the driver shows a card, usable or not.
    present: bool


# Statuses of cuInit. A toolkit's stub library stands where no driver is installed.
_NO_CARD = {34, 100}
_NOT_INITIALIZED, _DRIVER_MISMATCH = 3, 803

_FORKED = Obstacle(
    "this process was forked after CUDA had started, and CUDA does not survive a fork",
    "start processes with multiprocessing's 'spawn' method, or fork before any use of the GPU",
)
_RELOAD = "reboot, so that the running driver matches its libraries"

#: The cards of this process, and those of the processes that it was forked from.
_opened: list[Device] = []
_inherited: list[Device] = []


@cache
def find_gpus() -> Gpus:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Gpus({}, Obstacle("CUDA_VISIBLE_DEVICES hides every card", "unset it"), False)
    if _inherited:
        return Gpus({}, _FORKED, True)
    driver = nvml.query_driver()
    if not isinstance(driver, str) and driver.cards:
        return Gpus(*_open_cards(driver.cuda), True)

    # NVML can fail, or be left out of a container, where CUDA works.
    status, version = query_cuda()
    if status == 0:
        return Gpus(*_open_cards(version), True)
    if status == _DRIVER_MISMATCH or (isinstance(driver, str) and nvml.is_mismatch(driver)):
        return Gpus({}, Obstacle("the NVIDIA driver and its libraries differ", _RELOAD), True)
    if status is not None and status not in _NO_CARD:
        remedy = _FORKED.remedy if status == _NOT_INITIALIZED else "check nvidia-smi"
        return Gpus({}, Obstacle(f"CUDA does not start (status {status})", remedy), True)
    if isinstance(driver, str):
        remedy = "install the NVIDIA driver, or start the container with --gpus all"
        return Gpus({}, Obstacle(f"no NVIDIA driver answers ({driver})", remedy), False)
    return Gpus({}, Obstacle("the driver shows no card", "check nvidia-smi"), False)


def query_cuda() -> tuple[int | None, tuple[int, int]]:
    """The status of starting the driver's library, or None without one; and its CUDA version.

    CuPy may be absent, and a machine with no card should not wait for its import.
    """
    try:
        library = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None, (0, 0)
    library.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    return library.cuInit(0), (version.value // 1000, version.value % 1000 // 10)


def _retire_inherited_cards() -> None:
    """In a forked child, where a `Dataset` may still name them."""
    _inherited[:] = _opened
    for card in _inherited:
        card.failure = DeviceFault("lost", card.name, str(_FORKED))
    find_gpus.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_retire_inherited_cards)


def _open_cards(cuda: tuple[int, int]) -> tuple[dict[int, Device], Obstacle | None]:
    major, minor = cuda
    if major < 12:
        cause = f"the driver runs CUDA {major}.{minor} at most"
        return {}, Obstacle(cause, "upgrade it to 525 or later")
    install = f"install gpugnok's cuda{min(major, 13)} extra, and no other build of CuPy"
    if find_spec("cupy") is None:
        return {}, Obstacle("CuPy is not installed", install)
    try:
        from gpugnok.kernels.runtime import cupy_device

        cards = {card.index: card for card in cupy_device.devices()}
        built = {a for a in nvrtc.architectures() if a >= nvrtc.OLDEST_ARCHITECTURE}
        usable: dict[int, Device] = {i: c for i, c in cards.items() if c.architecture in built}
    except (ImportError, OSError, RuntimeError) as error:
        detail = " ".join(str(error).split())
        if "cudaErrorInitializationError" in detail:  # another library started it, before a fork
            return {}, Obstacle(f"CUDA does not start, as after a fork ({detail})", _FORKED.remedy)
        remedy = _RELOAD if "cudaErrorSystemDriverMismatch" in detail else install
        return {}, Obstacle(f"CuPy cannot start CUDA ({detail})", remedy)
    _opened[:] = cards.values()
    for card in cards.values():
        if card.index not in usable:
            cause = f"{card.name} is sm_{card.architecture}"
            if card.architecture < nvrtc.OLDEST_ARCHITECTURE:
                return usable, Obstacle(cause, "gpugnok needs sm_75 (Turing) or later")
            return usable, Obstacle(f"{cause}, which this NVRTC predates", "upgrade NVRTC")
    return usable, None


def device_holding(address: int) -> Device:
    """The device, emulated or real, whose memory holds an address."""
    if (emulated := emulator.device_holding(address)) is not None:
        return emulated
    gpus = find_gpus()
    if gpus.usable:
        from gpugnok.kernels.runtime import cupy_device

        device = cupy_device.device_holding(address)
        if device is not None and device.index in gpus.usable:
            return device
    reason = gpus.obstacle or "its address belongs to none of them"
    raise DeviceError(f"the input is a device array, but not on a usable GPU: {reason}")
