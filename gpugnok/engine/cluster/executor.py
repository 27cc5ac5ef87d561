"""Running ops on workers, where the accumulators stay. The client gets only what it fetches.

Ops are queued, and go to the workers together when a result is wanted.
"""

import itertools
import uuid
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from gpugnok.arrays import Array
from gpugnok.engine.cluster.messages import Command
from gpugnok.engine.cluster.peers import MERGES
from gpugnok.engine.cluster.placement import ClusterPlacement
from gpugnok.engine.cluster.worker_fit import Reply
from gpugnok.engine.memory.host_rows import HostRows
from gpugnok.engine.replica import Replicated, Stretch
from gpugnok.engine.report import RunCounters
from gpugnok.ops.base import Accumulating, Merge, Op, Reduction, RowBuffer


@dataclass(frozen=True)
class Remote:
    """Accumulators on the workers, which free them once this has gone."""

    number: int
    merge: Merge


class ClusterExecutor:
    def __init__(
        self, placement: ClusterPlacement, counters: RunCounters, memory_mode: int
    ) -> None:
        self._group, self._source, self._counters = placement.group, placement.source, counters
        self._name, self._numbers, layout = uuid.uuid4().hex, itertools.count(), placement.supply()
        self._partitions = {worker: layout.partitions_of(worker) for worker in layout.workers}
        nccl = self._group.may_use_nccl(layout.shard_map)
        #: The garbage collector adds to it too.
        self._queued = deque[Command]([("open_fit", layout, memory_mode, nccl)])

    def run(self, op: Op, given: Sequence[Remote]) -> Remote | None:
        number = next(self._numbers)
        self._queued.append(("run", number, op, [earlier.number for earlier in given]))
        if not isinstance(op, Accumulating):
            return None
        result = Remote(number, op.merge if isinstance(op, Reduction) else "sum")
        weakref.finalize(result, self._queued.append, ("release", number)).atexit = False
        return result

    def fetch_accumulators(self, started: Remote) -> Array:
        return self.fetch_all([started])[0]

    def fetch_all(self, started: Sequence[Remote]) -> Sequence[Array]:
        answers = self._flush(("fetch_accumulators", [result.number for result in started]))
        return [
            reduce(MERGES[result.merge], [part for part in parts if part is not None])
            for result, *parts in zip(started, *answers, strict=True)
        ]

    def fetch_row_buffer(self, row_buffer: RowBuffer) -> HostRows:
        dtype = row_buffer.dtype_beside(self._source.dtype)
        values = HostRows(row_buffer.shape, dtype, [(0, self._source.count)])
        for runs in self._flush(("fetch_row_buffer", row_buffer)):
            for start, part in runs:
                values[start : start + len(part)][:] = part
                values.page_out(start, start + len(part))
        return values

    def replicate(self, stretch: Stretch) -> list[Replicated]:
        return self._flush(("replicate", stretch))

    def forget(self, row_buffer: RowBuffer) -> None:
        self._queued.append(("forget", row_buffer))

    def close(self) -> None:
        self._queued.clear()
        self._group.close_session(self._name, list(self._partitions))

    def _flush(self, last: Command) -> list[Any]:
        commands = [*(self._queued.popleft() for _ in range(len(self._queued))), last]
        counters, network = self._counters, self._counters.network
        answers: dict[str, Reply] = self._group.call(
            dict.fromkeys(self._partitions, commands), self._name, network
        )
        traffic, passes = vars(counters.traffic), counters.traffic.passes
        for worker, (_, spent, _, sent_bytes) in answers.items():
            for own, at in enumerate(self._partitions[worker]):
                counters.seconds[at] += spent.seconds[own]
                counters.streamed[at] = spent.streamed[own]
            for name, count in vars(spent.traffic).items():
                traffic[name] += count
            network.worker_bytes[worker] = network.worker_bytes.get(worker, 0) + sent_bytes
        traffic["passes"] = passes + max(a.counters.traffic.passes for a in answers.values())
        network.allreduces += max(answer.all_reduces for answer in answers.values())
        return [answer.result for answer in answers.values()]
