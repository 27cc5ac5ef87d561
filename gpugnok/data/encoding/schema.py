"""How source columns become a model's columns. It is learnt once, and applied as rows are read."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from gpugnok.arrays import Array, DType

Level = str | int | float


@dataclass(frozen=True)
class Category:
    """A source column whose values are levels."""

    column: int
    #: In order of falling training weight. A level's code is its place here.
    levels: tuple[Level, ...]
    #: How many of the last levels have a 0/1 column each. With none, one column holds the code.
    indicators: int

    @cached_property
    def codes(self) -> dict[Level, int]:
        return {level: code for code, level in enumerate(self.levels)}


@dataclass(frozen=True, eq=False)
class Encoding:
    """A value becomes ((fill if it is missing, else itself) − shift) × factor, of type `dtype`.

    Codes and indicators are never shifted or scaled.
    """

    #: A row for each of the model's columns: fill, shift, factor.
    rules: Array
    dtype: DType
    categories: tuple[Category, ...] = ()
    #: The source columns that hold dates, times or durations, which are read as days.
    times: tuple[int, ...] = ()

    @classmethod
    def identity(cls, width: int, dtype: DType) -> Self:
        return cls(np.tile([np.nan, 0.0, 1.0], (width, 1)), dtype)

    @property
    def factors(self) -> Array:
        return self.rules[:, 2]

    @property
    def source_width(self) -> int:
        return len(self.rules) - sum(max(c.indicators - 1, 0) for c in self.categories)

    @cached_property
    def columns(self) -> list[tuple[int, Level | None]]:
        """For each of the model's columns: its source column, and the level that it indicates."""
        spread = {c.column: c.levels[-c.indicators :] for c in self.categories if c.indicators}
        return [(at, level) for at in range(self.source_width) for level in spread.get(at, [None])]

    @property
    def key(self) -> Hashable:
        """Equal for encodings that give the same rows."""
        return self.rules.tobytes(), self.dtype, self.categories, self.times

    def encode(self, points: Array) -> Array:
        return (points - self.rules[:, 1]) * self.rules[:, 2]

    def decode(self, points: Array) -> Array:
        return points / self.rules[:, 2] + self.rules[:, 1]

    def stored(self) -> dict[str, Any]:
        return {
            **{n: getattr(self, n) for n in ("rules", "categories", "times")},
            "dtype": self.dtype.name,
        }

    @classmethod
    def restored(cls, stored: Mapping[str, Any], source_width: int) -> Self:
        """From what `stored` gave. Raises ValueError if its parts do not fit one another."""
        dtype = np.dtype({"float32": np.float32, "float64": np.float64}[stored["dtype"]])
        categories = tuple(Category(**category) for category in stored["categories"])
        encoding = cls(stored["rules"].astype(np.float64), dtype, categories, stored["times"])
        special = [*(category.column for category in categories), *encoding.times]
        if (
            encoding.rules.shape[1:] != (3,)
            or encoding.source_width != source_width
            or len(set(special) & set(range(source_width))) != len(special)
            or any(c.indicators not in range(len(c.codes) + 1) for c in categories)
            or any(len(c.codes) != len(c.levels) for c in categories)
        ):
            raise ValueError("the encoding does not fit the columns")
        return encoding
