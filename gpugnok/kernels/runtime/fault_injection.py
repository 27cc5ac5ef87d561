"""Faults on demand, for `gpugnok.testing.inject_fault`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gpugnok.errors import DeviceFault, FaultKind
from gpugnok.forks import freed_at_fork
from gpugnok.kernels.runtime.device import Device


@dataclass(eq=False)
class _InjectedFault:
    kind: FaultKind
    launches_left: int
    lost: Device | None = None


_injected: list[_InjectedFault] = []
_lock = freed_at_fork(threading.Lock())


@contextmanager
def inject(kind: FaultKind, after: int) -> Iterator[None]:
    entry = _InjectedFault(kind, after)
    with _lock:
        _injected.append(entry)
    try:
        yield
    finally:
        with _lock:
            _injected.remove(entry)
        if entry.lost is not None:
            entry.lost.failure = None


def before_launch(device: Device, kernel_name: str) -> None:
    """Count a launch, and fail it if its turn has come.

    As on a card, lack of memory is known at once, and a loss only at the next wait.
    """
    if not _injected:
        return
    with _lock:
        for entry in _injected:
            entry.launches_left -= 1
        due = [entry for entry in _injected if entry.launches_left == -1]
    for entry in due:
        fault = (entry.kind, device.name, f"injected at a launch of {kernel_name}")
        if entry.kind == "oom":
            raise DeviceFault(*fault)
        if device.failure is None:
            device.failure, entry.lost = DeviceFault(*fault), device
