"""Where a file's table is: its encoding, its separator, its header, and the lines above that."""

import codecs
import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from gpugnok.data.sources.csv_files.spellings import ANY, MARKERS, PADDING
from gpugnok.errors import InputError

MOST_LINE_BYTES = 64 << 20
_HEAD_BYTES = 256 << 10
_HEAD_RECORDS = 200
#: Where two split the lines equally well, the one less likely inside a value comes first.
_SEPARATORS = "\t;|,"
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FORMATS = {
    b"PK\3\4": "a ZIP archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"ARROW1\0": "an Arrow or Feather file",
    b"\x1f\x8b": "compressed, but its name does not end in .gz",
    b"%PDF-": "a PDF document",
    b"<!DOCTYPE": "a web page",
    b"<!doctype": "a web page",
    b"<html": "a web page",
}
_TYPED = re.compile("|".join([*ANY.values(), "(?i:true|false)"]))


class CsvRecord(NamedTuple):
    #: The line on which it starts, from 1; and how many lines the file has up to its end.
    line: int
    end: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [text for cell in self.cells if (text := cell.strip(PADDING))]


@dataclass(frozen=True)
class CsvLayout:
    file: Path
    encoding: str
    separator: str
    names: tuple[str, ...]
    #: As written; empty if the file has none.
    header: tuple[str, ...]
    #: The lines before the first row, the header's included.
    skip: int
    #: The first of them that is neither the header nor a comment.
    title: CsvRecord | None

    @property
    def where(self) -> str:
        return repr(str(self.file))

    def records(self, strict: bool = True) -> Iterator[CsvRecord]:
        """Those below the header, from the file itself."""
        with io.TextIOWrapper(open_bytes(self.file), self.encoding, newline="") as text:
            yield from read_records(
                islice(text, self.skip, None), self.separator, self.skip, strict and self.where
            )


def open_bytes(file: Path) -> io.BufferedReader:
    compression = {".gz": "gzip", ".zst": "zstd"}.get(file.suffix.lower())
    return (
        io.BufferedReader(pa.input_stream(file.open("rb"), compression))
        if compression
        else file.open("rb")
    )


