"""Rows put where they will be read. A placement never changes, so many fits can share it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any, Self

from gpugnok.arrays import Array
from gpugnok.engine.devices import check_partitions, choose_devices
from gpugnok.engine.memory.capacity import device_room, host_room
from gpugnok.engine.memory.residence import DeviceCopies, distribute
from gpugnok.engine.shards import CPU, LOCAL, Owner, Shard, ShardMap, shares_by_room
from gpugnok.engine.shared_cache import SharedCache
from gpugnok.engine.source import ArraySource, RowSource, fingerprint, row_bytes, table_bytes
from gpugnok.errors import DeviceFault
from gpugnok.kernels.runtime.device import Device
from gpugnok.kernels.runtime.launching import Stored
from gpugnok.kernels.runtime.stream import Stream


@dataclass(frozen=True)
class ResidentTables:
    """A placement's tables on the devices. Placements with the same rows share their copies."""

    rows: DeviceCopies = field(default_factory=DeviceCopies)
    weights: DeviceCopies = field(default_factory=DeviceCopies)
    targets: DeviceCopies = field(default_factory=DeviceCopies)


@dataclass(eq=False)
class Placement:
    source: RowSource
    #: On the host, read-only, in the rows' type.
    weights: Array | None
    shard_map: ShardMap
    #: The devices that have rows, in the order of their first. Empty for the CPU.
    devices: Sequence[Device]
    #: What a supervised model predicts, in the rows' type.
    targets: RowSource | None = None
    holdings: ResidentTables = field(default_factory=ResidentTables)
    #: Each owner's rows per second in the last fit. A table's placements share this.
    speeds: dict[Owner, float] = field(default_factory=dict)
    #: All the devices that were chosen, whether they have rows or not.
    pool: Sequence[Device] = ()
    #: Report entries for what kept the rows from going where they were meant to.
    faults: tuple[dict[str, Any], ...] = ()
    shared_cache: SharedCache | None = None

    @classmethod
    def plan(
        cls, source: RowSource, weights: Array | None, partitions: int | str, device: str
    ) -> Self:
        """Divide the rows among the devices of this process, or place them on its CPU."""
        check_partitions(partitions)
        count = None if isinstance(partitions, str) else int(partitions)
        devices = choose_devices(device, count, source.home)
        owners = [Owner(LOCAL, name) for name in [device.name for device in devices] or [CPU]]
        shares = None
        if len(devices) > 1 and source.home is None:
            shares = shares_by_room(
                table_bytes(source), [device_room(device) for device in devices]
            )
        shard_map = ShardMap.of(source.count, count or len(owners), owners, shares)
        return cls(source, weights, shard_map, with_rows(devices, shard_map), pool=devices)

    def with_targets(self, targets: RowSource) -> "Placement":
        return replace(
            self, targets=targets, holdings=replace(self.holdings, targets=DeviceCopies())
        )

    def reweighted(self, weights: Array | None) -> "Placement":
        """The same rows and targets, as a search's fold sees them. Only the weights are new."""
        return replace(
            self, weights=weights, holdings=replace(self.holdings, weights=DeviceCopies())
        )

    def on(self, devices: Sequence[Device]) -> "Placement":
        """The same partitions on these devices of this process, or on its CPU if there are none."""
        shard_map = self.shard_map.on_devices([device.name for device in devices] or [CPU])
        used = with_rows(devices, shard_map)
        own = {part.name: getattr(self, part.name) for part in fields(Placement)}
        own.update(
            shard_map=shard_map, devices=used, pool=devices, holdings=ResidentTables(), speeds={}
        )
        return Placement(**own)

    def like(
        self, source: RowSource, weights: Array | None, shard_map: ShardMap | None = None
    ) -> Self:
        """Another table on the same devices: by default, one cut in the same places."""
        shard_map = shard_map or self.shard_map
        devices = with_rows(self.pool or self.devices, shard_map)
        bare = replace(self, targets=None, holdings=ResidentTables(), shared_cache=None)
        return replace(bare, source=source, weights=weights, shard_map=shard_map, devices=devices)

    def beside(self, source: RowSource, weights: Array | None) -> "Placement":
        """A smaller table, all on this one's first device."""
        shard_map = ShardMap.of(source.count, 1, self.shard_map.owners[:1])
        return replace(self.like(source, weights, shard_map), speeds={})

    def appended_map(self, rows: int) -> ShardMap:
        """The shard map for the table once it has grown to `rows`."""
        rooms, nbytes = self.rooms(), (rows - self.source.count) * self.row_bytes
        shares = shares_by_room(nbytes, list(rooms.values()))
        return self.shard_map.appended(rows, list(rooms), shares)

    def rebalanced_map(self, partitions: int) -> ShardMap:
        """An owner that has not been measured is taken to be of the mean speed."""
        owners = list(self.rooms())
        known = [self.speeds[owner] for owner in owners if owner in self.speeds]
        shares = [self.speeds.get(o, fmean(known)) for o in owners] if len(known) > 1 else None
        count, version = max(partitions, len(owners)), self.shard_map.version + 1
        return ShardMap.of(self.source.count, count, owners, shares, version)

    # `ClusterPlacement` overrides the methods from here to `after`.

    def latest(self) -> "Placement":
        """This placement, updated with any shards that earlier fits had to move."""
        return self

    def rooms(self) -> dict[Owner, int]:
        """The owners that may be given rows, and their free bytes."""
        rooms = {Owner(LOCAL, device.name): device_room(device) for device in self.pool}
        return rooms or {Owner(LOCAL, CPU): host_room()}

    def free_bytes(self) -> int:
        """What the fullest device has left for fits' workspaces, once it has its rows.

        It is zero where rows must stream, since one streamed fit uses all the room it finds.
        """
        if not self.devices:
            return host_room()
        with self.holdings.rows.lock:
            return max(min(room - needed for _, needed, room in self._needs()), 0)

    def fingerprinter(self) -> Callable[[Shard], str]:
        """A function that gives a shard's fingerprint. It keeps no device's memory alive."""
        source = self.source
        return lambda shard: fingerprint(source, shard.start, shard.stop)

    def discard(self, start: int) -> None:
        """Forget what was placed from this row on, as other rows may take its place."""
        for name in self.tables:
            self.residence(name).discard(start, self.source.count)

    def after(self, fault: DeviceFault) -> tuple["Placement", str]:
        """The placement on which a run continues after a fault, and the warning's text for it."""
        return self.on([]), "finishing on the CPU"

    @cached_property
    def runs(self) -> list[Shard]:
        return self.shard_map.runs()

    @cached_property
    def spans(self) -> list[tuple[int, int]]:
        """The ranges of rows that the host holds in one piece: the whole table, or on a worker
        each of its runs."""
        if self.shard_map[0].worker == LOCAL:
            return [(0, self.source.count)]
        return [(run.start, run.stop) for run in self.runs]

    @cached_property
    def tables(self) -> dict[str, RowSource]:
        """The rows, and any weights and targets, named as in `ResidentTables`."""
        weights = None if self.weights is None else ArraySource(self.weights, self.source.count, 1)
        tables = {"rows": self.source, "weights": weights, "targets": self.targets}
        return {name: table for name, table in tables.items() if table is not None}

    @property
    def row_bytes(self) -> int:
        return sum(map(row_bytes, self.tables.values()))

    def record_speeds(self, seconds: Sequence[float]) -> None:
        """Update `speeds` from the time that a fit spent on each partition."""
        rows = self.shard_map.by_owner([shard.rows for shard in self.shard_map])
        busy = self.shard_map.by_owner(seconds)
        if all(busy.values()):
            self.speeds.update({owner: rows[owner] / busy[owner] for owner in rows})

    def make_resident(self, streams: Sequence[Stream]) -> dict[str, list[Stored]]:
        """Each table's buffer for each run, uploaded once however many fits ask at a time.

        `streams` has one for each device. Nothing is uploaded unless all of it fits.
        """
        by_name = {stream.device.name: stream for stream in streams}
        with self.holdings.rows.lock:
            for device, needed, room in self._needs(only_missing=True):
                device.check()
                if needed > room:
                    detail = f"rows need {needed:,} bytes; {room:,} are free"
                    raise DeviceFault("oom", device.name, detail)
            return {
                name: self.residence(name).buffers(self.runs, partial(distribute, table, by_name))
                for name, table in self.tables.items()
            }

    def evict(self) -> None:
        """Free the devices' copies, as soon as no running fit uses them."""
        for name in self.tables:
            self.residence(name).evict()

    def residence(self, name: str) -> DeviceCopies:
        return getattr(self.holdings, name)

    def _needs(self, only_missing: bool = False) -> Iterator[tuple[Device, int, int]]:
        """Each device, the bytes that it has yet to be sent, and its room."""
        needed: Counter[str] = Counter()
        for name, table in self.tables.items():
            for run in self.residence(name).missing(self.runs):
                if table.sparse is not None:
                    needed[run.device] += table.sparse[run.start : run.stop].nbytes
                elif table.home is None or table.home.name != run.device:
                    needed[run.device] += run.rows * table.width * table.dtype.itemsize
        for device in self.devices:
            if needed[device.name] or not only_missing:
                yield device, needed[device.name], device_room(device)


def with_rows(devices: Sequence[Device], shard_map: ShardMap) -> list[Device]:
    by_name = {device.name: device for device in devices}
    return [by_name[owner.device] for owner in shard_map.owners] if devices else []
