"""One fit on one worker. It runs the client's ops, and merges their sums with its peers'."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpugnok.arrays import Array
from gpugnok.engine.cluster.nccl_group import NcclGroup
from gpugnok.engine.cluster.peers import Peers
from gpugnok.engine.cluster.shard_store import Layout
from gpugnok.engine.executors.base import LocalExecutor
from gpugnok.engine.executors.device import DeviceExecutor
from gpugnok.engine.executors.host import HostExecutor
from gpugnok.engine.placement import Placement
from gpugnok.engine.progress import stop_if_cancelled
from gpugnok.engine.replica import Stretch
from gpugnok.engine.report import RunCounters
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.stream import Stream, Traffic
from gpugnok.ops.base import Accumulating, Known, Merge, Op, Reduction, Rounds, RowBuffer

# Every worker answers a fetch anyway. While their partials come to no more than this, they go with
# the answers and the client merges them, which saves the steps of an all-reduce.
_GATHERED_BYTES = 512 << 10


class Reply(NamedTuple):
    """A result, and what the fit has cost this worker since its last reply."""

    result: Any
    counters: RunCounters
    all_reduces: int
    sent_bytes: int


@dataclass
class _Result:
    started: Any
    nbytes: int
    #: How it has yet to be merged with the other workers'.
    merge: Merge | None


class WorkerFit:
    def __init__(
        self, placement: Placement, layout: Layout, peers: Peers, memory_mode: int, nccl: bool
    ) -> None:
        self._placement, self._peers = placement, peers
        self._counters = RunCounters.of(len(placement.shard_map))
        self._results: dict[int, _Result] = {}
        self._shared, self._all_reduces = peers.size > 1, 0
        self._tries_nccl = nccl and self._shared
        self._nccl: NcclGroup | None = None
        earlier = peers.workers[: peers.rank]
        rank = sum(owner.worker in earlier for owner in layout.shard_map.owners)
        self._executor: LocalExecutor
        if placement.devices:
            self._executor = DeviceExecutor(placement, self._counters, memory_mode, rank)
        else:
            placement.evict()
            whole = _with_weights_in_one_array(placement)
            self._executor = HostExecutor(whole, self._counters, rank)

    def run(self, number: int, op: Op, given: Sequence[int]) -> None:
        """Run an op on the results with the `given` numbers, and keep its own under `number`."""
        if (result := self.start(op, [self._results[earlier] for earlier in given])) is not None:
            self._results[number] = result

    def start(self, op: Op, given: Sequence[_Result]) -> _Result | None:
        stop_if_cancelled()
        inputs = [self._merged(earlier) for earlier in given]
        started = (
            self._rounds(op, inputs) if isinstance(op, Rounds) else self._executor.run(op, inputs)
        )
        if not isinstance(op, Accumulating):
            return None
        merge = op.merge if isinstance(op, Reduction) and self._shared else None
        return _Result(started, 8 * op.n_accumulators, merge)

    def fetch_merged(self, started: Sequence[_Result]) -> Sequence[Array]:
        return self._executor.fetch_all([self._merged(result) for result in started])

    def replicate(self, stretch: Stretch) -> Reply:
        return self._reply(stretch.run(self, self._peers.rank == 0))

    def release(self, number: int) -> None:
        del self._results[number]

    def fetch_accumulators(self, numbers: Sequence[int]) -> Reply:
        """Each result from the first worker alone or, where it is small, every partial."""
        results, executor = [self._results[number] for number in numbers], self._executor
        for result in results:
            if result.nbytes * self._peers.size > _GATHERED_BYTES:
                self._merged(result)
        if len(results) == 1:
            found: Sequence[Array] = [executor.fetch_accumulators(results[0].started)]
        else:
            found = executor.fetch_all([result.started for result in results])
        self._counters.traffic.allreduce_bytes += sum(r.nbytes for r in results if r.merge)
        first = self._peers.rank == 0
        pairs = zip(found, results, strict=True)
        return self._reply([own if first or result.merge else None for own, result in pairs])

    def fetch_row_buffer(self, row_buffer: RowBuffer) -> Reply:
        values = self._executor.fetch_row_buffer(row_buffer)
        return self._reply([(start, values[start:stop]) for start, stop in self._placement.spans])

    def forget(self, row_buffer: RowBuffer) -> None:
        self._executor.forget(row_buffer)

    def close(self) -> None:
        self._results.clear()
        if self._nccl is not None:
            self._nccl.close()
        self._executor.close()

    def _rounds(self, op: Rounds[Any], given: Sequence[Any]) -> Any:
        self._through_nccl()
        with closing(self._executor.rounds(op, given, self._shared)) as rounds:
            while True:
                try:
                    sums = next(rounds)
                except StopIteration as end:
                    return end.value
                stop_if_cancelled()
                if self._shared and sums.size:
                    self._all_reduce(sums.view(np.uint64), "sum")

    def _merged(self, result: _Result) -> Any:
        if (merge := result.merge) is not None:
            if (on_devices := self._through_nccl()) is not None:
                on_devices(result.started, merge)
            else:
                self._all_reduce(sums := self._executor.fetch_accumulators(result.started), merge)
                result.started = self._executor.run(Known(sums), ())
            result.merge = None
        return result.started

    def _all_reduce(self, sums: Array, merge: Merge) -> None:
        self._count(sums.nbytes)
        self._peers.all_reduce(sums, merge)

    def _through_nccl(self) -> Callable[[Sequence[Buffer], Merge], None] | None:
        """What merges the devices' buffers through NCCL, if the workers have a group. Forming one
        takes a while, so that waits for the first all-reduce."""
        if not isinstance(executor := self._executor, DeviceExecutor):
            return None
        if self._tries_nccl:
            self._tries_nccl = False
            self._nccl = NcclGroup.form(self._peers, self._placement.devices[0])
            if self._nccl is not None:
                executor.between_processes = self._nccl_all_reduce
        return None if self._nccl is None else executor.merge_between_processes

    def _nccl_all_reduce(self, stream: Stream, sums: Buffer, merge: Merge) -> None:
        assert self._nccl is not None
        self._count(sums.nbytes)
        self._nccl.all_reduce(stream, sums, merge)

    def _count(self, nbytes: int) -> None:
        self._all_reduces += 1
        self._counters.traffic.allreduce_bytes += nbytes

    def _reply(self, result: Any) -> Reply:
        self._peers.settle()
        counters, peers = self._counters, self._peers
        spent = replace(counters, seconds=counters.seconds, traffic=replace(counters.traffic))
        reply = Reply(result, spent, self._all_reduces, peers.sent_bytes)
        counters.seconds, self._all_reduces, peers.sent_bytes = [0.0] * len(spent.seconds), 0, 0
        vars(counters.traffic).update(vars(Traffic()))  # the streams hold this very object
        return reply


def _with_weights_in_one_array(placement: Placement) -> Placement:
    """The CPU executor needs a real array. Other workers' rows are never touched, so the system
    gives them no memory."""
    if placement.weights is None:
        return placement
    weights = np.zeros(placement.source.count, placement.weights.dtype)
    for start, stop in placement.spans:
        weights[start:stop] = placement.weights[start:stop]
    return placement.reweighted(weights)
