"""One look through a file, for whether DuckDB can read it as it is, and for its columns' evidence.

Most blocks of most files hold nothing that the first did not. One pattern over a block's bytes
shows that, faster than it could be parsed; only the other blocks are taken apart.
"""

import io
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpugnok.config import current_config
from gpugnok.data.sources.csv_files.evidence import Evidence
from gpugnok.data.sources.csv_files.layout import (
    MOST_LINE_BYTES,
    CsvLayout,
    open_bytes,
    read_records,
)
from gpugnok.data.sources.csv_files.tidying import may_be_footer

_FIRST_BLOCK_BYTES = 64 << 10
_BLOCK_BYTES = 2 << 20
# RE2 is quick only while its automaton fits a few megabytes.
_MOST_PATTERN_COLUMNS = 256
_MOST_THREADS = 16


class Untidy(Exception):
    """The file needs a tidy copy."""


@dataclass(frozen=True)
class Rows:
    """A file that DuckDB can read, and what it needs to be told."""

    path: Path
    separator: str
    end: str
    skip: int
    #: No line is longer than this.
    longest: int


def scan(layout: CsvLayout, columns: Sequence[Evidence], copy: Path | None = None) -> Rows:
    """Add the cells of the file, or of its tidy copy, to the evidence."""
    separator, skip = layout.separator.replace(" ", "\t"), 0 if copy else layout.skip
    if not copy and (layout.encoding != "utf-8-sig" or separator != layout.separator):
        raise Untidy
    threads, longest = min(current_config().thread_count, _MOST_THREADS), 0
    with open_bytes(copy or layout.file) as stream, ThreadPoolExecutor(threads) as pool:
        above = b"".join(stream.readline(MOST_LINE_BYTES) for _ in range(skip))
        if not skip and not copy and stream.peek(3).startswith(b"\xef\xbb\xbf"):
            raise Untidy
        blocks, pattern, last = _blocks(stream), None, b""
        first = next(blocks, b"")
        end = "\r\n" if copy or (above or first).partition(b"\n")[0].endswith(b"\r") else "\n"
        reader = _Reader(layout, separator, end, is_copy=copy is not None)
        lines = above.split(end.encode())
        if len(lines) != skip + 1 or not all(map(reader.is_regular, lines)):
            raise Untidy
        batch = [first]
        while batch:
            expected = list(pool.map(partial(reader.expected_rows, pattern), batch))
            for column in columns if any(expected) else ():
                column.pass_over(sum(expected))
            for block, rows in zip(batch, expected, strict=True):
                if not rows and block:
                    reader.add(block, columns)
                longest, last = max(longest, len(block)), block
            pattern = pattern if all(expected) else reader.pattern(columns)
            batch = list(islice(blocks, 2 * threads))
    if not copy and reader.ends_in_footer(last):
        raise Untidy
    return Rows(copy or layout.file, separator, end, skip, max(longest, len(above)))


def _blocks(stream: io.BufferedReader) -> Iterator[bytes]:
    """Each ends with a line that is not inside quotes, unless the file's quotes are unsound."""
    size = _FIRST_BLOCK_BYTES
    while block := stream.read(size):
        parts = [block, stream.readline(MOST_LINE_BYTES)]
        quotes = sum(part.count(b'"') for part in parts if b'"' in part)
        spare = MOST_LINE_BYTES
        while quotes % 2 and spare > 0 and (line := stream.readline(spare)):
            parts.append(line)
            quotes, spare = quotes + line.count(b'"'), spare - len(line)
        yield b"".join(parts)
        size = _BLOCK_BYTES


def _as_array(block: bytes) -> pa.Array:
    offsets = pa.array([0, len(block)], pa.int32()).buffers()[1]
    return pa.Array.from_buffers(pa.binary(), 1, [None, offsets, pa.py_buffer(block)])


@dataclass(frozen=True)
class _Reader:
    layout: CsvLayout
    separator: str
    end: str
    is_copy: bool

    def pattern(self, columns: Sequence[Evidence]) -> str | None:
        if len(columns) > _MOST_PATTERN_COLUMNS:
            return None
        cells = [column.expected(self.separator) for column in columns]
        if None in cells:
            return None
        return self._lines(re.escape(self.separator).join(f"(?:{cell})" for cell in cells))

    def _lines(self, row: str) -> str:
        blank = "?" * (len(self.layout.names) > 1)  # in one column, DuckDB reads it as a row
        return f"^(?:(?:{row}){blank}(?:{self.end}|$))*$"

    def _fits(self, block: bytes, pattern: str) -> bool:
        try:
            _as_array(block).cast(pa.string())  # which checks that it is UTF-8
            return pc.match_substring_regex(_as_array(block), pattern)[0].as_py()
        except pa.ArrowInvalid:
            return False

    def is_regular(self, block: bytes) -> bool:
        """Whether its encoding, quotes and line ends are sound."""
        cell = f'(?:[^"\\r\\n\\x{ord(self.separator):02x}]*|"(?:[^"]|"")*")'
        pattern = self._lines(f"{cell}(?:{re.escape(self.separator)}{cell})*")
        return self._fits(block.removeprefix(b"\xef\xbb\xbf"), pattern)

    def expected_rows(self, pattern: str | None, block: bytes) -> int:
        """About how many rows it has, or 0 if any is not as the pattern expects."""
        if pattern is None or not self._fits(block, pattern):
            return 0
        empty = (self.separator * (len(self.layout.names) - 1) + self.end).encode()
        if self._fits(empty, pattern) and b"\n" + empty in b"\n" + block:
            return 0
        return max(block.count(b"\n", 0, 4096) * len(block) // min(len(block), 4096), 1)

    def add(self, block: bytes, columns: Sequence[Evidence]) -> None:
        if not self.is_copy and not self.is_regular(block):
            raise Untidy
        names = [str(at) for at in range(len(columns))]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(
                    column_names=names, block_size=len(block) + 1, use_threads=False
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.separator,
                    newlines_in_values=True,
                    ignore_empty_lines=len(names) > 1,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            raise Untidy from None
        cells = [column.combine_chunks() for column in table.columns]
        if not self.is_copy:
            for texts in ([""] * len(cells), self.layout.header):
                if texts and _has_row(cells, texts):
                    raise Untidy
        for evidence, column in zip(columns, cells, strict=True):
            evidence.add(column, self.layout.file)

    def ends_in_footer(self, block: bytes) -> bool:
        line = block.rstrip().rpartition(b"\n")[2].decode(errors="replace")
        records = read_records(io.StringIO(line, newline=""), self.separator)
        return any(may_be_footer(record, len(self.layout.names)) for record in records)


def _has_row(columns: Sequence[pa.Array], texts: Sequence[str]) -> bool:
    rows = None
    for column, text in zip(columns, texts, strict=True):
        same = pc.equal(pc.utf8_trim_whitespace(column), text.strip())
        rows = same if rows is None else pc.and_(rows, same)
        if not pc.any(rows).as_py():
            return False
    return True
