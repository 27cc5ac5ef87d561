"""A source as a PyTorch data set, shared among ranks and among a loader's workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import torch

from gpugnok.arrays import ceil_div
from gpugnok.data.sources.matrices import as_matrix
from gpugnok.data.sources.scan import Pieces


class TorchRows(torch.utils.data.IterableDataset):
    """Every row is given once. Ranks that step together must have equally many batches, so a rank
    that is a row short of another batch splits its last, unless that has only one row."""

    def __init__(
        self,
        read: Callable[[Sequence[int]], Pieces],
        count: int,
        batch_size: int,
        rank: int,
        world_size: int,
    ) -> None:
        """`read` gives the batches between each two of the row numbers that it is given."""
        start, stop = (count * int(at) // world_size for at in (rank, rank + 1))
        self._read, self._start, self._size = read, start, int(batch_size)
        self._rows = stop - start
        self._batches = min(ceil_div(ceil_div(count, world_size), self._size), self._rows)

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[torch.Tensor]:
        worker = torch.utils.data.get_worker_info()
        own, workers = (0, 1) if worker is None else (worker.id, worker.num_workers)
        first, last = (ceil_div(self._batches * at, workers) for at in (own, own + 1))
        cuts = [self._start + self._cut(batch) for batch in range(first, last + 1)]
        with closing(self._read(cuts)) as batches:
            for batch in batches:
                yield torch.from_numpy(as_matrix(batch))

    def _cut(self, batch: int) -> int:
        """A batch's first row. It leaves a row for each batch that follows."""
        return min(batch * self._size, self._rows - (self._batches - batch))
