"""NCCL between GPU workers, with one rank for each. They agree on it through Dask's connections.

Communicators that are used side by side can deadlock one another. So a process serves one fit at a
time through NCCL, and a fit that finds any of its workers taken uses Dask's connections instead.

CuPy's communicators are blocking. Joining one waits for every rank, and so does the first
all-reduce by each of NCCL's algorithms, which makes its connections. Neither has a deadline, and
NCCL forbids an abort during another call. So a group's calls take turns on a thread of their own,
which is left behind if one of them never returns.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from gpugnok.engine.cluster.peers import PeerLost, Peers, is_done
from gpugnok.errors import DeviceFault
from gpugnok.kernels.runtime import nccl
from gpugnok.kernels.runtime.device import Buffer, Device
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.base import Merge

_LEAVING_SECONDS = 2.0

_in_use = threading.Lock()


class NcclGroup:
    def __init__(self, peers: Peers) -> None:
        self._peers, self._left = peers, False
        self._member: nccl.Member | None = None
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[None]] | None] = SimpleQueue()
        #: What an all-reduce that has not ended may still write.
        self._unfinished: Buffer | None = None
        self._thread = threading.Thread(target=self._serve, name="gpugnok-nccl", daemon=True)
        self._thread.start()

    @classmethod
    def form(cls, peers: Peers, device: Device) -> "NcclGroup | None":
        """All workers call this together, and either all get a group or none does."""
        if nccl.library() is None or not _in_use.acquire(blocking=False):
            _agree(peers, None)
            return None
        group = cls(peers)
        try:
            if name := _agree(peers, bytes(nccl.ID_BYTES) if peers.rank else nccl.unique_id()):
                group._collective(partial(group._join, device, name))
                return group
        except BaseException:
            group.close()
            raise
        group.close()
        return None

    def all_reduce(self, stream: Stream, accumulators: Buffer, merge: Merge) -> None:
        """It returns once the result is there. The stream's earlier work must have ended."""
        member = self._member
        assert member is not None

        def has_ended(seconds: float) -> bool:
            try:
                stream.wait(seconds)
            except DeviceFault as fault:
                if fault.kind != "lost" or stream.device.failure is not None:
                    raise
                member.check()
                return False
            return True

        self._unfinished = accumulators
        self._collective(partial(member.all_reduce, stream.queue, accumulators, merge), has_ended)
        self._unfinished = None

    def close(self) -> None:
        self._leave()
        _in_use.release()

    def _join(self, device: Device, name: bytes) -> None:
        self._member = nccl.Member(device, name, self._peers.rank, self._peers.size)

    def _collective(
        self, call: Callable[[], None], has_ended: Callable[[float], bool] | None = None
    ) -> None:
        returned: Future[None] = Future()
        try:
            self._peers.enter()
            self._calls.put((call, returned))
            self._peers.wait(partial(is_done, returned), None)
            returned.result()
            if has_ended is not None:
                self._peers.wait(has_ended, None)
        except BaseException as error:
            self._leave()  # or its kernel would wait on the device for ever
            if isinstance(error, nccl.library().NcclError):
                raise PeerLost(None, str(error)) from None
            raise

    def _leave(self) -> None:
        if not self._left:
            self._left = True
            self._calls.put(None)
            self._thread.join(_LEAVING_SECONDS)

    def _serve(self) -> None:
        while job := self._calls.get():
            call, returned = job
            try:
                returned.set_result(call())
            except Exception as error:
                returned.set_exception(error)
            del job, call, returned
        if self._member is not None:
            self._member.abort()
        self._unfinished = None


def _agree(peers: Peers, offer: bytes | None) -> bytes | None:
    """The name that rank 0 offers, where the others offer zeros; or None if any rank does."""
    ballot = np.array([offer is None, *(offer or bytes(nccl.ID_BYTES))], np.uint8)
    peers.all_reduce(ballot, "max")
    return None if ballot[0] else ballot[1:].tobytes()
