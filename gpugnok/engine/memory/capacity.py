"""How much room a device or the host has, and host arrays that move to a file when it has none."""

import math
import mmap
import os
import re
import threading
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.config import current_config
from gpugnok.engine.memory.temporary import SpoolFile
from gpugnok.errors import DeviceFault
from gpugnok.forks import freed_at_fork
from gpugnok.kernels.runtime.device import Device

# Asking the system how much is free takes longer than a small pass.
_SMALL_BYTES = 16 << 20
# The rest of what the system calls available is left to the passes, and to other programs.
_HOST_SHARE = 0.75
# For both versions of Linux's control groups: the limit, and where to find what cannot be evicted.
_CONTAINERS = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    (
        "/sys/fs/cgroup/memory/memory.limit_in_bytes",
        "/sys/fs/cgroup/memory/memory.stat",
        "total_rss",
    ),
)

# Reentrant, as garbage collection may free an array inside it.
_accounting = freed_at_fork(threading.RLock())
_held_bytes = 0
_host_limit: int | None = None


def device_room(device: Device) -> int:
    """The bytes that gpugnok may still allocate on a device; none if it has failed."""
    try:
        device.check()
        free, limit = device.free_bytes(), current_config().memory_limit
    except DeviceFault:
        return 0
    return max(free if limit is None else min(free, limit - device.held_bytes), 0)


def host_room(share: float = _HOST_SHARE) -> int:
    """The bytes that gpugnok may still hold in the host's memory."""
    return int(min(_allowance(), share * _available_bytes()))


def system_room() -> int:
    """The bytes that the host can give to what cannot be streamed, whatever `memory_limit` is."""
    return _available_bytes()


def has_room(nbytes: int) -> bool:
    return nbytes <= (_allowance() if nbytes < _SMALL_BYTES else host_room())


def limit_host(nbytes: int | None) -> None:
    """Cap the host memory of a process that is killed past a size, as a Dask worker is."""
    global _host_limit
    _host_limit = nbytes


def _allowance() -> float:
    limits = [limit for limit in (current_config().memory_limit, _host_limit) if limit]
    return max(min(limits, default=math.inf) - _held_bytes, 0)


def _available_bytes() -> int:
    """What the system can give without swapping, within a container's limit."""
    try:
        free = 1024 * _read_number("/proc/meminfo", "MemAvailable:")
    except (OSError, ValueError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for limit, statistics, used in _CONTAINERS:
        with suppress(OSError, ValueError):
            free = min(free, _read_number(limit, "") - _read_number(statistics, used))
    return max(free, 0)


def _read_number(path: str, label: str) -> int:
    found = re.search(rf"^{label} *(\d+)", Path(path).read_text(), re.MULTILINE)
    if found is None:
        raise ValueError(f"{path} has no {label}")
    return int(found[1])


def _record(nbytes: int) -> None:
    global _held_bytes
    with _accounting:
        _held_bytes += nbytes


class HostArray:
    """An array with undefined content: in memory if there is room, else mapped from a file.

    The file never has a name, so it goes with the last view of `values`, however the process ends.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DType) -> None:
        nbytes = math.prod(shape) * dtype.itemsize
        with _accounting:
            fits = has_room(nbytes)
            if fits:
                _record(nbytes)
                weakref.finalize(self, _record, -nbytes)
        self._mapping = None if fits else SpoolFile().mapped(nbytes)
        self.values: Array = np.ndarray(shape, dtype, self._mapping)

    @property
    def spilled(self) -> bool:
        return self._mapping is not None

    def page_out(self, start: int, stop: int) -> None:
        """Drop these rows' pages from memory. The file keeps them until they are next used."""
        if self._mapping is not None and start < stop:
            pitch = self.values.strides[0]
            first = start * pitch - start * pitch % mmap.PAGESIZE
            self._mapping.madvise(mmap.MADV_DONTNEED, first, stop * pitch - first)
