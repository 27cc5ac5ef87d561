"""A column's profile: the formats that its cells have shown, and the reading that they give."""

import re
from collections.abc import Sequence

from gpugnok.data.sources.csv_files import formats
from gpugnok.data.sources.csv_files.formats import AMBIGUOUS, MARKERS, PADDING, Format, format_of
from gpugnok.data.sql_text import identifier, literal
from gpugnok.errors import InputError

#: Accents and the like that are written apart from their letters.
_COMBINING = "\u0300-\u036f\u1160-\u11ff\u3099\u309a"
_UNTIDY = re.compile(f"^[{PADDING}]|[{PADDING}]\\Z|[{_COMBINING}]")
#: A marker is a value beside others that are written like it: Namibia, or a degree of pain.
_LOOKALIKES = {"NA": "[A-Z]{2}", "None": "[A-Z][a-z].*", "Null": "[A-Z][a-z].*", "none": "[a-z].*"}
_MOST_WORDS, _NOTHING = 200, r"[^\s\S]"
_REMEDIES = {
    "day": "no date shows whether the day or the month comes first; write dates as 2024-01-31, or "
    "say which in SQL: read_csv(…, dateformat = '%d/%m/%Y')",
    "point": "no number shows whether that is a decimal mark or a thousands mark; remove any "
    "thousands marks, or say which in SQL: read_csv(…, decimal_separator = ',') or "
    "read_csv(…, thousands = ',')",
}


class Column:
    def __init__(self, name: str, separator: str) -> None:
        self.name, self.separator = name, separator
        self.seen: dict[str, Format] = {}
        #: For each pattern: its first cell, and that cell's place.
        self.examples: dict[str, tuple[str, str]] = {}
        self.markers: set[str] = set()
        #: Some of its cells, once it is known to be text.
        self.words: list[str] = []
        #: A cell with padding or a separate accent.
        self.untidy = ""

    @property
    def conventions(self) -> list[str]:
        """Those that read every cell; none for text."""
        found = list(self.seen.values())
        if self.words or len({format.unit for format in found}) != 1:
            return []
        return [name for name in found[0].types if all(name in format.types for format in found)]

    @property
    def text(self) -> str:
        """SQL for a cell without its padding."""
        name = identifier(self.name)
        return f"nullif(trim({name}, {literal(PADDING)}), '')" if self.untidy else name

    @property
    def sides(self) -> set[str]:
        """Its decimal mark, or what its dates start with. Two leave the question open."""
        return set() if self._dotted else set(self.conventions) & {"point", "comma", "day", "month"}

    @property
    def _dotted(self) -> bool:
        """Whether its digits between points may well be addresses or versions."""
        suspect = self.separator == "," or self._addresses
        return suspect and self.conventions == ["comma"] and self.type("comma") == "BIGINT"

    @property
    def _addresses(self) -> bool:
        return all(formats.ADDRESS in pattern for pattern in self.seen)

    def type(self, convention: str) -> str:
        kinds = (format.types[convention] for format in self.seen.values())
        return max(kinds, key=formats.TYPES.index) if convention else "VARCHAR"

    def add(self, cells: Sequence[str], lines: Sequence[int], where: str) -> None:
        self.untidy = self.untidy or next(filter(_UNTIDY.search, cells), "")
        known = re.compile("|".join(self.seen))
        for cell in dict.fromkeys(cells):
            if (text := cell.strip(PADDING)) in MARKERS:
                self.markers.add(text)
            elif self.words:
                self.words += [text] * (len(self.words) < _MOST_WORDS)
            elif not known.fullmatch(text):
                if format := format_of(text):
                    self.seen[format.pattern] = format
                    place = f"{where}, line {lines[cells.index(cell)]}"
                    self.examples[format.pattern] = text, place
                    known = re.compile("|".join(self.seen))
                if not format or not self.conventions:
                    self.words.append(text)

    def pattern(self, separator: str, nullable: bool) -> str:
        """For RE2: the fields that would add nothing to the profile, and that DuckDB can parse."""
        stop = f'"\\r\\n\\x{ord(separator):02x}'
        if self.words and self.untidy:
            return f'(?:[^{stop}]*|"(?:[^"]|"")*")'
        if self.words:
            edges = f"[^{stop}{PADDING}{_COMBINING}]", f'(?:[^"{PADDING}{_COMBINING}]|"")'
            bare, quoted = (f"{edge}(?:[ \u00a0\u202f\u3000]*{edge})*" for edge in edges)
        else:
            cells = [_NOTHING, *self.seen, *map(re.escape, sorted(self.markers))]
            unquoted = [p for p in cells if separator != "," or "," not in re.sub("{.*?}", "", p)]
            pad = " *" if self.untidy else ""
            bare, quoted = (f"{pad}(?:{'|'.join(some)}){pad}" for some in (unquoted, cells))
        return f'(?:{bare}|"{quoted}"' + ('|""|)' if nullable or "" in self.markers else ")")

    def convention(self, shown: set[str]) -> str:
        """The one to read it by, given the sides that other columns show. Text has none."""
        fitting, shown = self.conventions, shown & set(self.conventions)
        if not fitting or (self._dotted and (not shown or self._addresses)):
            return ""
        doubts = [p for p in self.seen if "day" in fitting or any(a in p for a in AMBIGUOUS)]
        plain, commas = fitting[0] == "plain", self.separator == ","
        if len(self.sides) < 2 or not doubts or (plain and (commas or shown == {"point"})):
            return fitting[0]
        if len(shown) == 1:
            return shown.pop()
        # A writer that groups some integers leaves the small ones bare.
        grouped = commas and f"[-+]?{formats.INTEGER}" in self.seen
        if not shown and (grouped or (plain and self.separator != ";")):
            return fitting[0]
        text, place = self.examples[doubts[0]]
        remedy = _REMEDIES["day" if "day" in fitting else "point"]
        raise InputError(f"{place}, column {self.name!r}: {text!r} is ambiguous, as {remedy}")

    def could_hold(self, marker: str) -> bool:
        like = _LOOKALIKES.get(marker)
        return like is not None and any(re.fullmatch(like, word) for word in self.words)
