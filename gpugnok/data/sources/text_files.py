"""CSV and JSON files. One look settles the columns' types, and DuckDB then parses in parallel."""

from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from gpugnok.data.csv_files import select_sql
from gpugnok.data.sources.duck import connect, result, translated
from gpugnok.data.sources.listing import File, Format, check_unchanged
from gpugnok.data.sources.scan import Pieces, Scan, between
from gpugnok.data.sources.spool import Scratch
from gpugnok.data.sql_text import file_list, identifier, literal
from gpugnok.errors import InputError

# Any other spelling of a date stays text: DuckDB would guess whether the day comes first.
_ISO_DATES = "dateformat = 'iso', timestampformat = 'iso'"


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
            return select_sql(paths, self._scratch.path)
        if not any(file.size for file in self.files):
            raise InputError(f"{self.files[0].path!r} is empty")
        call = f"read_json({file_list(paths)}, format = 'auto', {_ISO_DATES}"
        whole = "sample_size = -1, maximum_sample_files = -1, map_inference_threshold = -1"
        sql = (
            f"DESCRIBE FROM {call}, {whole}, field_appearance_threshold = 0, "
            "hive_partitioning = false)"
        )
        with closing(connect(self._scratch)) as connection:
            rows = [row for batch in result(connection, sql) for row in batch.to_pylist()]
        columns = {row["column_name"]: row["column_type"] for row in rows}
        if list(columns) == ["json"]:
            return f"FROM {call}, {whole})"  # its values are not records
        return f"FROM {call}, columns = {literal(columns)})"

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
