"""The query that reads JSON files. Its columns' types come from all the records."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpugnok.data.sources.csv_files.formats import ISO_DATES
from gpugnok.data.sources.duck import Connection, result
from gpugnok.data.sql_text import file_list, identifier, literal
from gpugnok.errors import InputError

# DuckDB would guess whether a day or a month comes first. Text fits no format that has no field.
_NO_DATES = "dateformat = 'none', timestampformat = 'none'"
_ALL_RECORDS = (
    "sample_size = -1, maximum_sample_files = -1, "
    "map_inference_threshold = -1, field_appearance_threshold = 0"
)
_FIRST_ROWS = 1000


def select_sql(files: Sequence[Path], connection: Connection) -> str:
    if not any(file.stat().st_size for file in files):
        raise InputError(f"{str(files[0])!r} is empty")
    call = f"read_json({file_list(files)}, format = 'auto', {_NO_DATES}"
    described = _rows(
        connection, f"DESCRIBE FROM {call}, {_ALL_RECORDS}, hive_partitioning = false)"
    )
    types = {row["column_name"]: row["column_type"] for row in described}
    # Listing the columns spares each reading a look at all records, but it needs their true keys.
    rows = f"{call}, {_ALL_RECORDS if _may_be_renamed(types) else f'columns = {literal(types)}'})"

    dates = [name for name, kind in types.items() if kind == "VARCHAR"]
    dates = list(_date_types(connection, f"(FROM {rows} LIMIT {_FIRST_ROWS})", dates, True))
    casts = [
        f"CAST({identifier(name)} AS {kind}) AS {identifier(name)}"
        for name, kind in _date_types(connection, rows, dates, False).items()
    ]
    return f"SELECT * REPLACE ({', '.join(casts)}) FROM {rows}" if casts else f"FROM {rows}"


def _may_be_renamed(types: dict[str, str]) -> bool:
    """Values that are not records are called `json`, and `A` after `a` becomes `A_1`."""
    folded = {name.lower() for name in types}
    stems = {found[1] for name in folded if (found := re.fullmatch(r"(.*)_\d+", name))}
    return folded == {"json"} or bool(stems & folded)


def _date_types(
    connection: Connection, rows: str, names: Sequence[str], if_all_null: bool
) -> dict[str, str]:
    """Of those columns that hold nothing but dates or time stamps in ISO form."""
    pairs = [(name, kind) for name in names for kind in reversed(ISO_DATES)]
    tests = [
        f"coalesce(bool_and(regexp_full_match({text}, {literal(ISO_DATES[kind])})"
        f" AND ({text} IS NULL OR TRY_CAST({text} AS {kind}) IS NOT NULL)), {if_all_null})"
        for text, kind in ((identifier(name), kind) for name, kind in pairs)
    ]
    if not tests:
        return {}
    [answer] = _rows(connection, f"SELECT [{', '.join(tests)}] AS fits FROM {rows}")
    return {name: kind for (name, kind), fits in zip(pairs, answer["fits"], strict=True) if fits}


def _rows(connection: Connection, sql: str) -> list[dict[str, Any]]:
    return [row for batch in result(connection, sql) for row in batch.to_pylist()]
