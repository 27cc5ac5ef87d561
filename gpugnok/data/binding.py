"""Reading rows for a model: to train on, or as its training rows were read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from gpugnok.arrays import Array
from gpugnok.data.encoding.learning import CategoryEncoding, Recipe, learn
from gpugnok.data.encoding.schema import Encoding
from gpugnok.data.inputs import as_table
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.coded import CodedTable, through
from gpugnok.errors import InputError


class Columns(Protocol):
    """What a model remembers of its training table."""

    @property
    def names(self) -> tuple[str, ...] | None: ...

    @property
    def labels(self) -> tuple[str, ...] | None: ...

    @property
    def width(self) -> int: ...

    @property
    def encoding(self) -> Encoding | None: ...


@dataclass(frozen=True)
class Binding:
    """The source columns that a model takes."""

    names: tuple[str, ...] | None
    width: int
    encoding: Encoding | None
    #: How messages name the model.
    owner: str = "the model"
    #: As in a `Table`.
    labels: tuple[str, ...] | None = None

    @classmethod
    def of(cls, table: Columns) -> Self:
        width = table.width if table.encoding is None else table.encoding.source_width
        return cls(table.names, width, table.encoding, labels=table.labels)

    @property
    def categorical(self) -> list[int]:
        return [category.column for category in self.encoding.categories] if self.encoding else []

    def fits(self, table: Table) -> bool:
        """Whether a table that is already read can serve."""
        own, given = self.names or self.labels, table.names or table.labels
        ordered = not own or not given or own == given
        return ordered and set(self.categorical) <= set(table.dictionaries)

    def read(self, data: Any) -> Table:
        """New rows, bound by name and by value. A level that is new gets a warning."""
        if isinstance(data, Table):
            table = data.source
        else:
            table = as_table(data, self.names, self.categorical, self._check_width, self.labels)
        self._check_width(table.width)
        self._check_times(table)
        bound = through(table, self.encoding)
        if isinstance(bound, CodedTable):
            bound.warn_of_unseen()
        return bound

    def _check_width(self, width: int) -> None:
        if width != self.width:
            raise InputError(
                f"X has {width} features, but {self.owner} is expecting {self.width} features "
                "as input"
            )

    def _check_times(self, table: Table) -> None:
        times = self.encoding.times if self.encoding else ()
        for column in sorted(set(table.times) ^ set(times)):
            # An array has no types to go by, and neither has a column of NULLs.
            if column in times and (not table.names or np.isnan(table.column(column)).all()):
                continue
            now, then = ("no dates", "dates") if column in times else ("dates", "numbers")
            raise InputError(
                f"{table.title(column)} holds {now} or times, but it held {then} in training; "
                "convert it"
            )


def for_training(table: Table, weights: Array | None, categories: CategoryEncoding) -> Table:
    """With its categories encoded, and its numbers as they are."""
    if not table.dictionaries and not table.times:
        return table
    return through(table, learn(table, weights, Recipe(categories))[0])


def listed(categorical: Any) -> Sequence[Any]:
    """The columns that a `categorical` argument lists: by name, by position or by a mask."""
    if categorical is None or (isinstance(categorical, str) and categorical == "from_dtype"):
        return ()
    if isinstance(categorical, str | bytes) or not np.iterable(categorical):
        raise InputError(f"categorical columns must come in a list, such as [{categorical!r}]")
    items = list(categorical)
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        return np.flatnonzero(items).tolist()
    return items
