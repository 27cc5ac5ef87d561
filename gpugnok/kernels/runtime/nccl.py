"""All-reduce through NCCL, with one rank for each GPU of this process."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from gpugnok.errors import DeviceFault
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.ops.base import Merge

# Ranks deadlock unless all see their collectives in one order, so one thread queues at a time.
_lock = threading.Lock()
_communicators: dict[tuple[int, ...], "Communicator | None"] = {}


@cache
def library() -> Any:
    """CuPy's NCCL module, or None where NCCL does not load."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # CuPy warns of a missing NCCL; the ring stands in
            from cupy.cuda import nccl
    except ImportError:
        return None
    return nccl if nccl.available else None


@contextmanager
def _group() -> Iterator[None]:
    """One thread may call on several ranks only inside a group."""
    library().groupStart()
    try:
        yield
    finally:
        library().groupEnd()


class Communicator:
    def __init__(self, indices: tuple[int, ...]) -> None:
        self._indices = indices
        self._ranks = library().NcclCommunicator.initAll(list(indices))

    def all_reduce(
        self, queues: Sequence[Any], accumulators: Sequence[Buffer], merge: Merge
    ) -> None:
        nccl = library()
        how = nccl.NCCL_SUM if merge == "sum" else nccl.NCCL_MAX
        with _lock:
            try:
                with _group():
                    for rank, queue, sums in zip(self._ranks, queues, accumulators, strict=True):
                        at = sums.address
                        rank.allReduce(at, at, sums.size, nccl.NCCL_UINT64, how, queue.stream.ptr)
            except nccl.NcclError as error:
                raise DeviceFault("lost", accumulators[0].device.name, f"NCCL: {error}") from None

    def abort(self) -> None:
        with _lock:
            if _communicators.get(self._indices) is self:
                del _communicators[self._indices]
            # Aborted one at a time, a rank could wait for ever on the next.
            with suppress(library().NcclError), _group():
                for rank in self._ranks:
                    rank.abort()


def communicator(devices: Sequence[Any]) -> Communicator | None:
    """The shared communicator of these devices; None where NCCL is absent or cannot join them."""
    if library() is None:
        return None
    indices = tuple(device.index for device in devices)
    with _lock:
        if indices not in _communicators:
            try:
                _communicators[indices] = Communicator(indices)
            except library().NcclError:
                _communicators[indices] = None
        return _communicators[indices]
