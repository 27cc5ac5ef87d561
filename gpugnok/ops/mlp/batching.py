"""Which rows each step of an epoch takes, and which rows are held out.

Every step takes an equal share of each partition, so a batch spans the table however its rows are
sorted. Nothing here depends on where a partition lives. kernels/mlp/mlp_batches.cuh and
fallback/mlp/batching.py find a step's rows from the same numbers.

The shuffle has two levels. The host puts each partition's blocks in an order, and cuts the steps
into windows. A window covers a run of that order, and its rows are permuted by a keyed bijection.
So no list of rows is ever made, and a table that is not in memory is loaded a window at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, Array, ceil_div
from gpugnok.draws import derive_key, host_generator

# A window has this many bytes of rows, or this many blocks if that is more.
_WINDOW_BYTES, _LEAST_WINDOW_BLOCKS = 64 << 20, 128
# Sparse rows are expanded a window at a time, and a block of them may take hundreds of megabytes.
_LEAST_SPARSE_BLOCKS = 2


class ValidationSplit(NamedTuple):
    """The table's `rows` are cut into `held` even runs, and one row of each is drawn."""

    rows: int = 0
    key: int = 0
    held: int = 0


class Window(NamedTuple):
    steps: range
    #: A row for each partition, laid out as `Share` in mlp_batches.cuh.
    shares: Array
    #: The global numbers of the blocks that its steps read.
    blocks: Array


@dataclass(frozen=True)
class MiniBatches:
    #: The row at which each partition begins, and then the number of rows.
    cuts: tuple[int, ...]
    steps: int
    row_bytes: int
    #: None leaves each partition's rows in their order.
    key: int | None
    holdout: ValidationSplit
    sparse: bool = False

    @property
    def largest_share(self) -> int:
        """The most rows that any partition gives a step."""
        return ceil_div(max(stop - start for start, stop in pairwise(self.cuts)), self.steps)

    def windows(self, first_row: int, count: int) -> Iterator[Window]:
        """The epoch, for the whole partitions that make up these rows."""
        least = _LEAST_SPARSE_BLOCKS if self.sparse else _LEAST_WINDOW_BLOCKS
        window_rows = max(_WINDOW_BYTES // self.row_bytes, least * BLOCK_ROWS)
        windows = min(ceil_div(self.cuts[-1], window_rows), self.steps)
        cuts = self.cuts[self.cuts.index(first_row) : self.cuts.index(first_row + count) + 1]
        orders = [(a, b - a, self._block_order(a, b, windows)) for a, b in pairwise(cuts)]
        for first, stop in pairwise(self.steps * i // windows for i in range(windows + 1)):
            shares, blocks, listed = [], [], 0
            for start, rows, order in orders:
                low, high = rows * first // self.steps, rows * stop // self.steps
                key = 0 if self.key is None else derive_key(self.key, start, first) >> 1 | 1
                blocks.append(order[low // BLOCK_ROWS : ceil_div(high, BLOCK_ROWS)])
                entry = listed - low // BLOCK_ROWS
                shares.append((rows, low, high, key, entry, self.steps, *self.holdout))
                listed += len(blocks[-1])
            yield Window(range(first, stop), np.array(shares, np.int64), np.concatenate(blocks))

    def _block_order(self, start: int, stop: int, windows: int) -> Array:
        """Each run of neighbouring blocks gives one to every window. A short block stays last."""
        order = np.arange(start // BLOCK_ROWS, ceil_div(stop, BLOCK_ROWS))
        whole = (stop - start) // BLOCK_ROWS
        if self.key is not None and windows > 1:
            generator = host_generator(self.key, start)
            dealt = generator.random((ceil_div(whole, windows), windows)).argsort(axis=1)
            order[:whole] = order[np.argsort(dealt.ravel()[:whole] + generator.random(whole))]
        return order
