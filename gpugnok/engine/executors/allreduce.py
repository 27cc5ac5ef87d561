"""Merging the devices' accumulators, so that each holds the whole."""

from collections.abc import Sequence

from gpugnok.errors import DeviceFault
from gpugnok.kernels.common.merging import merge_accumulators
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.base import Merge

#: Seconds that an all-reduce may take before its devices count as lost.
DEADLINE = 60.0
_CLOSING_DEADLINE = 1.0

# Behind a rank that failed, the others' work piles up, and a launch into a full queue would block
# with no deadline. This many rounds stay well inside CUDA's queue of about a thousand entries.
_ROUNDS_A_WAIT = 16


class AllReduce:
    """One rank a device: through NCCL where it loads, else around our own ring."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self._streams = streams
        devices = [stream.device for stream in streams]
        self._library = devices[0].collective(devices)
        self._in_flight = False
        self._inboxes: Sequence[Buffer] = ()

    def start(self, accumulators: Sequence[Buffer], merge: Merge) -> None:
        # A rank that failed would leave the others waiting, so all confirm their partials first.
        self._confirm()
        self._queue(accumulators, merge)

    def start_round(self, sums: Sequence[Buffer], number: int) -> None:
        """Sum one of a chain of rounds. They are too short for the host to confirm each."""
        if number % _ROUNDS_A_WAIT == 0:
            self._confirm()
        self._queue(sums, "sum")

    def _confirm(self) -> None:
        for stream in self._streams:
            stream.wait(DEADLINE if self._in_flight else None)

    def _queue(self, accumulators: Sequence[Buffer], merge: Merge) -> None:
        self._in_flight = True
        if self._library is None:
            self._inboxes = ring(self._streams, accumulators, merge, self._inboxes)
        else:
            for stream, buffer in zip(self._streams, accumulators, strict=True):
                stream.hold(buffer)
            queues = [stream.queue for stream in self._streams]
            self._library.all_reduce(queues, accumulators, merge)
        self._streams[0].traffic.allreduce_bytes += sum(buffer.nbytes for buffer in accumulators)

    def finished(self) -> None:
        """Note that every rank has been waited for."""
        self._in_flight = False
        self._inboxes = ()

    def close(self) -> None:
        """Other fits share the library's communicator, so abort it only if a rank is stuck."""
        self._inboxes = ()
        if self._in_flight and self._library is not None:
            try:
                for stream in self._streams:
                    stream.wait(_CLOSING_DEADLINE)
            except DeviceFault:
                self._library.abort()


def ring(
    streams: Sequence[Stream],
    accumulators: Sequence[Buffer],
    merge: Merge,
    inboxes: Sequence[Buffer] = (),
) -> Sequence[Buffer]:
    """Pass every partial once around the ring; then each rank merges them in one launch.

    Accumulators are small, so steps and launches cost more than bytes. This takes half the steps of
    a reduce-scatter and all-gather, and one launch instead of one a step. It returns the ranks'
    inboxes, which the next call may reuse at once.
    """
    ranks, length = len(streams), accumulators[0].size
    size = (ranks - 1) * length
    if not inboxes or inboxes[0].size != size:
        inboxes = [stream.scratch(size, accumulators[0].dtype) for stream in streams]
    outgoing = list(accumulators)
    ready = [stream.queue.record() for stream in streams]
    for step in range(ranks - 1):
        arrived = [inbox.part(step * length, (step + 1) * length) for inbox in inboxes]
        for rank, stream in enumerate(streams):
            stream.queue.after(ready[rank - 1])
            stream.copy(arrived[rank], outgoing[rank - 1])
        outgoing, ready = arrived, [stream.queue.record() for stream in streams]
    for rank, stream in enumerate(streams):
        stream.queue.after(ready[(rank + 1) % ranks])  # the next rank has read what this overwrites
        merge_accumulators(stream, inboxes[rank], accumulators[rank], merge)
    return inboxes
