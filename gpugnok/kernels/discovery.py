"""Finding the GPUs that can be used, or saying why there are none and how to mend that."""

import os
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

from gpugnok.errors import DeviceError
from gpugnok.kernels import nvml, nvrtc
from gpugnok.kernels.emulator import device as emulator
from gpugnok.kernels.runtime import Device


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


@cache
def find_gpus() -> Gpus:
    driver = nvml.survey()
    if isinstance(driver, str):
        remedy = "install the NVIDIA driver, or start the container with --gpus all"
        return Gpus({}, Obstacle(f"no NVIDIA driver answers ({driver})", remedy), False)
    if not driver.cards:
        return Gpus({}, Obstacle("the driver shows no card", "check nvidia-smi"), False)
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Gpus({}, Obstacle("CUDA_VISIBLE_DEVICES hides every card", "unset it"), False)
    return Gpus(*_open_cards(driver), True)


def _open_cards(driver: nvml.Driver) -> tuple[dict[int, Device], Obstacle | None]:
    major, minor = driver.cuda
    if major < 12:
        cause = f"driver {driver.version} runs CUDA {major}.{minor} at most"
        return {}, Obstacle(cause, "upgrade it to 525 or later")
    install = f"install gpugnok's cuda{min(major, 13)} extra, and no other build of CuPy"
    if find_spec("cupy") is None:
        return {}, Obstacle("CuPy is not installed", install)
    try:
        from gpugnok.kernels import cupy_runtime

        cards = {card.index: card for card in cupy_runtime.devices()}
        built = {a for a in nvrtc.architectures() if a >= nvrtc.OLDEST_ARCHITECTURE}
        usable: dict[int, Device] = {i: c for i, c in cards.items() if c.architecture in built}
    except (ImportError, OSError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        return {}, Obstacle(f"CuPy cannot start CUDA ({cause})", install)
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
        from gpugnok.kernels import cupy_runtime

        device = cupy_runtime.device_holding(address)
        if device is not None and device.index in gpus.usable:
            return device
    reason = gpus.obstacle or "its address belongs to none of them"
    raise DeviceError(f"the input is a device array, but not on a usable GPU: {reason}")
