"""Giving workers their rows, keeping standby copies of them, and checking what is loaded again."""

import uuid
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from gpugnok.arrays import BLOCK_ROWS
from gpugnok.engine.cluster.messages import Command
from gpugnok.engine.cluster.shard_store import Cut, Holder, Load, copy_name
from gpugnok.engine.cluster.worker_group import WorkerGroup
from gpugnok.engine.memory.residence import DeviceCopies
from gpugnok.engine.shards import Shard, ShardMap
from gpugnok.engine.source import STEP_BYTES, Portion, RowSource, in_steps, row_bytes
from gpugnok.errors import InputError
from gpugnok.kernels.runtime.stream import Traffic


@dataclass
class _Record:
    """What the workers have of one table."""

    name: str
    #: Each run's worker, first row and version.
    loaded: set[tuple[str, int, int]] = field(default_factory=set)
    fingerprints: dict[Cut, str] = field(default_factory=dict)
    #: By a shard's first row, its standby copy. `append` may since have shortened the shard.
    copies: dict[int, Shard] = field(default_factory=dict)


@dataclass(frozen=True)
class _Order:
    """Runs of one table for their workers to load."""

    load: Load
    source: RowSource
    shape: tuple[int, ...]
    runs: Sequence[Shard]

    def reservations(self) -> dict[str, list[Command]]:
        def command(worker: str) -> Command:
            if self.source.sparse is not None:
                return "reserve_sparse", self.load, self.source.width, self.source.dtype
            own = [run for run in self.runs if run.worker == worker]
            return "reserve", self.load, self.shape, self.source.dtype, own

        return {run.worker: [command(run.worker)] for run in self.runs}


