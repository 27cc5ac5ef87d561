"""CSV and JSON files. One look settles the columns' types, and DuckDB then parses in parallel."""

from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from gpugnok.data.sources import csv_files, json_files
from gpugnok.data.sources.duck import connect, result, translated
from gpugnok.data.sources.listing import File, Format, check_unchanged
from gpugnok.data.sources.scan import Pieces, Scan, between
from gpugnok.data.sources.spool import Scratch
from gpugnok.data.sql_text import identifier


class TextScan(Scan):
    files: Sequence[File]

    def __init__(self, files: Sequence[File], format: Format) -> None:
        self.files, self.format = files, format
        self._count: int | None = None

    @cached_property
    def _scratch(self) -> Scratch:
        return Scratch()

    @cached_property
    def _sql(self) -> str:
        check_unchanged(self.files)
        paths = [Path(file.path) for file in self.files]
        if self.format == "csv":
            return csv_files.select_sql(paths, self._scratch.path)
        with closing(connect(self._scratch)) as connection:
            return json_files.select_sql(paths, connection)

    @cached_property
    def schema(self) -> pa.Schema:
        sql = f"FROM ({self._sql}) LIMIT 0"
        with closing(connect(self._scratch)) as connection, translated():
            return connection.sql(sql).to_arrow_table().schema

    @property
    def count(self) -> int:
        if self._count is None:
            self._count = sum(piece[0][0].as_py() for piece in self._select("count(*)") if piece)
        return self._count

    def pieces(self, columns: Sequence[int], start: int, stop: int | None) -> Pieces:
        names = ", ".join(identifier(self.schema[column].name) for column in columns)
        count = 0
        with closing(self._select(names)) as pieces:
            for piece in between(pieces, start, stop):
                count += len(piece)
                yield piece
        if (start, stop) == (0, None):
            self._count = count

    def _select(self, expressions: str) -> Pieces:
        sql = f"SELECT {expressions} FROM ({self._sql})"
        check_unchanged(self.files)
        with closing(connect(self._scratch)) as connection:
            yield from result(connection, sql)
