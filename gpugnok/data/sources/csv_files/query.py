"""From a set of files to the query that reads them, and to what the user is told of it."""

import hashlib
import unicodedata
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import filterfalse, groupby
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from gpugnok.config import current_config
from gpugnok.data.sources.csv_files.columns import Column
from gpugnok.data.sources.csv_files.formats import PADDING, conversion
from gpugnok.data.sources.csv_files.layout import CsvLayout
from gpugnok.data.sources.csv_files.scanning import FileScan
from gpugnok.data.sources.duck import translated
from gpugnok.data.sql_text import file_list, identifier, literal
from gpugnok.errors import InputError

_DUCKDB_LINE_BYTES = 2_000_000
#: A total is often the sum of numbers that were rounded afterwards.
_TOTAL_TOLERANCE = 1e-3


def query_over(files: Sequence[Path], scratch: Path) -> "Query":
    try:
        return Query(files, scratch, None)
    except InputError:
        with suppress(InputError):  # lines that make no rows may do so if \" is a quote
            return Query(files, scratch, "\\")
        raise


class Query:
    """Files may differ in layout and in their columns' order, but not in their values' formats."""

    def __init__(self, files: Sequence[Path], scratch: Path, escape: str | None) -> None:
        #: What the user should be told.
        self.notes: list[str] = []
        self._columns: dict[str, Column] = {}
        self._unnamed: set[Column] = set()
        self._scans = [self._scanned(file, scratch, escape) for file in files]
        self.copies = [scan.path for scan in self._scans if scan.path != scan.layout.file]
        self._where = self._scans[0].where + " and others" * (len(files) > 1)
        columns = self._columns.values()
        for scan in self._scans:
            for column in set(columns) - set(scan.columns) - self._unnamed:
                has = next(other for other in self._scans if column in other.columns)
                raise InputError(
                    f"{has.where} has a column {column.name!r}, but {scan.where} has not; to fill "
                    "it with NULL, use read_csv(…, union_by_name = true) in SQL"
                )

        #: The type that DuckDB parses a column as, if not text; and the SQL for its value.
        self._types: dict[Column, str] = {}
        self._values: dict[Column, str] = {}
        self._numbers: set[Column] = set()
        with translated(), closing(duckdb.connect()) as self._duckdb:
            self._duckdb.execute(f"SET threads = {current_config().thread_count}")
            self._duckdb.execute("SET enable_progress_bar = false")
            shown = {side for column in columns if len(column.sides) == 1 for side in column.sides}
            missing = self._markers_among_text()
            changes = {c.name: self._read(c, shown, missing.get(c, set())) for c in columns}
            self._filters = {scan: self._filter(scan) for scan in self._scans}
            alike = groupby(
                self._scans, lambda s: (s.columns, s.separator, s.end, s.skip, self._filters[s])
            )
            self._groups = [(group := list(scans), self._selected(group)) for _, scans in alike]
        if changed := [f"column {name!r} has {how}" for name, how in changes.items() if how]:
            self.notes.append(f"{self._where}: {'; '.join(changed)}")

    def sql(self, filename: bool) -> str:
        def select(scans: list[FileScan], values: str) -> str:
            if filename and "filename" not in self._columns:
                given = {str(scan.path.absolute()): str(scan.layout.file) for scan in scans}
                values += f", (MAP {literal(given)})[filename] AS filename"
            return f"SELECT {values} FROM {self._call(scans)} WHERE {self._filters[scans[0]]}"

        return " UNION ALL BY NAME ".join(select(*group) for group in self._groups)

    def _selected(self, scans: list[FileScan]) -> str:
        """Each column is listed, as DuckDB takes quadratic time over `* REPLACE`."""
        columns = scans[0].columns
        kept = [c for c in columns if c.seen or c.words or c not in self._unnamed]
        from_folders = self._duckdb.sql(f"FROM {self._call(scans)}").columns[len(columns) :]
        values = [f"{self._values[c]} AS {identifier(c.name)}" for c in kept]
        return ", ".join([*values, *map(identifier, from_folders)])

    def _scanned(self, file: Path, scratch: Path, escape: str | None) -> FileScan:
        where, path = repr(str(file)), file.absolute()
        folders = [name for name in path.parent.parts if "=" in name]  # columns, to DuckDB
        copy = scratch.joinpath(hashlib.sha256(bytes(path)).hexdigest()[:16], *folders, "rows")
        try:
            layout = CsvLayout(file, escape)
            new = {key: Column(name, layout.separator) for key, name in layout.names.items()}
            scan = FileScan(layout, [*map(self._columns.setdefault, new, new.values())], copy)
        except UnicodeError:
            known = "UTF-8, UTF-16 or Windows-1252"
            raise InputError(f"{where} is not in {known}; save it as UTF-8") from None
        except (OSError, pa.ArrowException) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            raise InputError(f"{where} is damaged or cut short: {error}") from None
        if layout.encoding == "cp1252":
            self.notes.append(f"{where} was read as Windows-1252; if it looks wrong, save as UTF-8")
        for lines, what in (layout.titles, "a title"), (scan.footer, "a note or a total"):
            if lines:
                more = f", with {len(lines) - 1} more below it" * (len(lines) > 1)
                left = f"{lines[0].filled[0][:60]!r} was left out as {what}{more}"
                self.notes.append(f"{where}, line {lines[0].line}: {left}")
        if record := layout.subheading:
            self.notes.append(
                f"{where}, line {record.line}: it has text where the other rows have numbers or "
                "dates, so those columns are text; remove it if it is part of the header"
            )
        named = [at for at, cell in enumerate(layout.header) if cell.strip()] or [len(new)]
        self._unnamed.update(scan.columns[named[-1] + 1 :])  # from a separator that ends each line
        return scan

    def _markers_among_text(self) -> dict[Column, set[str]]:
        """What stands for a missing number may stand for missing text too."""
        markers = {m for c in self._columns.values() if c.conventions for m in c.markers if m}
        found: dict[Column, set[str]] = {}
        for scan in self._scans if markers else []:
            texts, among = [c for c in scan.columns if not c.conventions], literal([*markers])
            lists = [f"list(DISTINCT {c.text}) FILTER ({c.text} IN {among})" for c in texts]
            for column, held in zip(texts, self._row(lists, scan), strict=True):
                found.setdefault(column, set()).update(filterfalse(column.could_hold, held or []))
        return found

    def _read(self, column: Column, shown: set[str], missing: set[str]) -> str:
        """Settle a column's SQL. Gives examples, if its cells are not read as they are written."""
        try:
            convention = column.convention(shown)
        except InputError as error:  # raised by the queries that use the column
            kind = "DATE" if "day" in column.sides else "DOUBLE"
            self._values[column] = f"CAST(error({literal(str(error))}) AS {kind})"
            return ""
        text, kind = column.text, column.type(convention)
        if markers := sorted(column.markers - {""} if convention else missing):
            text = f"if({text} IN {literal(markers)}, NULL, {text})"
        changes = [f"{marker!r} read as NULL" for marker in markers if kind == "VARCHAR"]
        if value := conversion(text, convention, kind):
            cause = literal(f"{self._where}, column {column.name!r}: no such value as ")
            value = f"coalesce({value}, if({text} IS NULL, NULL, error({cause} || {text})))"
            cells = [cell for cell, _ in column.examples.values()]
            example = min(cells, key=lambda cell: cell.lstrip("+-").isdigit())
            [reading] = self._row([conversion(literal(example), convention, kind)])
            changes.append(f"{example!r} read as {reading}")
        elif kind == "VARCHAR" and column.untidy:  # DuckDB's normalising ends a text at a NUL
            value = f"if(contains({text}, chr(0)), {text}, nfc_normalize({text}))"
            tidy = unicodedata.normalize("NFC", column.untidy.strip(PADDING))
            changes.append(f"{column.untidy[:60]!r} read as {tidy[:60]!r}")
        elif not (markers or column.untidy):
            self._types[column] = kind
        self._values[column] = value or f"CAST({text} AS {kind})"
        if kind in ("BIGINT", "DOUBLE"):
            self._numbers.add(column)
        return ", and ".join(changes)

    def _filter(self, scan: FileScan) -> str:
        """What holds for every row, but for blank ones and for a total of the others."""
        first, rows = scan.columns[0], "true"
        if len(scan.columns) > 1 and ("" in first.markers or first.untidy):
            rows = " OR ".join(f"{column.text} IS NOT NULL" for column in scan.columns)
        if not scan.totals:
            return rows
        column, label, line = scan.totals[0]
        labels = literal([text for _, text, _ in scan.totals])
        total = f"coalesce({identifier(column.name)}::VARCHAR IN {labels}, false)"
        numbers = [f"{self._values[c]}::DOUBLE" for c in scan.columns if c in self._numbers]
        tests = [
            f"abs(avg({x}) FILTER ({total}) - sum({x}) FILTER (NOT {total}))"
            f" <= {_TOTAL_TOLERANCE} * abs(avg({x}) FILTER ({total})) + 1e-9"
            for x in numbers
        ]
        count, *answers = self._row([f"count(*) FILTER ({total})", *tests], scan)
        if count > len(scan.totals) or not any(equal := set(answers) - {None}):
            return rows
        fate = "left out as a total" if all(equal) else "kept, as only some of its numbers are sums"
        self.notes.append(f"{scan.where}, line {line}: {label!r} was {fate}")
        return f"({rows}) AND NOT {total}" if all(equal) else rows

    def _call(self, scans: list[FileScan]) -> str:
        options = {
            **{"auto_detect": False, "header": False, "quote": '"', "escape": '"'},
            **{"skip": scans[0].skip, "delim": scans[0].separator},
            "new_line": scans[0].end.encode("unicode_escape").decode(),
            "columns": {c.name: self._types.get(c, "VARCHAR") for c in scans[0].columns},
            "max_line_size": max(_DUCKDB_LINE_BYTES, *(scan.longest for scan in scans)),
        }
        listed = ", ".join(f"{key} = {literal(value)}" for key, value in options.items())
        return f"read_csv({file_list(scan.path for scan in scans)}, {listed})"

    def _row(self, values: Sequence[object], scan: FileScan | None = None) -> tuple[Any, ...]:
        sql = f"SELECT {', '.join(map(str, values))}" + (
            f" FROM {self._call([scan])}" if scan else ""
        )
        return self._duckdb.execute(sql).fetchall()[0] if values else ()
