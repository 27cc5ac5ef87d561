"""A case's input, in each place where a contender may want it. Nothing is made until asked for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

import gpugnok as gg
from bench import memory
from bench.setting import Setting
from gpugnok.arrays import Array, DType
from gpugnok.fallback.runtime.pool import share_out
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.stream import Stream, Traffic

DTYPE = np.dtype(np.float32)

_CHUNK_ROWS = 1 << 16
# Rows are kept for later cases only while this many times their size is free.
_ROOM_TO_KEEP = 4


def tapering_cloud(out: Array, generator: np.random.Generator) -> None:
    """One Gaussian whose j-th column has a deviation of 1/j.

    With no clusters to find, no fit settles within a benchmark's iterations. A round cloud would
    do that too, but there rounding errors grow until they are as large as an iteration's move.
    """
    generator.standard_normal(out.shape, DTYPE, out)
    out /= np.arange(1, out.shape[1] + 1, dtype=DTYPE)


@dataclass(frozen=True)
class DeviceView:
    """Rows on a device, as any library takes them: through the CUDA array interface."""

    words: Buffer
    like: Array

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {**self.like.__array_interface__, "data": (self.words.address, False), "version": 3}


@dataclass(frozen=True)
class Rows:
    setting: Setting
    count: int
    width: int
    #: Draws one chunk of rows in place.
    fill: Callable[[Array, np.random.Generator], None] = tapering_cloud
    #: "C", "Fortran", or "strided" for every other column of an array twice as wide.
    layout: str = "C"
    #: The values are drawn in float32, whatever this is.
    dtype: DType = DTYPE

    @property
    def nbytes(self) -> int:
        return self.count * self.width * self.dtype.itemsize

    @cached_property
    def host(self) -> Array:
        values = self._drawn().astype(self.dtype, copy=False)
        if self.layout == "strided":
            return np.repeat(values, 2, axis=1)[:, ::2]
        return np.asfortranarray(values) if self.layout == "Fortran" else values

    def _drawn(self) -> Array:
        """The same values at any thread count, as each chunk has a generator of its own."""
        key = self.count, self.width, self.fill
        if key in self.setting.drawn:
            return self.setting.drawn[key]
        values = np.empty((self.count, self.width), DTYPE)

        def draw(tops: Iterator[int]) -> None:
            for top in tops:
                self.fill(values[top : top + _CHUNK_ROWS], np.random.default_rng([1, top]))

        share_out(range(0, self.count, _CHUNK_ROWS), draw, self.setting.threads)
        # Drawing takes longer than all of a device's fits.
        room = memory.available_bytes() or 0
        if self.setting.devices_only and room > _ROOM_TO_KEEP * values.nbytes:
            self.setting.drawn[key] = values
        return values

    @property
    def words(self) -> Array:
        """The values' bits, in the order in which they lie in memory."""
        if self.layout == "strided":
            raise ValueError("strided rows are not one run of memory")
        return self.host.ravel("K").view(np.uint32)

    @cached_property
    def dataset(self) -> gg.Dataset:
        return gg.Dataset(self.host, **self.setting.placement)

    @cached_property
    def on_device(self) -> DeviceView:
        """One copy on the first device, which the floor and the peers share."""
        stream = Stream(self.setting.devices[0], Traffic())
        words = stream.send(self.words)
        stream.wait()
        return DeviceView(words, self.host)

    @cached_property
    def cupy(self) -> Any:
        return self.setting.cupy().asarray(self.on_device)


def to_host(values: Any) -> Array:
    """A NumPy array, from one or from a device array."""
    return values.get() if hasattr(values, "__cuda_array_interface__") else np.asarray(values)
