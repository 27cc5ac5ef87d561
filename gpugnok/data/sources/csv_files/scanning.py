"""One pass over a file, which profiles its columns and leaves out the lines that are not rows.

One pattern describes the lines that hold nothing new, and RE2 passes over blocks of them faster
than they could be parsed. Only the other blocks are taken apart, and rewritten if DuckDB needs it.
"""

import io
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice, pairwise, takewhile
from pathlib import Path
from secrets import token_hex

import pyarrow as pa
import pyarrow.compute as pc

from gpugnok.config import current_config
from gpugnok.data.sources.csv_files.columns import Column
from gpugnok.data.sources.csv_files.formats import PADDING, family_of, is_value
from gpugnok.data.sources.csv_files.layout import CsvLayout, Record
from gpugnok.data.sql_text import identifier
from gpugnok.errors import InputError

_BATCH_BLOCKS, _MOST_THREADS, _MOST_FOOTER_LINES = 128, 16, 50
#: Files that were joined may each have a byte order mark, which hides the quotes after it.
_AROUND_NAMES = PADDING + '\r\n\ufeff"'
_NOTE = re.compile(r"(?i)[*†©#]+ |\*+\w|```|(sources?|(foot)?notes?|exported|generated)\b.*[: ]")
_TOTAL = re.compile(r"(?i)(grand |sub)?(totals?|sum|summe|gesamt|totale|totaal|合計|合计):?")


def _matches(blocks: list[str], pattern: str) -> list[bool]:
    parts = (blocks[at : at + _BATCH_BLOCKS] for at in range(0, len(blocks), _BATCH_BLOCKS))
    try:
        with ThreadPoolExecutor(_MOST_THREADS) as pool:
            found = pool.map(lambda part: pc.match_substring_regex(part, pattern), parts)
            return [match for part in found for match in part.to_pylist()]
    except pa.ArrowInvalid:  # the pattern is too long for RE2
        return [False] * len(blocks)


