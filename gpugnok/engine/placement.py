"""Rows put where they will be read. A placement never changes, so many fits can share it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Self

from gpugnok.arrays import Array, ceil_div
from gpugnok.config import current_config
from gpugnok.engine.devices import check_partitions, choose_devices
from gpugnok.engine.shards import CPU, Shard, ShardMap, by_device, moved_to_cpu
from gpugnok.engine.source import HostSource, RowSource
from gpugnok.errors import DeviceFault
from gpugnok.fallback.pool import share_out
from gpugnok.kernels.launching import DeviceRows
from gpugnok.kernels.runtime import Buffer, Device
from gpugnok.kernels.stream import STAGING_BYTES, Stream

# One thread cannot fill a pinned buffer as fast as the bus empties it, so several share the work.
_FILL_BYTES = 2 << 20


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
        host, width = self.source.on_host(streams[0].traffic), self.source.width
        buffers = [
            self._allocate(s.device, shard) for s, shard in zip(streams, shards, strict=True)
        ]
        step = max(STAGING_BYTES // (width * self.source.dtype.itemsize), 1)
        # Devices take turns, so that all their buses are busy at once.
        for tops in zip_longest(*(range(0, shard.rows, step) for shard in shards)):
            for stream, shard, buffer, top in zip(streams, shards, buffers, tops, strict=True):
                if top is not None:
                    target = buffer.part(top * width, min(top + step, shard.rows) * width)
                    stream.send_staged(target, partial(_fill, host, shard.start + top, width))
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


def _fill(host: HostSource, first: int, width: int, staged: Array) -> None:
    rows = staged.reshape(-1, width)
    step = ceil_div(_FILL_BYTES, rows[0].nbytes)

    def work(tops: Iterator[int]) -> None:
        for top in tops:
            host.read_into(first + top, rows[top : top + step])

    share_out(range(0, len(rows), step), work, current_config().thread_count)
