"""Result tables as text: for people, for spreadsheets and for programs.

A `Listing` is written without importing Arrow, which would double the time of SHOW MODELS.
"""

import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from gpugnok.data.sql_text import literal
from gpugnok.sqlgate.catalog.listings import Listing, Rows

if TYPE_CHECKING:
    import pyarrow as pa

MAX_TABLE_ROWS = 100

_SLICE_ROWS = 100_000
_UNLIMITED_WIDTH = 1_000_000
_WRAPPED_WIDTH = 32  # text is wrapped to no less, which keeps a time stamp whole
_GAP = 3  # between columns
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")
# Spreadsheets in some locales split at semicolons, which would start a new cell.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^$')


class _Json(str):
    """Text that is JSON already."""


class _Column(NamedTuple):
    name: str
    type: str
    #: None is NULL.
    cells: list[str | None]
    has_numbers: bool = False

    @property
    def width(self) -> int:
        from rich.cells import cell_len

        texts = (self.name, self.type, *("NULL" if cell is None else cell for cell in self.cells))
        return max(cell_len(line) for text in texts for line in text.split("\n"))

    @property
    def least_width(self) -> int:
        return self.width if self.has_numbers else min(self.width, _WRAPPED_WIDTH)


def write_table(table: Rows, stream: TextIO) -> None:
    """For reading: long or wide results lose their middle, and numbers their last digits."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def text(cell: str | None) -> Text:
        return Text("NULL", style="dim") if cell is None else Text(cell)

    console = Console(file=stream, width=None if stream.isatty() else _UNLIMITED_WIDTH)
    columns, notes = _columns(table), []
    if table.num_rows > MAX_TABLE_ROWS:
        notes.append(f"{table.num_rows:,} rows, {MAX_TABLE_ROWS} shown")
    if table.num_rows == 1 and sum(each.width + _GAP for each in columns) - _GAP > console.width:
        grid = Table.grid(padding=(0, 2))
        for style in ("bold", "dim", ""):
            grid.add_column(style=style, overflow="fold")
        for column in columns:
            grid.add_row(*map(text, (column.name, column.type, *column.cells)))
    else:
        if (count := _fitting(columns, console.width)) < len(columns):
            notes.append(f"{len(columns):,} columns, {count} shown")
            dots = _Column("…", "", ["…"] * len(columns[0].cells))
            columns[count - count // 2 : len(columns) - count // 2] = [dots]
        grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for column in columns:
            grid.add_column(
                Text.assemble(column.name, "\n", (column.type, "dim not bold")),
                justify="right" if column.has_numbers else "left",
                overflow="fold",
                no_wrap=column.least_width == column.width,
            )
        for row in zip(*(column.cells for column in columns), strict=True):
            grid.add_row(*map(text, row))
    console.print(grid)
    if notes:
        console.print(Text("; ".join([*notes, "--format csv gives them all"]), style="dim"))
    console.print()


def write_csv(table: Rows, stream: TextIO, *, header: bool = True) -> None:
    """NULL is an empty field, and empty text is `""`."""
    if header:
        stream.write(",".join(map(_csv_field, table.column_names)) + "\n")
    for row in _rows(table):
        stream.write(",".join(map(_csv_field, row)) + "\n")


def write_json(table: Rows, stream: TextIO) -> None:
    """One object a line."""
    keys: list[str] = []
    for name in table.column_names:
        key, repeat = name, 0
        while key in keys or (repeat and key in table.column_names):
            repeat += 1
            key = f"{name}_{repeat}"
        keys.append(key)
    keys = [_json_value(key) for key in keys]
    for row in _rows(table, as_json=True):
        pairs = (f"{key}: {_json_value(value)}" for key, value in zip(keys, row, strict=True))
        stream.write("{" + ", ".join(pairs) + "}\n")


def printable(text: str) -> str:
    """Text that cannot steer a terminal: control characters are spelt out."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def _columns(table: Rows) -> list[_Column]:
    half = MAX_TABLE_ROWS // 2
    is_cut = table.num_rows > MAX_TABLE_ROWS
    parts = [table.slice(0, half), table.slice(table.num_rows - half, half)] if is_cut else [table]
    rows, columns = [row for part in parts for row in _rows(part)], []
    for at, (name, kind) in enumerate(zip(table.column_names, _types(table), strict=True)):
        cells = [None if row[at] is None else _readable(row[at]) for row in rows]
        cells[half:half] = ["…"] * is_cut
        has_numbers = any(type(row[at]) in (int, float, Decimal) for row in rows)
        columns.append(_Column(printable(name), kind.lower(), cells, has_numbers))
    return columns


