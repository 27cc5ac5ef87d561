"""Where a file's table is: its encoding, its separator, its header, and the lines above that."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee
from pathlib import Path
from statistics import mode, multimode
from typing import Any, NamedTuple

import charset_normalizer
import pyarrow as pa

from gpugnok.data.sources.csv_files.formats import MARKERS, PADDING, family_of, is_value
from gpugnok.errors import InputError

_MOST_LINE_BYTES, _SAMPLE_BYTES, _BLOCK_CHARACTERS, _HEAD_LINES = 64 << 20, 256 << 10, 32 << 10, 400
#: In order of preference, where several decode a file or split its lines equally well.
_ENCODINGS = ["utf_32", "utf_16", "utf_16_le", "utf_16_be", "utf_8", "cp1252"]
_SEPARATORS = "\t;|,"
_OTHER_FORMATS = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a ZIP archive or an Excel workbook",
    rb"PAR1\x15|ARROW1\0": "a Parquet, Arrow or Feather file",
    rb"\x1f\x8b": "compressed, but its name does not end in .gz",
    rb"(?i)%PDF-|<!doctype|<html": "a PDF document or a web page",
}


class Record(NamedTuple):
    #: The line on which it starts, from 1, and that on which it ends.
    line: int
    end: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [text for cell in self.cells if (text := cell.strip(PADDING))]

    def at(self, columns: Iterable[int]) -> list[str]:
        return [self.cells[at].strip(PADDING) if at < len(self.cells) else "" for at in columns]

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith(("#", "```"))


class CsvLayout:
    def __init__(self, file: Path, escape: str | None) -> None:
        self.file, self.escape, self.encoding = file, escape, _encoding(file)
        self._one_column = False
        csv.field_size_limit(max(csv.field_size_limit(), _MOST_LINE_BYTES))
        with self._text() as text:
            lines = list(islice(text, _HEAD_LINES)) or [""]
        self.end = lines[0][len(lines[0].rstrip("\r\n")) :] or "\n"
        told = re.fullmatch(r'"?sep=([\t!#-/:-@^|~])"?\W*', lines[0])
        self.separator = told[1] if told else _separator(lines)
        if not (records := list(self.records(lines))[bool(told) :]):
            raise InputError(f"{str(file)!r} is empty: it has no header and no rows")
        width = max(multimode(len(r.cells) for r in records if not r.is_comment) or [1])
        families = _families(records, width)
        first, is_header = _first_record(records, width, families)
        #: As written; empty if the file has none.
        self.header = first.cells if is_header else []
        #: The lines before the first row, and those of them that are no header or comment.
        self.above = lines[: first.end if is_header else first.line - 1]
        self.titles = [r for r in records if r.line < first.line and not r.is_comment]
        #: A second line of names or units.
        self.subheading = None
        for record in [r for r in records if r.line > first.line][:1] if len(records) > 4 else []:
            texts = record.at(filter(families.get, families))
            if set(texts) - set(MARKERS) and not any(map(family_of, texts)):
                self.subheading = record
        #: Each name, by its lower case: SQL needs them to differ in more than case.
        self.names: dict[str, str] = {}
        for at, cell in enumerate(self.header or [""] * width):
            stem = unicodedata.normalize("NFC", cell).replace("\0", "").strip() or f"column{at}"
            tries = (f"{stem}_{repeat}" if repeat else stem for repeat in range(at + 1))
            name = next(name for name in tries if name.lower() not in self.names)
            self.names[name.lower()] = name
        self._one_column = len(self.names) == 1

    def _text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(_open(self.file), self.encoding.replace("_8", "_8_sig"), newline="")

    def records(self, lines: Iterable[str], before: int = -1) -> Iterator[Record]:
        """Those that are not blank. Given how many lines came `before`, quotes are checked."""
        if self.separator == " ":
            lines = (line.strip() + "\n" for line in lines)
        if self.escape:  # a backslash escapes only a quote or a backslash
            lines = (re.sub(r'(\\[\\"])|\\', lambda m: m[1] or r"\\", line) for line in lines)
        dialect: dict[str, Any] = {"delimiter": self.separator, "escapechar": self.escape}
        spaced = before < 0 or self.separator == " "
        reader = csv.reader(lines, skipinitialspace=spaced, strict=before >= 0, **dialect)
        end = before = max(before, 0)
        try:
            for cells in reader:
                # In a single column, "" is how pandas and Python write a missing value.
                if "".join(cells).strip(PADDING) or (cells == [""] and self._one_column):
                    yield Record(end + 1, before + reader.line_num, cells)
                end = before + reader.line_num
        except csv.Error:
            raise InputError(
                f"{str(self.file)!r}, line {end + 1}: a quote is not closed, or text follows it; "
                'write a quote inside a quoted value as ""'
            ) from None

    def blocks(self) -> Iterator[str]:
        """The text below the header, in whole records. The last is long enough for any footer."""
        held = ""
        with self._text() as text:
            text.read(sum(map(len, self.above)))
            while block := text.read(_BLOCK_CHARACTERS) + text.readline():
                if '"' in block and (block.count('"') % 2 or self.escape):  # a quote may be open
                    lines, (ahead, rest) = io.StringIO(block, newline="").readlines(), tee(text)
                    ends = (record.end - len(lines) for record in self.records(chain(lines, ahead)))
                    block += "".join(islice(rest, next((more for more in ends if more >= 0), 0)))
                if held and len(block) >= _BLOCK_CHARACTERS:
                    yield held
                    held = ""
                held += block
        yield held


def _open(file: Path) -> io.BufferedReader:
    codec = {".gz": "gzip", ".zst": "zstd"}.get(file.suffix.lower())
    return io.BufferedReader(pa.input_stream(file.open("rb"), codec)) if codec else file.open("rb")


def _encoding(file: Path) -> str:
    with _open(file) as stream:
        for start, what in _OTHER_FORMATS.items():
            if re.match(start, stream.peek(16)):
                raise InputError(f"{str(file)!r} is not a CSV file: it is {what}")
        # ASCII tells nothing, so the sample is the first that has more. It ends with a character.
        while (sample := stream.read(_SAMPLE_BYTES)) and sample.isascii() and b"\0" not in sample:
            pass
        while not sample[-4:].isascii() and (more := stream.read(4)):
            sample += more
    # A table is no prose, so the library's scores are not used. Wrong UTF-16 has no line ends.
    matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1e9)
    found = [m.encoding for m in matches if "16_" not in m.encoding or re.search("[\r\n]", str(m))]
    if not found:
        raise UnicodeError
    return min(found, key=_ENCODINGS.index)


def _separator(lines: list[str]) -> str:
    """The one that gives the most lines the same number of fields."""
    name, *rest = [line.strip() for line in lines if line.strip()] or [""]
    if not set(name) & set(_SEPARATORS) and all(map(is_value, rest)):
        return ";" if any("," in text for text in rest) else ","  # one column of values

    def split(separator: str) -> list[list[str]]:
        texts = map(str.strip, lines) if separator == " " else lines
        reader = csv.reader(texts, delimiter=separator, skipinitialspace=True)
        return [cells for cells in reader if "".join(cells).strip()]

    def score(separator: str) -> int:
        widths = Counter(map(len, rows := split(separator)))
        single, most = widths.pop(1, 0), max(widths.values(), default=0)
        # A separator inside some values of a single column splits only those lines.
        return 0 if most and len(rows[0]) == 1 and most < min(single, 3) else most

    if score(best := max(_SEPARATORS, key=score)):
        return best
    values = all(map(is_value, chain(*split(" ")[1:])))
    return " " if values and score(" ") == len(split(" ")) > 1 else ","


def _families(records: list[Record], width: int) -> dict[int, str | None]:
    """Of the cells of each column that has any."""
    body = [r.at(range(width)) for r in records[1:] if len(r.cells) == width][-50:]
    known = ([cell for cell in cells if cell not in MARKERS] for cells in zip(*body, strict=True))
    return {at: mode(map(family_of, cells)) for at, cells in enumerate(known) if cells}


def _first_record(
    records: list[Record], width: int, families: dict[int, str | None]
) -> tuple[Record, bool]:
    """The record that starts the table, and whether it names the columns."""
    used, typed = list(families or range(width)), {at: f for at, f in families.items() if f}

    def is_full(record: Record) -> bool:
        gaps = record.at(filter(None, used)).count("")  # pandas leaves its index unnamed
        return len(record.cells) > used[-1] and 5 * gaps < len(used)

    def has_names(record: Record) -> bool:
        pairs = zip(record.at(typed), typed.values(), strict=True)
        return any(text not in MARKERS and family_of(text) != family for text, family in pairs)

    def counts_up(record: Record) -> bool:
        """As years do above their columns, and pandas's own numbers."""
        texts = [text for text in record.at(typed) if text]
        if len(texts) < 2 or not re.fullmatch("0|(19|20)[0-9][0-9]", texts[0]):
            return False
        start, places = int(texts[0]), range(len(texts))
        steps = (1, -1, 2, 5, 10) if start and len(texts) > 2 else (1,)
        return any(texts == [str(start + step * n) for n in places] for step in steps)

    at = next((at for at, record in enumerate(records) if is_full(record)), 0)
    first, above = records[at], [r for r in records[:at] if not r.is_comment]
    if has_names(first) or (counts_up(first) and not any(map(counts_up, records[at + 1 : at + 2]))):
        return first, True
    if not typed:  # nothing tells a header from a row, so only an evident title is passed over
        return first if all(len(r.filled) == 1 for r in above) else above[0], True
    if at and has_names(records[at - 1]) and len(records[at - 1].filled) > 1:
        return records[at - 1], True
    first = above[0] if above else first
    return first, bool(above) and (len(first.cells) != width or has_names(first))
