"""A table seen through a model's encoding. Levels are looked up, and spread, as rows are read."""

from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from gpugnok.arrays import Array
from gpugnok.data.columns import is_text
from gpugnok.data.encoding.profile import profile_columns
from gpugnok.data.encoding.schema import Category, Encoding
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.sparse import compressed
from gpugnok.engine.memory.sparse_rows import SparseRows
from gpugnok.errors import InputError, UnseenCategoryWarning, warn
from gpugnok.fallback.common.packing import expand_rows
from gpugnok.kernels.runtime.stream import Traffic

# Source rows wait in the second cache to be expanded.
_SOURCE_BYTES = 256 << 10


class CodedTable(Table):
    def __init__(self, source: Table, encoding: Encoding) -> None:
        super().__init__(source.count, [encoding.dtype] * len(encoding.rules), source.names)
        self.home, self._source, self._host = source.home, source, source.doubles()
        self.encoding, self.rules, self.labels = encoding, encoding.rules, source.labels
        self._origins = [column for column, _ in encoding.columns]
        categories = {category.column: category for category in encoding.categories}
        coded = {c.column: len(c.levels) for c in encoding.categories if not c.indicators}
        self.levels = tuple(coded.get(column, 0) for column in self._origins)

        self._plan = np.zeros((source.width, 4), np.int64)
        self._plan[:, 0], self._plan[:, 1] = np.searchsorted(self._origins, range(source.width)), -1
        self._meanings: dict[int, Array] = {}
        lookups, start = [np.empty(0)], 1
        for column, dictionary in source.dictionaries.items():
            category = categories.get(column)
            self._meanings[column] = _meanings(dictionary, category, source.title(column))
            lookups += [np.array([np.nan]), self._meanings[column]]  # a NULL is place −1
            self._plan[column, 1], start = start, start + len(dictionary) + 1
            if category is not None:
                skipped = len(category.levels) - category.indicators
                self._plan[column, 2:] = category.indicators, skipped
        self._lookups = np.concatenate(lookups)

    @property
    def in_place(self) -> None:
        return None

    @property
    def sparse(self) -> SparseRows | None:
        """Sparse rows stay so, unless the encoding shifts a column and so leaves it no zeros."""
        return self._entries

    @cached_property
    def _entries(self) -> SparseRows | None:
        if self.source.sparse is None or self.rules[:, 1].any():
            return None
        return SparseRows.whole(compressed(self), self.width)

    def on_host(self, traffic: Traffic) -> Self:
        return self

    def read_into(self, first: int, rows: Array) -> None:
        step = max(_SOURCE_BYTES // (8 * self.source.width), 1)
        room = np.empty((min(step, len(rows)), self.source.width))
        for top in range(0, len(rows), step):
            part = room[: len(rows) - top]
            self._host.read_into(first + top, part)
            expand_rows(part, self._plan, self._lookups, self.rules, rows[top : top + step])

    def title(self, column: int) -> str:
        return self.source.title(self._origins[column])

    def column(self, column: int) -> Array:
        origin = self._origins[column]
        values = self.source.column(origin)
        if origin not in self._meanings:
            return values
        return np.append(self._meanings[origin], np.nan)[values.astype(np.intp)]

    def warn_of_unseen(self) -> None:
        unknown = {}
        for column, meanings in self._meanings.items():
            blank = self.source.dictionaries[column].is_null(nan_is_null=True)
            if len(places := np.flatnonzero(np.isnan(meanings) & ~np.asarray(blank))):
                unknown[column] = places
        # A dictionary may have entries that no row uses, so only a pass can tell.
        counts = profile_columns(self.source).counts if unknown else {}
        for column, places in unknown.items():
            if len(used := places[counts[column][places + 1] > 0]):
                example = self.source.dictionaries[column][int(used[0])].as_py()
                warn(
                    f"{self.source.title(column)} has values that training did not see, such as "
                    f"{example!r}; they are treated as missing",
                    UnseenCategoryWarning,
                )


def _meanings(dictionary: pa.Array, category: Category | None, title: str) -> Array:
    """Each entry's code, or the number that it is. NaN stands for missing."""
    text, known = is_text(dictionary.type), dictionary.null_count < len(dictionary)
    if category is None or category.levels:
        was_text = category is not None and isinstance(category.levels[0], str)
        if known and text != was_text:
            now, then = ("text", "numbers") if text else ("numbers", "text")
            raise InputError(f"{title} holds {now}, but it held {then} in training; convert it")
    if category is None:
        return dictionary.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.array([category.codes.get(v, np.nan) for v in dictionary.to_pylist()], np.float64)


def through(table: Table, encoding: Encoding | None) -> Table:
    """The table as a model reads it. Each of the encoding's categories must have a dictionary."""
    if not table.dictionaries:
        return table.encoded(encoding)
    return CodedTable(table, encoding or Encoding.identity(table.width, table.dtype))
