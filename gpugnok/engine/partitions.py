"""One fit's view of all its shards. Algorithms are written against this and nothing below it."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Self, TypeVar

import numpy as np

from gpugnok.arrays import Array
from gpugnok.config import current_config
from gpugnok.engine import progress
from gpugnok.engine.cluster.executor import ClusterExecutor
from gpugnok.engine.cluster.placement import ClusterPlacement
from gpugnok.engine.executors.base import RESIDENT, Executor, OutOfMemory
from gpugnok.engine.executors.device import DeviceExecutor
from gpugnok.engine.executors.host import HostExecutor
from gpugnok.engine.lineage import Lineage, StepResult
from gpugnok.engine.placement import Placement
from gpugnok.engine.replica import Stretch
from gpugnok.engine.report import History, Report, Run, RunCounters, fault_entry, new_run_id
from gpugnok.errors import DeviceError, DeviceFault, FallbackWarning, warn
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.base import Derivation, Known, Op, Reduction, Rounds, RowBuffer
from gpugnok.ops.common.sampling import TakeRows

Result = TypeVar("Result")
Other = TypeVar("Other")

# Rows come from a device this many bytes at a time, or this share of a small `memory_limit`.
_TAKEN_BYTES, _TAKEN_SHARE = 2 << 20, 1 / 16


@dataclass(slots=True)
class Pending(Generic[Result]):
    """Accumulators that stay on the devices while this lives. Later ops may be given them."""

    result: StepResult
    decode: Callable[[Array], Result]
    _rows: "Partitions"

    def fetch(self) -> Result:
        return self.decode(self._rows._guard(_fetch_accumulators, self.result))


def _start(on: Executor, op: Op, given: Sequence[StepResult]) -> Any:
    return on.run(op, [result.accumulators for result in given] if given else ())


def _fetch_accumulators(on: Executor, result: StepResult) -> Array:
    return on.fetch_accumulators(result.accumulators)


class Partitions:
    """Runs ops on every shard, merges their results, and survives the loss of its devices.

    When a device runs out of memory, its rows are streamed. After any other fault its partitions
    move to the CPU or to other workers. The row buffers and unfetched results are recomputed, so
    the caller need not notice. Use it in a `with` block, which frees the workspace.
    """

    def __init__(self, placement: Placement, algorithm: str | None = None) -> None:
        """Only a run that names its `algorithm` announces its iterations."""
        self.placement = placement = placement.latest()
        source = placement.source
        self.count, self.width, self.dtype = source.count, source.width, source.dtype
        self.counters = RunCounters.of(len(placement.shard_map))
        self.counters.faults += placement.faults
        self._algorithm = algorithm
        self._run_id = new_run_id()
        self._began = time.perf_counter()
        self._devices = placement.devices
        self._executor: Executor | None = None
        self._memory_mode = RESIDENT
        self._lineage = Lineage()
        self._iteration = 0
        self._fit: Partitions | None = None
        self._workers_agree = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()
        if self._algorithm is not None:
            self.placement.record_speeds(self.counters.seconds)
        if self._fit is None:
            progress.conclude(self.counters)
        del self.placement  # rows that no Dataset shares are freed here, whoever holds this object
        self._trim()

    @property
    def ranks(self) -> int:
        """The number of ranks in the all-reduce. A fault can only lower it."""
        return len(self.placement.shard_map.owners)

    @property
    def replicates(self) -> bool:
        """Whether `replicated` saves calls over a network."""
        return self._workers_agree and isinstance(self.placement, ClusterPlacement)

    @property
    def sparse(self) -> bool:
        """Whether only the rows' non-zeros are kept."""
        return self.placement.source.sparse is not None

    @property
    def row_entries(self) -> float:
        """How many values a row has stored, on average."""
        rows = self.placement.source.sparse
        return self.width if rows is None else rows[0 : self.count].entries / self.count

    @property
    def cuts(self) -> tuple[int, ...]:
        """The first row of each partition that is not empty, and then the number of rows."""
        return (*(shard.start for shard in self.placement.shard_map if shard.rows), self.count)

    def beside(self, placement: Placement) -> "Partitions":
        """A second table, such as validation rows, whose costs count in this fit's report."""
        other = Partitions(placement)
        other.counters.traffic, other.counters.faults = self.counters.traffic, self.counters.faults
        other.counters.network, other._fit = self.counters.network, self
        return other

    def map(self, op: Op, *given: Pending[Any]) -> None:
        """Run an op for the row buffers that it writes."""
        self._run(op, given)

    def reduce(self, op: Reduction[Result], *given: Pending[Any]) -> Pending[Result]:
        """Run an op and merge its accumulators, which stay on the devices until fetched."""
        return Pending(self._run(op, given), op.decode, self)

    def apply(self, op: Derivation[Result], *given: Pending[Any]) -> Pending[Result]:
        """Derive accumulators from earlier ones, on every device alike. It never waits."""
        return Pending(self._run(op, given), op.decode, self)

    def expect(self, example: Callable[[], Op]) -> None:
        """Say that ops of this type and shape will come, so that their kernels compile while
        earlier ones do. The example is made only where that helps, and is never run."""
        if isinstance(self._executor, DeviceExecutor):
            with suppress(DeviceFault):  # the next op meets it too
                self._executor.expect(example())

    @property
    def on_cpu(self) -> bool:
        """Whether this process's CPU runs the ops."""
        return not (self.placement.devices or isinstance(self.placement, ClusterPlacement))

    def fetch_all(self, first: Pending[Result], second: Pending[Other]) -> tuple[Result, Other]:
        """Fetch two results with one wait."""
        found = self._guard(
            lambda on: on.fetch_all([own.result.accumulators for own in (first, second)])
        )
        return first.decode(found[0]), second.decode(found[1])

    def take_columns(self, numbers: Array) -> Array:
        """The rows with these ascending numbers, on the host, with a line for each column."""
        progress.stop_if_cancelled()
        columns: Array | None = self._guard(
            lambda on: on.take_columns(numbers) if isinstance(on, HostExecutor) else None
        )
        if columns is None:
            columns = np.empty((self.width, len(numbers)), self.dtype)
            limit = current_config().memory_limit
            room = min(_TAKEN_BYTES, int(limit * _TAKEN_SHARE)) if limit else _TAKEN_BYTES
            # A row takes a word for each value, for its weight and for its number.
            step = max(room // (8 * (self.width + 2)), 1)
            for top in range(0, len(numbers), step):
                taken = self.reduce(TakeRows(numbers[top : top + step], self.width)).fetch()
                columns[:, top : top + step] = taken.values.T
        return columns

    def once(self, key: Hashable, make: Callable[[], Result]) -> Result:
        """Call `make`, or reuse what another fit of the same search has cached under this key."""
        shared_cache = self.placement.shared_cache
        return make() if shared_cache is None else shared_cache.once(key, make)

    def share(self, key: Hashable, op: Reduction[Result]) -> Result:
        """Run an op for its row buffers and its result, or reuse those that another fit of the same
        search has cached under this key. Nothing may write those row buffers afterwards."""
        self.forget(*op.writes)  # they may be another fit's
        made: list[Result] = []

        def lend(on: Executor, row_buffer: RowBuffer) -> Any:
            return on.lend(row_buffer) if isinstance(on, DeviceExecutor | HostExecutor) else None

        def borrow(on: Executor) -> bool:
            local = isinstance(on, DeviceExecutor | HostExecutor)
            return local and all(on.borrow(own, lent) for own, (_, lent) in cached.items())  # type: ignore[attr-defined]

        def make(row_buffer: RowBuffer) -> tuple[Result, Any]:
            if not made:
                made.append(self.reduce(op).fetch())
            return made[0], self._guard(lend, row_buffer)

        kind = self._guard(type)
        cached = {own: self.once((key, own, kind), partial(make, own)) for own in op.writes}
        if made:
            return made[0]
        if self._guard(borrow):
            self._lineage.add(op, (), None)
            return cached[op.writes[0]][0]
        self.forget(*op.writes)
        return self.reduce(op).fetch()

    def chain(self, op: Rounds[Result], *given: Pending[Any]) -> Pending[Result]:
        """Run an op's rounds, and merge the sums of each. With one device it never waits."""
        return Pending(self._run(op, given), op.decode, self)

    def replicated(
        self, function: Callable[["Partitions"], Result], checksum: Callable[[Result], int]
    ) -> Result:
        """Call a function of these rows, which keeps to what a `Replica` offers.

        On a cluster every worker calls it, so that all its passes take one call from the client.
        Unlike processors may round a logarithm differently. So the `checksum` of its result must
        cover all that it computes in floats; if workers differ in that, the client calls it anew.
        """

        def on_workers(on: Executor) -> Any:
            stretch = Stretch(function, checksum, (self.count, self.width, self.dtype, self.ranks))
            return on.replicate(stretch) if isinstance(on, ClusterExecutor) else None

        progress.stop_if_cancelled()
        if self.replicates and (answers := self._guard(on_workers)):
            if len({answer.checksum for answer in answers}) == 1:
                for op in answers[0].ops:
                    self._lineage.add(op, (), None)
                result: Result = answers[0].result
                return result
            self._workers_agree = False
            self._close()  # the next op replays the lineage, which has none of this
        return function(self)

    def checkpoint(self, pending: Pending[Result]) -> Result:
        """Fetch accumulators, and recover from that copy instead of replaying their lineage."""
        accumulators = self._guard(_fetch_accumulators, pending.result)
        self._lineage.replace_step(pending.result, Known(accumulators))
        return pending.decode(accumulators)

    def fetch(self, row_buffer: RowBuffer) -> Array:
        """Take a row buffer: every row's value, on the host. The workspace no longer has it."""
        values = self._guard(lambda on: on.fetch_row_buffer(row_buffer))
        self.forget(row_buffer)
        return values[0 : self.count]

    def deliver(self, row_buffer: RowBuffer) -> Any:
        """Like `fetch`, but to wherever the rows came from: the host, or their own device."""
        home = self.placement.source.home
        if home is None:
            return self.fetch(row_buffer)

        def export(on: Executor) -> Any:
            if isinstance(on, DeviceExecutor) and list(self.placement.devices) == [home]:
                exported = on.export_row_buffer(row_buffer)
                if exported is not None:
                    return exported
            values = on.fetch_row_buffer(row_buffer)[0 : self.count]
            stream = None
            try:
                stream = Stream(home, self.counters.traffic)
                buffer = stream.send(values)
                stream.wait()
                return home.export(buffer, values.shape)
            except DeviceFault:
                if not self.counters.faults:
                    raise
                return values  # the fallback has been announced, and the device still has no room
            finally:
                if stream is not None:
                    stream.close()

        return self._guard(export)

    def forget(self, *row_buffers: RowBuffer) -> None:
        """Free row buffers that are no longer needed."""
        for forgotten in row_buffers:
            self._lineage.forget(forgotten)
            if self._executor is not None:
                self._executor.forget(forgotten)

    def iterations(self, limit: int, history: History) -> Iterator[History]:
        """A training loop, which ends after `limit` iterations or when `history` converges."""
        for self._iteration in range(limit):
            yield history
            self._iteration += 1
            if self._algorithm is not None and progress.has_callback():
                now = (self._run_id, self._algorithm, self._iteration, limit, history.loss[-1])
                progress.announce(progress.Progress(*now))
            if history.converged:
                return
            progress.stop_if_cancelled()  # an iteration need not run an op

    def report(self, history: History) -> Report:
        placement, seconds = self.placement, time.perf_counter() - self._began
        run = Run(self._algorithm, self.count, history, self._run_id, seconds)
        return Report.of(run, self.counters, placement.shard_map, placement.row_bytes)

    def _run(self, op: Op, given: Sequence[Pending[Any]]) -> StepResult:
        progress.stop_if_cancelled()
        inputs = [pending.result for pending in given] if given else ()
        return self._lineage.add(op, inputs, self._guard(_start, op, inputs))

    def _guard(self, action: Callable[..., Result], *arguments: Any) -> Result:
        unreported: list[tuple[DeviceFault, str]] = []
        while True:
            try:
                return action(self._executor or self._open(unreported), *arguments)
            except DeviceFault as error:
                if self.on_cpu and unreported:
                    raise DeviceError(
                        f"{unreported[0][0]}. The only copy of the rows was on {error.device}, "
                        "so the CPU cannot finish; pass rows from the host to survive such a fault"
                    ) from None
                may_fall_back = not self.on_cpu and current_config().on_fault != "raise"
                if not may_fall_back and not isinstance(error, OutOfMemory):
                    raise
                if error.kind == "oom" and progress.must_give_way():
                    raise
                # Drop the traceback, which holds device memory. With Dask, `copy` would keep it.
                fault = type(error)(*error.args)
            unreported += self._recover(fault)

    def _recover(self, fault: DeviceFault) -> list[tuple[DeviceFault, str]]:
        """Choose where to continue. Streaming is not a fallback, so it is not reported."""
        before, began, unreported = self.placement.shard_map, self._executor is not None, []
        self._close()
        if isinstance(fault, OutOfMemory):
            self._memory_mode = fault.memory_mode
            if began:
                self.counters.retried(before)
        else:
            self.placement, remedy = self.placement.after(fault)
            self._devices = [*self._devices, *self.placement.devices]
            self.counters.moved(before, self.placement.shard_map)
            unreported.append((fault, remedy))
        self._trim()
        return unreported

    def _open(self, unreported: list[tuple[DeviceFault, str]]) -> Executor:
        """Create the executor. After faults, report them and replay the lineage."""
        if isinstance(self.placement, ClusterPlacement):
            self._executor = ClusterExecutor(self.placement, self.counters, self._memory_mode)
        elif self.placement.devices:
            self._executor = DeviceExecutor(self.placement, self.counters, self._memory_mode)
        else:
            self._executor = HostExecutor(self.placement, self.counters)
        while unreported:
            self._report_fault(*unreported.pop(0))
        self._lineage.replay(self._executor.run)
        return self._executor

    def _report_fault(self, fault: DeviceFault, remedy: str) -> None:
        # A second table of the same fit meets the same fault, which is reported once.
        if fault_entry(fault, 0) not in [{**told, "iteration": 0} for told in self.counters.faults]:
            self.counters.faults.append(fault_entry(fault, (self._fit or self)._iteration))
            warn(f"{fault}; {remedy}", FallbackWarning)

    def _close(self) -> None:
        if self._executor is not None:
            self._executor.close()
        self._executor = None
        self._lineage.release()

    def _trim(self) -> None:
        for device in self._devices:
            if device.failure is None:
                with suppress(DeviceFault):
                    device.trim()
