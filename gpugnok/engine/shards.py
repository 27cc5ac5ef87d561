"""The shard map: which rows each partition has, and where it lives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Self

from gpugnok.arrays import BLOCK_ROWS, ceil_div

CPU = "cpu"


@dataclass(frozen=True)
class Shard:
    """One partition: the rows from `start` up to `stop`, a run of whole blocks. It may be empty."""

    start: int
    stop: int
    device: str

    @property
    def rows(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class ShardMap:
    """A table's shards, in row order."""

    shards: tuple[Shard, ...]

    @classmethod
    def even(cls, rows: int, partitions: int, devices: Sequence[str]) -> Self:
        """Share blocks out evenly. A device gets neighbouring shards, so one launch serves all."""
        blocks = ceil_div(rows, BLOCK_ROWS)
        cuts = [ceil_div(blocks * i, partitions) * BLOCK_ROWS for i in range(partitions + 1)]
        return cls(
            tuple(
                Shard(min(start, rows), min(stop, rows), devices[i * len(devices) // partitions])
                for i, (start, stop) in enumerate(pairwise(cuts))
            )
        )

    def __iter__(self) -> Iterator[Shard]:
        return iter(self.shards)

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, index: int) -> Shard:
        return self.shards[index]


def moved_to_cpu(shard_map: ShardMap) -> ShardMap:
    return ShardMap(tuple(replace(shard, device=CPU) for shard in shard_map))


def by_device(shard_map: ShardMap) -> list[Shard]:
    """Each device's shards joined into one, for the devices that have any rows."""
    runs = [list(run) for _, run in groupby(shard_map, lambda shard: shard.device)]
    joined = [replace(run[0], stop=run[-1].stop) for run in runs]
    return [shard for shard in joined if shard.rows]
