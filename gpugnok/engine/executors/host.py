"""Running ops on the CPU: every partition on every core."""

import math
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple, cast

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, Array, round_up
from gpugnok.config import current_config
from gpugnok.engine.executors.base import run_alone
from gpugnok.engine.executors.host_reader import PIECE_BYTES, HostReader
from gpugnok.engine.memory.capacity import HostArray, host_room
from gpugnok.engine.memory.host_rows import HostRows
from gpugnok.engine.placement import Placement
from gpugnok.engine.progress import stop_if_cancelled
from gpugnok.engine.report import RunCounters
from gpugnok.engine.source import RowSource
from gpugnok.errors import InputError
from gpugnok.fallback.common.sparse import has_sparse_kernel, sparse_kernel
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, Whole, cpu_rounds, prepare_kernel
from gpugnok.fallback.runtime.pool import share_out
from gpugnok.fallback.runtime.programs import ProgramRunner, Site, Span
from gpugnok.ops.base import (
    Accumulating,
    Derivation,
    Op,
    Reduction,
    Rounds,
    RowBuffer,
    import_backend,
)
from gpugnok.ops.common.programs import Program

# A chunk is large enough to outweigh the Python around it, and small enough to share out evenly.
_LEAST_CHUNK_BYTES = 1 << 20
_MOST_CHUNK_BYTES = 8 << 20
_CHUNKS_A_THREAD = 8
# A `Whole` kernel accesses rows at random, so it takes spilled row buffers this much at a time.
_SPILLED_CHUNK_BYTES = 32 << 20
# The least work for one more thread, given the cost of waking it and of sharing the GIL.
_LEAST_THREAD_SECONDS = 500e-6
# Until an op of its type has been timed, a pass is taken to read this fast.
_BYTES_A_SECOND = 3e9
# What a row counts for in a pass that reads only its row buffers.
_BUFFER_ROW_BYTES = 32
# Rows that are turned into columns fill a cache line of each.
_LEAST_TAKEN_ROWS = 16


class _Range(NamedTuple):
    partition: int
    start: int
    stop: int


class _ThreadResult(NamedTuple):
    accumulators: Array
    passes: int
    #: Each chunk's partition, and its seconds.
    timings: list[tuple[int, float]]


