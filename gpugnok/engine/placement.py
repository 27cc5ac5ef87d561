"""Rows put where they will be read. A placement never changes, so many fits can share it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

from gpugnok.arrays import Array
from gpugnok.engine.devices import check_partitions, choose_devices
from gpugnok.engine.memory import device_room, host_room
from gpugnok.engine.residence import Residence, distribute
from gpugnok.engine.shards import CPU, LOCAL, Owner, Shard, ShardMap, shares_by_room
from gpugnok.engine.source import ArraySource, RowSource
from gpugnok.errors import DeviceFault
from gpugnok.kernels.runtime import Buffer, Device
from gpugnok.kernels.stream import Stream


@dataclass(frozen=True)
class Holdings:
    """What the devices keep of a placement. Placements that share rows share their residence."""

    rows: Residence = field(default_factory=Residence)
    weights: Residence = field(default_factory=Residence)
    targets: Residence = field(default_factory=Residence)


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
    holdings: Holdings = field(default_factory=Holdings)
    #: Each owner's rows for a second of work, in the last fit. A table's placements share this.
    speeds: dict[Owner, float] = field(default_factory=dict)

    @classmethod
    def plan(
        cls, source: RowSource, weights: Array | None, partitions: int | str, device: str
    ) -> Self:
        """In this process."""
        check_partitions(partitions)
        count = None if isinstance(partitions, str) else int(partitions)
        devices = choose_devices(device, count, source.home)
        owners = [Owner(LOCAL, name) for name in [device.name for device in devices] or [CPU]]
        shares = None
        if len(devices) > 1 and source.home is None:
            nbytes = source.count * source.width * source.dtype.itemsize
            shares = shares_by_room(nbytes, [device_room(device) for device in devices])
        shard_map = ShardMap.of(source.count, count or len(owners), owners, shares)
        return cls(source, weights, shard_map, with_rows(devices, shard_map))

    def with_targets(self, targets: RowSource) -> "Placement":
        return replace(self, targets=targets, holdings=replace(self.holdings, targets=Residence()))

    def on(self, devices: Sequence[Device]) -> "Placement":
        """The same partitions on these devices of this process, or with none on its CPU."""
        shard_map = self.shard_map.rehomed([device.name for device in devices] or [CPU])
        used = with_rows(devices, shard_map)
        return Placement(self.source, self.weights, shard_map, used, self.targets)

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
        """The rows, and their weights and targets if they have any, named as in `Holdings`."""
        weights = None if self.weights is None else ArraySource(self.weights, self.source.count, 1)
        tables = {"rows": self.source, "weights": weights, "targets": self.targets}
        return {name: table for name, table in tables.items() if table is not None}

    @property
    def row_bytes(self) -> int:
        return sum(table.width for table in self.tables.values()) * self.source.dtype.itemsize

    def note_speeds(self, seconds: Sequence[float]) -> None:
        """From the time that a fit spent on each partition."""
        rows = self.shard_map.by_owner([shard.rows for shard in self.shard_map])
        busy = self.shard_map.by_owner(seconds)
        if all(busy.values()):
            self.speeds.update({owner: rows[owner] / busy[owner] for owner in rows})

    def free_bytes(self) -> int:
        """What the fullest device has left for fits' workspaces, once it has its rows.

        It is zero where rows must stream, since one streamed fit uses all the room it finds.
        """
        if not self.devices:
            return host_room()
        with self.holdings.rows.lock:
            return max(min(room - needed for _, needed, room in self._needs()), 0)

    def make_resident(self, streams: Sequence[Stream]) -> dict[str, list[Buffer]]:
        """Each table's buffer for each run, uploaded once however many fits ask at a time.

        `streams` has one for each device. Nothing is uploaded unless all of it fits.
        """
        by_name = {stream.device.name: stream for stream in streams}
        with self.holdings.rows.lock:
            for device, needed, room in self._needs(only_wanting=True):
                device.check()
                if needed > room:
                    detail = f"rows need {needed:,} bytes; {room:,} are free"
                    raise DeviceFault("oom", device.name, detail)
            return {
                name: self._residence(name).buffers(self.runs, partial(distribute, table, by_name))
                for name, table in self.tables.items()
            }

    def evict(self) -> None:
        """Free the devices' copies, as soon as no running fit uses them."""
        for name in self.tables:
            self._residence(name).evict()

    def _residence(self, name: str) -> Residence:
        return getattr(self.holdings, name)

    def _needs(self, only_wanting: bool = False) -> Iterator[tuple[Device, int, int]]:
        """Each device, the bytes that it has yet to be sent, and its room."""
        needed: Counter[str] = Counter()
        for name, table in self.tables.items():
            for run in self._residence(name).missing(self.runs):
                if table.home is None or table.home.name != run.device:
                    needed[run.device] += run.rows * table.width * table.dtype.itemsize
        for device in self.devices:
            if needed[device.name] or not only_wanting:
                yield device, needed[device.name], device_room(device)


def with_rows(devices: Sequence[Device], shard_map: ShardMap) -> list[Device]:
    by_name = {device.name: device for device in devices}
    return [by_name[owner.device] for owner in shard_map.owners] if devices else []
