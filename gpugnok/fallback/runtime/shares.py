"""Cutting a range of work into pieces for threads, for CPU kernels that take all rows at once."""

from collections.abc import Callable, Iterator

from gpugnok.config import current_config
from gpugnok.fallback.runtime.pool import share_out

# A piece is worth a thread's waking from about this many nanoseconds of work.
_LEAST_NANOSECONDS = 150_000
_PIECES_A_THREAD = 2


def cut(count: int, nanoseconds: float) -> list[int]:
    """The ends of even pieces of `count` things that take about this long in all."""
    threads = current_config().thread_count
    wanted = int(nanoseconds // _LEAST_NANOSECONDS) if threads > 1 else 1
    pieces = max(min(wanted, _PIECES_A_THREAD * threads, count), 1)
    return [count * piece // pieces for piece in range(pieces + 1)]


def each(ends: list[int], work: Callable[[int, int, int], None]) -> None:
    """Call `work` with each piece's number, start and stop."""

    def take(pieces: Iterator[int]) -> None:
        for piece in pieces:
            work(piece, ends[piece], ends[piece + 1])

    if len(ends) == 2:
        work(0, *ends)
    else:
        share_out(range(len(ends) - 1), take, current_config().thread_count)
