"""Totals that the host has, for later ops to be given."""

from dataclasses import dataclass

from gpugnok.arrays import Array
from gpugnok.ops.base import Derivation


@dataclass(frozen=True, eq=False)
class Known(Derivation[Array]):
    #: uint64 cells, which must not change afterwards.
    totals: Array

    @property
    def cells(self) -> int:
        return len(self.totals)

    def decode(self, totals: Array) -> Array:
        return totals