class HostExecutor:
    def __init__(self, placement: Placement, counters: RunCounters, rank: int = 0) -> None:
        self._source = source = placement.source
        self._counters, self._rank, self._spans = counters, rank, placement.spans
        host, targets = source.on_host(counters.traffic), placement.targets
        self._read = HostReader(source, host)
        self._read_targets = (
            None if targets is None else HostReader(targets, targets.on_host(counters.traffic))
        )
        count = sum(shard.rows for shard in placement.shard_map)
        self._shares = [shard.rows / count for shard in placement.shard_map]
        self._weights = (
            np.empty(0, source.dtype) if placement.weights is None else placement.weights
        )
        if isinstance(self._weights, np.ndarray):  # a worker's are in runs, and read-only already
            self._weights = self._weights.view()
            self._weights.flags.writeable = False
        self._row_buffers: dict[RowBuffer, HostRows] = {}

        self._shard_map, self._count = placement.shard_map, count
        self._row_bytes, self._sparse = source.width * source.dtype.itemsize, source.sparse
        self._threads = current_config().thread_count
        self._programs = ProgramRunner(self._threads, stop_if_cancelled)
        #: The table's chunks, by the number of rows in each.
        self._chunks: dict[int, list[_Range]] = {}
        self._shards = [_Range(i, s.start, s.stop) for i, s in enumerate(self._shard_map) if s.rows]
        #: What the last pass of each type took, over all its threads.
        self._last_seconds: dict[type[Op], float] = {}

    def _plan(self, op: Op) -> tuple[list[_Range], int]:
        """A pass's chunks and threads. Accumulators are integers, so neither affects the bits."""
        row_bytes = self._row_bytes if op.scans_rows else _BUFFER_ROW_BYTES
        converts = op.scans_rows and self._read.converts()
        if self._sparse is not None and self._reads_entries(op):
            row_bytes, converts = self._sparse.row_bytes, False
        nbytes = self._count * row_bytes
        seconds = self._last_seconds.get(type(op), nbytes / _BYTES_A_SECOND)
        if nbytes <= PIECE_BYTES and seconds < 2 * _LEAST_THREAD_SECONDS:
            return self._shards, 1
        threads = max(min(int(seconds / _LEAST_THREAD_SECONDS), self._threads), 1)
        if converts and self._sparse is not None:
            threads = min(threads, self._blocks_that_fit())
        chunk_bytes = PIECE_BYTES if converts else _MOST_CHUNK_BYTES
        if threads > 1:
            share = max(nbytes // (_CHUNKS_A_THREAD * threads), _LEAST_CHUNK_BYTES)
            chunk_bytes = min(chunk_bytes, share, nbytes // threads)
        step = round_up(max(chunk_bytes // row_bytes, 1), BLOCK_ROWS)
        if step not in self._chunks:
            self._chunks[step] = [
                _Range(partition, start, min(start + step, shard.stop))
                for partition, shard in enumerate(self._shard_map)
                for start in range(shard.start, shard.stop, step)
            ]
        return self._chunks[step], threads

    def _reads_entries(self, op: Op) -> bool:
        kind: type = type(op)
        return self._sparse is not None and op.scans_rows and has_sparse_kernel(kind)

    def _blocks_that_fit(self) -> int:
        """How many blocks of sparse rows can be expanded at once."""
        if (nbytes := BLOCK_ROWS * self._row_bytes) <= _MOST_CHUNK_BYTES:
            return self._threads
        if (room := host_room()) < min(self._count, BLOCK_ROWS) * self._row_bytes:
            raise InputError(
                f"this model expands sparse rows {BLOCK_ROWS:,} at a time, which takes "
                f"{nbytes:,} bytes at {self._source.width:,} columns, and {room:,} are free; "
                "use fewer columns, or a linear model"
            )
        return max(room // (2 * nbytes), 1)

    def run(self, op: Op, given: Sequence[Array]) -> Array:
        bases = type(op).__mro__  # `isinstance` is slow for abstract classes
        if Rounds in bases:
            return run_alone(self.rounds(cast(Rounds[Any], op), given, shared=False))
        if Derivation in bases:
            began, accumulators = time.perf_counter(), derive(op, given, self._source)
            self._record(0, time.perf_counter() - began)
            return accumulators
        for row_buffer in op.writes:
            if row_buffer not in self._row_buffers:
                dtype = row_buffer.dtype_beside(self._source.dtype)
                self._row_buffers[row_buffer] = HostRows(row_buffer.shape, dtype, self._spans)
        first = self._cpu_kernel(op)
        if isinstance(first, Whole):
            return self._run_whole(op, given, first)
        if op.scans_rows and self._sparse is None and self._spans == [(0, self._source.count)]:
            self._read.before_scan()
        chunks, threads = self._plan(op)
        if threads == 1:
            accumulators, passes, timings = self._work(op, given, first, chunks)
            self._read.release()
        else:
            accumulators, passes, timings = self._share_out(op, given, first, chunks, threads)

        self._counters.traffic.passes += passes
        spent = 0.0
        for partition, seconds in timings:
            self._counters.seconds[partition] += seconds
            spent += seconds
        self._last_seconds[type(op)] = spent
        return accumulators

    def _share_out(
        self, op: Op, given: Sequence[Array], first: CpuKernel, chunks: list[_Range], threads: int
    ) -> _ThreadResult:
        cpu_kernels = [first]

        def work(chunks: Iterator[_Range]) -> _ThreadResult:
            try:
                run = cpu_kernels.pop()
            except IndexError:
                run = self._cpu_kernel(op)
            share = self._work(op, given, run, chunks)
            self._read.release()
            return share

        (accumulators, passes, timings), *others = share_out(chunks, work, threads)
        merge = np.maximum if isinstance(op, Reduction) and op.merge == "max" else np.add
        for other in others:
            merge(accumulators, other.accumulators, out=accumulators)
            passes = max(passes, other.passes)
            timings += other.timings
        return _ThreadResult(accumulators, passes, timings)

    def rounds(
        self, op: Rounds[Any], given: Sequence[Array], shared: bool
    ) -> Generator[Array, None, Array]:
        """Each span runs its own chain of rounds, and all end with the same accumulators."""
        if isinstance(op, Program):
            return (yield from self._run_program(op, shared))
        import_backend(type(op), "gpugnok.fallback", cpu_rounds.registry)
        chunks = [self._chunk(*span, {}, _zeros(op), given) for span in self._spans]
        began, seconds = time.perf_counter(), 0.0
        for sums, *others in zip(*(cpu_rounds(op, chunk) for chunk in chunks), strict=True):
            for other in others:
                sums += other
            seconds += time.perf_counter() - began
            yield sums
            began = time.perf_counter()
            for other in others:
                other[:] = sums
        self._record(1, seconds + time.perf_counter() - began)
        return chunks[0].accumulators

    def _run_program(self, op: Program[Any], shared: bool) -> Generator[Array, None, Array]:
        inputs = {row_buffer: self._row_buffers[row_buffer] for row_buffer in op.reads}
        spans = [
            Span(start, stop - start, {name: own[start:stop] for name, own in inputs.items()})
            for start, stop in self._spans
        ]
        began, site = time.perf_counter(), Site(spans, self._rank, shared, HostArray)
        with closing(self._programs.run(op, site)) as exchanges:
            try:
                while True:
                    exchange, paused = next(exchanges), time.perf_counter()
                    yield exchange
                    began += time.perf_counter() - paused  # or a straggler's peers would look slow
            except StopIteration as end:
                accumulators: Array = end.value
        self._record(op.n_runs, time.perf_counter() - began)
        for values in inputs.values():
            for span in self._spans:
                values.page_out(*span)
        return accumulators

    def take_columns(self, numbers: Array) -> Array | None:
        """Read them directly, unless the rows are sparse."""
        if self._sparse is not None:
            return None
        self._read.before_scan()
        columns = np.empty((self._source.width, len(numbers)), self._source.dtype)
        step = max(PIECE_BYTES // self._row_bytes, _LEAST_TAKEN_ROWS)

        def take(starts: Iterator[int]) -> None:
            for start in starts:
                first, stop = numbers.searchsorted((start, start + step))
                if first < stop:
                    rows = self._read(start, min(start + step, self._source.count))
                    taken = rows if stop - first == len(rows) else rows[numbers[first:stop] - start]
                    columns[:, first:stop] = taken.T
            self._read.release()

        share_out(range(0, self._source.count, step), take, self._threads)
        return columns

    def _cpu_kernel(self, op: Op) -> CpuKernel:
        if (rows := self._sparse) is not None and self._reads_entries(op):
            run = sparse_kernel(op)
            return lambda chunk: run(chunk, rows[chunk.first_row : chunk.first_row + chunk.count])
        return prepare_kernel(op, self._source.width, self._source.dtype)

    def _run_whole(self, op: Op, given: Sequence[Array], run: CpuKernel) -> Array:
        step, spans = self._source.count, self._spans
        row_buffers = [self._row_buffers[row_buffer] for row_buffer in op.reads]
        if op.divisible and any(row_buffer.spilled for row_buffer in row_buffers):
            row_bytes = sum(math.prod(b.shape) * b.dtype.itemsize for b in row_buffers)
            step = round_up(_SPILLED_CHUNK_BYTES // row_bytes + 1, BLOCK_ROWS)
        chunks = [_Range(0, at, min(at + step, b)) for a, b in spans for at in range(a, b, step)]
        accumulators, passes, timings = self._work(op, given, run, iter(chunks))
        self._record(passes, sum(seconds for _, seconds in timings))
        return accumulators

    def _record(self, passes: int, seconds: float) -> None:
        self._counters.traffic.passes += passes
        for partition, share in enumerate(self._shares):
            self._counters.seconds[partition] += seconds * share

    def _work(
        self, op: Op, given: Sequence[Array], run: CpuKernel, chunks: Iterable[_Range]
    ) -> _ThreadResult:
        used = [(buffer, self._row_buffers[buffer]) for buffer in op.reads + op.writes]
        accumulators, passes, timings = _zeros(op), 0, []
        for partition, start, stop in chunks:
            began = time.perf_counter()
            parts = {row_buffer: values[start:stop] for row_buffer, values in used} if used else {}
            passes = run(self._chunk(start, stop, parts, accumulators, given))
            for _, values in used:
                values.page_out(start, stop)
            timings.append((partition, time.perf_counter() - began))
        return _ThreadResult(accumulators, passes, timings)

    def _chunk(
        self,
        start: int,
        stop: int,
        row_buffers: dict[RowBuffer, Array],
        accumulators: Array,
        given: Sequence[Array],
    ) -> Chunk:
        read, weights = self._read, self._weights[start:stop]
        return Chunk(
            start, stop - start, read, self._read_targets, weights, row_buffers, accumulators,
            given, self._rank, read.in_place,
        )  # fmt: skip

    def fetch_accumulators(self, started: Array) -> Array:
        return started

    def fetch_all(self, started: Sequence[Array]) -> Sequence[Array]:
        return started

    def fetch_row_buffer(self, row_buffer: RowBuffer) -> HostRows:
        return self._row_buffers[row_buffer]

    def lend(self, row_buffer: RowBuffer) -> HostRows:
        return self._row_buffers[row_buffer]

    def borrow(self, row_buffer: RowBuffer, lent: Any) -> bool:
        if isinstance(lent, HostRows):
            self._row_buffers[row_buffer] = lent
        return isinstance(lent, HostRows)

    def forget(self, row_buffer: RowBuffer) -> None:
        self._row_buffers.pop(row_buffer, None)

    def close(self) -> None:
        self._row_buffers.clear()
        self._programs.close()
        self._read.close()


def derive(op: Op, given: Sequence[Array], source: RowSource) -> Array:
    """Run a derivation on the CPU. It needs no rows."""
    none = np.empty((0, source.width), source.dtype)
    chunk = Chunk(0, 0, lambda *_: none, None, none.ravel(), {}, _zeros(op), given)
    prepare_kernel(op, source.width, source.dtype)(chunk)
    return chunk.accumulators


def _zeros(op: Op) -> Array:
    return np.zeros(op.n_accumulators if isinstance(op, Accumulating) else 0, np.uint64)
