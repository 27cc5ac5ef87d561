"""From the evidence of a set of files to the query that reads them."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import pyarrow as pa

from gpugnok.data.sources.csv_files.evidence import Cell, Evidence
from gpugnok.data.sources.csv_files.layout import CsvLayout, find_layout
from gpugnok.data.sources.csv_files.scanning import Rows, Untidy, scan
from gpugnok.data.sources.csv_files.spellings import DIGITS, PADDING, PLAIN, Spelling
from gpugnok.data.sources.csv_files.tidying import write_tidy
from gpugnok.data.sql_text import file_list, identifier, literal
from gpugnok.errors import InputError

_DUCKDB_LINE_BYTES = 2_000_000
_AS_TEXT = "to keep it as text, use read_csv(…) in SQL"


@dataclass(frozen=True)
class Query:
    sql: str
    #: The tidy copies that it reads.
    copies: list[Path]
    #: What the user should be told.
    notes: list[str]


def query_over(files: Sequence[Path], scratch: Path) -> Query:
    """Files may differ in layout and in their columns' order, but not in how values are spelt."""
    profile = _FileProfile(scratch)
    parts = []
    for file in files:
        try:
            parts.append(profile.add(file))
        except (OSError, pa.ArrowException) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            raise InputError(f"{str(file)!r} is damaged or cut short: {error}") from None
    readings = {name: _Column(profile, name).reading() for name in profile.columns}

    def select(names: tuple[str, ...], group: list[Rows]) -> str:
        options = {
            "auto_detect": False,
            "header": False,
            "skip": group[0].skip,
            "delim": group[0].separator,
            "new_line": group[0].end.encode("unicode_escape").decode(),
            "quote": '"',
            "escape": '"',
            "nullstr": ["", *profile.markers],
            "columns": {name: readings[name.lower()][0] for name in names},
        }
        if (longest := max(rows.longest for rows in group)) > 2 * _DUCKDB_LINE_BYTES:
            options["max_line_size"] = longest
        listed = ", ".join(f"{key} = {literal(value)}" for key, value in options.items())
        spare = [identifier(name) for name in names if profile.is_spare(name)]
        changed = [
            f"{sql} AS {identifier(name)}"
            for name in names
            if (sql := readings[name.lower()][1]) and not profile.is_spare(name)
        ]
        star = "*" + f" EXCLUDE ({', '.join(spare)})" * bool(spare)
        star += f" REPLACE ({', '.join(changed)})" * bool(changed)
        return f"SELECT {star} FROM read_csv({file_list(rows.path for rows in group)}, {listed})"

    alike = groupby(parts, lambda p: (p[0].names, p[1].separator, p[1].end, p[1].skip))
    selects = [select(key[0], [rows for _, rows in group]) for key, group in alike]
    copies = [rows.path for layout, rows in parts if rows.path != layout.file]
    return Query(" UNION ALL BY NAME ".join(selects), copies, profile.notes)


class _FileProfile:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        #: By name, in lower case.
        self.columns: dict[str, Evidence] = {}
        self.layouts: dict[Path, CsvLayout] = {}
        self.notes: list[str] = []
        self._unnamed: set[str] = set()

    def add(self, file: Path) -> tuple[CsvLayout, Rows]:
        layout = find_layout(file)
        try:
            try:
                rows = self._scan(layout, None)
            except Untidy:
                rows = self._scan(layout, self._tidied(layout))
        except UnicodeError as error:
            if layout.encoding != "utf-8-sig":
                raise InputError(
                    f"{layout.where} is not valid {layout.encoding}: {error}"
                ) from None
            layout = find_layout(file, "cp1252")
            try:
                rows = self._scan(layout, self._tidied(layout))
            except UnicodeError:
                raise InputError(
                    f"{layout.where} is not in UTF-8, UTF-16 or Windows-1252; save it as UTF-8"
                ) from None
            self.notes.append(
                f"{layout.where} is not UTF-8, and was read as Windows-1252; if its letters look "
                "wrong, save it as UTF-8"
            )
        if layout.title is not None:
            self.notes.append(
                f"{layout.where}: the table starts below line {layout.title.line}, "
                f"{layout.title.filled[0][:60]!r}, which was left out"
            )
        self._check_names(layout)
        return layout, rows

    def _scan(self, layout: CsvLayout, copy: Path | None) -> Rows:
        """The evidence changes only if the scan gets to the end."""
        keys = [name.lower() for name in layout.names]
        columns = {key: self.columns.get(key, Evidence()).copy() for key in keys}
        rows = scan(layout, list(columns.values()), copy)
        self.columns |= columns
        return rows

    def _tidied(self, layout: CsvLayout) -> Path:
        """It replaces any earlier copy. Folders like `year=2024` are columns to DuckDB."""
        path = layout.file.absolute()
        folder = hashlib.sha256(bytes(path)).hexdigest()[:16]
        copy = self._scratch.joinpath(folder, *(p for p in path.parent.parts if "=" in p), "rows")
        draft = copy.with_name(secrets.token_hex(4))
        try:
            write_tidy(layout, draft, self.notes)
            return draft.replace(copy)
        finally:
            draft.unlink(missing_ok=True)

    def _check_names(self, layout: CsvLayout) -> None:
        for name, cell in reversed(list(zip(layout.names, layout.header, strict=False))[1:]):
            if cell.strip():
                break
            self._unnamed.add(name)
        self.layouts[layout.file] = layout
        first = next(iter(self.layouts.values()))
        ours, theirs = ({n.lower() for n in at.names} - self._unnamed for at in (layout, first))
        if differing := sorted(ours ^ theirs):
            has, lacks = (layout, first) if differing[0] in ours else (first, layout)
            raise InputError(
                f"{has.where} has a column {differing[0]!r}, but {lacks.where} has not; to fill it "
                "with NULL, use read_csv(…, union_by_name = true) in SQL"
            )

    def is_spare(self, name: str) -> bool:
        """Whether a column is only the result of a separator at the end of each line."""
        return name in self._unnamed and not self.columns[name].count

    @property
    def markers(self) -> list[str]:
        """What stands for a missing number or date stands for missing text too."""
        typed = [column for column in self.columns.values() if column.count and column.spellings]
        return sorted({marker for column in typed for marker in column.markers if marker})