class Loader:
    def __init__(self, group: WorkerGroup, replicas: int) -> None:
        self.group, self._replicas = group, replicas
        self._records: dict[str, _Record] = {}
        #: By a shard's first row, the worker that keeps the copies of it, in all tables.
        self._standbys: dict[int, str] = {}

    def fingerprints(self, table: str) -> dict[Cut, str]:
        return self._records.get(table, _Record(table)).fingerprints

    def standbys(self, table: str, shard_map: ShardMap) -> dict[int, str]:
        """For each partition that has a copy on a live worker, that worker."""
        record = self._records.get(table, _Record(table))
        copies = {at: self._copy(record, shard) for at, shard in enumerate(shard_map) if shard.rows}
        return {at: copy.worker for at, copy in copies.items() if copy is not None}

    def supply(
        self,
        residence: DeviceCopies,
        source: RowSource,
        shape: tuple[int, ...],
        shard_map: ShardMap,
    ) -> None:
        """Load each run that its owner lacks. The workers keep it while `residence` lives."""
        table = residence.name
        with self.group.lock:
            if table not in self._records:
                self._records[table] = _Record(table)
                weakref.finalize(residence, _drop, weakref.ref(self), table).atexit = False
            record, runs = self._records[table], shard_map.runs()
            missing = [run for run in runs if _key(run) not in record.loaded]
            copied = [r for r in missing if all(self._copy(record, s) for s in _in(r, shard_map))]
            if copied:
                order = _Order(Load(table, uuid.uuid4().hex), source, shape, copied)
                shards = [shard for run in copied for shard in _in(run, shard_map)]
                holders = {
                    s: Holder(record.copies[s.start].worker, copy_name(table, s)) for s in shards
                }
                self._pull([(order, holders)])
                self._commit(record, order, shard_map)
            if unread := [run for run in missing if run not in copied]:
                order = _Order(Load(table, uuid.uuid4().hex), source, shape, unread)
                self._read(order)
                self._commit(record, order, shard_map)
            if self._replicas > 1:
                self._replicate(record, source, shape, shard_map)

    def discard(self, table: str, start: int) -> None:
        """Have the runs from this row on loaded anew when they are next needed."""
        with self.group.lock:
            if (record := self._records.get(table)) is not None:
                record.loaded = {key for key in record.loaded if key[1] < start}
                record.copies = {top: copy for top, copy in record.copies.items() if top < start}
                for cut in [cut for cut in record.fingerprints if cut[0] >= start]:
                    del record.fingerprints[cut]

    def verify(self, table: str, cut: Cut, fingerprint: str) -> None:
        """Rows that are loaded again must be those that were loaded first."""
        if self._records[table].fingerprints.setdefault(cut, fingerprint) != fingerprint:
            raise InputError(
                f"the rows from {cut[0]:,} up to {cut[1]:,} were read again, and have changed; "
                "a source must give the same rows each time"
            )

    def _commit(self, record: _Record, order: _Order, shard_map: ShardMap) -> None:
        """`append` cuts a short last block off its shard, so both parts get a fingerprint too."""
        cuts = defaultdict[str, set[Cut]](set)
        for run in order.runs:
            own = cuts[run.worker]
            own.update(c for c in record.fingerprints if run.start <= c[0] and c[1] <= run.stop)
            for shard in _in(run, shard_map):
                own.add((shard.start, shard.stop))
                if shard.start < (end := shard.stop - shard.stop % BLOCK_ROWS) < shard.stop:
                    own.update([(shard.start, end), (end, shard.stop)])
        listed = {worker: sorted(own, key=_widest_first) for worker, own in cuts.items()}
        answers = self.group.call({w: [("commit", order.load, own)] for w, own in listed.items()})
        for worker, asked in listed.items():
            for cut, found in zip(asked, answers[worker], strict=True):
                self.verify(record.name, cut, found)
        if order.load.table == record.name:
            record.loaded.update(map(_key, order.runs))

    def _read(self, order: _Order) -> None:
        """Workers read what they can for themselves, and the client sends the rest."""
        load, source, commands = order.load, order.source, order.reservations()
        gaps = defaultdict[str, list[tuple[Shard, int, int]]](list)
        chunks: list[tuple[str, Portion]] = []
        for run in order.runs:
            done = run.start
            for portion in () if source.sparse else source.portions(run.start, run.stop):
                gaps[run.worker].append((run, done, portion.start))
                if portion.chunk is None:
                    commands[run.worker].append(("read", load, portion))
                else:
                    chunks.append((run.worker, portion))
                done = portion.stop
            gaps[run.worker].append((run, done, run.stop))
        self.group.call(commands)
        if chunks:
            self.group.compute(load, chunks)

        unread = {w: [gap for gap in own if gap[1] < gap[2]] for w, own in gaps.items()}
        sparse = source.sparse
        host = source.on_host(Traffic()) if sparse is None and any(unread.values()) else None

        def puts(ranges: Sequence[tuple[Shard, int, int]]) -> Iterator[list[Command]]:
            for run, start, stop in ranges:
                if sparse is not None:
                    for _, step in sparse.steps(start, stop, STEP_BYTES):
                        yield [("put_sparse", load, run, step)]
                elif host is not None:
                    yield from (
                        [("put", load, *own)] for own in in_steps(host, source, start, stop)
                    )

        for turn in zip_longest(*map(puts, unread.values())):
            self.group.call({worker: own for worker, own in zip(unread, turn, strict=True) if own})

    def _pull(self, orders: Sequence[tuple[_Order, Mapping[Shard, Holder]]]) -> None:
        """The holders are called first, as the client learns of a death sooner than a worker."""
        commands = defaultdict[str, list[Command]](list)
        for order, holders in orders:
            for worker, own in _pulls(order, holders).items():
                commands[worker] += own
        self.group.call({h.worker: [] for _, holders in orders for h in holders.values()})
        self.group.call(commands)

    def _copy(self, record: _Record, shard: Shard) -> Shard | None:
        copy = record.copies.get(shard.start)
        usable = copy and copy.stop >= shard.stop and copy.worker not in self.group.lost
        return copy if usable else None

    def _replicate(
        self, record: _Record, source: RowSource, shape: tuple[int, ...], shard_map: ShardMap
    ) -> None:
        """Copy each shard from its owner to another worker, unless one has it already."""
        wanted = []
        for shard in (shard for shard in shard_map if shard.rows):
            if (copy := self._copy(record, shard)) is not None and copy.worker == shard.worker:
                del record.copies[shard.start]  # it has taken the shard over
                self.group.call({copy.worker: [("drop", copy_name(record.name, shard))]})
            if not self._copy(record, shard) and (standby := self._standby(shard)):
                load = Load(copy_name(record.name, shard), uuid.uuid4().hex)
                order = _Order(load, source, shape, [replace(shard, worker=standby)])
                wanted.append((order, {shard: Holder(shard.worker, record.name)}))
        if wanted:
            self._pull(wanted)
        for order, _ in wanted:
            self._commit(record, order, shard_map)
            record.copies[order.runs[0].start] = order.runs[0]

    def _standby(self, shard: Shard) -> str | None:
        """Another worker: on another host if there is one, and then with the fewest copies."""
        from distributed.comm import get_address_host as host

        others = [worker for worker in self.group.workers if worker != shard.worker]
        if not others:
            return None
        if self._standbys.get(shard.start) not in others:
            # Ties go to the owner's successor, so that copies go round in a ring.
            others.sort(key=lambda worker: (worker < shard.worker, worker))
            kept, home = Counter(self._standbys.values()), host(shard.worker)
            self._standbys[shard.start] = min(others, key=lambda w: (host(w) == home, kept[w]))
        return self._standbys[shard.start]


def _pulls(order: _Order, holders: Mapping[Shard, Holder]) -> dict[str, list[Command]]:
    """The commands by which workers take their runs' shards from those that hold them."""
    commands, step = order.reservations(), max(STEP_BYTES // row_bytes(order.source), 1)
    for run in order.runs:
        for shard in _in(run, list(holders)):
            for top in range(shard.start, shard.stop, step):
                cut = top, min(top + step, shard.stop)
                commands[run.worker].append(("pull", order.load, run, holders[shard], cut))
    return commands


def _in(run: Shard, shards: ShardMap | Sequence[Shard]) -> list[Shard]:
    return [shard for shard in shards if shard.rows and run.start <= shard.start < run.stop]


def _widest_first(cut: Cut) -> tuple[int, int]:
    return cut[0], -cut[1]


def _key(run: Shard) -> tuple[str, int, int]:
    return run.worker, run.start, run.version


def _drop(reference: weakref.ref[Loader], table: str) -> None:
    if (loader := reference()) is not None:
        del loader._records[table]
        loader.group.post(loader.group.workers, ("drop", table))
