"""What a column's cells have shown so far: which spellings fit them all, and what stands out."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from gpugnok.data.sources.csv_files.spellings import (
    ANY,
    MARKERS,
    PADDING,
    PLAIN,
    SPELLINGS,
    UNIT,
    Family,
    Spelling,
)

# Most spellings fail on a column's first cells, which spares them the rest.
_FIRST_CELLS = 32
# Past this many cells that are not numbers or dates, and this share, a column is text.
_MOST_STRAYS, _STRAY_SHARE = 1000, 0.05


class Cell(NamedTuple):
    file: Path
    text: str


@dataclass
class Evidence:
    #: Those that read every cell.
    spellings: list[Spelling] = field(default_factory=lambda: list(SPELLINGS))
    #: Of cells that are neither empty nor a marker; and of those that read as numbers or dates.
    count: int = 0
    typed: Counter[Family] = field(default_factory=Counter)
    #: The empty string among them, if a cell was empty.
    markers: frozenset[str] = frozenset()
    units: frozenset[str] = frozenset()
    #: Whether a cell has padding or is not ASCII; and whether one is digits that start with 0.
    untidy: bool = False
    zero_led: bool = False
    #: Whether a cell is a whole number with no thousands mark.
    bare: bool = False
    #: The first cell that is not a plain whole number; the first of no spelling of each family;
    #: and the one that no remaining spelling read.
    example: Cell | None = None
    strays: dict[Family, Cell] = field(default_factory=dict)
    breaker: Cell | None = None

    def copy(self) -> Self:
        return type(self)(**{**vars(self), "typed": self.typed.copy(), "strays": dict(self.strays)})

    @property
    def customs(self) -> set[str]:
        """The sides that the spellings take, if it matters. Two make the column ambiguous."""
        first = self.spellings[0].custom if self.count and self.spellings else None
        return {s.custom for s in self.spellings if s.custom} if first else set()

    @property
    def majority(self) -> Family | None:
        return next((family for family, n in self.typed.items() if 2 * n > self.count), None)

    @property
    def few_strays(self) -> bool:
        strays = self.count - max(self.typed.values(), default=0)
        return self.majority is not None and strays <= max(2, _STRAY_SHARE * self.count)

    @property
    def is_text(self) -> bool:
        """Whether no further cell can change that."""
        strays = self.count - max(self.typed.values(), default=0)
        return not self.spellings and strays > _MOST_STRAYS and not self.few_strays

    def add(self, cells: pa.Array, file: Path) -> None:
        trimmed = pc.utf8_trim(cells, PADDING)
        self.untidy |= not trimmed.equals(cells) or not _all(pc.string_is_ascii(cells))
        if self.is_text:
            return
        missing = pc.is_in(trimmed, pa.array(["", *MARKERS]))
        self.markers |= set(pc.unique(trimmed.filter(missing)).to_pylist())
        if not len(values := trimmed.filter(pc.invert(missing))):
            return
        before, self.spellings = self.spellings, self._fitting(values)
        self.count += len(values)
        if before and not self.spellings:
            self.breaker = _first(values, pc.invert(_matches(values, before[-1].pattern)), file)
        if not self.spellings or self.spellings[0].family == "number":
            digits = pc.ascii_is_decimal(values)
            self.bare |= pc.any(digits).as_py()
            self.zero_led |= pc.any(_matches(values.filter(digits), "0[0-9]+"), min_count=0).as_py()
        if self.spellings:
            self.typed[self.spellings[0].family] += len(values)
            if self.example is None and self.spellings[0].custom:
                self.example = _first(
                    values, pc.match_substring_regex(values, "[0-9][-.,/][0-9]"), file
                )
            return
        for family, pattern in ANY.items():
            fits = _matches(values, pattern)
            self.typed[family] += pc.sum(fits).as_py()
            if stray := _first(values, pc.invert(fits), file):
                self.strays.setdefault(family, stray)

    def _fitting(self, values: pa.Array) -> list[Spelling]:
        fitting: list[Spelling] = []
        for spelling in self.spellings:
            implied = any(spelling in narrower.wider for narrower in fitting)
            first = values[:_FIRST_CELLS].to_pylist()
            if implied or (
                all(re.fullmatch(spelling.pattern, text) for text in first)
                and _all(_matches(values, spelling.pattern))
            ):
                fitting.append(spelling)
        if fitting and fitting[0].family == "number":
            units = pc.extract_regex(values, UNIT).field(0) if fitting[0].units else pa.array([""])
            self.units |= {unit.strip(PADDING) for unit in pc.unique(units).to_pylist()}
        return fitting if len(self.units) < 2 else []

    def expected(self, separator: str) -> str | None:
        """A pattern over bytes for cells that would show nothing new. None if there is no such."""
        escaped = f"\\x{ord(separator):02x}"
        if self.is_text or (not self.spellings and self.majority is None):
            if self.untidy:
                return f'[^"\\r\\n{escaped}]*|"(?:[^"]|"")*"'
            edge = '[^"\\x00-\\x20\\x80-\\xff]'
            inner = f'[^"\\x00-\\x20\\x80-\\xff{escaped}]'
            quoted = f'(?:{edge}|"")(?:[\\r\\n\\t ]*(?:{edge}|""))*'
            return f'(?:{inner}(?: *{inner})*)?|"(?:{quoted})?"'
        patterns = [re.escape(marker) for marker in sorted(self.markers)]
        if self.count:
            spelling = self.spellings[0] if self.spellings else None
            settled = len(self.customs) < 2 or (spelling is PLAIN and separator == ",")
            if spelling is None or spelling.units or not settled:
                return None
            patterns.append(spelling.pattern)
        padding = " *" if self.untidy else ""
        cell = f"{padding}(?:{'|'.join(patterns)}){padding}"
        needs_quotes = self.count and self.spellings[0].commas and separator == ","
        return f'"{cell}"' if needs_quotes else f'{cell}|"{cell}"'

    def pass_over(self, rows: int) -> None:
        """Take note of rows that were as `expected`."""
        if self.count and self.spellings:
            first = self.spellings[0]
            self.spellings = [s for s in self.spellings if s is first or s in first.wider]
            self.count += rows
            self.typed[first.family] += rows


def _matches(values: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(values, f"^(?:{pattern})$")


def _all(flags: pa.Array) -> bool:
    return pc.all(flags, min_count=0).as_py()


def _first(values: pa.Array, flags: pa.Array, file: Path) -> Cell | None:
    at = pc.index(flags, True).as_py()
    return None if at < 0 else Cell(file, values[at].as_py())
