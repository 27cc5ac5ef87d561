"""The shard map: which rows each partition has, and who owns it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple, Self

from gpugnok.arrays import BLOCK_ROWS, ceil_div

CPU = "cpu"
#: The worker that is this process.
LOCAL = "local"

# Shares are even as long as each takes at most this part of its owner's room, or the least room
# is this part of the most.
_EVEN_FILL, _ALIKE = 0.75, 0.8


class Owner(NamedTuple):
    worker: str
    device: str


@dataclass(frozen=True)
class Shard:
    """One partition: the rows from `start` up to `stop`, a run of whole blocks. It may be empty."""

    start: int
    stop: int
    device: str
    worker: str = LOCAL
    #: The version of the shard map that gave it to its owner.
    version: int = 1

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def owner(self) -> Owner:
        return Owner(self.worker, self.device)


@dataclass(frozen=True)
class ListedShard(Shard):
    """A shard as `Dataset.shards` lists it."""

    #: Where its rows came from.
    source: str = ""
    _fingerprinter: Callable[[Shard], str] = field(kw_only=True, repr=False, compare=False)

    @cached_property
    def fingerprint(self) -> str:
        """A checksum of its values. Unless a worker has taken it, it costs a reading of them."""
        return self._fingerprinter(self)


@dataclass(frozen=True)
class ShardMap:
    """A table's shards, in row order. Every change makes a new map, with the next version."""

    shards: tuple[Shard, ...]
    version: int = 1

    @classmethod
    def of(
        cls,
        rows: int,
        partitions: int,
        owners: Sequence[Owner],
        shares: Sequence[float] | None = None,
        version: int = 1,
    ) -> Self:
        """Blocks go evenly to the partitions, or to their owners in proportion to `shares`."""
        return cls(_cut(0, rows, partitions, owners, shares, version), version)

    def appended(self, rows: int, owners: Sequence[Owner], shares: Sequence[float] | None) -> Self:
        """The map for a table that has grown to `rows`. Each owner may get one new shard.

        Blocks begin at fixed row numbers, so a last block that was short joins the new rows.
        """
        end, version = self.shards[-1].stop // BLOCK_ROWS * BLOCK_ROWS, self.version + 1
        old = (replace(s, start=min(s.start, end), stop=min(s.stop, end)) for s in self)
        new = (s for s in _cut(end, rows, len(owners), owners, shares, version) if s.rows)
        return type(self)((*old, *new), version)

    def moved(self, owners: Mapping[int, Owner]) -> Self:
        """The map with these partitions given whole to other owners, so that every cut stays."""
        version = self.version + 1
        shards = (
            replace(shard, **owners[at]._asdict(), version=version) if at in owners else shard
            for at, shard in enumerate(self)
        )
        return type(self)(tuple(shards), version)

    def on_devices(self, devices: Sequence[str]) -> Self:
        """The same cuts on this process's devices, for one run to finish there."""
        shards = (
            Shard(shard.start, shard.stop, devices[at * len(devices) // len(self)])
            for at, shard in enumerate(self)
        )
        return type(self)(tuple(shards), self.version)

    @cached_property
    def owners(self) -> list[Owner]:
        """The owners that have rows, in row order."""
        return list(dict.fromkeys(shard.owner for shard in self if shard.rows))

    def by_owner(self, amounts: Sequence[float]) -> dict[Owner, float]:
        """An amount for each partition, summed for each owner that has rows."""
        sums = dict.fromkeys(self.owners, 0.0)
        for shard, amount in zip(self, amounts, strict=True):
            if shard.rows:
                sums[shard.owner] += amount
        return sums

    def runs(self) -> list[Shard]:
        """Neighbouring shards that came to one owner together, joined: one launch serves them."""
        filled = (shard for shard in self if shard.rows)
        groups = (list(run) for _, run in groupby(filled, lambda s: (s.owner, s.version)))
        return [replace(run[0], stop=run[-1].stop) for run in groups]

    def __iter__(self) -> Iterator[Shard]:
        return iter(self.shards)

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, index: int) -> Shard:
        return self.shards[index]


def shares_by_room(nbytes: int, rooms: Sequence[int]) -> list[float] | None:
    """Shares in proportion to free memory, or None where even shares will do.

    Even shares are preferred, so that cuts do not move with every change in free memory.
    """
    least = min(rooms)
    if nbytes / len(rooms) <= _EVEN_FILL * least or least >= _ALIKE * max(rooms):
        return None
    return [float(room) for room in rooms]


def _cut(
    start: int,
    stop: int,
    partitions: int,
    owners: Sequence[Owner],
    shares: Sequence[float] | None,
    version: int,
) -> tuple[Shard, ...]:
    blocks = ceil_div(stop - start, BLOCK_ROWS)
    places = [at * len(owners) // partitions for at in range(partitions)]
    if shares is None:
        ends = [ceil_div(blocks * at, partitions) for at in range(partitions + 1)]
    else:
        counts = Counter(places)
        sums = [0.0, *accumulate(shares[place] / counts[place] for place in places)]
        ends = [round(blocks * part / sums[-1]) for part in sums]
    cuts = pairwise(min(start + end * BLOCK_ROWS, stop) for end in ends)
    return tuple(
        Shard(*cut, owners[place].device, owners[place].worker, version)
        for cut, place in zip(cuts, places, strict=True)
    )
