"""Rows put where they will be read. A placement never changes, so many fits can share it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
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

    def on_cpu(self) -> "Placement":
        return Placement(self.source, self.weights, moved_to_cpu(self.shard_map), [])

    def make_resident(self, streams: Sequence[Stream]) -> None:
        """Bring each device its rows, once. `streams` has one for each device."""
        if self.resident:
            return
        shards = by_device(self.shard_map)
        if self.source.home is None:
            buffers = self._upload(streams, shards)
        else:
            buffers = self._spread(self.source.home, streams, shards)
        resident = [
            DeviceRows(
                buffer,
                self._send_weights(stream, shard),
                shard.start,
                shard.rows,
                self.source.width,
            )
            for stream, shard, buffer in zip(streams, shards, buffers, strict=True)
        ]
        for stream in streams:
            stream.wait()  # other fits will read these rows on streams of their own
        self.resident = resident

    def _allocate(self, device: Device, shard: Shard) -> Buffer:
        size = shard.rows * self.source.width
        needed, free = size * self.source.dtype.itemsize, device.free_bytes()
        if needed > free:
            raise DeviceFault("oom", device.name, f"rows need {needed:,} bytes; {free:,} are free")
        return device.allocate(size, self.source.dtype)

    def _send_weights(self, stream: Stream, shard: Shard) -> Buffer | None:
        return None if self.weights is None else stream.send(self.weights[shard.start : shard.stop])

    def _upload(self, streams: Sequence[Stream], shards: Sequence[Shard]) -> list[Buffer]:
        host = self.source.on_host(streams[0].traffic)
        buffers = [self._allocate(s.device, part) for s, part in zip(streams, shards, strict=True)]
        upload_rows(host, self.source.width, streams, shards, buffers)
        return buffers

    def _spread(
        self, home: Device, streams: Sequence[Stream], shards: Sequence[Shard]
    ) -> list[Buffer]:
        """Rows that are on a device stay in place there, and go to others directly."""
        packer = Stream(home, streams[0].traffic)
        try:
            whole = self.source.at_home(packer)
            packer.wait()
        finally:
            packer.close()
        buffers = []
        for stream, shard in zip(streams, shards, strict=True):
            part = whole.part(shard.start * self.source.width, shard.stop * self.source.width)
            buffers.append(part if stream.device is home else self._allocate(stream.device, shard))
            if stream.device is not home:
                stream.copy(buffers[-1], part)
        return buffers
