"""A source as a PyTorch data set, shared among ranks and among a loader's workers."""

from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise

import torch

from gpugnok.arrays import ceil_div
from gpugnok.config import is_count
from gpugnok.data.sources.matrices import as_matrix, matrix_type
from gpugnok.data.sources.source import Source, count_rows, part
from gpugnok.errors import InputError


class TorchRows(torch.utils.data.IterableDataset):
    """Every row is given once. Ranks that step together must have equally many batches, so a rank
    that is a row short of another batch splits its last, unless that has only one row."""

    def __init__(self, source: Source, batch_size: int, rank: int, world_size: int) -> None:
        for name, value in (("batch_size", batch_size), ("world_size", world_size)):
            if not is_count(value):
                raise InputError(f"{name} must be a positive whole number, not {value!r}")
        if rank not in range(world_size):
            raise InputError(f"rank must be from 0 to {world_size - 1}, not {rank!r}")
        matrix_type(source.schema)
        count = count_rows(source)  # which also ends a query before any worker is forked
        start, stop = (count * int(at) // world_size for at in (rank, rank + 1))
        self._source, self._size = part(source, start, stop), int(batch_size)
        self._rows = stop - start
        self._batches = min(ceil_div(ceil_div(count, world_size), self._size), self._rows)

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[torch.Tensor]:
        worker = torch.utils.data.get_worker_info()
        own, workers = (0, 1) if worker is None else (worker.id, worker.num_workers)
        first, last = (ceil_div(self._batches * at, workers) for at in (own, own + 1))
        cuts = map(self._cut, range(first, last + 1))
        rows = part(self._source, self._cut(first), self._cut(last))
        with closing(rows._cut(stop - start for start, stop in pairwise(cuts))) as batches:
            for batch in batches:
                yield torch.from_numpy(as_matrix(batch))

    def _cut(self, batch: int) -> int:
        """A batch's first row. It leaves a row for each batch that follows."""
        return min(batch * self._size, self._rows - (self._batches - batch))
