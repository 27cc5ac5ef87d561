"""DuckDB's types, grouped by how a model reads their values, and the casts that do so."""

import re
from typing import Literal

from duckdb.sqltypes import DuckDBPyType

from gpugnok.data.sql_text import identifier, literal

Family = Literal["boolean", "whole", "fractional", "text", "date", "time", "clock"]

NUMBERS = ("boolean", "whole", "fractional")
_INTEGERS = ("tinyint", "smallint", "integer", "bigint", "hugeint")
# Along a chain, each family holds the values of those before it.
_CHAINS = (NUMBERS, ("date", "time"), ("text",), ("clock",))
ALL_FAMILIES = tuple(kind for chain in _CHAINS for kind in chain)
_FAMILIES: dict[str, Family] = {
    **{"boolean": "boolean", "float": "fractional", "double": "fractional", "date": "date"},
    **{"varchar": "text", "enum": "text", "uuid": "text", "time": "clock"},
}
_EXACT = ("BIGINT", "UBIGINT")
_WIDE = re.compile(r"U?HUGEINT|DECIMAL\((1[6-9]|[23]\d),0\)")
_AS_THEY_ARE = ("VARCHAR", "TIME", "TIMESTAMP WITH TIME ZONE")


def family(sql_type: DuckDBPyType) -> Family | None:
    """None for a type that no model takes."""
    if sql_type.id.removeprefix("u") in _INTEGERS:
        return "whole"
    if sql_type.id == "decimal":
        return "whole" if dict(sql_type.children)["scale"] == 0 else "fractional"
    return "time" if sql_type.id.startswith("timestamp") else _FAMILIES.get(sql_type.id)


def is_wide(sql_type: DuckDBPyType) -> bool:
    """Whether it holds whole numbers that its `fetched_type` cannot tell apart."""
    return bool(_WIDE.fullmatch(str(sql_type)))


def holds(declared: Family | None, actual: Family | None) -> bool:
    return any(
        declared in chain and actual in chain and chain.index(declared) >= chain.index(actual)
        for chain in _CHAINS
    )


def reading(value: str, sql_type: str, *, exact: bool = False) -> str:
    """A value, for a column that had this type in training.

    Numbers are DOUBLE whatever they were, since a cast to INTEGER would round 2.7 unseen. Only
    large integers that are compared, as categories or classes, stay `exact`.
    """
    if sql_type not in _AS_THEY_ARE and not (exact and sql_type in _EXACT):
        sql_type = "TIMESTAMP" if sql_type.startswith(("DATE", "TIMESTAMP")) else "DOUBLE"
    return f"CAST({value} AS {sql_type})"


def fetched_type(sql_type: str) -> str:
    """The type in which training fetches a column, which passes through Arrow whole."""
    return "DOUBLE" if sql_type.startswith(("DECIMAL", "HUGEINT", "UHUGEINT")) else sql_type


def as_trained(value: str, sql_type: str) -> str:
    return f"CAST({value} AS {fetched_type(sql_type)})"


def training_column(name: str, sql_type: str, is_narrowed: bool) -> str:
    """SQL that selects a column for training. A wide one `is_narrowed` to BIGINT, or refused."""
    column = identifier(name)
    if not is_narrowed:
        return f"{as_trained(column, sql_type)} AS {column}"
    cause = literal(f"column {name!r} must fit BIGINT to be read exactly, and it holds ")
    remedy = literal("; cast it to VARCHAR for labels, or to DOUBLE for amounts")
    return (
        f"CASE WHEN {column} IS NOT NULL THEN coalesce(TRY_CAST({column} AS BIGINT),"
        f" error({cause} || {column} || {remedy})) END AS {column}"
    )
