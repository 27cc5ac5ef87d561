"""Peak memory as the kernel and the driver see it, so that C++ libraries count in full."""

import ctypes
import gc
import re
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from gpugnok.errors import DeviceFault
from gpugnok.kernels.runtime.device import Device

_SAMPLE_SECONDS = 0.0005


def available_bytes() -> int | None:
    return _reading("/proc/meminfo", "MemAvailable")


def peaks(call: Callable[[], object], devices: Sequence[Device]) -> tuple[int | None, int | None]:
    """How far one call raises the process's resident set, and the devices' used memory.

    The first is the kernel's own high-water mark, and None where that cannot be reset. The second
    is sampled, and None without devices.
    """
    _empty_caches(devices)
    free = [sum(device.free_bytes() for device in devices)]
    finished = threading.Event()

    def sample() -> None:
        with suppress(DeviceFault):  # the call meets the same fault, and reports it
            while devices and not finished.wait(_SAMPLE_SECONDS):
                free.append(sum(device.free_bytes() for device in devices))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        before = _reset_high_water()
        kept = call()
        after = _reading("/proc/self/status", "VmHWM")
    finally:
        finished.set()
        sampler.join()
    free.append(sum(device.free_bytes() for device in devices))
    del kept
    host = None if before is None or after is None else max(after - before, 0)
    return host, free[0] - min(free) if devices else None


def _empty_caches(devices: Sequence[Device]) -> None:
    """Memory that an allocator kept from the last call would be reused unseen."""
    gc.collect(1)  # the last call's garbage is young, and a full collection is slow
    pa.default_memory_pool().release_unused()
    with suppress(AttributeError, OSError, TypeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
    if any(device.name.startswith("cuda") for device in devices):
        sys.modules["cupy"].get_default_memory_pool().free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()


def _reset_high_water() -> int | None:
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return _reading("/proc/self/status", "VmRSS")


def _reading(file: str, name: str) -> int | None:
    with suppress(OSError):
        if found := re.search(rf"^{name}:\s+(\d+) kB", Path(file).read_text(), re.MULTILINE):
            return 1024 * int(found[1])
    return None
