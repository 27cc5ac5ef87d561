"""Where a run takes place, and how large its shapes are."""

import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Self

from threadpoolctl import threadpool_limits

import gpugnok as gg
from bench import memory
from gpugnok.arrays import Array
from gpugnok.config import current_config
from gpugnok.engine.devices import choose_devices, parse_device
from gpugnok.kernels.runtime.device import Device
from gpugnok.kernels.runtime.discovery import find_gpus

_QUICK_DIVISOR = 20
# More than two blocks of rows, so that two devices both get some, and no multiple of a tile.
_EMULATED_ROWS, _EMULATED_ITERATIONS = 2_501, 3
# A device holds the shared array, a Dataset and one fit's upload, and the peers' workspace.
_DEVICE_COPIES, _HOST_COPIES = 4, 2


class NotRun(Exception):
    """A contender cannot run here. The message says why."""


def require(module: str) -> Any:
    """Import a peer. One that is installed but broken raises, and so is shown as failed."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise NotRun(f"{error.name} is not installed") from None


@dataclass(frozen=True)
class Setting:
    quick: bool
    threads: int
    devices: tuple[Device, ...]
    #: Why there are no devices.
    obstacle: str | None = None
    #: Whether to leave out the peers on the host, and the cases with nothing on a device.
    devices_only: bool = False
    #: Whether to run only the headline cases, and in them only resident fits and their floors.
    headline: bool = False
    #: Whether to run only the cases on real tables, and to spend less time on their peers.
    real: bool = False
    #: If there are any, only the cases that match one of these shell patterns run.
    patterns: tuple[str, ...] = ()
    #: Rows that later cases may use again, by their shape and how they were drawn.
    drawn: dict[Hashable, Array] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def choose(cls, device: str, quick: bool) -> Self:
        """The targets are for one card, so several are used only where they are listed."""
        request, threads = parse_device(device), current_config().thread_count
        if request.kind == "cpu":
            return cls(quick, threads, (), "--device cpu was given")
        if request.kind == "auto" and not find_gpus().usable:
            return cls(quick, threads, (), "no GPU is usable; `gpugnok doctor` says why")
        devices = choose_devices(device, None if request.numbers else 1, None)
        return cls(quick, threads, tuple(devices))

    @property
    def emulated(self) -> bool:
        return any(device.name.startswith("emulated") for device in self.devices)

    @property
    def selective(self) -> bool:
        """Whether some of a workload's cases may be left out."""
        return self.headline or self.real or bool(self.patterns)

    @property
    def placement(self) -> dict[str, Any]:
        """The arguments that put an estimator or a `Dataset` on this run's devices."""
        numbers = ",".join(device.name.partition(":")[2] for device in self.devices)
        device = f"emulated:{len(self.devices)}" if self.emulated else f"cuda:{numbers}"
        return {"device": device, "partitions": len(self.devices)}

    @property
    def repeats(self) -> int:
        return 1 if self.emulated else 3 if self.quick else 5

    def iterations(self, full: int) -> int:
        return min(full, _EMULATED_ITERATIONS) if self.emulated else full

    def rows(self, full: int) -> int:
        return _EMULATED_ROWS if self.emulated else full // _QUICK_DIVISOR if self.quick else full

    def rows_that_fit(self, row_bytes: int) -> int | None:
        """The most rows that a case on the devices has room for; None without a device."""
        if not self.devices:
            return None
        room = self.devices[0].free_bytes() // _DEVICE_COPIES
        if (host := memory.available_bytes()) is not None:
            room = min(room, host // _HOST_COPIES)
        return room // row_bytes

    def rows_for_devices(self, case: str, full: int, row_bytes: int) -> tuple[int, str | None]:
        """`rows`, or fewer and a note where the devices have no room for them."""
        count, room = self.rows(full), self.rows_that_fit(row_bytes)
        if room is None or room >= count:
            return count, None
        return room, f"{case} has {room:,} rows, not {count:,}, as memory is short"

    def cupy(self) -> Any:
        """CuPy, turned to the first card."""
        if self.emulated:
            raise NotRun("it needs a real GPU")
        cupy = require("cupy")
        cupy.cuda.Device(int(self.devices[0].name.partition(":")[2])).use()
        return cupy

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Equal threads in every library loaded so far, and no falling back to the CPU."""
        before = os.environ.get("OMP_NUM_THREADS")
        # Without this variable scikit-learn keeps to the physical cores, whatever OpenMP allows.
        os.environ["OMP_NUM_THREADS"] = str(self.threads)
        try:
            with (
                threadpool_limits(self.threads),
                gg.config_context(on_fault="raise", threads=self.threads),
            ):
                yield
        finally:
            del os.environ["OMP_NUM_THREADS"]
            if before is not None:
                os.environ["OMP_NUM_THREADS"] = before