class FileScan:
    def __init__(self, layout: CsvLayout, columns: list[Column], copy: Path) -> None:
        """Add the file's cells to `columns`. If DuckDB cannot read it, write its rows to `copy`."""
        self.layout, self.columns, self.where = layout, columns, repr(str(layout.file))
        #: The last lines, if they are no rows; and the last rows, if they are called totals.
        self.footer: list[Record] = []
        self.totals: list[tuple[Column, str, int]] = []
        #: What DuckDB is to read, and what it needs to be told.
        self.path, self.skip, self.longest = layout.file, len(layout.above), 0
        self.separator, self.end = layout.separator.replace(" ", "\t"), layout.end
        self._header = [name.strip(_AROUND_NAMES) for name in layout.header]

        usable = layout.encoding == "utf_8" and self.skip <= 1
        for at, (block, changed) in enumerate(blocks := self._cleaned()):
            if changed or not usable or "".join(layout.above).count('"') % 2:
                copy.parent.mkdir(parents=True, exist_ok=True)
                draft = copy.with_name(token_hex(4))  # a query may be reading an earlier copy
                with draft.open("w", encoding="utf-8", newline="") as file:
                    file.writelines(chain(islice(layout.blocks(), at), [block]))
                    file.writelines(block for block, _ in blocks)
                self.path, self.skip = draft.replace(copy), 0

    def _cleaned(self) -> Iterator[tuple[str, bool]]:
        """Each block as DuckDB is to read it, and whether that differs from the file."""
        line, source = self.skip, self.layout.blocks()
        size = _BATCH_BLOCKS * min(current_config().thread_count, _MOST_THREADS)
        batches = chain(iter(lambda: list(islice(source, size)), []), [[]])
        for blocks, following in pairwise(batches):
            fits = self._fit(blocks, pattern := self._pattern())
            for at, block in enumerate(blocks):
                cleaned, last = block, not following and at == len(blocks) - 1
                if last or not fits[at]:
                    rows = self._rows(block, line, last)
                    if pattern != (pattern := self._pattern()):
                        fits[at:] = self._fit(blocks[at:], pattern)
                    if not fits[at] or self.footer:
                        cleaned = "".join(map(self._written, rows))
                yield cleaned, cleaned is not block
                line += block.count(self.end[-1])
                self.longest = max(self.longest, 4 * len(cleaned))

    def _written(self, row: list[str]) -> str:
        return self.separator.join(map(identifier, row)) + self.end  # CSV quotes as SQL does

    def _pattern(self) -> str:
        cells = (column.pattern(self.separator, at > 0) for at, column in enumerate(self.columns))
        return f"^(?:(?:{re.escape(self.separator).join(cells)})?(?:{self.end}|$))*$"

    def _fit(self, blocks: list[str], pattern: str) -> list[bool]:
        """Whether each matches, and holds nothing else that has to be rewritten."""
        fits, unwanted = _matches(blocks, pattern), [r"\\"] * bool(self.layout.escape)
        if len(self.columns) == 1:  # DuckDB would take a blank line for a missing value
            unwanted.append(f"(?:^|{self.end})[{PADDING}]*{self.end}|{self.end}[{PADDING}]+$")
        if self._header and _matches([self._written(self._header)], pattern)[0]:
            edge = f"[{_AROUND_NAMES}]*"
            names = f"{edge}{re.escape(self.separator)}{edge}".join(map(re.escape, self._header))
            unwanted.append(f"{names}{edge}(?:{self.end}|$)")  # RE2 skips ahead to a literal start
        if not unwanted:
            return fits
        found = _matches(blocks, "|".join(unwanted))
        return [fit and not has for fit, has in zip(fits, found, strict=True)]

    def _rows(self, block: str, before: int, last: bool) -> list[list[str]]:
        """Those of a block, which are added to the profiles."""
        gap = re.escape(self.separator)
        if re.search(f'{gap} +"[^"{gap}\r\n]', block):  # inside the quotes, spaces are padding
            block = re.sub(f'(?<![^{gap}\r\n])( *)"((?:[^"]|"")*")', r'"\1\2', block)
        if re.search(f"(?m)^{gap}", block):  # the query leaves out blank rows
            self.columns[0].markers.add("")
        records = [
            record
            for record in self.layout.records(io.StringIO(block, newline=""), before)
            if (len(record.cells) == len(self.columns) or not record.is_comment)
            and not self._is_header(record.cells)
        ]
        if last and len(self.columns) > 1:
            tail = reversed(records[-_MOST_FOOTER_LINES:])
            self.footer = [*takewhile(self._may_be_footer, tail)][::-1]
        rows = self._added(records := records[: len(records) - len(self.footer)])
        while self.footer and self._is_row(self.footer[0], records):
            records.append(self.footer.pop(0))
            rows += self._added(records[-1:])
        return rows

    def _is_header(self, cells: list[str]) -> bool:
        names = (cell.strip(_AROUND_NAMES) for cell in cells)
        return len(cells) == len(self._header) and all(map(str.__eq__, names, self._header))

    def _may_be_footer(self, record: Record) -> bool:
        (label, *rest), fits = record.filled, len(record.cells) == len(self.columns)
        alone = not rest and label in record.cells[0] and not is_value(label)
        noted = _NOTE.match(label) and not (fits and any(map(family_of, rest)))
        return bool(alone or noted or _TOTAL.fullmatch(label))

    def _is_row(self, record: Record, above: list[Record]) -> bool:
        """Whether a possible footer fits the table. A total that does is checked by its sums."""
        label, *rest = record.filled
        typed = record.at(at for at, column in enumerate(self.columns) if column.conventions)
        if len(record.cells) != len(self.columns) or not all(map(is_value, typed)):
            return False
        if _TOTAL.fullmatch(label) and rest:
            at = next(at for at, cell in enumerate(record.cells) if label in cell)
            self.totals.append((self.columns[at], record.cells[at], record.line))
            return True
        noted = _NOTE.match(label) and not rest
        return not above or (record.line == above[-1].end + 1 and not noted)

    def _added(self, records: list[Record]) -> list[list[str]]:
        rows, lines = [*map(self._fitted, records)], [record.line for record in records]
        for column, cells in zip(self.columns, zip(*rows, strict=True), strict=False):
            column.add(cells, lines, self.where)
        return rows

    def _fitted(self, record: Record) -> list[str]:
        """A line's last separators may be spare or absent, if no name or value goes with them."""
        cells, width, separator = record.cells, len(self.columns), self.layout.separator
        spare = cells[width:] or self.layout.header[len(cells) :] or "?" * (width - len(cells))
        if not "".join(spare).strip():
            return (cells + [""] * width)[:width]
        remedy = "add the missing separators, or remove the line"
        if len(cells) > width:
            remedy = f"quote any value that holds {separator!r}, or name the extra column"
        raise InputError(
            f"{self.where}, line {record.line}: it has {len(cells)} field{'s' * (len(cells) > 1)}, "
            f"but the table has {width} column{'s' * (width > 1)}; {remedy}. The line starts "
            + repr(separator.join(cells)[:60])
        )
