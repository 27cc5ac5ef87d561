"""Running ops on the CPU: every partition on every core."""

import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, Array, round_up
from gpugnok.config import current_config
from gpugnok.engine.placement import Placement
from gpugnok.engine.progress import stop_if_cancelled
from gpugnok.engine.report import Tally
from gpugnok.engine.source import HostSource, RowSource
from gpugnok.fallback.pool import share_out
from gpugnok.fallback.registry import twin, twin_rounds
from gpugnok.fallback.twins import Chunk, Twin, Whole
from gpugnok.ops.base import Field, Op, Reduction, Rounds, Totalling

# A chunk is large enough to outweigh the Python around it, and small enough to share out evenly.
_LEAST_CHUNK_BYTES = 256 << 10
_MOST_CHUNK_BYTES = 8 << 20
_CHUNKS_A_THREAD = 8
# Rows that must be converted are, a chunk at a time, while it fits the second cache.
_CONVERTED_CHUNK_BYTES = 512 << 10
# Below this a pass takes about as long as waking a thread.
_INLINE_BYTES = 1 << 20

#: One thread's totals, its passes, and the seconds of each chunk by its partition.
_Share = tuple[Array, int, list[tuple[int, float]]]


class _Reader(threading.local):
    """A source's rows: in place, or converted into room that each thread has for itself."""

    def __init__(self, source: RowSource, host: HostSource) -> None:
        self._host, self._in_place = host, host.in_place
        self._room = np.empty((0, source.width), source.dtype)

    def __call__(self, start: int, stop: int) -> Array:
        if self._in_place is not None:
            return self._in_place[start:stop]
        if len(self._room) < stop - start:
            self._room = np.empty_like(self._room, shape=(stop - start, self._room.shape[1]))
        rows = self._room[: stop - start]
        self._host.read_into(start, rows)
        rows.flags.writeable = False
        return rows


def _run_rounds(op: Rounds[Any], chunk: Chunk) -> int:
    for _ in twin_rounds(op, chunk):  # the only rank's cells are their own sum
        stop_if_cancelled()
    return 1


class HostExecutor:
    def __init__(self, placement: Placement, tally: Tally) -> None:
        source = placement.source
        self._source, self._tally = source, tally
        host, targets = source.on_host(tally.traffic), placement.targets
        self._read, self._in_place = _Reader(source, host), host.in_place is not None
        self._read_targets = (
            None if targets is None else _Reader(targets, targets.on_host(tally.traffic))
        )
        self._shares = [shard.rows / source.count for shard in placement.shard_map]
        self._weights = (
            np.empty(0, source.dtype) if placement.weights is None else placement.weights
        )
        self._weights.flags.writeable = False
        self._fields: dict[Field, Array] = {}

        row_bytes = source.width * source.dtype.itemsize
        nbytes = source.count * row_bytes
        self._threads = 1 if nbytes < _INLINE_BYTES else current_config().thread_count
        most = _CONVERTED_CHUNK_BYTES if host.in_place is None else _MOST_CHUNK_BYTES
        share = nbytes // (_CHUNKS_A_THREAD * self._threads) if self._threads > 1 else most
        chunk_bytes = min(max(share, _LEAST_CHUNK_BYTES), most)
        step = round_up(max(chunk_bytes // row_bytes, 1), BLOCK_ROWS)
        self._chunks = [
            (partition, start, min(start + step, shard.stop))
            for partition, shard in enumerate(placement.shard_map)
            for start in range(shard.start, shard.stop, step)
        ]

    def run(self, op: Op, given: Sequence[Array]) -> Array:
        for field in op.writes:
            if field not in self._fields:
                dtype = field.dtype_beside(self._source.dtype)
                self._fields[field] = np.empty((self._source.count, *field.shape), dtype)
        if isinstance(op, Rounds):
            return self._run_whole(op, given, partial(_run_rounds, op))
        twins = [self._twin(op)]
        if isinstance(twins[0], Whole):
            return self._run_whole(op, given, twins[0])

        def work(chunks: Iterator[tuple[int, int, int]]) -> _Share:
            try:
                run = twins.pop()
            except IndexError:
                run = self._twin(op)
            return self._work(op, given, run, chunks)

        results = share_out(self._chunks, work, self._threads)

        merge = np.maximum if isinstance(op, Reduction) and op.merge == "max" else np.add
        totals = results[0][0]
        for other, _, _ in results[1:]:
            merge(totals, other, out=totals)
        self._tally.traffic.passes += max(passes for _, passes, _ in results)
        for _, _, timings in results:
            for partition, seconds in timings:
                self._tally.seconds[partition] += seconds
        return totals

    def _twin(self, op: Op) -> Twin:
        return twin(op, self._source.width, self._source.dtype)

    def _run_whole(self, op: Op, given: Sequence[Array], run: Twin) -> Array:
        totals, passes, [(_, seconds)] = self._work(
            op, given, run, iter([(0, 0, self._source.count)])
        )
        self._tally.traffic.passes += passes
        for partition, share in enumerate(self._shares):
            self._tally.seconds[partition] += seconds * share
        return totals

    def _work(
        self, op: Op, given: Sequence[Array], run: Twin, chunks: Iterator[tuple[int, int, int]]
    ) -> _Share:
        totals = np.zeros(op.cells if isinstance(op, Totalling) else 0, np.uint64)
        fields = {field: self._fields[field] for field in (*op.reads, *op.writes)}
        readers = self._read, self._read_targets

        passes, timings = 0, []
        for partition, start, stop in chunks:
            began = time.perf_counter()
            parts = {field: values[start:stop] for field, values in fields.items()}
            weights = self._weights[start:stop]
            chunk = Chunk(start, stop - start, *readers, weights, parts, totals, given)
            chunk.in_place = self._in_place
            passes = run(chunk)
            timings.append((partition, time.perf_counter() - began))
        return totals, passes, timings

    def fetch_totals(self, started: Array) -> Array:
        return started

    def fetch_field(self, field: Field) -> Array:
        return self._fields[field]

    def forget(self, field: Field) -> None:
        self._fields.pop(field, None)

    def close(self) -> None:
        self._fields.clear()
