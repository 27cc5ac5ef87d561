"""Rows that can be read only once, such as a query's. They are kept as they go by."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from itertools import count

import pyarrow as pa

from gpugnok.data.sources.scan import Pieces, Scan, between
from gpugnok.data.sources.spool import Spool
from gpugnok.engine.progress import stop_if_cancelled
from gpugnok.errors import InputError


class _Stream:
    """One run. It goes no further than its quickest reader has asked."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces, self._lock, self.failed = pieces, threading.Lock(), False
        self.spool = Spool(next(pieces).schema)

    def has(self, at: int) -> bool:
        """Whether there is a batch of this number."""
        with self._lock:
            if self.failed:
                raise InputError("the query failed or was interrupted, in another reader")
            try:
                while at >= len(self.spool):
                    if (piece := next(self._pieces, None)) is None:
                        return False
                    self.spool.append(piece)
            except BaseException:
                self.failed = True
                self._pieces.close()
                raise
        return True

    def drain(self) -> None:
        while self.has(len(self.spool)):
            stop_if_cancelled()


class StreamScan(Scan):
    def __init__(self, start: Callable[[], Pieces], at_once: bool) -> None:
        """`start` gives a batch of no rows first, for the schema. It is called again only after
        a failure. A stream that is read `at_once` holds nothing of its maker's between calls."""
        self._start, self._at_once, self._lock = start, at_once, threading.Lock()
        self._begun: _Stream | None = None

    @property
    def _stream(self) -> _Stream:
        with self._lock:
            if self._begun is None or self._begun.failed:
                self._begun, pieces = None, self._start()
                with closing(pieces) if self._at_once else nullcontext():
                    stream = _Stream(pieces)
                    if self._at_once:
                        stream.drain()
                self._begun = stream
            return self._begun

    @property
    def schema(self) -> pa.Schema:
        return self._stream.spool.schema

    @property
    def count(self) -> int:
        (stream := self._stream).drain()
        return stream.spool.starts[-1]

    def pieces(self, columns: Sequence[int], start: int, stop: int | None) -> Pieces:
        stream = self._stream
        starts = stream.spool.starts
        first = bisect_right(starts, start) - 1

        def kept() -> Pieces:
            for at in count(first):
                if not stream.has(at):
                    return
                yield stream.spool.batch(at, columns)

        skipped = starts[first]
        with closing(kept()) as pieces:
            yield from between(pieces, start - skipped, None if stop is None else stop - skipped)
