"""Running ops on devices: launch on all, and wait only when a result is wanted."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.engine.executors import allreduce
from gpugnok.engine.executors.base import MINIMAL, RESIDENT, OutOfMemory, run_alone
from gpugnok.engine.executors.contexts import DeviceContext, ResidentContext
from gpugnok.engine.executors.device_programs import ProgramRunner
from gpugnok.engine.executors.streaming import StreamedContext
from gpugnok.engine.memory.capacity import device_room
from gpugnok.engine.memory.host_rows import HostRows
from gpugnok.engine.placement import Placement
from gpugnok.engine.report import RunCounters
from gpugnok.engine.shards import LOCAL
from gpugnok.errors import DeviceFault
from gpugnok.kernels.common.merging import merge_accumulators
from gpugnok.kernels.common.sparse import launch_sparse
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.launching import (
    DevicePass,
    DeviceRows,
    Launcher,
    Parameters,
    launch_rounds,
    launcher,
    parameters,
    upcoming,
)
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.base import (
    Accumulating,
    Derivation,
    Merge,
    Op,
    Reduction,
    Rounds,
    RowBuffer,
    import_backend,
)
from gpugnok.ops.common.programs import Program

# Streaming cannot help a device whose rows and row buffers take less than this share of its room.
_WORTH_STREAMING = 1 / 8
_NO_SUMS = np.empty(0, np.uint64)

#: Each device's copy of an op's accumulators.
Copies = list[Buffer]


@dataclass(frozen=True, eq=False)
class _Plan:
    """What holds for all ops of a type."""

    launch: Launcher
    parameters: Callable[[Op, DeviceRows], Parameters]
    has_accumulators: bool
    merges: bool
    derives: bool
    has_rounds: bool


class DeviceExecutor:
    def __init__(
        self,
        placement: Placement,
        counters: RunCounters,
        memory_mode: int = RESIDENT,
        first_rank: int = 0,
    ) -> None:
        self._placement, self._counters = placement, counters
        self._memory_mode, self._first_rank = memory_mode, first_rank
        self._streams: list[Stream] = []
        self._all_reduce: allreduce.AllReduce | None = None
        self._contexts: list[DeviceContext] = []
        self._row_buffers: set[RowBuffer] = set()
        self._plans: dict[type[Op], _Plan] = {}
        self._deselect: Callable[[], None] | None = None
        #: The context, if one has the whole table in one piece. There is no other to compare it
        #: with, so it is timed by the host's clock, from the first launch after a wait.
        self._single: ResidentContext | None = None
        self._shares: list[float] = []
        self._programs: ProgramRunner | None = None
        self._busy_since: float | None = None
        #: Merges the first device's buffer with other processes', without the host, and waits.
        self.between_processes: Callable[[Stream, Buffer, Merge], None] | None = None
        try:
            self._open()
        except BaseException as error:
            self.close()
            self._raise_if_streaming_helps(error)
            raise

    def _open(self) -> None:
        placement, traffic = self._placement, self._counters.traffic
        self._deselect = placement.devices[0].select()
        self._streams += [Stream(device, traffic, batched=True) for device in placement.devices]
        if self._memory_mode == RESIDENT:
            resident = placement.make_resident(self._streams)
            contexts = [ResidentContext(stream, placement, resident) for stream in self._streams]
            self._contexts += contexts
            alone = len(placement.runs) == 1 and placement.shard_map[0].worker == LOCAL
            if alone and placement.source.sparse is None:
                (self._single,) = contexts
                self._shares = [shard.rows / contexts[0].count for shard in placement.shard_map]
            return
        placement.evict()
        hosts = {name: table.on_host(traffic) for name, table in placement.tables.items()}
        minimal = self._memory_mode == MINIMAL
        self._contexts += [
            StreamedContext(stream, placement, hosts, minimal) for stream in self._streams
        ]
        self._counters.streamed = [True] * len(placement.shard_map)

    def _raise_if_streaming_helps(self, error: BaseException) -> None:
        last_mode = self._memory_mode == MINIMAL
        if last_mode or not isinstance(error, DeviceFault) or error.kind != "oom":
            return
        placement, dtype = self._placement, self._placement.source.dtype
        extra = sum(math.prod(b.shape) * b.dtype_beside(dtype).itemsize for b in self._row_buffers)
        rows = sum(run.rows for run in placement.runs if run.device == error.device)
        rooms = [device_room(d) for d in placement.devices if d.name == error.device]
        if rooms and rows * (placement.row_bytes + extra) >= _WORTH_STREAMING * rooms[0]:
            raise OutOfMemory(error.device, error.detail, self._memory_mode + 1) from None

    def run(self, op: Op, given: Sequence[Copies]) -> Copies:
        plan = self._plans.get(type(op)) or self._plan(op)
        if plan.has_rounds:
            return run_alone(self.rounds(op, given, shared=False))  # type: ignore[arg-type]
        try:
            if self._single is not None:
                return self._run_whole(op, plan, given, self._single)
            self._row_buffers.update(op.writes)
            accumulators = self._zeros(op)
            launches = [
                self._launches(op, at, accumulators, given) for at in range(len(self._contexts))
            ]
            # Devices take turns, piece by piece, so that all are busy while rows stream.
            turns = zip_longest(*launches, fillvalue=0)
            self._counters.traffic.passes += max(map(max, turns), default=0)
            if plan.merges and len(self._contexts) > 1:
                self._reducer().start(accumulators, op.merge)  # type: ignore[attr-defined]
        except DeviceFault as fault:
            self._raise_if_streaming_helps(fault)
            raise
        return accumulators

    def expect(self, op: Op) -> None:
        if type(op) not in self._plans:
            self._plan(op)

    def _plan(self, op: Op) -> _Plan:
        """The first op of a type also starts the builds of the kernels that will follow it."""
        kinds = (isinstance(op, kind) for kind in (Accumulating, Reduction, Derivation, Rounds))
        plan = self._plans[type(op)] = _Plan(launcher(op), parameters.dispatch(type(op)), *kinds)
        dense = self._placement.source.sparse is None  # dense kernels are built for their width
        if dense and (kernels := upcoming.dispatch(type(op))) is not upcoming.dispatch(Op):
            context = self._contexts[0]
            context.stream.device.build_ahead(kernels(op, context.outline()))
        return plan

    def _run_whole(
        self, op: Any, plan: _Plan, given: Sequence[Copies], context: ResidentContext
    ) -> Copies:
        if self._busy_since is None:
            self._busy_since = time.perf_counter()
        key, arrays = plan.parameters(op, context.whole)
        key = None if key is None or given else (plan, key)
        if key is not None and (replayed := context.stream.replay(key, arrays)) is not None:
            self._counters.traffic.passes += replayed[1]
            return [replayed[0]]
        self._row_buffers.update(op.writes)
        if key is None:
            stream, own = context.stream, [copies[0] for copies in given]
            zeros = stream.zeros(op.n_accumulators, np.uint64) if plan.has_accumulators else None
            sent = [stream.send(array) for array in arrays]
            self._counters.traffic.passes += self._launch_whole(op, context, own, sent, zeros)
            return [] if zeros is None else [zeros]
        launch = partial(self._launch_whole, op, context, ())
        accumulators, passes = context.stream.record(key, arrays, op.n_accumulators, launch)
        self._counters.traffic.passes += passes
        return [accumulators]

    def _launch_whole(
        self,
        op: Op,
        context: ResidentContext,
        given: Sequence[Buffer],
        sent: Sequence[Buffer],
        accumulators: Buffer | None,
    ) -> int:
        context.make_row_buffers(op)
        rows, buffers, rank = context.whole, context.row_buffers, self._first_rank
        on = DevicePass(context.stream, rows, buffers, accumulators, given, rank, parameters=sent)
        return self._plans[type(op)].launch(op, on)

    def _zeros(self, op: Op) -> Copies:
        if not isinstance(op, Accumulating):
            return []
        return [stream.zeros(op.n_accumulators, np.uint64) for stream in self._streams]

    def _launches(
        self, op: Op, at: int, accumulators: Copies, given: Sequence[Copies]
    ) -> Iterator[int]:
        context, plan = self._contexts[at], self._plans[type(op)]
        device_pass = partial(
            DevicePass,
            context.stream,
            accumulators=accumulators[at] if accumulators else None,
            given=[copies[at] for copies in given],
            rank=self._first_rank + at,
        )
        if plan.derives:
            began = context.stream.timestamp()
            yield plan.launch(op, device_pass(context.rows(0, 0, {}), {}))
            context.spans.append((began, context.stream.timestamp()))
            return
        for rows, row_buffers in context.readable_pieces(op):
            if rows.sparse is not None and op.scans_rows:
                yield launch_sparse(op, device_pass(rows, row_buffers))
                continue
            sent = [context.stream.send(array) for array in plan.parameters(op, rows)[1]]
            yield plan.launch(op, device_pass(rows, row_buffers, parameters=sent))

    def rounds(
        self, op: Rounds[Any], given: Sequence[Copies], shared: bool
    ) -> Generator[Array, None, Copies]:
        if isinstance(op, Program):
            return (yield from self._program(op, shared))
        try:
            timed = self._contexts if self._single is None else []
            starts = [context.stream.timestamp() for context in timed]
            self._busy_since = self._busy_since or time.perf_counter()
            accumulators = self._zeros(op)
            chains = [
                self._chain(op, at, accumulators[at], given) for at in range(len(self._contexts))
            ]
            for number, sums in enumerate(zip(*chains, strict=True)):
                if len(sums) > 1:
                    self._reducer().start_round(sums, number)
                yield from self._share(sums, shared)
        except DeviceFault as fault:
            self._raise_if_streaming_helps(fault)
            raise
        for context, began in zip(timed, starts, strict=True):
            context.spans.append((began, context.stream.timestamp()))
        self._counters.traffic.passes += 1
        return accumulators

    def _share(self, sums: Sequence[Buffer], shared: bool) -> Iterator[Array]:
        """Pause after a round. The caller adds other processes' sums to those that are `shared`."""
        if shared and self.between_processes is None:
            yield (merged := self._fetch(sums))
            for stream, own in zip(self._streams, sums, strict=True):
                stream.copy(own, stream.send(merged))
            return
        if shared:
            self.merge_between_processes(sums, "sum")
        yield _NO_SUMS

    def merge_between_processes(self, copies: Sequence[Buffer], merge: Merge) -> None:
        """Merge buffers in place that this process's devices have already merged."""
        assert self.between_processes is not None
        if not copies[0].size:
            return
        for stream in self._streams:
            stream.wait(None if self._all_reduce is None else allreduce.DEADLINE)
        self.between_processes(self._streams[0], copies[0], merge)
        for stream, own in zip(self._streams[1:], copies[1:], strict=True):
            stream.copy(own, copies[0])
        for stream in self._streams[1:]:
            stream.wait()  # before the first device writes its buffer again

    def _program(self, op: Program[Any], shared: bool) -> Generator[Array, None, Copies]:
        def merge(sums: Sequence[Buffer]) -> Iterator[Array]:
            if len(sums) > 1:
                self._reducer().start(sums, "sum")
            return self._share(sums, shared)

        if self._programs is None:
            self._programs = ProgramRunner(self._contexts, self._single, self._first_rank)
        self._busy_since = self._busy_since or time.perf_counter()
        try:
            result = yield from self._programs.run(op, shared, merge, self._fetch)
        except DeviceFault as fault:
            self._raise_if_streaming_helps(fault)
            raise
        self._counters.traffic.passes += op.n_runs
        return [result]

    def _chain(
        self, op: Rounds[Any], at: int, accumulators: Buffer, given: Sequence[Copies]
    ) -> Iterator[Buffer]:
        """One device's rounds. Each of its runs has a chain of its own, and all end alike."""
        context, own, chains = self._contexts[at], [copies[at] for copies in given], []
        stream, rank = context.stream, self._first_rank + at
        import_backend(type(op), "gpugnok.kernels", launch_rounds.registry)
        for rows, page in context.paged():
            on = DevicePass(stream, rows, {}, accumulators, own, rank, page)
            chains.append(launch_rounds(op, on))
            if len(chains) < len(context.runs):  # only the first chain's accumulators are used
                accumulators = stream.zeros(op.n_accumulators, np.uint64)
        for sums, *others in zip(*chains, strict=True):
            for other in others:
                merge_accumulators(stream, other, sums, "sum")
            yield sums
            for other in others:
                stream.copy(other, sums)

    def _reducer(self) -> allreduce.AllReduce:
        self._all_reduce = self._all_reduce or allreduce.AllReduce(self._streams)
        return self._all_reduce

    def fetch_accumulators(self, started: Copies) -> Array:
        single = self._single
        accumulators = self._fetch(started) if single is None else single.stream.fetch(started[0])
        self._record_time()
        return accumulators

    def fetch_all(self, started: Sequence[Copies]) -> list[Array]:
        parts = [copies[0] for copies in started]
        try:
            joined = self.fetch_accumulators([self._streams[0].concatenate(parts)])
        except DeviceFault as fault:
            self._raise_if_streaming_helps(fault)
            raise
        ends = accumulate(part.size for part in parts)
        return [joined[end - part.size : end] for part, end in zip(parts, ends, strict=True)]

    def _fetch(self, copies: Sequence[Buffer]) -> Array:
        deadline = None if self._all_reduce is None else allreduce.DEADLINE
        for stream in self._streams[1:]:
            stream.wait(deadline)
        accumulators = self._streams[0].fetch(copies[0], deadline=deadline)
        if self._all_reduce is not None:
            self._all_reduce.finished()
        return accumulators

    def fetch_row_buffer(self, row_buffer: RowBuffer) -> HostRows:
        dtype = row_buffer.dtype_beside(self._placement.source.dtype)
        values = HostRows(row_buffer.shape, dtype, self._placement.spans)
        for context in self._contexts:
            context.fetch_row_buffer(row_buffer, values)
        self._record_time()
        return values

    def export_row_buffer(self, row_buffer: RowBuffer) -> Any:
        """A row buffer as a device array, if one device has all of it; else None."""
        context = self._contexts[0]
        if len(self._contexts) > 1 or not isinstance(context, ResidentContext):
            return None
        context.stream.wait()
        self._record_time()
        shape = context.count, *row_buffer.shape
        return context.stream.device.export(context.row_buffers[row_buffer], shape)

    def lend(self, row_buffer: RowBuffer) -> list[Buffer] | None:
        contexts = [context for context in self._contexts if isinstance(context, ResidentContext)]
        return [context.row_buffers[row_buffer] for context in contexts] or None

    def borrow(self, row_buffer: RowBuffer, lent: Any) -> bool:
        contexts = [context for context in self._contexts if isinstance(context, ResidentContext)]
        if not contexts or not isinstance(lent, list):
            return False
        for context, buffer in zip(contexts, lent, strict=True):
            context.forget(row_buffer)
            context.row_buffers[row_buffer] = buffer
        return True

    def forget(self, row_buffer: RowBuffer) -> None:
        self._row_buffers.discard(row_buffer)
        for context in self._contexts:
            context.forget(row_buffer)

    def close(self) -> None:
        if self._all_reduce is not None:
            self._all_reduce.close()
        for context in self._contexts:
            context.close()
        self._contexts.clear()
        self._single = self._programs = None
        for stream in self._streams:
            stream.close()
        if self._deselect is not None:
            self._deselect()
            self._deselect = None

    def _record_time(self) -> None:
        """A device's partitions share each launch, so they share its time, by their rows."""
        if self._single is None:
            busy = {c.stream.device.name: c.busy_seconds() / c.count for c in self._contexts}
            for partition, shard in enumerate(self._placement.shard_map):
                self._counters.seconds[partition] += shard.rows * busy.get(shard.device, 0.0)
        elif self._busy_since is not None:
            seconds, self._busy_since = time.perf_counter() - self._busy_since, None
            for partition, share in enumerate(self._shares):
                self._counters.seconds[partition] += seconds * share
