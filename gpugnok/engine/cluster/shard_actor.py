"""What runs on a worker: an actor that keeps a table's shards, and each fit's workspace on them.

Dask calls it on one thread, and drops it with all it holds when its client lets go or ends.
"""

import math
import pickle
import sys
import traceback
import warnings
import weakref
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

import gpugnok
from gpugnok.arrays import Array, DType
from gpugnok.config import config_context
from gpugnok.engine.devices import choose_devices, parse_device
from gpugnok.engine.executors.base import LocalExecutor
from gpugnok.engine.executors.device import DeviceExecutor
from gpugnok.engine.executors.host import HostExecutor
from gpugnok.engine.memory import capacity
from gpugnok.engine.memory.host_rows import HostRows
from gpugnok.engine.memory.residence import DeviceCopies
from gpugnok.engine.memory.sparse_rows import SparseRows
from gpugnok.engine.placement import Placement, ResidentTables, with_rows
from gpugnok.engine.report import RunCounters
from gpugnok.engine.shards import CPU, Shard, ShardMap
from gpugnok.engine.source import ArraySource, Portion, fingerprint, in_steps
from gpugnok.errors import DeviceError, DeviceFault, InputError
from gpugnok.kernels.runtime.device import Device
from gpugnok.kernels.runtime.stream import Traffic
from gpugnok.ops.base import Accumulating, Known, Op, Rounds, RowBuffer
from gpugnok.ops.common.sparse import Csr

#: A method's name, and its arguments.
Command = tuple[Any, ...]

# Dask starts to spill its own data at this part of a worker's memory limit, and kills it later.
_WORKER_SHARE = 0.6

#: This process's shard actors, for tasks to find.
actors: weakref.WeakValueDictionary[str, "ShardActor"] = weakref.WeakValueDictionary()


class WorkerInfo(NamedTuple):
    #: The room on each device.
    rooms: dict[str, int]
    warnings: list[Warning]


class Load(NamedTuple):
    """One attempt to give workers some of a table's rows."""

    table: str
    name: str


class Reply(NamedTuple):
    result: Any
    #: What the fit has cost since its last answer.
    counters: RunCounters


class Round(NamedTuple):
    finished: bool
    #: This worker's partial sums for the round, or the op's accumulators once it has finished.
    sums: Array


class _Table(ArraySource):
    def on_host(self, traffic: Traffic) -> Any:
        return self.values


def _with_weights_in_one_array(placement: Placement) -> Placement:
    """The CPU executor needs a real array. Other workers' rows are never touched, so the system
    gives them no memory."""
    if placement.weights is None:
        return placement
    weights = np.zeros(placement.source.count, placement.weights.dtype)
    for start, stop in placement.spans:
        weights[start:stop] = placement.weights[start:stop]
    return placement.reweighted(weights)


def _table(rows: Any, count: int) -> _Table:
    sparse = rows if isinstance(rows, SparseRows) else None
    return _Table(rows, count, math.prod(rows.shape), sparse)


@dataclass
class _Fit:
    executor: LocalExecutor
    placement: Placement
    counters: RunCounters
    rounds: Generator[Array, None, Any] | None = None
    #: The partial sums of the round that is waiting for the other workers.
    partial: Array | None = None


