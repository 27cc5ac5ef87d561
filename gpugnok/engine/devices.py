"""The `device` and `partitions` parameters: what they may say, and which devices that means."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpugnok.config import is_count
from gpugnok.errors import DeviceError, FallbackWarning, InputError, warn

if TYPE_CHECKING:
    from gpugnok.kernels.runtime.device import Device

MAX_EMULATED_DEVICES = 64
MAX_PARTITIONS = 65_536


@dataclass(frozen=True)
class DeviceRequest:
    kind: str
    #: CUDA's numbers of the cards, or the count of emulated devices. Empty when not given.
    numbers: tuple[int, ...] = ()


def parse_device(text: object) -> DeviceRequest:
    pattern = r"(auto|cpu|cuda|emulated)|(cuda):(\d{1,4}(?:,\d{1,4})*)|(emulated):(\d{1,4})"
    match = re.fullmatch(pattern, text, re.ASCII) if isinstance(text, str) else None
    if match is None:
        raise InputError(
            "device must be 'auto', 'cpu', 'cuda', cards such as 'cuda:0,2', 'emulated', "
            f"or a count such as 'emulated:2'; not {text!r}"
        )
    kind, _, listed = match[0].partition(":")
    numbers = tuple(map(int, listed.split(","))) if listed else ()
    if len(set(numbers)) < len(numbers):
        raise InputError(f"device {text!r} names a card twice")
    if kind == "emulated" and numbers and not 1 <= numbers[0] <= MAX_EMULATED_DEVICES:
        raise InputError(f"device {text!r}: there can be 1 to {MAX_EMULATED_DEVICES} emulated ones")
    return DeviceRequest(kind, numbers)


def check_partitions(partitions: object) -> None:
    if isinstance(partitions, str) and partitions == "auto":
        return
    if not is_count(partitions) or partitions > MAX_PARTITIONS:  # type: ignore[operator]
        raise InputError(
            f"partitions must be 'auto' or a count from 1 to {MAX_PARTITIONS:,}, not {partitions!r}"
        )


def choose_devices(text: str, most: int | None, home: "Device | None") -> list["Device"]:
    """At most `most` of the devices that `text` allows; an empty list stands for the CPU.

    The device that already holds the rows, `home`, comes first. Then come those with most room.
    """
    allowed = _allowed(parse_device(text), home)
    if most is None or most >= len(allowed):
        return allowed
    others = [device for device in allowed if device is not home]
    kept = [home] if home in allowed else []
    if len(kept) < most:
        # Imported late, so that SHOW MODELS need not load NumPy.
        from gpugnok.engine.memory.capacity import device_room

        kept += sorted(others, key=device_room, reverse=True)[: most - len(kept)]
    return [device for device in allowed if device in kept]


def _allowed(request: DeviceRequest, home: "Device | None") -> list["Device"]:
    if request.kind == "cpu":
        return []
    from gpugnok.kernels.emulator import device as emulator
    from gpugnok.kernels.runtime.discovery import find_gpus

    if request.kind == "emulated":
        return list(emulator.devices(request.numbers[0] if request.numbers else 1))
    if request.kind == "auto" and isinstance(home, emulator.EmulatedDevice):
        return [home]

    gpus = find_gpus()
    if request.kind == "auto" and not gpus.usable:
        if gpus.present:
            warn(f"a GPU is present, but the CPU is used: {gpus.obstacle}", FallbackWarning)
        return []
    if not gpus.usable:
        raise DeviceError(f"no GPU is usable: {gpus.obstacle}. `gpugnok doctor` tells more")
    for number in request.numbers:
        if number not in gpus.usable:
            usable = ", ".join(device.name for device in gpus.usable.values())
            raise DeviceError(f"cuda:{number} is absent or unusable; the usable GPUs are {usable}")
    if request.numbers:
        return [gpus.usable[number] for number in request.numbers]
    # With every card retired, the first use fails, and so the fallback is reported.
    cards = list(gpus.usable.values())
    return [card for card in cards if card.failure is None] or cards
