"""A copy of a file's rows that any CSV reader agrees on: UTF-8, one line end, equal rows."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpugnok.data.sources.csv_files.layout import CsvLayout, CsvRecord, is_comment, is_typed
from gpugnok.errors import InputError

_NOTE = re.compile(
    r"(?i)[*†©#]+ |\*+\w|```|(sources?|notes?|footnotes?|exported|generated)\b.*[: ]"
)
_TOTAL = re.compile(r"(?i)(grand |sub)?(totals?|sum|summe|gesamt|totale|totaal|合計|合计):?")
#: A longer run of lines that are not rows is no footer.
_MOST_FOOTER_LINES = 50


def may_be_footer(record: CsvRecord, width: int) -> bool:
    """Whether a record would be a note or a total, if no row came after it."""
    filled = record.filled
    if width == 1 or not filled:
        return False
    sentence = len(filled) == 1 and filled[0] == record.cells[0].strip() and not is_typed(filled[0])
    noted = _NOTE.match(filled[0]) and (
        len(record.cells) != width or not any(map(is_typed, filled))
    )
    return bool(sentence or noted or _TOTAL.fullmatch(filled[0]))


def write_tidy(layout: CsvLayout, copy: Path, notes: list[str]) -> None:
    """Rows only, under the layout's separator, or under tabs where that is a space."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    with copy.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=layout.separator.replace(" ", "\t"))
        writer.writerows(_rows(layout, notes))


def _rows(layout: CsvLayout, notes: list[str]) -> Iterator[list[str]]:
    width, header = len(layout.names), list(layout.header)
    waiting: list[CsvRecord] = []
    last: CsvRecord | None = None
    totals_are_rows = False
    for record in layout.records():
        if not (cells := record.cells) or cells == header or not (filled := record.filled):
            continue
        if len(cells) != width and is_comment(record):
            continue
        if may_be_footer(record, width) and len(waiting) < _MOST_FOOTER_LINES:
            waiting.append(record)
            continue
        for held in waiting:
            totals_are_rows |= bool(_TOTAL.fullmatch(held.filled[0]))
            yield _fitted(held, layout)
        waiting, last = [], record
        yield cells if len(cells) == width else _fitted(record, layout)

    while waiting and _is_row(waiting[0], last, width, totals_are_rows):
        yield (last := waiting.pop(0)).cells
    if waiting and (filled := waiting[0].filled):
        more = f", with {len(waiting) - 1} more below it" if len(waiting) > 1 else ""
        notes.append(
            f"{layout.where}, line {waiting[0].line}: {filled[0][:60]!r} was left out as a note "
            f"or a total{more}"
        )


def _is_row(record: CsvRecord, last: CsvRecord | None, width: int, totals_are_rows: bool) -> bool:
    """A name with nothing beside it is a row, where it follows one that also starts with a name."""
    if len(record.cells) != width or _NOTE.match(record.filled[0]):
        return False
    if _TOTAL.fullmatch(record.filled[0]):
        return totals_are_rows or last is None
    return last is None or (record.line == last.end + 1 and not is_typed(last.cells[0]))


def _fitted(record: CsvRecord, layout: CsvLayout) -> list[str]:
    """A line's last separators may be spare or absent, if no name or value goes with them."""
    cells, width = record.cells, len(layout.names)
    spare: Sequence[str] = (
        cells[width:] or layout.header[len(cells) :] or ["?"] * (width - len(cells))
    )
    if any(text.strip() for text in spare):
        remedy = "add the missing separators, or remove the line"
        if len(cells) > width:
            remedy = f"quote any value that holds {layout.separator!r}, or name the extra column"
        shown, fields = layout.separator.join(cells), f"{len(cells)} field{'s' * (len(cells) > 1)}"
        raise InputError(
            f"{layout.where}, line {record.line}: it has {fields}, but the "
            f"table has {width} column{'s' * (width > 1)}; {remedy}. The line starts {shown[:60]!r}"
        )
    return (cells + [""] * width)[:width]
