"""Which rows are held out of training. The choice never depends on the order of the rows."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugnok.arrays import Array
from gpugnok.errors import InputError


@dataclass(frozen=True)
class Holdout:
    #: "random", "time", "group" or "custom".
    method: str
    fraction: float
    #: The column that the rows are split by, if there is one.
    by: str | None = None
    seed: int = 0

    def choose(self, keys: pa.ChunkedArray) -> Array:
        """True for each row that is held out.

        A row's key is a 64-bit hash of the row ("random") or of its group ("group"), its time
        ("time"), or whether to hold it out ("custom").
        """
        if missing := pc.sum(keys.is_null(nan_is_null=True)).as_py():
            raise InputError(
                f"column {self.by!r} is NULL in {missing:,} of {len(keys):,} rows, so they are on"
                " neither side of the split; filter them, or give them a value with coalesce"
            )
        values = (keys.cast(pa.float64()) if pa.types.is_decimal(keys.type) else keys).to_numpy()
        wanted = round(self.fraction * len(values))
        if self.method == "custom":
            held = values
        elif self.method == "random":
            draws = _mix(_mix(values ^ np.uint64(self.seed)) + _occurrences(values))
            held = (
                draws < np.partition(draws, wanted)[wanted] if wanted < len(draws) else draws >= 0
            )
        else:
            # Equal values go together, so the cut is the boundary nearest to the wanted count.
            values = _mix(values ^ np.uint64(self.seed)) if self.method == "group" else values
            distinct, counts = np.unique(values, return_counts=True)
            if len(distinct) < 2:
                raise InputError(f"column {self.by!r} has one value, so it cannot split the rows")
            beyond = len(values) - np.cumsum(counts)[:-1]
            held = values > distinct[np.argmin(np.abs(beyond - wanted))]
        return self.checked(held)

    def checked(self, held: Array) -> Array:
        if (count := np.count_nonzero(held)) in (0, len(held)):
            what = f"column {self.by!r}" if self.by else f"test_fraction = {self.fraction}"
            raise InputError(
                f"{what} holds out {count:,} of the {len(held):,} rows; a split needs at least one"
                " row to train on and one to test"
            )
        return held


def _occurrences(hashes: Array) -> Array:
    """Each row's number among identical rows. Without it, all copies would go to one side."""
    numbers, ordered = np.zeros(len(hashes), np.uint64), np.sort(hashes)
    is_first = np.append(True, ordered[1:] != ordered[:-1])
    if not is_first.all():
        places = np.arange(len(hashes), dtype=np.uint64)
        numbers[np.argsort(hashes)] = places - np.maximum.accumulate(places * is_first)
    return numbers


def _mix(bits: Array) -> Array:
    """The SplitMix64 finaliser."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
