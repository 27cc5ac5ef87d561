"""One fit's line of work on one device: checked, counted, and the same on any runtime."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpugnok.arrays import Array, DType, ceil_div, round_up
from gpugnok.errors import DeviceFault
from gpugnok.kernels import drills
from gpugnok.kernels.kernel import Kernel, Parameter
from gpugnok.kernels.runtime import Buffer, Device, Event, Matrices

#: How long to let a stream drain after a fault before giving up on it, in seconds.
_CLOSING_DEADLINE = 10.0

Argument = Buffer | int | float | None


@dataclass
class Traffic:
    """What a run cost, summed over its devices. A pass counts once however many share it."""

    passes: int = 0
    launches: int = 0
    syncs: int = 0
    bytes_to_device: int = 0
    bytes_from_device: int = 0
    allreduce_bytes: int = 0


def _owners(buffers: Sequence[Buffer]) -> dict[int, object]:
    """By identity, so that a stream holds each once however many launches touch it."""
    return {id(buffer.owner): buffer.owner for buffer in buffers}


class Stream:
    def __init__(self, device: Device, traffic: Traffic) -> None:
        device.check()
        self.device = device
        self.traffic = traffic
        self.queue = device.queue()
        # Freed memory is reused at once, so whatever queued work touches is held until a wait.
        self._in_use: dict[int, object] = {}
        #: The same for the work before each mark that has not been reached.
        self._marked: list[tuple[Event, dict[int, object]]] = []
        self._staging: list[tuple[Array, Event]] = []

    def zeros(self, size: int, dtype: DType | type) -> Buffer:
        buffer = self._hold(self.device.allocate(size, dtype))
        self.queue.zero(buffer)
        return buffer

    def send(self, host: Array) -> Buffer:
        """A new buffer with a copy of a small array."""
        buffer = self._hold(self.device.allocate(host.size, host.dtype))
        self.queue.upload(buffer, np.ascontiguousarray(host))
        self.traffic.bytes_to_device += buffer.nbytes
        return buffer

    def send_staged(self, target: Buffer, fill: Callable[[Array], None]) -> None:
        """Upload what `fill` writes. Two pinned buffers take turns, so that the host fills one
        while the other is on its way."""
        staged = None
        if len(self._staging) == 2:
            staged, sent = self._staging.pop(0)
            self.queue.reach(sent)
            self.traffic.syncs += 1
        if staged is None or staged.nbytes < target.nbytes:
            staged = self.device.pinned(target.nbytes)
        view = staged[: target.nbytes].view(target.dtype)
        fill(view)
        self.queue.upload(self._hold(target), view)
        self._staging.append((staged, self.queue.record()))
        self.traffic.bytes_to_device += target.nbytes

    def copy(self, target: Buffer, source: Buffer) -> None:
        if (target.size, target.dtype) != (source.size, source.dtype):
            raise ValueError(f"cannot copy {source} into {target}")
        self.queue.copy(self._hold(target), self._hold(source))

    def grid(self, kernel: Kernel, work: int, per_block: int = 1, multiple: int = 1) -> int:
        """Thread blocks for a persistent grid: all that run at once, or fewer for little work."""
        resident = self.device.processors * self.device.resident_blocks(kernel)
        resident = max(resident - resident % multiple, multiple)
        return min(resident, round_up(max(ceil_div(work, per_block), 1), multiple))

    def launch(
        self, kernel: Kernel, blocks: int, *arguments: Argument, indirect: Sequence[Buffer] = ()
    ) -> None:
        """Launch, with each argument checked against the kernel's own declaration.

        CuPy passes whatever it is given, a Python int as 64 bits and a float as a double.
        `indirect` lists the buffers that the kernel reaches through addresses held in others.
        """
        self.prepare(kernel, blocks, *arguments, indirect=indirect)()

    def prepare(
        self,
        kernel: Kernel,
        blocks: int,
        *arguments: Argument,
        indirect: Sequence[Buffer] = (),
        varying: int = 0,
    ) -> Callable[..., None]:
        """A launch that is checked once and made many times.

        The kernel's first `varying` parameters are numbers, which each call supplies.
        """
        name, own, parameters = (
            kernel.name,
            kernel.parameters[:varying],
            kernel.parameters[varying:],
        )
        if len(arguments) != len(parameters) or any(parameter.pointer for parameter in own):
            raise TypeError(f"{name} takes {len(parameters)} arguments: {len(arguments)}")
        if not 0 < blocks < 2**31:
            raise ValueError(f"{kernel.name}: a grid cannot have {blocks} blocks")
        values = [self._bind(kernel, *pair) for pair in zip(parameters, arguments, strict=True)]
        touches = [*(value for value in arguments if isinstance(value, Buffer)), *indirect]
        owners = _owners(touches)

        def launch(*numbers: float) -> None:
            first = [self._bind(kernel, *pair) for pair in zip(own, numbers, strict=True)]
            if self._admit(name, owners):
                self.queue.launch(kernel, blocks, first + values, touches)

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
        owners = _owners([out.buffer, left.buffer, right.buffer])

        def multiply() -> None:
            if self._admit("a matrix product", owners):
                self.queue.multiply(out, left, right, batch)

        return multiply

    def _admit(self, name: str, owners: dict[int, object]) -> bool:
        self.traffic.launches += 1
        drills.before_launch(self.device, name)
        self._in_use.update(owners)
        return self.device.failure is None

    def mark(self) -> Event:
        """A point in the work, for `reach`."""
        event = self.queue.record()
        self._marked.append((event, self._in_use))
        self._in_use = {}
        return event

    def reach(self, mark: Event) -> None:
        """Wait for the work before a mark, and let go of its memory. Later work keeps running."""
        marks = [event is mark for event, _ in self._marked]
        if any(marks):  # or a wait has passed it already
            self.queue.reach(mark)
            del self._marked[: marks.index(True) + 1]
            self.traffic.syncs += 1
        self.device.check()

    def wait(self, deadline: float | None = None) -> None:
        self.queue.finish(deadline)
        self._settle()

    def fetch(
        self, source: Buffer, into: Array | None = None, deadline: float | None = None
    ) -> Array:
        """Wait for all work, and bring a buffer to the host."""
        host = np.empty(source.size, source.dtype) if into is None else into
        if host.nbytes != source.nbytes or not host.flags.c_contiguous:
            raise ValueError(f"{source} does not fit its place on the host")
        self.device.check()
        if deadline is not None:
            self.queue.finish(deadline)
        self.queue.download(host, source)
        self.traffic.bytes_from_device += source.nbytes
        self._settle()
        return host

    def close(self) -> None:
        """Let unfinished work end, so that its memory can be freed. Never raises a fault."""
        if self._in_use or self._marked:
            with suppress(DeviceFault):
                self.queue.finish(_CLOSING_DEADLINE)
        self._marked.clear()
        self._in_use.clear()
        self._staging.clear()

    def _settle(self) -> None:
        self.traffic.syncs += 1
        self._marked.clear()
        self._in_use.clear()
        self._staging.clear()
        self.device.check()

    def _hold(self, buffer: Buffer) -> Buffer:
        self._in_use[id(buffer.owner)] = buffer.owner
        return buffer

    def _bind(self, kernel: Kernel, parameter: Parameter, value: Argument) -> Any:
        if parameter.pointer:
            if value is None:
                return np.uint64(0)
            if isinstance(value, Buffer) and value.dtype == parameter.dtype:
                if value.device is not self.device:
                    raise ValueError(f"{kernel.name}: {parameter.name} is on {value.device.name}")
                return np.uint64(value.address)
        elif isinstance(value, float) and parameter.dtype.kind == "f":
            return parameter.dtype.type(value)
        elif isinstance(value, int | np.integer) and parameter.dtype.kind in "iu":
            return parameter.dtype.type(operator.index(value))  # raises where it does not fit
        expected = f"a buffer of {parameter.dtype}" if parameter.pointer else parameter.dtype
        raise TypeError(f"{kernel.name}: {parameter.name} must be {expected}, not {value!r}")
