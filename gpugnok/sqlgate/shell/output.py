"""Result tables as text: for people, for spreadsheets and for programs.

A `Listing` is written without importing Arrow, which would double the time of SHOW MODELS.
"""

import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TextIO

from gpugnok.data.sql_text import literal
from gpugnok.sqlgate.catalog.listings import Listing, Rows

if TYPE_CHECKING:
    import pyarrow as pa

MAX_TABLE_ROWS = 100

_SLICE_ROWS = 100_000
_UNLIMITED_WIDTH = 1_000_000
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")
# Spreadsheets in some locales split at semicolons, which would start a new cell.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^$')


class _Json(str):
    """Text that is JSON already."""


def write_table(table: Rows, stream: TextIO) -> None:
    """For reading: long results lose their middle, and numbers their last digits."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def text(value: object) -> Text:
        return Text("NULL", style="dim") if value is None else Text(_readable(value))

    console = Console(file=stream, width=None if stream.isatty() else _UNLIMITED_WIDTH)
    half = MAX_TABLE_ROWS // 2
    is_cut = table.num_rows > MAX_TABLE_ROWS
    parts = [table.slice(0, half), table.slice(table.num_rows - half, half)] if is_cut else [table]
    values = [row for part in parts for row in _rows(part)]
    rows = [list(map(text, row)) for row in values]
    names = list(map(text, table.column_names))
    if is_cut:
        rows.insert(half, [Text("…")] * len(names))

    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for at, name in enumerate(names):
        has_numbers = any(type(row[at]) in (int, float, Decimal) for row in values)
        grid.add_column(name, justify="right" if has_numbers else "left", overflow="fold")
    for row in rows:
        grid.add_row(*row)
    unlimited = console.options.update_width(_UNLIMITED_WIDTH)
    if len(rows) == 1 and console.measure(grid, options=unlimited).maximum > console.width:
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="bold", overflow="fold")
        grid.add_column(overflow="fold")
        for name, cell in zip(names, rows[0], strict=True):
            grid.add_row(name, cell)
    console.print(grid)
    if is_cut:
        note = f"{table.num_rows:,} rows, {MAX_TABLE_ROWS} shown; --format csv gives them all"
        console.print(Text(note, style="dim"))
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
