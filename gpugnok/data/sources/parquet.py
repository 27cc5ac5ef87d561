"""Parquet files. Their footers say where every row is, so row groups are read apart."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gpugnok.data.sources.listing import File, check_unchanged
from gpugnok.data.sources.scan import (
    Pieces,
    Run,
    Scan,
    between,
    piece_rows,
    prefetched,
    reader_count,
    row_bytes,
)
from gpugnok.errors import InputError

# Without a buffer, Arrow loads a row group's columns whole, however large they are.
_BUFFER_BYTES = 64 << 10
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NULL_FOLDERS = ("__HIVE_DEFAULT_PARTITION__", "NULL")


@dataclass(frozen=True)
class _Footer:
    file: File
    metadata: pq.FileMetaData
    schema: pa.Schema
    #: The values that folders such as `year=2024` give.
    keys: dict[str, str | None]


class ParquetScan(Scan):
    files: Sequence[File]

    def __init__(self, files: Sequence[File]) -> None:
        self.files, self.format = files, "parquet"

    @cached_property
    def _footers(self) -> list[_Footer]:
        check_unchanged(self.files)
        return [_footer(file) for file in self.files]

    @cached_property
    def schema(self) -> pa.Schema:
        footers = self._footers
        schema = footers[0].schema
        for footer in footers[1:]:
            if not footer.schema.equals(schema):
                schema = _unified(schema, footers[0], footer)
        for key in footers[0].keys:
            if key not in schema.names and all(key in footer.keys for footer in footers):
                values = {footer.keys[key] for footer in footers}
                whole = all(value is None or _WHOLE_NUMBER.fullmatch(value) for value in values)
                schema = schema.append(pa.field(key, pa.int64() if whole else pa.string()))
        return schema

    @cached_property
    def count(self) -> int:
        return sum(footer.metadata.num_rows for footer in self._footers)

    def pieces(self, columns: Sequence[int], start: int, stop: int | None) -> Pieces:
        runs = self.runs(columns, start, stop)
        return prefetched((read() for _, read in runs), reader_count())

    def runs(self, columns: Sequence[int], start: int, stop: int | None) -> list[Run]:
        schema = pa.schema([self.schema[column] for column in columns])
        stop, step = self.count if stop is None else stop, piece_rows(row_bytes(schema))
        runs: list[Run] = []
        first = 0
        for footer in self._footers:
            for groups, rows in _row_groups(footer.metadata, step):
                top, bottom = max(start - first, 0), min(stop - first, rows)
                if top < bottom:
                    # One piece ahead is little of a large group, so threads share its columns.
                    shared = rows > step and reader_count() > 1
                    read = partial(_read, footer, groups, schema, top, bottom, step, shared)
                    runs.append((first + top, read))
                first += rows
        return runs


def _row_groups(metadata: pq.FileMetaData, step: int) -> Iterator[tuple[list[int], int]]:
    """Neighbouring groups and their rows. Small ones are joined, up to `step` rows."""
    groups: list[int] = []
    rows = 0
    for group in range(metadata.num_row_groups):
        own = metadata.row_group(group).num_rows
        if groups and rows + own > step:
            yield groups, rows
            groups, rows = [], 0
        groups.append(group)
        rows += own
    yield groups, rows


def _read(
    footer: _Footer,
    groups: list[int],
    schema: pa.Schema,
    start: int,
    stop: int,
    step: int,
    shared: bool,
) -> Pieces:
    check_unchanged([footer.file])
    own = set(footer.schema.names)
    stored = [name for name in schema.names if name in own]
    with _blamed(footer.file), pa.OSFile(footer.file.path) as handle:
        file = pq.ParquetFile(
            handle, metadata=footer.metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False
        )
        with closing(file.iter_batches(step, groups, stored, use_threads=shared)) as batches:
            for batch in between(batches, start, stop):
                yield batch if batch.schema.equals(schema) else _conformed(batch, schema, footer)


def _conformed(batch: pa.RecordBatch, schema: pa.Schema, footer: _Footer) -> pa.RecordBatch:
    arrays, stored = [], set(batch.schema.names)
    for field in schema:
        if field.name in stored:
            # Only widening casts are asked for; a large integer may round as a float.
            options = pc.CastOptions(field.type, allow_float_truncate=True)
            arrays.append(batch.column(field.name).cast(options=options))
        else:
            value = pa.scalar(footer.keys[field.name], pa.string()).cast(field.type)
            arrays.append(pa.repeat(value, len(batch)))
    return pa.record_batch(arrays, schema=schema)


@contextmanager
def _blamed(file: File) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno):
            raise
        raise InputError(f"{file.path!r} cannot be read as Parquet: {error}") from None


def _footer(file: File) -> _Footer:
    with _blamed(file), pa.OSFile(file.path) as handle:
        opened = pq.ParquetFile(handle)
        metadata, stored = opened.metadata, opened.schema_arrow
    fields = [pa.field(f.name, f.type) for f in stored if not _UNNAMED_INDEX.fullmatch(f.name)]
    names = [field.name for field in fields]
    if len(set(names)) < len(names):
        repeated = max(names, key=names.count)
        raise InputError(f"{file.path!r} has more than one column {repeated!r}; rename them")
    pairs = (folder.partition("=") for folder in Path(file.path).parent.parts)
    keys = {
        unquote(k): None if v in _NULL_FOLDERS else unquote(v) for k, is_, v in pairs if k and is_
    }
    return _Footer(file, metadata, pa.schema(fields), keys)


def _unified(schema: pa.Schema, first: _Footer, other: _Footer) -> pa.Schema:
    """Files may order their columns otherwise, and hold them in narrower types."""
    if differing := sorted(set(schema.names) ^ set(other.schema.names)):
        has, lacks = (first, other) if differing[0] in schema.names else (other, first)
        raise InputError(
            f"{has.file.path!r} has a column {differing[0]!r}, but {lacks.file.path!r} has not; "
            "to fill it with NULL, query read_parquet(…, union_by_name = true)"
        )
    fields = []
    for field in schema:
        kinds = field.type, other.schema.field(field.name).type
        try:
            fields.append(pa.field(field.name, _common(*kinds)))
        except pa.ArrowException:
            raise InputError(
                f"column {field.name!r} has type {kinds[1]} in {other.file.path!r}, "
                f"but {kinds[0]} in the files before it"
            ) from None
    return pa.schema(fields)


def _common(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    if first == second:
        return first
    kinds = [k.value_type if pa.types.is_dictionary(k) else k for k in (first, second)]
    if any(map(pa.types.is_floating, kinds)) and any(map(pa.types.is_integer, kinds)):
        return pa.float64()
    schemas = [pa.schema([("", kind)]) for kind in kinds]
    return pa.unify_schemas(schemas, promote_options="permissive")[0].type
