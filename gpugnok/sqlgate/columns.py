"""Checks of the training query's columns, and of the signature against them."""

from typing import Literal

from duckdb import DuckDBPyRelation
from duckdb.sqltypes import DuckDBPyType

from gpugnok.sqlgate.database import Database
from gpugnok.sqlgate.lexer import fold, quote_name, quote_string
from gpugnok.sqlgate.positions import StatementError, suggestion
from gpugnok.sqlgate.statements import CreateModel, Forwarded, Option, Span

Family = Literal["boolean", "whole", "fractional"]

_INTEGERS = ("tinyint", "smallint", "integer", "bigint")
# Each family holds the values of those before it.
_FAMILIES: tuple[Family, ...] = ("boolean", "whole", "fractional")


def family(sql_type: DuckDBPyType) -> Family | None:
    """None for a type that cannot be a feature."""
    if sql_type.id == "boolean":
        return "boolean"
    # Not UHUGEINT: its upper half turns negative on the way to Arrow.
    if sql_type.id.removeprefix("u") in _INTEGERS or sql_type.id == "hugeint":
        return "whole"
    if sql_type.id == "decimal":
        return "whole" if dict(sql_type.children)["scale"] == 0 else "fractional"
    return "fractional" if sql_type.id in ("float", "double") else None


def split_columns(
    database: Database, rows: DuckDBPyRelation, query: Forwarded, weight: Option | None
) -> tuple[dict[str, DuckDBPyType], str | None]:
    """The features with their types, and the weight column as the query spells it."""
    spelling: dict[str, str] = {}
    for name in rows.columns:
        if fold(name) in spelling:
            cause = f"the query has two columns named {name!r}; rename one with AS"
            raise StatementError(cause, query.offset)
        spelling[fold(name)] = name
    features = dict(zip(rows.columns, rows.types, strict=True))
    if refused := [name for name, sql_type in features.items() if family(sql_type) is None]:
        cause = _refusal(database, rows, query, refused[0], features[refused[0]])
        if len(refused) > 1:
            cause += f". Also refused: {', '.join(map(repr, refused[1:]))}"
        raise StatementError(cause, query.offset)
    if weight is None:
        return features, None

    typed = str(weight.value)
    if fold(typed) not in spelling:
        cause = f"the query has no column {typed!r}{suggestion(typed, features)} for sample_weight"
        raise StatementError(cause, weight.key.offset)
    del features[spelling[fold(typed)]]
    if not features:
        raise StatementError("the query has no column besides the weight", query.offset)
    return features, spelling[fold(typed)]


def argument_names(
    database: Database, statement: CreateModel, features: dict[str, DuckDBPyType]
) -> list[str]:
    """The scalar function's arguments. Refuses a signature that does not fit the features."""
    if statement.signature is None:
        return list(features)
    if len(statement.signature) != len(features):
        raise StatementError(
            f"the signature has {len(statement.signature)} arguments, but the query has"
            f" {len(features)} features: {', '.join(features)}",
            statement.signature[0].type.offset,
        )
    feature_keys = {fold(feature) for feature in features}
    names: dict[str, str] = {}
    for argument, (feature, actual) in zip(statement.signature, features.items(), strict=True):
        declared = database.resolve_type(argument.type)
        if not _holds(family(declared), family(actual)):
            cause = f"the signature says {declared}, but column {feature!r} is {actual}"
            raise StatementError(cause, argument.type.offset)
        name = argument.name or Span(feature, argument.type.offset)
        key = fold(name.text)
        if key in feature_keys and key != fold(feature):
            raise StatementError(
                f"argument {name.text!r} stands where the query has column {feature!r};"
                " arguments bind by position, so put both in one order",
                name.offset,
            )
        if key in names:
            raise StatementError(f"two arguments are named {name.text!r}", name.offset)
        names[key] = name.text
    return list(names.values())


def _holds(declared: Family | None, actual: Family | None) -> bool:
    if declared is None or actual is None:
        return False
    return _FAMILIES.index(declared) >= _FAMILIES.index(actual)


def _refusal(
    database: Database, rows: DuckDBPyRelation, query: Forwarded, name: str, sql_type: DuckDBPyType
) -> str:
    cause = f"column {name!r} is {sql_type}, and a model takes only numbers and booleans"
    if sql_type.id != "varchar":
        return f"{cause}; turn it into a DOUBLE, or leave it out of the query"

    # A few cells such as NA make DuckDB read a whole column of numbers as text.
    column = quote_name(name)
    number = f"TRY_CAST({column} AS DOUBLE)"
    survey = rows.aggregate(
        f"count({number}) AS numbers, min({column}) FILTER ({number} IS NULL) AS stray"
    )
    (found,) = database.fetch(survey, query).to_pylist()
    stray = found["stray"]
    if stray is None:
        return f"{cause}; its text is all numbers, so select CAST({column} AS DOUBLE)"
    shown = quote_string(stray[:40])
    if "," in stray and stray.strip("+-.,0123456789 ") == "":
        return (
            f"{cause}; it has numbers written like {shown}, so say what the comma means:"
            " read_csv('file.csv', decimal_separator = ','), or thousands = ','"
        )
    if found["numbers"]:
        return (
            f"{cause}; it has numbers, but also {shown}. If that marks a missing value, read the"
            f" file with read_csv('file.csv', nullstr = {shown}), or select {number}"
        )
    return f"{cause}; it has text such as {shown}, so leave it out of the query"
