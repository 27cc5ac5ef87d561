"""Values that several fits on the same rows compute once and share."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from gpugnok.arrays import Array

Value = TypeVar("Value")


class SharedCache:
    """Only a search has one, so a single fit leaves nothing behind. Any thread may use it."""

    def __init__(self, weights: Array | None = None) -> None:
        #: The rows' own weights, before any fold's mask.
        self.weights = weights
        self._values: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """The first caller makes the value while the others wait. If it fails, the next tries."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._values:
                self._values[key] = make()
            return self._values[key]
