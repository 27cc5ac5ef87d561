"""Sparse rows, as the kernels of both back ends receive them.

An op needs no sparse kernel: without one, it is given its rows expanded, some blocks at a time.
"""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from gpugnok.arrays import Array
from gpugnok.ops.common.scores import Coefficients


class Csr(NamedTuple):
    """Consecutive rows in compressed sparse row form. An absent entry is zero.

    Row r has the entries from `starts[r]` up to `starts[r + 1]`, in rising order of column and with
    no column twice. `starts` need not begin at zero, so a range of rows copies nothing.
    """

    #: int64, int32 and the rows' float type. All are contiguous and read-only.
    starts: Array
    columns: Array
    values: Array

    @classmethod
    def of(cls, starts: Array, columns: Array, values: Array) -> "Csr":
        typed = (starts, np.int64), (columns, np.int32), (values, values.dtype)
        views = [np.require(array, dtype, ["C", "A"]).view() for array, dtype in typed]
        for view in views:
            view.flags.writeable = False
        return cls(*views)

    @classmethod
    def stacked(cls, parts: Sequence["Csr"]) -> "Csr":
        """A copy of these rows, end to end."""
        starts, columns, values = zip(*(part.trimmed() for part in parts), strict=True)
        lengths = np.concatenate([[0], *map(np.diff, starts)])
        return cls.of(np.cumsum(lengths), np.concatenate(columns), np.concatenate(values))

    @property
    def rows(self) -> int:
        return len(self.starts) - 1

    @property
    def entries(self) -> int:
        return int(self.starts[-1] - self.starts[0])

    @property
    def nbytes(self) -> int:
        return self.starts.nbytes + self.entries * (self.columns.itemsize + self.values.itemsize)

    def part(self, start: int, stop: int) -> "Csr":
        return Csr(self.starts[start : stop + 1], self.columns, self.values)

    def trimmed(self) -> "Csr":
        """The same rows without the entries of any others."""
        own = slice(self.starts[0], self.starts[-1])
        return Csr.of(self.starts - own.start, self.columns[own], self.values[own])


def import_sparse_backend(kind: type, package: str) -> None:
    """Import the sparse kernels of an op's model family, if it has any, and so register them."""
    family = kind.__module__.rpartition(".")[0]
    home = f"{package}{family.removeprefix('gpugnok.ops')}.sparse"
    if family.startswith("gpugnok.ops.") and find_spec(home) is not None:
        import_module(home)


def uncentred(coefficients: Coefficients) -> tuple[Array, Array]:
    """The same functions about zero, as `offsets + x @ slopes`, so that absent entries add nothing.

    The offsets are float64, as are the sums that begin from them: that stands in for the origin.
    """
    with np.errstate(over="ignore", invalid="ignore"):  # the pass reports what is not finite
        moved = np.multiply(coefficients.lines, coefficients.origin, dtype=np.float64).sum(axis=1)
    return np.negative(coefficients.lines.T, order="C"), coefficients.offsets + moved
