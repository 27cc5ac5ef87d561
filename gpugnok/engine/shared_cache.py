"""What several fits on the same rows work out once, and then share."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from gpugnok.arrays import Array

Value = TypeVar("Value")


class SharedCache:
    """Only a search has one, so a lone fit never leaves anything behind. Any thread may use it."""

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
