"""Tables end to end, as `Dataset.append` makes them. No dense row is copied."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugnok.arrays import Array
from gpugnok.data.columns import is_text
from gpugnok.data.encoding.schema import Encoding
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.sparse import entries_of
from gpugnok.engine.memory.sparse_rows import SparseRows
from gpugnok.engine.source import HostSource, Portion
from gpugnok.errors import InputError
from gpugnok.kernels.runtime.stream import Traffic
from gpugnok.ops.common.sparse import Csr


@dataclass(frozen=True)
class Joined:
    """Inputs as the user gave them, which `as_table` reads as one."""

    parts: tuple[Any, ...]


class JoinedTable(Table):
    def __init__(self, parts: Sequence[Table]) -> None:
        first, self.parts = parts[0], parts
        self._starts = list(accumulate((part.count for part in parts), initial=0))
        dtype = np.result_type(*(part.dtype for part in parts))
        super().__init__(self._starts[-1], [dtype] * first.width, first.names)
        self.times, self.declared, self.labels = first.times, first.declared, first.labels
        for part in parts[1:]:
            _check_kinds(first, part)
        #: For each part and column with a dictionary: its entries' places in the joined one.
        self._places: list[dict[int, Array]] = [{} for _ in parts]
        self._stacked: dict[Encoding | None, SparseRows | None] = {}
        self.dictionaries = {column: self._join(column) for column in first.dictionaries}

    @property
    def sparse(self) -> SparseRows | None:
        """The first part decides, since its shards stay on their devices as they are."""
        if self.dictionaries or self.parts[0].sparse is None:
            return None
        if self.encoding not in self._stacked:
            parts = [self._part(at) for at in range(len(self.parts))]
            rows = None if parts[0].sparse is None else Csr.stacked([entries_of(p) for p in parts])
            self._stacked[self.encoding] = rows and SparseRows.whole(rows, self.width)
        return self._stacked[self.encoding]

    def _join(self, column: int) -> pa.Array:
        """Earlier entries keep their places."""
        own = [part.dictionaries[column] for part in self.parts]
        kinds = {entries.type for entries in own} - {pa.null()}
        kind = pa.float64() if len(kinds) > 1 else next(iter(kinds), pa.null())
        own = [entries.cast(kind, safe=False) for entries in own]
        joined = pa.concat_arrays(own).unique()
        for places, entries in zip(self._places, own, strict=True):
            found = pc.index_in(entries, joined).to_numpy() if len(entries) else []
            places[column] = np.append(found, -1)  # a NULL is place −1
        return joined

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
        """Each part that has some of these rows: its number, its first row, and those it has."""
        for at, (first, end) in enumerate(pairwise(self._starts)):
            if (low := max(first, start)) < (high := min(end, stop)):
                yield at, first, low, high

    def _part(self, at: int) -> Table:
        part = self.parts[at]
        if self.encoding is None and part.dtype != self.dtype:
            return part.encoded(Encoding.identity(self.width, self.dtype))
        return part.encoded(self.encoding)

    def column(self, column: int) -> Array:
        parts = [part.column(column) for part in self.parts]
        if column in self.dictionaries:
            pairs = zip(self._places, parts, strict=True)
            parts = [places[column][part.astype(np.intp)] for places, part in pairs]
        return np.concatenate(parts, dtype=np.float64)

    def on_host(self, traffic: Traffic) -> HostSource:
        # A part on a device is fetched only if its rows are wanted.
        return _JoinedReader(self, cache(lambda at: self._part(at).on_host(traffic)))

    def portions(self, start: int, stop: int) -> list[Portion]:
        return [
            replace(portion, start=first + portion.start, stop=first + portion.stop)
            for at, first, low, high in (() if self.dictionaries else self._overlaps(start, stop))
            for portion in self._part(at).portions(low - first, high - first)
        ]


@dataclass(frozen=True)
class _JoinedReader:
    table: JoinedTable
    host: Callable[[int], HostSource]
    in_place = None

    def read_into(self, first: int, rows: Array) -> None:
        for at, top, low, high in self.table._overlaps(first, first + len(rows)):
            own = rows[low - first : high - first]
            self.host(at).read_into(low - top, own)
            for column, places in self.table._places[at].items():
                own[:, column] = places[own[:, column].astype(np.intp)]


def _check_kinds(first: Table, part: Table) -> None:
    special = {*first.dictionaries, *first.times, *part.dictionaries, *part.times}
    for column in sorted(special):
        was, now = _kind(first, column), _kind(part, column)
        if was != now and {was, now} not in ({"text", "NULLs"}, {"categories", "NULLs"}):
            raise InputError(
                f"{first.title(column)} holds {now} in the new rows, but {was} in the earlier "
                "ones; convert it"
            )


def _kind(table: Table, column: int) -> str:
    if (entries := table.dictionaries.get(column)) is None:
        return "dates or times" if column in table.times else "numbers"
    if pa.types.is_null(entries.type):
        return "NULLs"
    return "text" if is_text(entries.type) else "categories"
