"""Running ops on workers. Each merges its own devices' accumulators, and the client merges theirs.

So accumulators live on the client, which also derives others from them: a level's histograms cross
the network once, and its splits go out with the next op.
"""

import uuid
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.engine.cluster.placement import ClusterPlacement
from gpugnok.engine.cluster.shard_actor import Command, Reply
from gpugnok.engine.executors.host import derive
from gpugnok.engine.memory.host_rows import HostRows
from gpugnok.engine.progress import stop_if_cancelled
from gpugnok.engine.report import RunCounters
from gpugnok.engine.shards import ShardMap
from gpugnok.ops.base import Derivation, Merge, Op, Reduction, Rounds, RowBuffer

# A worker that is still busy with a cancelled op frees the workspace afterwards.
_CLOSING_WAIT = 1.0


class ClusterExecutor:
    def __init__(
        self, placement: ClusterPlacement, counters: RunCounters, memory_mode: int
    ) -> None:
        self._group, self._source, self._counters = placement.group, placement.source, counters
        self._name, shard_map = uuid.uuid4().hex, placement.shard_map
        #: Each worker's partitions, and the commands that need no answer and await one that does.
        self._partitions: dict[str, list[int]] = {}
        self._queued: dict[str, list[Command]] = {}
        for at, shard in enumerate(shard_map):
            if shard.rows:
                self._partitions.setdefault(shard.worker, []).append(at)
        self._group.check(self._partitions)
        tables, rank = placement.supply(), 0
        for worker, partitions in self._partitions.items():
            own = ShardMap(tuple(shard_map[at] for at in partitions))
            self._queued[worker] = [
                ("open", self._name, own, self._source.count, tables, memory_mode, rank)
            ]
            rank += len(own.owners)

    def run(self, op: Op, given: Sequence[Array]) -> Array | None:
        if isinstance(op, Derivation):
            return derive(op, given, self._source)
        self._queue("run", op, given)
        if isinstance(op, Reduction):
            return self._merged(self._flush(), op.merge)
        if not isinstance(op, Rounds):
            return None
        while not (rounds := self._flush())[0].finished:
            stop_if_cancelled()
            self._queue("resume", self._merged([own.sums for own in rounds], "sum"))
        return rounds[0].sums

    def fetch_accumulators(self, started: Array) -> Array:
        return started

    def fetch_all(self, started: Sequence[Array]) -> Sequence[Array]:
        return started

    def fetch_row_buffer(self, row_buffer: RowBuffer) -> HostRows:
        dtype = row_buffer.dtype_beside(self._source.dtype)
        values = HostRows(row_buffer.shape, dtype, [(0, self._source.count)])
        self._queue("fetch", row_buffer)
        for runs in self._flush():
            for start, part in runs:
                values[start : start + len(part)][:] = part
                values.page_out(start, start + len(part))
        return values

    def forget(self, row_buffer: RowBuffer) -> None:
        self._queue("forget", row_buffer)

    def close(self) -> None:
        self._group.post(list(self._partitions), ("close", self._name), _CLOSING_WAIT)

    def _queue(self, command: str, *arguments: Any) -> None:
        for queued in self._queued.values():
            queued.append((command, self._name, *arguments))

    def _flush(self) -> list[Any]:
        commands, self._queued = self._queued, {worker: [] for worker in self._queued}
        answers: dict[str, Reply] = self._group.call(commands)
        traffic, passes = vars(self._counters.traffic), self._counters.traffic.passes
        for worker, (_, spent) in answers.items():
            for own, at in enumerate(self._partitions[worker]):
                self._counters.seconds[at] += spent.seconds[own]
                self._counters.streamed[at] = spent.streamed[own]
            for name, count in vars(spent.traffic).items():
                traffic[name] += count
        traffic["passes"] = passes + max(a.counters.traffic.passes for a in answers.values())
        return [answer.result for answer in answers.values()]

    def _merged(self, partials: Sequence[Array], merge: Merge) -> Array:
        if len(partials) > 1:
            self._counters.traffic.allreduce_bytes += sum(partial.nbytes for partial in partials)
        return reduce(np.maximum if merge == "max" else np.add, partials)
