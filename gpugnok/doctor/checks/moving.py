"""Packing a device's columns into rows, and merging accumulators."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from gpugnok.data.encoding.schema import Encoding
from gpugnok.data.inputs import as_table
from gpugnok.data.tables.host import HostTable
from gpugnok.doctor.parity import Verdict, difference
from gpugnok.engine.devices import choose_devices
from gpugnok.engine.executors.allreduce import ring
from gpugnok.kernels.runtime.device import Device
from gpugnok.kernels.runtime.stream import Stream, Traffic


def _check(device: str) -> Iterator[Verdict]:
    first = choose_devices(device, 1, None)[0]
    yield "packing columns", _check_packing(first)
    yield "merging accumulators", _check_merging(first)


def _check_packing(device: Device) -> str | None:
    values = np.arange(70 * 37, dtype=np.int16).reshape(70, 37)
    encoding = Encoding(np.tile([0.0, 3.0, 0.1], (37, 1)), np.dtype(np.float32))
    expected = np.empty(values.shape, np.float32)
    HostTable(values).encoded(encoding).read_into(0, expected)
    with closing(Stream(device, Traffic())) as stream:
        sent = stream.send(values)
        stream.wait()
        table = as_table(device.export(sent, values.shape)).encoded(encoding)
        return difference(stream.fetch(table.at_home(stream)), expected.ravel())


def _check_merging(device: Device) -> str | None:
    """Three streams stand in for three ranks, so that one device is enough."""
    partials = np.random.default_rng(0).integers(0, 2**64, (3, 700), np.uint64)
    streams = [Stream(device, Traffic()) for _ in partials]
    accumulators = [stream.send(partial) for stream, partial in zip(streams, partials, strict=True)]
    ring(streams, accumulators, "sum")
    merged = [stream.fetch(total) for stream, total in zip(streams, accumulators, strict=True)]
    return difference(merged, [partials.sum(axis=0)] * 3)


CHECKS = [_check]
