"""Running ops on devices: launch on all, and wait only when a result is wanted."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.engine.executors import allreduce
from gpugnok.engine.executors.base import FRUGAL, RESIDENT, Crowded, run_alone
from gpugnok.engine.executors.contexts import ResidentSite, Site
from gpugnok.engine.executors.streaming import StreamedSite
from gpugnok.engine.memory.capacity import device_room
from gpugnok.engine.memory.host_rows import HostRows
from gpugnok.engine.placement import Placement
from gpugnok.engine.report import Tally
from gpugnok.engine.shards import LOCAL
from gpugnok.errors import DeviceFault
from gpugnok.kernels.common.merging import merge_totals
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.launching import (
    DevicePass,
    DeviceRows,
    Launcher,
    Parameters,
    launch_rounds,
    launcher,
    parameters,
    upcoming,
)
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.base import Derivation, Field, Op, Reduction, Rounds, Totalling, import_backend

# Streaming cannot help a device whose rows and fields are less than this part of its free room.
_WORTH_STREAMING = 1 / 8
_NO_CELLS = np.empty(0, np.uint64)

#: Each device's copy of an op's totals.
Copies = list[Buffer]


@dataclass(frozen=True, eq=False)
class _Plan:
    """What holds for all ops of a type."""

    launch: Launcher
    parameters: Callable[[Op, DeviceRows], Parameters]
    has_totals: bool
    merges: bool
    derives: bool
    has_rounds: bool


class DeviceExecutor:
    def __init__(
        self, placement: Placement, tally: Tally, thrift: int = RESIDENT, first_rank: int = 0
    ) -> None:
        self._placement, self._tally = placement, tally
        self._thrift, self._first_rank = thrift, first_rank
        self._streams: list[Stream] = []
        self._all_reduce: allreduce.AllReduce | None = None
        self._sites: list[Site] = []
        self._fields: set[Field] = set()
        self._plans: dict[type[Op], _Plan] = {}
        self._deselect: Callable[[], None] | None = None
        #: A site that has the whole table in one piece. No other is compared with it, so the
        #: host's clock times it, from the first launch after a wait, and it needs no events.
        self._lone: ResidentSite | None = None
        self._shares: list[float] = []
        self._busy_since: float | None = None
        try:
            self._open()
        except BaseException as error:
            self.close()
            self._refuse_if_crowded(error)
            raise

    def _open(self) -> None:
        placement, traffic = self._placement, self._tally.traffic
        self._deselect = placement.devices[0].select()
        self._streams += [Stream(device, traffic, batched=True) for device in placement.devices]
        if self._thrift == RESIDENT:
            resident = placement.make_resident(self._streams)
            sites = [ResidentSite(stream, placement, resident) for stream in self._streams]
            self._sites += sites
            if len(placement.runs) == 1 and placement.shard_map[0].worker == LOCAL:
                (self._lone,) = sites
                self._shares = [shard.rows / sites[0].count for shard in placement.shard_map]
            return
        placement.evict()
        hosts = {name: table.on_host(traffic) for name, table in placement.tables.items()}
        frugal = self._thrift == FRUGAL
        self._sites += [StreamedSite(stream, placement, hosts, frugal) for stream in self._streams]
        self._tally.streamed = [True] * len(placement.shard_map)

    def _refuse_if_crowded(self, error: BaseException) -> None:
        if not isinstance(error, DeviceFault) or error.kind != "oom" or self._thrift == FRUGAL:
            return
        placement, dtype = self._placement, self._placement.source.dtype
        fields = sum(math.prod(f.shape) * f.dtype_beside(dtype).itemsize for f in self._fields)
        rows = sum(run.rows for run in placement.runs if run.device == error.device)
        rooms = [device_room(d) for d in placement.devices if d.name == error.device]
        if rooms and rows * (placement.row_bytes + fields) >= _WORTH_STREAMING * rooms[0]:
            raise Crowded(error.device, error.detail, self._thrift + 1) from None

    def run(self, op: Op, given: Sequence[Copies]) -> Copies:
        plan = self._plans.get(type(op)) or self._plan(op)
        if plan.has_rounds:
            return run_alone(self.rounds(op, given, shared=False))  # type: ignore[arg-type]
        try:
            if self._lone is not None:
                return self._run_whole(op, plan, given, self._lone)
            self._fields.update(op.writes)
            totals = self._zeros(op)
            launches = [self._launches(op, at, totals, given) for at in range(len(self._sites))]
            # Devices take turns, piece by piece, so that all are busy while rows stream.
            turns = zip_longest(*launches, fillvalue=0)
            self._tally.traffic.passes += max(map(max, turns), default=0)
            if plan.merges and len(self._sites) > 1:
                self._merger().start(totals, op.merge)  # type: ignore[attr-defined]
        except DeviceFault as fault:
            self._refuse_if_crowded(fault)
            raise
        return totals

    def expect(self, op: Op) -> None:
        if type(op) not in self._plans:
            self._plan(op)

    def _plan(self, op: Op) -> _Plan:
        """The first op of a type also starts the builds of the kernels that will follow it."""
        kinds = (isinstance(op, kind) for kind in (Totalling, Reduction, Derivation, Rounds))
        plan = self._plans[type(op)] = _Plan(
            launcher(type(op)), parameters.dispatch(type(op)), *kinds
        )
        if (kernels := upcoming.dispatch(type(op))) is not upcoming.dispatch(Op):
            site = self._sites[0]
            site.stream.device.build_ahead(kernels(op, site.outline()))
        return plan

    def _run_whole(
        self, op: Any, plan: _Plan, given: Sequence[Copies], site: ResidentSite
    ) -> Copies:
        if self._busy_since is None:
            self._busy_since = time.perf_counter()
        key, arrays = plan.parameters(op, site.whole)
        key = None if key is None or given else (plan, key)
        if key is not None and (replayed := site.stream.replay(key, arrays)) is not None:
            self._tally.traffic.passes += replayed[1]
            return [replayed[0]]
        self._fields.update(op.writes)
        if key is None:
            stream, own = site.stream, [copies[0] for copies in given]
            totals = stream.zeros(op.cells, np.uint64) if plan.has_totals else None
            sent = [stream.send(array) for array in arrays]
            self._tally.traffic.passes += self._launch_whole(op, site, own, sent, totals)
            return [] if totals is None else [totals]
        launch = partial(self._launch_whole, op, site, ())
        totals, passes = site.stream.record(key, arrays, op.cells, launch)
        self._tally.traffic.passes += passes
        return [totals]

    def _launch_whole(
        self,
        op: Op,
        site: ResidentSite,
        given: Sequence[Buffer],
        sent: Sequence[Buffer],
        totals: Buffer | None,
    ) -> int:
        site.make_fields(op)
        rest = totals, given, self._first_rank, None, sent
        return self._plans[type(op)].launch(
            op, DevicePass(site.stream, site.whole, site.fields, *rest)
        )

    def _zeros(self, op: Op) -> Copies:
        if not isinstance(op, Totalling):
            return []
        return [stream.zeros(op.cells, np.uint64) for stream in self._streams]

    def _launches(self, op: Op, at: int, totals: Copies, given: Sequence[Copies]) -> Iterator[int]:
        site, own, plan = self._sites[at], [copies[at] for copies in given], self._plans[type(op)]
        rest = totals[at] if totals else None, own, self._first_rank + at
        if plan.derives:
            began = site.stream.timestamp()
            yield plan.launch(op, DevicePass(site.stream, site.rows(0, 0, {}), {}, *rest))
            site.spans.append((began, site.stream.timestamp()))
            return
        for rows, fields in site.pieces(op):
            sent = [site.stream.send(array) for array in plan.parameters(op, rows)[1]]
            yield plan.launch(op, DevicePass(site.stream, rows, fields, *rest, None, sent))

    def rounds(
        self, op: Rounds[Any], given: Sequence[Copies], shared: bool
    ) -> Generator[Array, None, Copies]:
        try:
            timed = self._sites if self._lone is None else []
            starts = [site.stream.timestamp() for site in timed]
            self._busy_since = self._busy_since or time.perf_counter()
            totals = self._zeros(op)
            chains = [self._chain(op, at, totals[at], given) for at in range(len(self._sites))]
            for number, cells in enumerate(zip(*chains, strict=True)):
                if len(cells) > 1:
                    self._merger().start_round(cells, number)
                if not shared:
                    yield _NO_CELLS
                    continue
                yield (merged := self._fetch(cells))
                for stream, own in zip(self._streams, cells, strict=True):
                    stream.copy(own, stream.send(merged))
        except DeviceFault as fault:
            self._refuse_if_crowded(fault)
            raise
        for site, began in zip(timed, starts, strict=True):
            site.spans.append((began, site.stream.timestamp()))
        self._tally.traffic.passes += 1
        return totals

    def _chain(
        self, op: Rounds[Any], at: int, totals: Buffer, given: Sequence[Copies]
    ) -> Iterator[Buffer]:
        """One device's rounds. Each of its runs has a chain of its own, and all end alike."""
        site, own, chains = self._sites[at], [copies[at] for copies in given], []
        stream, rank = site.stream, self._first_rank + at
        import_backend(type(op), "gpugnok.kernels", launch_rounds.registry)
        for rows, page in site.paged():
            chains.append(launch_rounds(op, DevicePass(stream, rows, {}, totals, own, rank, page)))
            if len(chains) < len(site.runs):
                totals = stream.zeros(op.cells, np.uint64)  # only the first chain's are used
        for cells, *others in zip(*chains, strict=True):
            for other in others:
                merge_totals(stream, other, cells, "sum")
            yield cells
            for other in others:
                stream.copy(other, cells)

    def _merger(self) -> allreduce.AllReduce:
        self._all_reduce = self._all_reduce or allreduce.AllReduce(self._streams)
        return self._all_reduce

    def fetch_totals(self, started: Copies) -> Array:
        lone = self._lone
        totals = self._fetch(started) if lone is None else lone.stream.fetch(started[0])
        self._book_time()
        return totals

    def _fetch(self, copies: Sequence[Buffer]) -> Array:
        deadline = None if self._all_reduce is None else allreduce.DEADLINE
        for stream in self._streams[1:]:
            stream.wait(deadline)
        totals = self._streams[0].fetch(copies[0], deadline=deadline)
        if self._all_reduce is not None:
            self._all_reduce.finished()
        return totals

    def fetch_field(self, field: Field) -> HostRows:
        dtype = field.dtype_beside(self._placement.source.dtype)
        values = HostRows(field.shape, dtype, self._placement.spans)
        for site in self._sites:
            site.fetch_field(field, values)
        self._book_time()
        return values

    def export_field(self, field: Field) -> Any:
        """A field as a device array, if one device has all of it; else None."""
        site = self._sites[0]
        if len(self._sites) > 1 or not isinstance(site, ResidentSite):
            return None
        site.stream.wait()
        self._book_time()
        return site.stream.device.export(site.fields[field], (site.count, *field.shape))

    def lend(self, field: Field) -> list[Buffer] | None:
        sites = [site for site in self._sites if isinstance(site, ResidentSite)]
        return [site.fields[field] for site in sites] or None

    def borrow(self, field: Field, lent: Any) -> bool:
        sites = [site for site in self._sites if isinstance(site, ResidentSite)]
        if not sites or not isinstance(lent, list):
            return False
        for site, buffer in zip(sites, lent, strict=True):
            site.forget(field)
            site.fields[field] = buffer
        return True

    def forget(self, field: Field) -> None:
        self._fields.discard(field)
        for site in self._sites:
            site.forget(field)

    def close(self) -> None:
        if self._all_reduce is not None:
            self._all_reduce.close()
        for site in self._sites:
            site.close()
        self._sites.clear()
        self._lone = None
        for stream in self._streams:
            stream.close()
        if self._deselect is not None:
            self._deselect()
            self._deselect = None

    def _book_time(self) -> None:
        """A device's partitions share each launch, so they share its time, by their rows."""
        if self._lone is None:
            busy = {s.stream.device.name: s.busy_seconds() / s.count for s in self._sites}
            for partition, shard in enumerate(self._placement.shard_map):
                self._tally.seconds[partition] += shard.rows * busy.get(shard.device, 0.0)
        elif self._busy_since is not None:
            seconds, self._busy_since = time.perf_counter() - self._busy_since, None
            for partition, share in enumerate(self._shares):
                self._tally.seconds[partition] += seconds * share
