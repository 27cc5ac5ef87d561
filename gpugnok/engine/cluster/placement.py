"""A table's shards on workers, and where they go when a worker is lost."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from gpugnok.arrays import Array
from gpugnok.config import current_config
from gpugnok.engine.cluster.link import Link
from gpugnok.engine.cluster.loading import Loader
from gpugnok.engine.cluster.shard_store import Layout
from gpugnok.engine.cluster.worker_group import NcclFault, WorkerDeviceFault, WorkerGroup
from gpugnok.engine.devices import check_partitions, choose_devices, parse_device
from gpugnok.engine.placement import Placement
from gpugnok.engine.report import fault_entry
from gpugnok.engine.shards import CPU, Owner, Shard, ShardMap, shares_by_room
from gpugnok.engine.source import RowSource, fingerprint, table_bytes
from gpugnok.errors import DeviceError, DeviceFault, FallbackWarning, warn

_LOCALLY = "finishing on this machine"


def place(
    source: RowSource, weights: Array | None, partitions: int | str, device: str, replicas: int = 1
) -> Placement:
    """Place rows on the cluster that holds them or is configured, or else in this process."""
    cluster = source.cluster or current_config().cluster
    if cluster is None or source.home is not None:
        return Placement.plan(source, weights, partitions, device)
    check_partitions(partitions)
    parse_device(device)
    try:
        return ClusterPlacement.across(cluster, source, weights, partitions, device, replicas)
    except DeviceFault as fault:
        if current_config().on_fault == "raise":
            raise
        warn(f"{fault}; {_LOCALLY}", FallbackWarning)
        local = Placement.plan(source, weights, partitions, _local_device(device))
        return replace(local, faults=(fault_entry(fault, 0),))


@dataclass(eq=False)
class ClusterPlacement(Placement):
    loader: Loader = field(kw_only=True)
    #: The most devices to use, or None for all.
    most: int | None = field(kw_only=True)

    @classmethod
    def across(
        cls,
        cluster: Any,
        source: RowSource,
        weights: Array | None,
        partitions: int | str,
        device: str,
        replicas: int,
    ) -> "ClusterPlacement":
        """One partition, the default, would leave a cluster idle; so it means one per device."""
        group = WorkerGroup(Link(cluster), device)
        count = None if partitions in (1, "auto") else int(partitions)
        rooms = _most_free(group.refresh(wait=True), count, [])
        if not rooms:
            raise DeviceFault("lost", group.link.name, "it has no worker that answers")
        shares = shares_by_room(table_bytes(source), list(rooms.values()))
        shard_map = ShardMap.of(source.count, count or len(rooms), list(rooms), shares)
        return cls(source, weights, shard_map, [], loader=Loader(group, replicas), most=count)

    @property
    def group(self) -> WorkerGroup:
        return self.loader.group

    def latest(self) -> Placement:
        shard_map = self.shard_map
        while shard_map in self.group.successors:
            shard_map = self.group.successors[shard_map]
        return self if shard_map is self.shard_map else replace(self, shard_map=shard_map)

    def rooms(self) -> dict[Owner, int]:
        """The owners and their free bytes, including workers that have joined since."""
        with suppress(DeviceFault):
            if rooms := _most_free(self.group.refresh(), self.most, self.shard_map.owners):
                return rooms
        return dict.fromkeys(self.shard_map.owners, 0)  # the next fit reports the loss

    def free_bytes(self) -> int:
        rooms, rows = self.rooms(), self.shard_map.by_owner([s.rows for s in self.shard_map])
        loaded = bool(self.loader.fingerprints(self.holdings.rows.name))
        left = (rooms.get(o, 0) - (not loaded) * rows[o] * self.row_bytes for o in rows)
        return max(int(min(left)), 0)

    def fingerprinter(self) -> Callable[[Shard], str]:
        known = self.loader.fingerprints(self.holdings.rows.name)
        here = super().fingerprinter()
        return lambda shard: known.get((shard.start, shard.stop)) or here(shard)

    def discard(self, start: int) -> None:
        for name in self.tables:
            self.loader.discard(self.residence(name).name, start)

    def supply(self) -> Layout:
        """See that every owner has its shards, and every shard its standby copy if it needs one."""
        self.group.check(dict.fromkeys(owner.worker for owner in self.shard_map.owners))
        for name, table in self.tables.items():
            shape = () if name == "weights" else (table.width,)
            self.loader.supply(self.residence(name), table, shape, self.shard_map)
        names = {name: self.residence(name).name for name in self.tables}
        return Layout(self.shard_map, self.source.count, names)

    def after(self, fault: DeviceFault) -> tuple[Placement, str]:
        group = self.group
        with group.lock:
            if isinstance(fault, WorkerDeviceFault):
                group.on_cpu.add(fault.worker)
            group.nccl_works &= not isinstance(fault, NcclFault)
            placement, live = self.latest(), []
            with suppress(DeviceFault):
                live = list(group.refresh())
            if not live:
                return self._locally(), _LOCALLY
            standbys = self.loader.standbys(self.holdings.rows.name, placement.shard_map)
            if moves := _moves(placement.shard_map, live, standbys):
                group.successors[placement.shard_map] = placement.shard_map.moved(moves)
        if isinstance(fault, WorkerDeviceFault):
            return self.latest(), "that worker goes on with its CPU"
        if isinstance(fault, NcclFault):
            return self.latest(), "they go on through Dask's connections"
        if standbys and moves.keys() <= standbys.keys():
            return self.latest(), "its shards are taken over from their copies"
        return self.latest(), "its shards are rebuilt on the other workers"

    def _locally(self) -> Placement:
        ranks, table = len(self.shard_map.owners), self.holdings.rows.name
        for cut in self.loader.fingerprints(table).copy():
            if cut[1] <= self.source.count:
                self.loader.verify(table, cut, fingerprint(self.source, *cut))
        return self.on(choose_devices(_local_device(self.group.device), ranks, None))


def _local_device(device: str) -> str:
    """The `device` to finish on locally: the client of a GPU cluster may have no GPU."""
    try:
        choose_devices(device, 1, None)
    except DeviceError:
        return CPU
    return device


def _most_free(
    rooms: Mapping[Owner, int], most: int | None, first: list[Owner]
) -> dict[Owner, int]:
    chosen = sorted(rooms, key=lambda owner: (owner not in first, -rooms[owner]))[:most]
    return {owner: room for owner, room in rooms.items() if owner in chosen}


def _moves(shard_map: ShardMap, live: list[Owner], standbys: Mapping[int, str]) -> dict[int, Owner]:
    """Each orphan goes whole to the owner with the fewest rows: on its own worker if that lives,
    or else on the one that has its standby copy.

    Ops that are replayed have room for the owners they began with, so there must never be more.
    """
    rows = shard_map.by_owner([shard.rows for shard in shard_map])
    orphans = [at for at, shard in enumerate(shard_map) if shard.rows and shard.owner not in live]
    workers, copies = {shard_map[at].worker for at in orphans}, set(map(standbys.get, orphans))
    idle = sorted(
        (owner for owner in live if owner not in rows),
        key=lambda o: (o.worker not in workers, o.worker not in copies),
    )
    loads = {owner: count for owner, count in rows.items() if owner in live}
    loads |= dict.fromkeys(idle[: len(rows) - len(loads)], 0)
    moves = {}
    for at in orphans:
        shard = shard_map[at]
        moves[at] = min(
            loads, key=lambda o: (o.worker != shard.worker, o.worker != standbys.get(at), loads[o])
        )
        loads[moves[at]] += shard.rows
    return moves