def read_records(
    lines: Iterable[str], separator: str, before: int = 0, where: str | bool = False
) -> Iterator[CsvRecord]:
    """Quotes are checked if there is a `where` to blame."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_LINE_BYTES))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=bool(where))
    line = before + 1
    try:
        for cells in reader:
            yield CsvRecord(line, before + reader.line_num, cells)
            line = before + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{where}, line {line}: a quote is not closed, or text follows it ({error}); write a "
            'quote inside a quoted value as ""'
        ) from None


def is_typed(text: str) -> bool:
    return _TYPED.fullmatch(text.strip(PADDING)) is not None


def is_comment(record: CsvRecord) -> bool:
    return record.cells[0].startswith(("#", "```"))


def find_layout(file: Path, encoding: str | None = None) -> CsvLayout:
    where = repr(str(file))
    with open_bytes(file) as stream:
        head = stream.read(_HEAD_BYTES)
        while head.count(b"\n") + head.count(b"\r") < 20 and len(head) < MOST_LINE_BYTES:
            if not (more := stream.read(len(head))):
                break
            head += more
        whole = not stream.read(1)
    encoding = encoding or _encoding(head, where)
    lines = io.StringIO(head.decode(encoding, "replace"), newline="").readlines()
    lines = lines if whole else lines[:-1]

    told = re.fullmatch(r'"?sep=([\t!#-/:-@^|~])"?\W*', lines[0]) if lines else None
    separator = told[1] if told else _separator(lines)
    records = _sample(lines[1:], separator, 1) if told else _sample(lines, separator)
    if not records:
        raise InputError(f"{where} is empty: it has no header and no rows")
    width = _usual_width(records)
    at, has_header = _find_header(records, width)
    first = records[at]
    header = tuple(first.cells) if has_header else ()
    title = next((record for record in records[:at] if not is_comment(record)), None)
    skip = first.end if has_header else first.line - 1
    return CsvLayout(file, encoding, separator, _names(header or [""] * width), header, skip, title)


def _encoding(head: bytes, where: str) -> str:
    for start, what in _OTHER_FORMATS.items():
        if head.startswith(start):
            raise InputError(f"{where} is not a CSV file: it is {what}")
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if 4 * max(even, odd) > len(head) and 10 * min(even, odd) < max(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


def _sample(lines: Sequence[str], separator: str, before: int = 0) -> list[CsvRecord]:
    lines = [line.strip() + "\n" for line in lines] if separator == " " else lines
    return list(
        islice((r for r in read_records(lines, separator, before) if r.filled), _HEAD_RECORDS)
    )


def _usual_width(records: Sequence[CsvRecord]) -> int:
    widths = Counter(len(record.cells) for record in records if not is_comment(record))
    return max(widths, key=lambda width: (widths[width], width), default=len(records[0].cells))


def _separator(lines: Sequence[str]) -> str:
    """The one that gives the most lines the same number of fields."""
    name, *rest = [line.strip() for line in lines[:_HEAD_RECORDS] if line.strip()] or [""]
    if not set(name) & set(_SEPARATORS) and all(t in MARKERS or is_typed(t) for t in rest):
        return ";" if any("," in text for text in rest) else ","  # one column of values
    scores = {}
    for separator in _SEPARATORS:
        widths = Counter(len(record.cells) for record in _sample(lines, separator))
        if split := [count for width, count in widths.items() if width > 1]:
            # A separator inside some values of a single column splits only those lines.
            single = widths[1] and len(_sample(lines, separator)[0].cells) == 1
            scores[separator] = max(split) if not single or max(split) >= min(widths[1], 3) else 0
    if any(scores.values()):
        return max(scores, key=scores.__getitem__)
    spaced = _sample(lines, " ")
    numbers = all(is_typed(c) or c in MARKERS for record in spaced[1:] for c in record.cells)
    several = len({len(record.cells) for record in spaced}) == 1 and len(spaced) > 1
    return " " if numbers and several and len(spaced[0].cells) > 1 else ","


def _find_header(records: Sequence[CsvRecord], width: int) -> tuple[int, bool]:
    """Which record starts the table, and whether it names the columns."""
    body = [[c.strip(PADDING) for c in r.cells] for r in records[1:] if len(r.cells) == width]
    body = body[-50:]
    known = [[c for c in column if c and c not in MARKERS] for column in zip(*body, strict=True)]
    used = [at for at, column in enumerate(known) if column] or list(range(width))
    typed = [at for at, c in enumerate(known) if c and 2 * sum(map(is_typed, c)) >= len(c)]

    def cell(record: CsvRecord, at: int) -> str:
        return record.cells[at].strip(PADDING) if at < len(record.cells) else ""

    def is_full(record: CsvRecord) -> bool:
        # pandas leaves its index without a name.
        gaps = sum(not cell(record, at) for at in used if at)
        return len(record.cells) > used[-1] and 5 * gaps < len(used)

    def has_words(record: CsvRecord) -> bool:
        """Where the rows have numbers or dates."""
        texts = [cell(record, at) for at in typed]
        return any(text and text not in MARKERS and not is_typed(text) for text in texts)

    def counts_up(record: CsvRecord) -> bool:
        """As years do above their columns, and pandas's own numbers."""
        texts = [text for at in typed if (text := cell(record, at))]
        if len(texts) < 2 or not re.fullmatch("0|(19|20)[0-9][0-9]", texts[0]):
            return False
        return texts == [str(int(texts[0]) + step) for step in range(len(texts))]

    at = next((at for at, record in enumerate(records) if is_full(record)), 0)
    first, above = records[at], [r for r in records[:at] if not is_comment(r)]
    if has_words(first) or (counts_up(first) and not any(map(counts_up, records[at + 1 : at + 2]))):
        return at, True
    if not typed:  # nothing tells a header from a row, so only an evident title is passed over
        return (at if all(len(r.filled) == 1 for r in above) else records.index(above[0])), True
    if at and has_words(records[at - 1]) and len(records[at - 1].filled) > 1:
        return at - 1, True
    if above and (len(above[0].cells) != width or has_words(above[0])):
        return records.index(above[0]), True  # the rows that do not fit it are reported
    return records.index(above[0]) if above else at, False


def _names(header: Sequence[str]) -> tuple[str, ...]:
    """Distinct without regard to case, as SQL needs."""
    names, taken = [], set()
    for at, cell in enumerate(header):
        stem = unicodedata.normalize("NFC", cell).replace("\0", "").strip() or f"column{at}"
        name, repeat = stem, 0
        while name.lower() in taken:
            repeat += 1
            name = f"{stem}_{repeat}"
        names.append(name)
        taken.add(name.lower())
    return tuple(names)
