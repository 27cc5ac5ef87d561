"""Rows that stay on their devices from one fit to the next."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing

from gpugnok.engine.memory.transfers import upload_rows, upload_sparse
from gpugnok.engine.shards import Shard
from gpugnok.engine.source import RowSource
from gpugnok.kernels.runtime.launching import Stored
from gpugnok.kernels.runtime.stream import Stream

_Key = tuple[str, int, int]


def _key(run: Shard) -> _Key:
    """The key omits the run's end, which moves back to a whole block when rows are appended."""
    return run.device, run.start, run.version


class DeviceCopies:
    """One table's buffers, by run. Hold `lock` from asking what is missing until it has arrived."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        #: What workers call the table.
        self.name = os.urandom(16).hex()
        self._kept: dict[_Key, Stored] = {}
        #: The kept buffers, and those that were evicted while a fit still uses them.
        self._alive: weakref.WeakValueDictionary[_Key, Stored] = weakref.WeakValueDictionary()

    def missing(self, runs: Sequence[Shard]) -> list[Shard]:
        return [run for run in runs if _key(run) not in self._alive]

    def buffers(
        self, runs: Sequence[Shard], bring: Callable[[Sequence[Shard]], Sequence[Stored]]
    ) -> list[Stored]:
        """Each run's buffer, which may be longer than the run. `bring` makes the missing ones."""
        found = {_key(run): self._alive.get(_key(run)) for run in runs}
        missing = [run for run in runs if found[_key(run)] is None]
        if missing:
            found.update(zip(map(_key, missing), bring(missing), strict=True))
        kept = {key: buffer for key, buffer in found.items() if buffer is not None}
        self._kept.update(kept)
        self._alive.update(kept)
        return list(kept.values())

    def discard(self, start: int, stop: int) -> None:
        """Forget the runs that begin among these rows."""
        for key in [key for key in self._alive if start <= key[1] < stop]:
            self._kept.pop(key, None)
            self._alive.pop(key, None)

    def evict(self) -> None:
        with self.lock:
            self._kept.clear()


def distribute(
    source: RowSource, streams: Mapping[str, Stream], runs: Sequence[Shard]
) -> list[Stored]:
    """Each run's rows on its device, once they have arrived. Those there already stay in place."""
    own, home, width = [streams[run.device] for run in runs], source.home, source.width
    pairs, traffic = list(zip(own, runs, strict=True)), own[0].traffic
    if (sparse := source.sparse) is not None:
        copies: list[Stored] = [upload_sparse(sparse[r.start : r.stop], s) for s, r in pairs]
        for stream in dict.fromkeys(own):
            stream.wait()
        return copies
    # An emulated device and a real one can reach each other only through the host.
    if home is None or type(home) is not type(own[0].device):
        buffers = [stream.device.allocate(run.rows * width, source.dtype) for stream, run in pairs]
        upload_rows(source.on_host(traffic), width, own, runs, buffers)
    else:
        with closing(Stream(home, traffic)) as packer:
            whole = source.at_home(packer)
            packer.wait()
        buffers = [whole.part(run.start * width, run.stop * width) for run in runs]
        for at, stream in enumerate(own):
            if stream.device is not home:
                part = buffers[at]
                buffers[at] = stream.device.allocate(part.size, whole.dtype)
                stream.copy(buffers[at], part)
    for stream in dict.fromkeys(own):
        stream.wait()  # other fits will read these rows on streams of their own
    return [*buffers]