class _Column:
    def __init__(self, profile: _FileProfile, key: str) -> None:
        self._profile, self._key, self._seen = profile, key, profile.columns[key]

    def reading(self) -> tuple[str, str | None]:
        """The type that DuckDB reads it as, and the SQL that then gives its value."""
        seen, text = self._seen, identifier(self._name)
        if seen.untidy:
            missing = literal(["", *self._profile.markers])
            text = f"trim({text}, {literal(PADDING)})"
            text = f"(CASE WHEN NOT list_contains({missing}, {text}) THEN {text} END)"
        try:
            spelling = self._spelling()
        except InputError as error:
            kind = "DATE" if seen.majority == "date" else "DOUBLE"
            return "VARCHAR", f"CAST(error({literal(str(error))}) AS {kind})"
        if spelling is None or spelling is DIGITS:
            # DuckDB's normalising ends a text at its first NUL.
            composed = f"if(contains({text}, chr(0)), {text}, nfc_normalize({text}))"
            return "VARCHAR", composed if seen.untidy else None
        if spelling.sql is None and not seen.untidy:
            return spelling.type, None
        value = (spelling.sql or f"TRY_CAST($x AS {spelling.type})").replace("$x", text)
        files = next(iter(self._profile.layouts.values())).where
        files += " and others" * (len(self._profile.layouts) > 1)
        cause = literal(f"{files}, column {self._name!r}: no such {spelling.family} as ")
        return (
            "VARCHAR",
            f"coalesce({value}, CASE WHEN {text} IS NOT NULL THEN error({cause} || {text}) END)",
        )

    @property
    def _name(self) -> str:
        names = (name for layout in self._profile.layouts.values() for name in layout.names)
        return next(name for name in names if name.lower() == self._key)

    def _spelling(self) -> Spelling | None:
        """None for text."""
        seen = self._seen
        if not seen.count:
            return None
        if not seen.spellings:
            self._check_text()
            return None
        if unit := max(seen.units, default=""):
            self._note(f"its numbers are read without their unit, {unit!r}")
        if len(seen.customs) < 2 or seen.example is None:
            return seen.spellings[0]
        custom = self._custom(seen.example)
        return next(spelling for spelling in seen.spellings if spelling.custom == custom)

    def _custom(self, example: Cell) -> str:
        """Which of two readings holds, by the other columns or by the separator."""
        seen, others = self._seen, self._profile.columns.values()
        separator = self._profile.layouts[example.file].separator
        shown = {c for other in others if len(other.customs) == 1 for c in other.customs}
        shown &= seen.customs
        if seen.spellings[0] is PLAIN and separator == ",":
            return "point"
        if len(shown) == 1:
            return shown.pop()
        if not shown and "point" in seen.customs:
            grouped = separator == "," and seen.bare
            if grouped or (seen.spellings[0] is PLAIN and separator != ";"):
                return "point"
        if "day" in seen.customs:
            raise InputError(
                f"{self._place(example)}: {example.text!r} is ambiguous, as no date shows whether "
                "the day or the month comes first; write dates as 2024-01-31, or say which in SQL: "
                "read_csv(…, dateformat = '%d/%m/%Y')"
            )
        raise InputError(
            f"{self._place(example)}: {example.text!r} is ambiguous, as no number shows whether "
            "that is a decimal mark or a thousands mark; remove any thousands marks, or say which "
            "in SQL: read_csv(…, decimal_separator = ',') or read_csv(…, thousands = ',')"
        )

    def _check_text(self) -> None:
        """Numbers and dates must not turn into text unnoticed."""
        seen, family = self._seen, self._seen.majority
        if 1 < len(seen.units) <= 5 and (family is None or family not in seen.strays):
            units = ", ".join(repr(unit) for unit in sorted(seen.units))
            self._note(f"it is read as text, because its numbers have different units: {units}")
        elif family is None or seen.zero_led:
            return
        elif (stray := seen.strays.get(family)) is None:
            if seen.breaker is not None:
                raise InputError(
                    f"{self._place(seen.breaker)}: {seen.breaker.text!r} is not written as the "
                    f"column's other {family}s are; write them all alike, or, {_AS_TEXT}"
                )
        elif seen.few_strays:
            raise InputError(
                f"{self._place(stray)}: {stray.text[:60]!r} is not a {family}, as most of the "
                f"column is; correct it or leave the cell empty, or, {_AS_TEXT}"
            )
        else:
            self._note(
                f"it is mostly {family}s, but is read as text because of {stray.text[:60]!r}"
            )

    def _note(self, text: str) -> None:
        where = next(iter(self._profile.layouts.values())).where
        self._profile.notes.append(f"{where}, column {self._name!r}: {text}")

    def _place(self, cell: Cell) -> str:
        layout = self._profile.layouts[cell.file]
        at = [name.lower() for name in layout.names].index(self._key)
        records = layout.records(strict=False)
        lines = (
            r.line for r in records if at < len(r.cells) and r.cells[at].strip(PADDING) == cell.text
        )
        return f"{layout.where}, line {next(lines, '?')}, column {layout.names[at]!r}"
