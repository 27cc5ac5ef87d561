"""The rows that one worker holds, and the commands that load them."""

import math
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

from gpugnok.arrays import Array, DType
from gpugnok.engine.cluster.messages import Request, Wire, dumps
from gpugnok.engine.cluster.peers import PeerLost
from gpugnok.engine.devices import choose_devices, parse_device
from gpugnok.engine.memory import capacity
from gpugnok.engine.memory.host_rows import HostRows
from gpugnok.engine.memory.residence import DeviceCopies
from gpugnok.engine.memory.sparse_rows import SparseRows
from gpugnok.engine.placement import Placement, ResidentTables, with_rows
from gpugnok.engine.shards import CPU, Shard, ShardMap
from gpugnok.engine.source import ArraySource, Portion, fingerprint, in_steps
from gpugnok.errors import DeviceFault, InputError
from gpugnok.kernels.runtime.device import Device
from gpugnok.kernels.runtime.stream import Traffic
from gpugnok.ops.common.sparse import Csr

#: The first row of a range, and the row after its last.
Cut = tuple[int, int]


class WorkerInfo(NamedTuple):
    #: The room on each device.
    rooms: dict[str, int]
    warnings: list[Warning]


class Load(NamedTuple):
    """One attempt to give workers some of a table's rows."""

    table: str
    name: str


class Holder(NamedTuple):
    """A worker that has some rows, and its name for their table."""

    worker: str
    table: str


class Layout(NamedTuple):
    """A table on the cluster, as every worker is told of it."""

    shard_map: ShardMap
    rows: int
    #: The workers' names for the rows, and for any weights and targets.
    tables: Mapping[str, str]

    @property
    def workers(self) -> list[str]:
        return list(dict.fromkeys(owner.worker for owner in self.shard_map.owners))

    def partitions_of(self, worker: str) -> list[int]:
        return [at for at, s in enumerate(self.shard_map) if s.rows and s.worker == worker]


class _Table(ArraySource):
    def on_host(self, traffic: Traffic) -> Any:
        return self.values


def _table(rows: Any, count: int) -> _Table:
    sparse = rows if isinstance(rows, SparseRows) else None
    return _Table(rows, count, math.prod(rows.shape), sparse)


def copy_name(table: str, shard: Shard) -> str:
    """A standby copy of a shard is a table of its own, which goes when its original does."""
    return f"{table} {shard.start}"


class ShardStore:
    """One thread runs its commands. Fits, and other workers, only read what it has committed."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._devices: list[Device] = []
        self._tables: dict[str, tuple[HostRows | SparseRows, DeviceCopies]] = {}
        #: For sparse tables: the rows that are loaded, and the steps of the run that is arriving.
        self._loading_sparse: dict[Load, tuple[SparseRows, list[Csr]]] = {}
        self._loading: dict[Load, HostRows] = {}

    def describe(self, device: str) -> WorkerInfo:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            devices = choose_devices(device, None, None)
        # dask-cuda shows each worker every card, with its own first.
        if "dask_cuda" in sys.modules and not parse_device(device).numbers:
            del devices[1:]
        self._devices = devices
        rooms = {device.name: capacity.device_room(device) for device in devices}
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

    def pull(self, load: Load, run: Shard, holder: Holder, cut: Cut) -> None:
        """Load some of a run's rows from a worker that has them, which may be this one."""
        if holder.worker == self._wire.address:
            rows = self.rows(holder.table, cut)
        else:
            asked = self._wire.ask(holder.worker, Request("rows", None, dumps((holder.table, cut))))
            try:
                rows = asked.result(self._wire.deadline)
            except OSError as error:
                asked.cancel()
                why = str(error) or f"no answer in {self._wire.deadline:g} s"
                raise PeerLost(holder.worker, f"another worker cannot reach it: {why}") from None
        if isinstance(rows, Csr):
            self.put_sparse(load, run, rows)
        else:
            self.put(load, cut[0], rows)

    def rows(self, table: str, cut: Cut) -> Array | Csr:
        rows = self._tables[table][0][slice(*cut)]
        return rows.trimmed() if isinstance(rows, Csr) else rows

    def commit(self, load: Load, cuts: Sequence[Cut]) -> list[str]:
        """Add the rows that were loaded to their table, and give the fingerprints of these cuts."""
        sparse = self._loading_sparse.pop(load, None)
        new: Any = self._loading.pop(load) if sparse is None else sparse[0]
        empty = SparseRows(new.shape[0], new.dtype) if sparse else HostRows(new.shape, new.dtype)
        rows, residence = self._tables.setdefault(load.table, (empty, DeviceCopies()))
        rows.adopt(new)
        for cut in cuts:
            residence.discard(*cut)
        return [fingerprint(_table(rows, 0), *cut) for cut in cuts]

    def _abandon(self, table: str) -> None:
        self._loading = {load: rows for load, rows in self._loading.items() if load.table != table}
        self._loading_sparse = {k: v for k, v in self._loading_sparse.items() if k.table != table}

    def drop(self, table: str) -> None:
        """Free a table, and the standby copies of its shards."""
        for name in [*self._tables, *(own.table for own in self._loading | self._loading_sparse)]:
            if table in (name, name.partition(" ")[0]):
                self._tables.pop(name, None)
                self._abandon(name)
        self.trim()

    def close(self) -> None:
        self._tables, self._loading, self._loading_sparse = {}, {}, {}
        self.trim()

    def trim(self) -> None:
        for device in self._devices:
            with suppress(DeviceFault):
                device.trim()

    def placement(self, layout: Layout) -> Placement:
        """This worker's part of a table."""
        own = layout.partitions_of(self._wire.address)
        shards = ShardMap(tuple(layout.shard_map[at] for at in own))
        held = {name: self._tables[table] for name, table in layout.tables.items()}
        sources = {n: _table(rows, layout.rows) for n, (rows, _) in held.items() if n != "weights"}
        devices = with_rows([] if shards[0].device == CPU else self._devices, shards)
        holdings = ResidentTables(**{name: copies for name, (_, copies) in held.items()})
        # Devices only ever slice the weights.
        weights = cast(Array, held["weights"][0]) if "weights" in held else None
        return Placement(
            sources["rows"], weights, shards, devices, sources.get("targets"), holdings
        )
