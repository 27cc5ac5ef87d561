"""Running ops on devices: launch on all, and wait only when a result is wanted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.engine import allreduce
from gpugnok.engine.placement import Placement
from gpugnok.engine.progress import stop_if_cancelled
from gpugnok.engine.report import Tally
from gpugnok.engine.transfers import download
from gpugnok.kernels.launching import DevicePass, DeviceRows
from gpugnok.kernels.registry import launch, launch_rounds
from gpugnok.kernels.runtime import Buffer, Event
from gpugnok.kernels.stream import Stream
from gpugnok.ops.base import Field, Op, Reduction, Rounds, Totalling


@dataclass
class _Site:
    """One fit's share of one device."""

    stream: Stream
    rows: DeviceRows
    fields: dict[Field, Buffer] = field(default_factory=dict)
    #: The start and end of each op whose time is not yet booked.
    spans: list[tuple[Event, Event]] = field(default_factory=list)


class DeviceExecutor:
    def __init__(self, placement: Placement, tally: Tally) -> None:
        self._placement, self._tally = placement, tally
        self._streams: list[Stream] = []
        self._all_reduce: allreduce.AllReduce | None = None
        self._sites: list[_Site] = []
        try:
            self._streams += [Stream(device, tally.traffic) for device in placement.devices]
            placement.make_resident(self._streams)
        except BaseException:
            self.close()
            raise
        self._sites = [_Site(*pair) for pair in zip(self._streams, placement.resident, strict=True)]

    def run(self, op: Op, given: Sequence[list[Buffer]]) -> list[Buffer]:
        shares = [self._share(op, given, rank) for rank in range(len(self._sites))]
        starts = [stream.queue.record() for stream in self._streams]
        if isinstance(op, Rounds):
            self._run_rounds(op, shares)
            self._tally.traffic.passes += 1
        else:
            self._tally.traffic.passes += max(launch(op, share) for share in shares)
        for site, began in zip(self._sites, starts, strict=True):
            site.spans.append((began, site.stream.queue.record()))
        totals = [share.totals for share in shares if share.totals is not None]
        if isinstance(op, Reduction) and len(self._sites) > 1:
            self._merger().start(totals, op.merge)
        return totals

    def _share(self, op: Op, given: Sequence[list[Buffer]], rank: int) -> DevicePass:
        site = self._sites[rank]
        stream, rows = site.stream, site.rows
        for written in op.writes:
            if written not in site.fields:
                size = rows.count * math.prod(written.shape)
                dtype = written.dtype_beside(rows.dtype)
                site.fields[written] = stream.device.allocate(size, dtype)
        cells = stream.zeros(op.cells, np.uint64) if isinstance(op, Totalling) else None
        own = [copies[rank] for copies in given]
        return DevicePass(stream, rows, site.fields, cells, own, rank)

    def _run_rounds(self, op: Rounds[Any], shares: Sequence[DevicePass]) -> None:
        rounds = zip(*(launch_rounds(op, share) for share in shares), strict=True)
        for number, cells in enumerate(rounds):
            if len(cells) > 1:
                self._merger().start_round(cells, number)
            stop_if_cancelled()

    def _merger(self) -> allreduce.AllReduce:
        self._all_reduce = self._all_reduce or allreduce.AllReduce(self._streams)
        return self._all_reduce

    def fetch_totals(self, started: list[Buffer]) -> Array:
        deadline = None if self._all_reduce is None else allreduce.DEADLINE
        for stream in self._streams[1:]:
            stream.wait(deadline)
        totals = self._streams[0].fetch(started[0], deadline=deadline)
        if self._all_reduce is not None:
            self._all_reduce.finished()
        self._book_time()
        return totals

    def fetch_field(self, field: Field) -> Array:
        source = self._placement.source
        values = np.empty((source.count, *field.shape), field.dtype_beside(source.dtype))
        for site in self._sites:
            part = values[site.rows.first_row : site.rows.first_row + site.rows.count]
            download(site.stream, site.fields[field], part.reshape(-1))
        self._book_time()
        return values

    def export_field(self, field: Field) -> Any:
        """A field as a device array. The rows must all be on one device."""
        (site,) = self._sites
        site.stream.wait()
        self._book_time()
        return site.stream.device.export(site.fields[field], (site.rows.count, *field.shape))

    def forget(self, field: Field) -> None:
        for site in self._sites:
            site.fields.pop(field, None)

    def close(self) -> None:
        if self._all_reduce is not None:
            self._all_reduce.close()
        self._sites.clear()
        for stream in self._streams:
            stream.close()

    def _book_time(self) -> None:
        """A device's partitions share each launch, so they share its time, by their rows."""
        busy = {}
        for site in self._sites:
            seconds = sum(site.stream.queue.seconds_between(*span) for span in site.spans)
            busy[site.stream.device.name] = seconds / site.rows.count
            site.spans.clear()
        for partition, shard in enumerate(self._placement.shard_map):
            self._tally.seconds[partition] += shard.rows * busy.get(shard.device, 0.0)
