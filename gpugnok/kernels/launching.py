"""How an op finds its launcher, and what the launcher is handed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import singledispatch

from gpugnok.arrays import DType
from gpugnok.kernels.runtime import Buffer
from gpugnok.kernels.stream import Stream
from gpugnok.ops.base import Field, Op


@dataclass(frozen=True)
class DeviceRows:
    """Consecutive rows in one device's memory, starting at a block and on 16 bytes."""

    values: Buffer
    weights: Buffer | None
    first_row: int
    count: int
    width: int

    @property
    def dtype(self) -> DType:
        return self.values.dtype


@dataclass(frozen=True)
class DevicePass:
    stream: Stream
    rows: DeviceRows
    fields: Mapping[Field, Buffer]
    #: Zeroed cells for a reduction, else None.
    totals: Buffer | None


@singledispatch
def launch(op: Op, on: DevicePass) -> int:
    """Queue an op's kernels, without waiting for them. Gives the times they scan the rows."""
    raise NotImplementedError(f"{type(op).__name__} has no launcher")
