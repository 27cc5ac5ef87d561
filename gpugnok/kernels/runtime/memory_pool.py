"""Freed device memory that is kept for the next allocation of its size."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from gpugnok.arrays import power_of_two, round_up

#: Sizes are rounded up by at most an eighth, and to multiples of these at least and at most.
_FINEST_STEP, _COARSEST_STEP = 512, 2 << 20


class Block:
    """Memory in use. It returns to its pool when the last reference to it goes."""

    def __init__(self, address: int) -> None:
        self.address = address


class MemoryPool:
    """Never splits a block, so a small allocation cannot keep a large freed one from the driver.

    Any thread and any stream may take a freed block at once: `Stream` holds what queued work uses.
    """

    def __init__(self, malloc: Callable[[int], Any], limit: Callable[[], float]) -> None:
        """`malloc` gives an object with a `ptr`, whose end frees the memory. `limit` gives the
        bytes that may be kept at the moment."""
        self._malloc, self._limit = malloc, limit
        self._free: dict[int, list[Any]] = {}
        self.free_bytes = 0
        self._lock = threading.RLock()  # a collection may free a block while it is held

    def allocate(self, nbytes: int) -> Block:
        step = min(max(power_of_two(nbytes) // 16, _FINEST_STEP), _COARSEST_STEP)
        size, memory = round_up(nbytes, step), None
        with self._lock:
            if same := self._free.get(size):
                memory = same.pop()
                self.free_bytes -= size
        if memory is None:
            memory = self._malloc(size)
        block = Block(memory.ptr)
        weakref.finalize(block, self._take_back, memory, size).atexit = False
        return block

    def release(self) -> None:
        """Give every free block back to the driver."""
        with self._lock:
            dropped, self._free, self.free_bytes = self._free, {}, 0
        dropped.clear()  # outside the lock, as freeing waits for the device

    def _take_back(self, memory: object, size: int) -> None:
        limit = self._limit()
        if size > limit:
            return
        if self.free_bytes + size > limit:
            self.release()
        with self._lock:
            self._free.setdefault(size, []).append(memory)
            self.free_bytes += size
