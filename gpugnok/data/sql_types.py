"""DuckDB's types, grouped by how a model reads their values."""

from typing import Literal

from duckdb.sqltypes import DuckDBPyType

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


def family(sql_type: DuckDBPyType) -> Family | None:
    """None for a type that no model takes."""
    if sql_type.id.removeprefix("u") in _INTEGERS:
        return "whole"
    if sql_type.id == "decimal":
        return "whole" if dict(sql_type.children)["scale"] == 0 else "fractional"
    return "time" if sql_type.id.startswith("timestamp") else _FAMILIES.get(sql_type.id)


def holds(declared: Family | None, actual: Family | None) -> bool:
    return any(
        declared in chain and actual in chain and chain.index(declared) >= chain.index(actual)
        for chain in _CHAINS
    )
