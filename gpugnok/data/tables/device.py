"""Tables that are already on a device, taken through the CUDA array interface."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.host import HostTable
from gpugnok.errors import InputError, NoRows
from gpugnok.kernels.common.packing import pack_rows
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.discovery import device_holding
from gpugnok.kernels.runtime.kernel import C_TYPES
from gpugnok.kernels.runtime.stream import Stream, Traffic


@dataclass(frozen=True)
class DeviceArray:
    """Another library's array. `memory` spans all of it, and keeps it alive."""

    memory: Buffer
    #: Bytes from the start of `memory` to the first element; above zero if a stride is negative.
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    @classmethod
    def adopt(cls, array: Any, title: str) -> Self:
        interface = array.__cuda_array_interface__
        shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
        if dtype.name not in C_TYPES or not dtype.isnative:
            raise InputError(f"{title} has type {dtype}; cast it to float32 or float64")
        if interface.get("mask") is not None:
            raise InputError(f"{title} has masked values; fill them or drop their rows")
        if 0 in shape:
            raise NoRows(f"{title} is empty: its shape is {shape}")
        packed = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        strides, address = tuple(interface.get("strides") or packed), interface["data"][0]
        if any(step % dtype.itemsize for step in (address, *strides)):
            raise InputError(f"{title} is not aligned for {dtype}; pass a copy")
        reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        offset, span = -sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches))
        device = device_holding(address)
        memory = Buffer(device, address - offset, span + dtype.itemsize, np.dtype("u1"), array)
        return cls(memory, offset, shape, strides, dtype)

    def download(self, traffic: Traffic) -> Array:
        """A host copy. It needs no device memory, so it works when that has run out."""
        with closing(Stream(self.memory.device, traffic)) as stream:
            stream.device.synchronize()
            content = stream.fetch(self.memory)
        return np.ndarray(self.shape, self.dtype, content, self.offset, self.strides)


class DeviceTable(Table):
    def __init__(self, arrays: Sequence[DeviceArray], names: Sequence[str] | None = None) -> None:
        """Of one matrix, or of one vector for each column."""
        self._arrays, first = arrays, arrays[0]
        self.home = first.memory.device
        if any(array.memory.device is not self.home for array in arrays):
            raise InputError("the columns are on different devices; move them to one")
        self._is_matrix = len(first.shape) == 2
        types = [first.dtype] * first.shape[1] if self._is_matrix else [a.dtype for a in arrays]
        super().__init__(first.shape[0], types, names)

    def column(self, column: int) -> Array:
        if self._is_matrix:
            return self._arrays[0].download(Traffic())[:, column].astype(np.float64)
        return self._arrays[column].download(Traffic()).astype(np.float64)

    def on_host(self, traffic: Traffic) -> HostTable:
        copies = [array.download(traffic) for array in self._arrays]
        table = HostTable(copies[0] if self._is_matrix else [[c] for c in copies], self.names)
        return table.encoded(self.encoding)

    def at_home(self, stream: Stream) -> Buffer:
        # Not every library says which stream is still writing its array, so wait for them all.
        stream.device.synchronize()
        stream.traffic.syncs += 1
        first, size = self._arrays[0], self.count * self.width
        if self._usable_in_place():
            return Buffer(stream.device, first.memory.address, size, self.dtype, first.memory.owner)

        starts = np.array([array.memory.address + array.offset for array in self._arrays])
        if self._is_matrix:
            starts = starts + first.strides[1] * np.arange(self.width)
        strides = np.broadcast_to([array.strides[0] for array in self._arrays], self.width)
        addresses = np.column_stack([starts, strides, np.arange(self.width)]).astype(np.int64)
        rows = stream.device.allocate(size, self.dtype)
        memory = [array.memory for array in self._arrays]
        for dtype, columns in self.columns_by_type().items():
            pack_rows(stream, dtype, addresses[columns], memory, self.rules, rows)
        stream.traffic.passes += 1
        return rows

    def _usable_in_place(self) -> bool:
        first, item = self._arrays[0], self.dtype.itemsize
        if len(self._arrays) > 1 or self.encoding is not None or first.dtype != self.dtype:
            return False
        steps = zip(first.shape, first.strides, (self.width * item, item), strict=False)
        packed = all(length == 1 or stride == step for length, stride, step in steps)
        return packed and first.memory.address % 16 == 0
