"""All-reduce through NCCL: among the GPUs of this process, or among processes."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from gpugnok.errors import DeviceFault
from gpugnok.kernels.runtime.device import Buffer, Device
from gpugnok.ops.base import Merge

#: The length of a communicator's name, NCCL_UNIQUE_ID_BYTES.
ID_BYTES = 128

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


def _queue_all_reduce(rank: Any, queue: Any, sums: Buffer, merge: Merge) -> None:
    nccl, at = library(), sums.address
    how = nccl.NCCL_SUM if merge == "sum" else nccl.NCCL_MAX
    rank.allReduce(at, at, sums.size, nccl.NCCL_UINT64, how, queue.stream.ptr)


class Communicator:
    def __init__(self, indices: tuple[int, ...]) -> None:
        self._indices = indices
        self._ranks = library().NcclCommunicator.initAll(list(indices))

    def all_reduce(
        self, queues: Sequence[Any], accumulators: Sequence[Buffer], merge: Merge
    ) -> None:
        with _lock:
            try:
                with _group():
                    for rank, queue, sums in zip(self._ranks, queues, accumulators, strict=True):
                        _queue_all_reduce(rank, queue, sums, merge)
            except library().NcclError as error:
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


def unique_id() -> bytes | None:
    """A name for a communicator among processes, which holds an address that this one listens on.
    None where NCCL finds no network."""
    try:
        return bytes(library().get_unique_id())
    except library().NcclError:
        return None


class Member:
    """This process's rank in a communicator among processes. Its calls may raise `NcclError`."""

    def __init__(self, device: Device, name: bytes, rank: int, ranks: int) -> None:
        """It blocks until all ranks have come, and leaves `device` as the thread's current one."""
        device.select()
        self._rank = library().NcclCommunicator(ranks, name, rank)

    def all_reduce(self, queue: Any, accumulators: Buffer, merge: Merge) -> None:
        _queue_all_reduce(self._rank, queue, accumulators, merge)

    def check(self) -> None:
        """A broken connection does not end the kernel. It is only reported here."""
        self._rank.check_async_error()

    def abort(self) -> None:
        """Also the way to leave, as destroying a communicator would wait for a stuck kernel."""
        self._rank.abort()
