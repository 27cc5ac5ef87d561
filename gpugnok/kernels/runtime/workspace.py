"""A stream's buffers, which serve one iteration after another."""

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from gpugnok.arrays import DType
from gpugnok.kernels.runtime.device import Buffer, Device

# Where sizes keep changing, idle buffers are freed once they pass either of these.
_MOST_IDLE_BUFFERS, _MOST_IDLE_BYTES = 64, 64 << 20


class Loan:
    """The owner of a lent buffer. While anything refers to it, the memory is not lent again."""

    __slots__ = ("__weakref__", "memory")
    memory: object


class _Slot:
    __slots__ = ("loan", "memory")
    loan: "weakref.ref[Loan]"
    memory: Buffer


class Workspace:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._slots: dict[tuple[int, DType | type], list[_Slot]] = {}
        #: Recorded passes, by their keys. They hold buffers, and so go when those must.
        #: None stands for a pass that cannot be recorded.
        self.recordings: dict[Hashable, Any] = {}
        device.attach(self)

    def take(self, size: int, dtype: DType | type) -> Buffer:
        """A buffer with undefined content: an idle one of this size and type, or else a new one."""
        for slot in self._slots.get((size, dtype), ()):
            if slot.loan() is None:
                return self._lend(slot)
        self._prune()
        slot = _Slot()
        slot.memory = self._device.allocate(size, np.dtype(dtype))
        buffer = self._lend(slot)
        self._slots.setdefault((size, dtype), []).append(slot)
        return buffer

    def clear(self) -> None:
        """Free the idle buffers now, and the others when they fall idle. Any thread may call it."""
        self._slots, self.recordings = {}, {}

    def close(self) -> None:
        self.clear()
        self._device.detach(self)

    def _lend(self, slot: _Slot) -> Buffer:
        loan = Loan()
        memory = loan.memory = slot.memory
        slot.loan = weakref.ref(loan)
        return Buffer(memory.device, memory.address, memory.size, memory.dtype, loan)

    def _prune(self) -> None:
        slots = [slot for same in self._slots.values() for slot in same]
        idle_bytes = sum(slot.memory.nbytes for slot in slots if slot.loan() is None)
        if len(slots) > _MOST_IDLE_BUFFERS or idle_bytes > _MOST_IDLE_BYTES:
            self.clear()
