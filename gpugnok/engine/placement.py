"""Rows put where they will be read. A placement never changes, so many fits can share it."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Self

from gpugnok.arrays import Array
from gpugnok.engine.devices import check_partitions, choose_devices
from gpugnok.engine.shards import CPU, Shard, ShardMap, by_device, moved_to_cpu
from gpugnok.engine.source import RowSource
from gpugnok.engine.transfers import upload_rows
from gpugnok.errors import DeviceFault
from gpugnok.kernels.launching import DeviceRows
from gpugnok.kernels.runtime import Buffer, Device
from gpugnok.kernels.stream import Stream


@dataclass(eq=False)
class Placement:
    source: RowSource
    #: On the host, read-only, in the rows' type.
    weights: Array | None
    shard_map: ShardMap
    #: The devices that have rows, in row order. Empty for the CPU.
    devices: Sequence[Device]
    #: Each device's rows. Filled by the first run that needs them.
    resident: list[DeviceRows] = field(default_factory=list)
    #: What a supervised model predicts, in the rows' type.
    targets: RowSource | None = None
    #: The placement without targets, whose resident rows this one shares.
    base: "Placement | None" = None

    @classmethod
    def plan(
        cls, source: RowSource, weights: Array | None, partitions: int | str, device: str
    ) -> Self:
        check_partitions(partitions)
        count = None if isinstance(partitions, str) else int(partitions)
        devices = {d.name: d for d in choose_devices(device, count, source.home)}
        names = list(devices) or [CPU]
        shard_map = ShardMap.even(source.count, count or len(names), names)
        used = [devices[shard.device] for shard in by_device(shard_map)] if devices else []
        return cls(source, weights, shard_map, used)

    def with_targets(self, targets: RowSource) -> "Placement":
        return replace(self, resident=[], targets=targets, base=self)

    def on_cpu(self) -> "Placement":
        return replace(
            self, shard_map=moved_to_cpu(self.shard_map), devices=[], resident=[], base=None
        )

    def make_resident(self, streams: Sequence[Stream]) -> None:
        """Bring each device its rows, once. `streams` has one for each device."""
        if self.resident:
            return
        shards, source = by_device(self.shard_map), self.source
        if self.base is not None and self.targets is not None:
            self.base.make_resident(streams)
            pairs = zip(self.base.resident, _distribute(self.targets, streams, shards), strict=True)
            resident = [replace(rows, targets=targets) for rows, targets in pairs]
        else:
            resident = []
            buffers = _distribute(source, streams, shards)
            for stream, shard, values in zip(streams, shards, buffers, strict=True):
                part = slice(shard.start, shard.stop)
                weights = None if self.weights is None else stream.send(self.weights[part])
                resident.append(
                    DeviceRows(values, weights, shard.start, shard.rows, source.width, source.count)
                )
        for stream in streams:
            stream.wait()  # other fits will read these rows on streams of their own
        self.resident = resident


def _distribute(
    source: RowSource, streams: Sequence[Stream], shards: Sequence[Shard]
) -> list[Buffer]:
    """Each shard's rows on its stream's device. Rows that are there already stay in place."""
    home, traffic = source.home, streams[0].traffic
    # An emulated device and a real one can reach each other only through the host.
    if home is None or type(home) is not type(streams[0].device):
        buffers = [_allocate(source, s.device, at) for s, at in zip(streams, shards, strict=True)]
        upload_rows(source.on_host(traffic), source.width, streams, shards, buffers)
        return buffers

    with closing(Stream(home, traffic)) as packer:
        whole = source.at_home(packer)
        packer.wait()
    buffers = []
    for stream, shard in zip(streams, shards, strict=True):
        part = whole.part(shard.start * source.width, shard.stop * source.width)
        buffers.append(part if stream.device is home else _allocate(source, stream.device, shard))
        if stream.device is not home:
            stream.copy(buffers[-1], part)
    return buffers


def _allocate(source: RowSource, device: Device, shard: Shard) -> Buffer:
    size = shard.rows * source.width
    needed, free = size * source.dtype.itemsize, device.free_bytes()
    if needed > free:
        raise DeviceFault("oom", device.name, f"rows need {needed:,} bytes; {free:,} are free")
    return device.allocate(size, source.dtype)
