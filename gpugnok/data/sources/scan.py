"""What every kind of source supplies: some columns of some rows, in order, a piece at a time."""

import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import partial
from itertools import islice

import pyarrow as pa

from gpugnok.config import current_config
from gpugnok.data.sources.listing import File, Format
from gpugnok.engine.progress import stop_if_cancelled

#: Batches of any sizes. Closing one frees its threads, files and connection.
Pieces = Generator[pa.RecordBatch, None, None]
#: A first row's number, and how to read the rows from there to the next such.
Run = tuple[int, Callable[[], Pieces]]

_MOST_PIECE_BYTES = 16 << 20
_LEAST_PIECE_BYTES = 1 << 20
_MOST_READERS = 16
_TEXT_BYTES = 32
_INTERRUPT_EVERY_SECONDS = 0.05


class Scan(ABC):
    """Every call gives the same rows in the same order. Columns go by their positions."""

    #: Where the rows are those of files, which another process can read too.
    files: Sequence[File] | None = None
    format: Format | None = None

    @property
    @abstractmethod
    def schema(self) -> pa.Schema: ...

    @abstractmethod
    def pieces(self, columns: Sequence[int], start: int, stop: int | None) -> Pieces: ...

    @property
    def count(self) -> int:
        return sum(map(len, self.pieces([0], 0, None)))

    def runs(self, columns: Sequence[int], start: int, stop: int | None) -> list[Run] | None:
        """Parts that threads can read apart, if their places are known without reading them."""
        return None


def reader_count() -> int:
    return min(current_config().thread_count, _MOST_READERS)


def row_bytes(fields: Iterable[pa.Field]) -> int:
    """A guess, where a type has no fixed width."""

    def size(kind: pa.DataType) -> int:
        try:
            return max(kind.bit_width // 8, 1)
        except ValueError:
            return _TEXT_BYTES

    return max(sum(size(field.type) for field in fields), 1)


def piece_rows(row_bytes: int) -> int:
    """So many that the pieces which are read ahead fill about a quarter of `memory_limit`."""
    limit = current_config().memory_limit
    size = _MOST_PIECE_BYTES if limit is None else limit // (4 * reader_count())
    return max(min(max(size, _LEAST_PIECE_BYTES), _MOST_PIECE_BYTES) // row_bytes, 1)


def between(pieces: Iterable[pa.RecordBatch], start: int, stop: int | None) -> Pieces:
    """The rows from `start` up to `stop`. No piece is drawn after the last that is needed."""
    first = 0
    for piece in pieces if stop is None or stop > start else ():
        stop_if_cancelled()
        top, bottom = max(start - first, 0), len(piece) if stop is None else stop - first
        if len(wanted := piece[top:bottom]):
            yield wanted
        first += len(piece)
        if stop is not None and first >= stop:
            return


def rebatched(pieces: Iterable[pa.RecordBatch], sizes: Iterator[int]) -> Pieces:
    """Batches of these sizes, but for the last. Only those that span pieces are copied."""
    held: list[pa.RecordBatch] = []
    lacking = 0
    for piece in pieces:
        while len(piece):
            lacking = lacking or next(sizes)
            held.append(piece[:lacking])
            piece, lacking = piece[lacking:], lacking - len(held[-1])
            if not lacking:
                yield _joined(held)
                held = []
    if held:
        yield _joined(held)


def _joined(parts: list[pa.RecordBatch]) -> pa.RecordBatch:
    return parts[0] if len(parts) == 1 else pa.concat_batches(parts)


def prefetched(
    parts: Iterable[Pieces], threads: int, interrupt: Callable[[], None] = lambda: None
) -> Pieces:
    """The parts' pieces in order, with `threads` parts each read one piece ahead.

    A thread never waits for the consumer, so none is left blocked when the consumer goes away.
    `interrupt` hurries along a read that is no longer wanted.
    """
    waiting = iter(parts)
    window: deque[tuple[Pieces, Future[pa.RecordBatch | None]]] = deque()
    process, readers = os.getpid(), set()
    pool = ThreadPoolExecutor(threads, "gpugnok-read", lambda: readers.add(threading.get_ident()))

    def advanced(part: Pieces) -> tuple[Pieces, Future[pa.RecordBatch | None]]:
        return part, pool.submit(copy_context().run, partial(next, part, None))

    def abandon(part: Pieces, coming: Future[pa.RecordBatch | None]) -> None:
        while not coming.cancel() and not coming.done():
            interrupt()
            wait([coming], _INTERRUPT_EVERY_SECONDS)
        part.close()

    # No future outlives the window here: its error has this frame, and so would form a cycle.
    try:
        window.extend(map(advanced, islice(waiting, threads)))
        while window:
            if (piece := window[0][1].result()) is None:
                window.popleft()
                window.extend(map(advanced, islice(waiting, 1)))
            else:
                window[0] = advanced(window[0][0])
                yield piece
    finally:
        # The collector may close this in a reader or in a forked child, where no wait would end.
        may_wait = os.getpid() == process and threading.get_ident() not in readers
        while window and may_wait:
            abandon(*window.popleft())
        pool.shutdown(wait=False)