class ShardActor:
    def __init__(self, name: str, version: str) -> None:
        from distributed import get_worker

        self._devices: list[Device] = []
        self._tables: dict[str, tuple[HostRows | SparseRows, DeviceCopies]] = {}
        #: For sparse tables: the rows that are loaded, and the steps of the run that is arriving.
        self._loading_sparse: dict[Load, tuple[SparseRows, list[Csr]]] = {}
        self._loading: dict[Load, HostRows] = {}
        self._fits: dict[str, _Fit] = {}
        #: A cancelled fit's last calls may overtake one another.
        self._closed: set[str] = set()
        if version != gpugnok.__version__:
            raise DeviceError(f"it has gpugnok {gpugnok.__version__}, and the client {version}")
        worker = get_worker()
        self._defaults = {
            "threads": worker.state.nthreads,
            "temp_directory": worker.local_directory,
        }
        capacity.limit_host(int(_WORKER_SHARE * (worker.memory_manager.memory_limit or 0)) or None)
        actors[f"{name} {worker.address}"] = self

    def __del__(self) -> None:
        for fit in list(self._fits):
            self.close(fit)
        self.drop(*self._tables)

    def serve(self, payload: bytes) -> bytes:
        """Run commands in order. The last one's result goes back, or the first error."""
        try:
            settings, commands = pickle.loads(payload)
            if "temp_directory" in settings and not Path(settings["temp_directory"]).is_dir():
                del settings["temp_directory"]  # the folder exists only on the client
            with config_context(**{**self._defaults, **settings}):
                for name, *arguments in commands:
                    result = getattr(self, name)(*arguments)
        except Exception as error:
            if not isinstance(error, InputError | DeviceError):
                error.add_note(traceback.format_exc())
            return pickle.dumps(error)
        return pickle.dumps(result, pickle.HIGHEST_PROTOCOL)

    def describe(self, device: str) -> WorkerInfo:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self._devices = choose_devices(device, None, None)
        # dask-cuda shows each worker every card, with its own first.
        if "dask_cuda" in sys.modules and not parse_device(device).numbers:
            del self._devices[1:]
        rooms = {device.name: capacity.device_room(device) for device in self._devices}
        return WorkerInfo(
            rooms or {CPU: capacity.host_room()}, [cast(Warning, w.message) for w in caught]
        )

    def reserve(
        self, load: Load, shape: tuple[int, ...], dtype: DType, runs: Sequence[Shard]
    ) -> None:
        """Allocate runs, which no fit sees until they are committed. It ends any earlier load."""
        self._abandon(load.table)
        self._loading[load] = HostRows(shape, dtype, [(run.start, run.stop) for run in runs])

    def put(self, load: Load, first: int, values: Array) -> None:
        rows, stop = self._loading[load], first + len(values)
        rows[first:stop][:] = values.reshape(len(values), *rows.shape)
        rows.page_out(first, stop)

    def reserve_sparse(self, load: Load, width: int, dtype: DType) -> None:
        self._abandon(load.table)
        self._loading_sparse[load] = SparseRows(width, dtype), []

    def put_sparse(self, load: Load, run: Shard, step: Csr) -> None:
        """A run's steps come in order."""
        rows, steps = self._loading_sparse[load]
        steps.append(step)
        if sum(step.rows for step in steps) == run.rows:
            rows.add(run.start, Csr.stacked(steps))
            steps.clear()

    def read(self, load: Load, portion: Portion, *chunk: Any) -> None:
        shape, first = self._loading[load].shape, portion.start
        for part in portion.read(*chunk):
            if first + part.count > portion.stop or (part.width,) != shape:
                break
            for top, values in in_steps(part.on_host(Traffic()), part, 0, part.count):
                self.put(load, first + top, values)
            first += part.count
        if first != portion.stop:
            raise InputError(f"the rows from {portion.start:,} on have not the shape they had")

    def commit(self, load: Load, shards: Sequence[Shard]) -> list[str]:
        """Add the shards that were loaded to their table, and give their fingerprints."""
        sparse = self._loading_sparse.pop(load, None)
        new: Any = self._loading.pop(load) if sparse is None else sparse[0]
        empty = SparseRows(new.shape[0], new.dtype) if sparse else HostRows(new.shape, new.dtype)
        rows, residence = self._tables.setdefault(load.table, (empty, DeviceCopies()))
        rows.adopt(new)
        for shard in shards:
            residence.discard(shard.start, shard.stop)
        source = _table(rows, 0)
        return [fingerprint(source, shard.start, shard.stop) for shard in shards]

    def _abandon(self, table: str) -> None:
        self._loading = {load: rows for load, rows in self._loading.items() if load.table != table}
        self._loading_sparse = {k: v for k, v in self._loading_sparse.items() if k.table != table}

    def drop(self, *tables: str) -> None:
        for table in tables:
            self._tables.pop(table, None)
            self._abandon(table)
        for device in self._devices:
            with suppress(DeviceFault):
                device.trim()

    def open(
        self,
        fit: str,
        shards: ShardMap,
        count: int,
        tables: Mapping[str, str],
        memory_mode: int,
        rank: int,
    ) -> None:
        """`shards` are this worker's, and `rank` is that of its first device."""
        if fit in self._closed:
            return
        rows = {name: self._tables[table][0] for name, table in tables.items()}
        sources = {n: _table(r, count) for n, r in rows.items() if n != "weights"}
        devices = with_rows([] if shards[0].device == CPU else self._devices, shards)
        holdings = ResidentTables(
            **{name: self._tables[table][1] for name, table in tables.items()}
        )
        weights = cast(Array | None, rows.get("weights"))  # devices only ever slice them
        placement = Placement(
            sources["rows"], weights, shards, devices, sources.get("targets"), holdings
        )
        counters = RunCounters.of(len(shards))
        executor: LocalExecutor
        if devices:
            executor = DeviceExecutor(placement, counters, memory_mode, rank)
        else:
            placement.evict()
            executor = HostExecutor(_with_weights_in_one_array(placement), counters, rank)
        self._fits[fit] = _Fit(executor, placement, counters)

    def run(self, fit: str, op: Op, given: Sequence[Array]) -> Reply | None:
        """The accumulators of this worker's shards, merged over its devices."""
        own = self._fits[fit]
        placed = [own.executor.run(Known(accumulators), ()) for accumulators in given]
        if isinstance(op, Rounds):
            own.rounds, own.partial = own.executor.rounds(op, placed, shared=True), None
            return self.resume(fit, None)
        started = own.executor.run(op, placed)
        if not isinstance(op, Accumulating):
            return None
        return _reply(own, own.executor.fetch_accumulators(started))

    def resume(self, fit: str, sums: Array | None) -> Reply:
        """Take the last round's merged sums, and run the next round."""
        own = self._fits[fit]
        assert own.rounds is not None
        if own.partial is not None:
            own.partial[:] = sums
        try:
            own.partial = next(own.rounds)
        except StopIteration as end:
            own.rounds = own.partial = None
            return _reply(own, Round(True, own.executor.fetch_accumulators(end.value)))
        return _reply(own, Round(False, own.partial))

    def fetch(self, fit: str, row_buffer: RowBuffer) -> Reply:
        own = self._fits[fit]
        values = own.executor.fetch_row_buffer(row_buffer)
        return _reply(own, [(start, values[start:stop]) for start, stop in own.placement.spans])

    def forget(self, fit: str, row_buffer: RowBuffer) -> None:
        self._fits[fit].executor.forget(row_buffer)

    def close(self, fit: str) -> None:
        self._closed.add(fit)
        if (own := self._fits.pop(fit, None)) is not None:
            own.rounds = None
            own.executor.close()
            self.drop()


def _reply(fit: _Fit, result: Any) -> Reply:
    counters = fit.counters
    spent = replace(counters, seconds=counters.seconds, traffic=replace(counters.traffic))
    counters.seconds = [0.0] * len(counters.seconds)
    vars(counters.traffic).update(vars(Traffic()))  # the streams hold this very object
    return Reply(result, spent)


def load_chunk(actor: str, load: Load, portion: Portion, chunk: Any) -> None:
    """A Dask task, which gives a shard actor the chunk that other tasks have made."""
    actors[actor].read(load, portion, chunk)
