"""Sharing the host's NumPy work among threads. NumPy sorts and copies without the GIL."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from gpugnok.config import current_config
from gpugnok.fallback.runtime.pool import share_out

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_on_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    found: dict[int, Result] = {}

    def take(numbers: Iterator[int]) -> None:
        for number in numbers:
            found[number] = function(items[number])

    share_out(range(len(items)), take, current_config().thread_count)
    return [found[number] for number in range(len(items))]