def _types(table: Rows) -> list[str]:
    if isinstance(table, Listing):
        return [kind for _, kind in table.columns]
    import duckdb

    with duckdb.connect() as connection:
        kinds = connection.from_arrow(table.slice(0, 0)).types
    # A type with arguments, such as a struct, may be wider than its values.
    return [
        kind.id.replace(" with time zone", "tz") if re.search(r"[( ]", str(kind)) else str(kind)
        for kind in kinds
    ]


def _fitting(columns: list[_Column], width: int) -> int:
    """How many columns there is room for, taken from both ends in turn; at least one."""
    needs = [column.least_width + _GAP for column in columns]
    if sum(needs) - _GAP <= width:
        return len(columns)
    in_turn = [need for pair in zip(needs, reversed(needs), strict=True) for need in pair]
    return max(sum(total + len("…") <= width for total in accumulate(in_turn)), 1)


def _rows(table: Rows, *, as_json: bool = False) -> Iterator[tuple[Any, ...]]:
    if isinstance(table, Listing):
        yield from table.rows
        return
    for start in range(0, table.num_rows, _SLICE_ROWS):
        columns = table.slice(start, _SLICE_ROWS).columns
        yield from zip(*(_values(column, as_json) for column in columns), strict=True)


def _values(column: "pa.ChunkedArray", as_json: bool) -> list[Any]:
    import pyarrow as pa

    kind = column.type
    if pa.types.is_float32(kind):  # else 0.1 would print as 0.10000000149011612
        return column.cast(pa.string()).cast(pa.float64()).to_pylist()
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    if is_number or kind in (pa.null(), pa.bool_(), pa.string(), pa.large_string()):
        return column.to_pylist()

    # DuckDB spells the rest. Python has no infinite dates, and no months in its intervals.
    import duckdb

    with duckdb.connect() as connection:
        if getattr(kind, "tz", None):
            connection.execute(f"SET TimeZone = {literal(kind.tz)}")
        spelling = "to_json(cell)" if as_json and pa.types.is_nested(kind) else "cell"
        cells = connection.from_arrow(pa.table({"cell": column}))
        texts = [text for (text,) in cells.project(f"CAST({spelling} AS VARCHAR)").fetchall()]
    return texts if spelling == "cell" else [text and _Json(text) for text in texts]


def _plain(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    return f"{value:f}" if isinstance(value, Decimal) else str(value)


def _readable(value: object) -> str:
    if isinstance(value, float) and 0 < abs(value) < 1e15:
        whole_digits = len(str(int(abs(value))))
        return repr(float(f"{value:.{max(6, whole_digits + 1)}g}"))
    return printable(_plain(value))


def _csv_field(value: object) -> str:
    if not isinstance(value, str):
        return "" if value is None else _plain(value)
    if _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        value = "'" + value  # a spreadsheet would run it
    return '"' + value.replace('"', '""') + '"' if _NEEDS_QUOTES.search(value) else value


def _json_value(value: object) -> str:
    if isinstance(value, _Json | Decimal):
        return _plain(value)
    if isinstance(value, float) and not math.isfinite(value):
        return f'"{json.dumps(value)}"'  # JSON has no such numbers
    return json.dumps(value, ensure_ascii=False)
