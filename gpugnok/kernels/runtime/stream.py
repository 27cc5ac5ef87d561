"""One fit's stream of work on one device: checked, counted, and the same on any runtime."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from gpugnok.arrays import Array, DType, ceil_div, power_of_two, round_up
from gpugnok.errors import DeviceFault
from gpugnok.kernels.runtime import fault_injection
from gpugnok.kernels.runtime.arguments import Argument, signature
from gpugnok.kernels.runtime.device import ALIGNMENT, Buffer, Device, Event, Launch, Matrices, Queue
from gpugnok.kernels.runtime.kernel import Kernel
from gpugnok.kernels.runtime.recording import Recording
from gpugnok.kernels.runtime.workspace import Workspace

__all__ = ["Argument", "Stream", "Traffic"]

#: How long to let a stream drain after a fault before giving up on it, in seconds.
_CLOSING_DEADLINE = 10.0

# The sizes of the pinned buffers for parameters and accumulators. Larger arrays are sent alone.
_LEAST_PINNED_BYTES, _MOST_PINNED_BYTES = 2 << 10, 4 << 20
_BYTE = np.dtype(np.uint8)
#: A loop may start a pass while it still holds the last one's result, so two take turns.
_RECORDINGS_A_KEY = 2

#: Closed streams whose work outlasted that deadline. It may still write to their memory, so they
#: keep that until a later `close` finds them finished.
_unfinished: list["Stream"] = []


@dataclass
class Traffic:
    """What a run cost, summed over its devices. A pass counts once however many share it."""

    passes: int = 0
    launches: int = 0
    syncs: int = 0
    bytes_to_device: int = 0
    bytes_from_device: int = 0
    allreduce_bytes: int = 0


class Stream:
    def __init__(self, device: Device, traffic: Traffic, batched: bool = False) -> None:
        """A `batched` stream gathers what it is sent, and uploads it all before the next work."""
        device.check()
        self.device = device
        self.traffic = traffic
        self._queue = device.queue()
        self._workspace = Workspace(device)
        self._closed = False
        # Freed memory is reused at once, so whatever queued work touches is held until a wait.
        self._in_use: dict[int, object] = {}
        #: The same for the work before each mark that has not been reached.
        self._marked: list[tuple[Event, dict[int, object]]] = []
        self._staging: list[tuple[Array, Event]] = []
        self._resident: dict[Kernel, int] = {}

        self._batched = batched and device.pooled
        #: Sent arrays lie at the same offsets in the pinned outbox and in the device's batch. Only
        #: a wait lets the outbox be written from its start again.
        self._outbox: Array | None = None
        self._batch: Buffer | None = None
        self._batch_bytes = _LEAST_PINNED_BYTES
        self._uploaded = self._filled = 0
        #: Pinned memory for downloads, and its start in the shape of the last.
        self._inbox_memory: Array | None = None
        self._inbox: Array | None = None
        #: The recording that is being made. Any work but `launch` and `zeros` abandons it.
        self._recording: Recording | None = None

    @property
    def queue(self) -> Queue:
        """For work that is queued directly. All that has been sent comes before it."""
        self._recording = None
        self._flush()
        return self._queue

    def timestamp(self) -> Event:
        """An event for timing alone: arrays that have been sent may arrive after it."""
        return self._queue.record()

    def scratch(self, size: int, dtype: DType | type) -> Buffer:
        """A buffer with undefined content. Once it is dropped and its work has been waited for,
        it serves the next request of its size, so a running loop allocates nothing."""
        return self._workspace.take(size, dtype)

    def zeros(self, size: int, dtype: DType | type) -> Buffer:
        return self.zero(self._workspace.take(size, dtype))

    def zero(self, buffer: Buffer) -> Buffer:
        self._in_use[id(buffer.owner)] = buffer.owner
        self._queue.zero(buffer)
        if self._recording is not None:
            self._recording.work.append(buffer)
        return buffer

    def send(self, host: Array) -> Buffer:
        """A new buffer with a copy of an array."""
        nbytes, self._recording = host.nbytes, None
        self.traffic.bytes_to_device += nbytes
        if not self._batched or not 0 < nbytes <= _MOST_PINNED_BYTES:
            return self._send_alone(host)
        start = self._filled + -self._filled % ALIGNMENT
        batch, outbox = self._batch, self._outbox
        if batch is None or outbox is None or start + nbytes > self._batch_bytes:
            (batch, outbox), start = self._begin_batch(start + nbytes), 0
        self._filled = start + nbytes
        outbox.data[start : self._filled] = host.tobytes()
        return Buffer(self.device, batch.address + start, host.size, host.dtype, batch.owner)

    def _send_alone(self, host: Array) -> Buffer:
        """CUDA may read pageable memory after the call returns, so the caller's array is either
        copied or waited for."""
        allocate = self.scratch if self._batched else self.device.allocate
        buffer = self.hold(allocate(host.size, host.dtype))
        large = host.nbytes > _MOST_PINNED_BYTES
        source = np.ascontiguousarray(host) if large else host.copy()
        self._in_use[id(source)] = source
        self._queue.upload(buffer, source)
        if large:
            self._queue.finish(None)
            self.traffic.syncs += 1
        return buffer

    def _begin_batch(self, needed: int) -> tuple[Buffer, Array]:
        """Start a batch large enough for all that was sent since the last wait, so that the next
        iteration needs only one."""
        if self._batch is not None:
            self._leave_batch()
        if needed > self._batch_bytes:
            self._batch_bytes, self._outbox = min(power_of_two(needed), _MOST_PINNED_BYTES), None
        if self._outbox is None:
            self._outbox = self.device.pinned(self._batch_bytes)
        self._batch = self._workspace.take(self._batch_bytes // 8, np.uint64)
        return self._batch, self._outbox

    def _leave_batch(self) -> None:
        """Leave the batch without a wait. Its outbox may still be read, so it is not reused."""
        self._flush()
        self._batch = self._outbox = None
        self._uploaded = self._filled = 0

    def _flush(self) -> None:
        start, stop, batch, outbox = self._uploaded, self._filled, self._batch, self._outbox
        if start < stop:
            assert batch is not None
            assert outbox is not None
            self._in_use[id(batch.owner)], self._in_use[id(outbox)] = batch.owner, outbox
            target = Buffer(self.device, batch.address + start, stop - start, _BYTE, batch.owner)
            self._queue.upload(target, outbox[start:] if start else outbox)
            self._uploaded = stop

    def send_staged(self, target: Buffer, fill: Callable[[Array], None]) -> None:
        """Upload what `fill` writes. Two pinned buffers take turns, so that the host fills one
        while the other is on its way."""
        staged, queue = None, self.queue
        if len(self._staging) == 2:
            queue.reach(self._staging[0][1])
            staged, _ = self._staging.pop(0)
            self.traffic.syncs += 1
        if staged is None or staged.nbytes < target.nbytes:
            staged = self.device.pinned(target.nbytes)
        view = staged[: target.nbytes].view(target.dtype)
        fill(view)
        queue.upload(self.hold(target), view)
        self._staging.append((staged, queue.record()))
        self.traffic.bytes_to_device += target.nbytes

    def copy(self, target: Buffer, source: Buffer) -> None:
        if (target.size, target.dtype) != (source.size, source.dtype):
            raise ValueError(f"cannot copy {source} into {target}")
        self.queue.copy(self.hold(target), self.hold(source))

    def concatenate(self, parts: Sequence[Buffer]) -> Buffer:
        """A new buffer with these end to end."""
        joined, start = self.scratch(sum(part.size for part in parts), parts[0].dtype), 0
        for part in parts:
            self.copy(joined.part(start, start := start + part.size), part)
        return joined

    def grid(self, kernel: Kernel, work: int, per_block: int = 1, multiple: int = 1) -> int:
        """Thread blocks for a persistent grid: all that run at once, or fewer for little work."""
        resident = self._resident.get(kernel)
        if resident is None:
            resident = self.device.processors * self.device.resident_blocks(kernel)
            self._resident[kernel] = resident
        wanted = ceil_div(work, per_block) or 1
        if multiple > 1:
            resident = max(resident - resident % multiple, multiple)
            wanted = round_up(wanted, multiple)
        return resident if resident < wanted else wanted

    def launch(
        self, kernel: Kernel, blocks: int, *arguments: Argument, indirect: Sequence[Buffer] = ()
    ) -> None:
        """Launch, with each argument checked against the kernel's own declaration.

        `indirect` lists the buffers that the kernel reaches through addresses held in others.
        """
        _check_grid(kernel, blocks)
        touches = [*indirect]
        packed = signature(kernel).pack(arguments, self.device, touches)
        in_use = self._in_use
        for buffer in touches:
            in_use[id(buffer.owner)] = buffer.owner
        if self._admit(kernel.name):
            self._queue.launch(kernel, blocks, packed, touches)
        if self._recording is not None:
            self._recording.work.append(Launch(kernel, blocks, packed, touches))
            self._recording.kernel_names.append(kernel.name)

    def record(
        self,
        key: Hashable,
        parameters: Sequence[Array],
        n_accumulators: int,
        launcher: Callable[[Sequence[Buffer], Buffer], int],
    ) -> tuple[Buffer, int]:
        """Run a pass on its parameters and zeroed accumulators, and keep its launches for `replay`.
        Gives the accumulators, and what the launcher gave."""
        earlier = self._workspace.recordings.get(key, ())
        if not self._batched or earlier is None or len(earlier) == _RECORDINGS_A_KEY:
            accumulators = self.zeros(n_accumulators, np.uint64)
            return accumulators, launcher([self.send(array) for array in parameters], accumulators)
        recording = Recording(self._workspace, parameters, n_accumulators)
        lent = recording.load(parameters)
        assert lent is not None
        self.hold(lent)
        self._queue.upload(recording.batch, recording.outbox)
        self._queue.zero(lent)
        self.traffic.bytes_to_device += recording.nbytes
        self._recording = recording
        try:
            recording.passes = launcher(recording.buffers, recording.accumulators)
        finally:
            complete, self._recording = self._recording is recording, None
        if complete and self.device.failure is None:
            recording.play = self._queue.prepare(recording.batch, recording.outbox, recording.work)
            self._workspace.recordings[key] = *earlier, recording
        else:
            self._workspace.recordings[key] = None
        return lent, recording.passes

    def replay(self, key: Hashable, parameters: Sequence[Array]) -> tuple[Buffer, int] | None:
        """Repeat a recorded pass with other values, if there is one and it is not in use."""
        for recording in self._workspace.recordings.get(key) or ():
            if (accumulators := recording.load(parameters)) is not None:
                break
        else:
            return None
        self._in_use[id(accumulators.owner)] = accumulators.owner
        traffic, device = self.traffic, self.device
        traffic.bytes_to_device += recording.nbytes
        for name in recording.kernel_names:
            traffic.launches += 1
            fault_injection.before_launch(device, name)
        if device.failure is None:
            recording.play()
        return accumulators, recording.passes

    def forget_recordings(self) -> None:
        """Drop the recordings, before a buffer that they may touch is replaced or freed."""
        self._workspace.recordings = {}

    def prepare(
        self,
        kernel: Kernel,
        blocks: int,
        *arguments: Argument,
        indirect: Sequence[Buffer] = (),
        varying: int = 0,
    ) -> Callable[..., None]:
        """A launch that is checked and packed once, and made many times.

        The kernel's first `varying` parameters are numbers, which each call supplies.
        """
        _check_grid(kernel, blocks)
        self._recording = None
        first, touches = signature(kernel, 0, varying), [*indirect]
        if any(parameter.pointer for parameter in first.parameters):
            raise TypeError(f"{kernel.name}: only numbers can vary between launches")
        rest = signature(kernel, varying).pack(arguments, self.device, touches)
        owners = _owners(touches)

        def launch(*numbers: float) -> None:
            packed = first.pack(numbers, self.device, touches) + rest
            self._in_use.update(owners)
            if self._admit(kernel.name):
                self._queue.launch(kernel, blocks, packed, touches)

        return launch

    def multiply(self, out: Matrices, left: Matrices, right: Matrices, batch: int) -> None:
        """out = left × right for each of a batch, through BLAS. It counts as a launch."""
        self.prepare_product(out, left, right, batch)()

    def prepare_product(
        self, out: Matrices, left: Matrices, right: Matrices, batch: int = 1
    ) -> Callable[[], None]:
        (rows, inner), (right_inner, columns) = left.used_shape, right.used_shape
        if inner != right_inner or out.shape != (rows, columns) or out.transposed:
            raise ValueError(f"cannot multiply {left} by {right} into {out}")
        for part in (out, left, right):
            (lines, length), buffer = part.shape, part.buffer
            end = (batch - 1) * part.stride + (lines - 1) * part.pitch + length
            fits = end <= buffer.size and length <= part.pitch
            if not fits or (buffer.dtype, buffer.device) != (out.buffer.dtype, self.device):
                raise ValueError(f"{part} does not fit its buffer or the product")
        self._recording = None
        owners = _owners([out.buffer, left.buffer, right.buffer])

        def multiply() -> None:
            self._in_use.update(owners)
            if self._admit("a matrix product"):
                self._queue.multiply(out, left, right, batch)

        return multiply

    def _admit(self, name: str) -> bool:
        self.traffic.launches += 1
        fault_injection.before_launch(self.device, name)
        self._flush()
        return self.device.failure is None

    def mark(self) -> Event:
        """A point in the work, for `reach`."""
        if self._batch is not None:
            self._leave_batch()
        event = self._queue.record()
        self._marked.append((event, self._in_use))
        self._in_use = {}
        return event

    def reach(self, mark: Event) -> None:
        """Wait for the work before a mark, and let go of its memory. Later work keeps running."""
        marks = [event is mark for event, _ in self._marked]
        if any(marks):  # or a wait has passed it already
            self._queue.reach(mark)
            del self._marked[: marks.index(True) + 1]
            self.traffic.syncs += 1
        self.device.check()

    def wait(self, deadline: float | None = None) -> None:
        self.queue.finish(deadline)
        self._after_wait()

    def fetch(
        self, source: Buffer, into: Array | None = None, deadline: float | None = None
    ) -> Array:
        """Wait for all work, and bring a buffer to the host."""
        nbytes = source.size * source.dtype.itemsize
        if into is not None and (into.nbytes != nbytes or not into.flags.c_contiguous):
            raise ValueError(f"{source} does not fit its place on the host")
        if self.device.failure is not None:
            self.device.check()
        self._recording = None
        if self._uploaded < self._filled:
            self._flush()
        if deadline is not None:
            self._queue.finish(deadline)
        if into is None and self._batched and nbytes <= _MOST_PINNED_BYTES:
            inbox = self._inbox
            if inbox is None or inbox.nbytes != nbytes or inbox.dtype is not source.dtype:
                inbox = self._inbox = self._make_inbox(source)
            self._queue.download(inbox, source)
            host = inbox.copy()
        else:
            host = np.empty(source.size, source.dtype) if into is None else into
            self._queue.download(host, source)
        self.traffic.bytes_from_device += nbytes
        self._after_wait()
        return host

    def _make_inbox(self, source: Buffer) -> Array:
        if self._inbox_memory is None or len(self._inbox_memory) < source.nbytes:
            nbytes = max(power_of_two(source.nbytes), _LEAST_PINNED_BYTES)
            self._inbox_memory = self.device.pinned(nbytes)
        return np.ndarray(source.size, source.dtype, self._inbox_memory)

    def close(self) -> None:
        """Let unfinished work end, so that its memory can be freed. Never raises a fault."""
        if self._closed:
            return
        self._closed = True
        for _ in range(len(_unfinished)):
            with suppress(IndexError):  # another thread took it
                _unfinished.pop(0)._release(0.0)
        self._release(_CLOSING_DEADLINE)

    def _release(self, deadline: float) -> None:
        try:
            if self._in_use or self._marked:
                self._queue.finish(deadline)
            self._queue.close()
        except DeviceFault as fault:
            if fault.kind == "lost" and self.device.failure is None:  # it is only late
                _unfinished.append(self)
                return
        self._let_go()
        self._outbox = self._inbox = self._inbox_memory = None
        self._workspace.close()

    def _after_wait(self) -> None:
        self.traffic.syncs += 1
        self._let_go()
        if self.device.failure is not None:
            self.device.check()

    def _let_go(self) -> None:
        self._in_use.clear()
        if self._marked or self._staging:
            self._marked, self._staging = [], []
        self._batch = None
        self._uploaded = self._filled = 0

    def hold(self, buffer: Buffer) -> Buffer:
        """Keep a buffer's memory from reuse until the next wait."""
        self._in_use[id(buffer.owner)] = buffer.owner
        return buffer


def _owners(buffers: Sequence[Buffer]) -> dict[int, object]:
    """By identity, so that a stream holds each once however many launches touch it."""
    return {id(buffer.owner): buffer.owner for buffer in buffers}


def _check_grid(kernel: Kernel, blocks: int) -> None:
    if not 0 < blocks < 2**31:
        raise ValueError(f"{kernel.name}: a grid cannot have {blocks} blocks")
