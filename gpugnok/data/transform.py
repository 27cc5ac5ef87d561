"""A model's `TRANSFORM`: SQL expressions that make its features from one row's raw columns.

They are checked when a transform is made, so also when it comes from a file. They run in a DuckDB
database of their own, which has no tables, macros or access to files, and whose time zone is UTC.
So they give the same features in training, in any connection and in Python.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from gpugnok.data.dataset import Dataset
from gpugnok.data.frames import as_frame, is_cudf
from gpugnok.data.inputs import on_host
from gpugnok.data.sources import Source
from gpugnok.data.sql_text import identifier, literal
from gpugnok.errors import InputError

# What is allowed is listed, so that no function that DuckDB gains is let in unread. Its own flags
# would not do: they call `year` and `+` unstable, and `version` stable.
_OPERATORS = "+ - * / // % ** ^ @ & | ~ << >> || ^@ ~~ !~~ ~~* !~~* ~~~"
_OF_NUMBERS = """
    abs acos acosh asin asinh atan atan2 atanh bit_count cbrt ceil ceiling cos cosh cot degrees even
    exp fdiv floor fmod gamma gcd isfinite isinf isnan lcm lgamma ln log log10 log2 mod pi pow power
    radians round round_even sign sin sinh sqrt tan tanh trunc xor
"""
_OF_TEXT = """
    ascii char_length chr concat concat_ws contains ends_with format ilike_escape instr
    jaro_similarity jaro_winkler_similarity json_extract json_extract_string ->> lcase left len
    length levenshtein like_escape lower lpad ltrim md5 md5_number_lower nfc_normalize
    not_ilike_escape not_like_escape position prefix printf regexp_extract regexp_full_match
    regexp_matches regexp_replace replace reverse right rpad rtrim sha256 split split_part
    starts_with str_split string_split strip_accents strlen strpos substr substring suffix translate
    trim ucase unicode upper
"""
_OF_TIMES = """
    century date date_add date_diff date_part date_sub date_trunc datediff datepart datesub
    datetrunc day dayname dayofmonth dayofweek dayofyear days_in_month decade epoch epoch_ms
    epoch_us hour isodow isoyear julian last_day make_date make_time make_timestamp microsecond
    millisecond minute month monthname quarter second strftime strptime time_bucket timezone to_days
    to_hours to_microseconds to_milliseconds to_minutes to_months to_quarters to_seconds
    to_timestamp to_weeks to_years try_strptime week weekday weekofyear year yearweek
"""
_OF_ANY = """
    coalesce greatest if ifnull least list_contains list_extract list_position list_value nullif
"""
FUNCTIONS = frozenset(f"{_OPERATORS} {_OF_NUMBERS} {_OF_TEXT} {_OF_TIMES} {_OF_ANY}".split())

_SCALAR_NODES = (
    *("BETWEEN", "CASE", "CAST", "COLUMN_REF", "COMPARISON", "CONJUNCTION", "CONSTANT"),
    *("FUNCTION", "OPERATOR", "TYPE"),
)
_NODE_TITLES = {"WINDOW": "a window function", "STAR": "* or COLUMNS(…)"}
_RULE = "TRANSFORM takes only deterministic expressions of one row"
_WHOLE = r"U?(TINYINT|SMALLINT|INTEGER|BIGINT)|BOOLEAN"
_INPUT_TYPE = rf"{_WHOLE}|FLOAT|DOUBLE|VARCHAR|DATE|TIME|TIMESTAMP(_S|_MS|_NS| WITH TIME ZONE)?"
# The types that Arrow, or a model, would not take as they are.
_CONVERTED = {
    **dict.fromkeys(("decimal", "hugeint", "uhugeint"), "DOUBLE"),
    **dict.fromkeys(("enum", "uuid"), "VARCHAR"),
}


@dataclass(frozen=True)
class Transform:
    #: The raw columns that it reads, and the SQL type that each had in training.
    inputs: dict[str, str]
    #: Each feature's expression.
    expressions: dict[str, str]

    def __post_init__(self) -> None:
        for name, sql_type in self.inputs.items():
            if not re.fullmatch(_INPUT_TYPE, sql_type):
                raise InputError(
                    f"column {name!r} is {sql_type}, and TRANSFORM reads numbers, booleans, text,"
                    " dates and times; convert it in the query"
                )
        read = [columns_read(text, list(self.inputs)) for text in self.expressions.values()]
        if not any(read):
            raise InputError("TRANSFORM reads no column")

    def types(self) -> dict[str, DuckDBPyType]:
        """Each feature's SQL type. Refuses an expression that does not fit the inputs' types."""
        return self._bound(self._selected)

    def apply(self, data: Any) -> pa.Table:
        """The features. A frame's columns are matched by name, and an array's by position."""
        raw = self._raw_columns(data)
        read = ", ".join(self._read(name, raw[name].type) for name in self.inputs)
        query = f"SELECT {self._selected} FROM (SELECT {read} FROM raw)"
        with _connection() as connection:
            return connection.register("raw", raw).sql(query).to_arrow_table()

    @cached_property
    def _selected(self) -> str:
        """SQL for the features, in types that a model takes."""
        bracketed = {name: _bracketed(text) for name, text in self.expressions.items()}
        for name, kind in self._bound(", ".join(bracketed.values())).items():
            if kind.id in _CONVERTED:
                bracketed[name] += f"::{_CONVERTED[kind.id]}"
        return ", ".join(f"{text} AS {identifier(name)}" for name, text in bracketed.items())

    def _bound(self, selected: str) -> dict[str, DuckDBPyType]:
        nulls = (f"NULL::{kind} AS {identifier(name)}" for name, kind in self.inputs.items())
        with _connection() as connection:
            features = connection.sql(f"SELECT {selected} FROM (SELECT {', '.join(nulls)})")
            return dict(zip(self.expressions, features.types, strict=True))

    def _read(self, name: str, given: pa.DataType) -> str:
        """SQL for a column in its training type, on which the meaning of `//` or `-` depends."""
        column, sql_type = identifier(name), self.inputs[name]
        is_number = pa.types.is_floating(given) or (pa.types.is_decimal(given) and given.scale > 0)
        may_round = is_number and re.fullmatch(_WHOLE, sql_type)
        if may_round and name not in self._operands:
            # It is a feature as it stands, and a feature may have a fraction.
            return f"CAST({column} AS DOUBLE) AS {column}"
        value = f"CAST({column} AS {sql_type})"
        if may_round or (pa.types.is_timestamp(given) and sql_type == "DATE"):
            cause = literal(f"column {name!r} was {sql_type} in training, which cannot hold ")
            remedy = literal("; convert it, or train on a wider type")
            missing = f"WHEN isnan({column}) THEN NULL" if is_number else ""
            value = (
                f"CASE {missing} WHEN CAST({value} AS {'DOUBLE' if is_number else 'TIMESTAMP'})"
                f" <> {column} THEN error({cause} || {column} || {remedy}) ELSE {value} END"
            )
        return f"{value} AS {column}"

    @cached_property
    def _operands(self) -> set[str]:
        """The inputs that some expression computes with."""
        bare = {_folded(text) for name in self.inputs for text in (name, identifier(name))}
        computed = (text for text in self.expressions.values() if _folded(text) not in bare)
        return {name for text in computed for name in columns_read(text, list(self.inputs))}

    def _raw_columns(self, data: Any) -> pa.Table:
        names = list(self.inputs)
        if isinstance(data, Dataset):
            raise InputError("this model has a TRANSFORM, so it takes raw rows and not a Dataset")
        data = data.select(names).to_arrow() if isinstance(data, Source) else data
        if (frame := as_frame(data)) is not None:
            labels = names if frame.has_names else frame.labels
            columns = [frame.column(label) for label in labels]
        else:
            matrix = np.array(data, object) if isinstance(data, list) else on_host(data, "X")
            columns = list(np.asarray(matrix).T) if np.ndim(matrix) == 2 else []
        if len(columns) != len(names):
            raise InputError(f"X must be rows of the columns that TRANSFORM reads: {names}")
        return pa.table([*map(_as_arrow, columns, names)], names)


def transformed(
    batches: Iterator[pa.Table], transform: Transform | None, kept: list[str | None]
) -> Iterator[pa.Table]:
    """Each batch's features, followed by those of the `kept` columns that it has."""
    for rows in batches:
        if transform is None:
            yield rows
            continue
        features = transform.apply(rows)
        others = rows.select([name for name in kept if name in rows.column_names])
        yield pa.table(
            features.columns + others.columns, [*transform.expressions, *others.schema.names]
        )


def columns_read(expression: str, columns: list[str]) -> list[str]:
    """Those of the columns that an expression reads. Refuses what a transform may not hold."""
    known = {_folded(name): name for name in columns}
    references = _references(expression)
    for name in references:
        if _folded(name) not in known:
            raise InputError(f"{name!r} is not a column of the query, and {_RULE}")
    return [known[_folded(name)] for name in references]


@cache
def _references(expression: str) -> tuple[str, ...]:
    parsed, plain = _parsed(_bracketed(expression)), _parsed("NULL")
    items = parsed.pop("select_list")
    if len(items) != 1 or parsed | {"select_list": plain["select_list"]} != plain:
        raise InputError(f"{expression!r} is not one expression")
    names = []
    for node in _nodes(items):
        if (kind := node["class"]) not in _SCALAR_NODES:
            title = _NODE_TITLES.get(kind, f"a {kind.lower().replace('_', ' ')}")
            raise InputError(f"{_RULE}, and not {title}")
        if kind == "COLUMN_REF":
            names.append(".".join(node["column_names"]))
        elif kind == "FUNCTION" and (
            (name := ".".join(node["qualified_name"]["path"]).lower().removeprefix("main."))
            not in FUNCTIONS
        ):
            raise InputError(
                f"{_RULE}, with DuckDB's common functions of numbers, text and times;"
                f" {name}(…) is not among them"
            )
    return tuple(names)


def _parsed(selected: str) -> dict[str, Any]:
    query = "SELECT json_serialize_sql(?, skip_empty := true, skip_null := true)"
    with _connection() as connection:
        ((text,),) = connection.execute(query, [f"SELECT {selected}"]).fetchall()
    tree = json.loads(text)
    if tree["error"]:
        raise InputError(f"in TRANSFORM: {tree['error_message']}")
    statement, *others = tree["statements"]
    if others or statement["node"]["type"] != "SELECT_NODE":
        raise InputError(f"{selected!r} is not one expression")
    return dict(statement["node"])


def _nodes(tree: Any) -> Iterator[Mapping[str, Any]]:
    pending = [tree]
    while pending:
        if isinstance(item := pending.pop(), dict):
            if "class" in item:
                yield item
            pending += item.values()
        elif isinstance(item, list):
            pending += item


def _bracketed(expression: str) -> str:
    return f"({expression}\n)"  # the line may end in a comment


def _folded(name: str) -> bytes:
    return name.encode(errors="replace").lower()


def _as_arrow(column: Any, name: str) -> Any:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    try:
        return column.to_arrow() if is_cudf(column) else pa.array(column, from_pandas=True)
    except pa.ArrowException as error:
        raise InputError(f"column {name!r} cannot be read: {error}") from None


@cache
def _database() -> duckdb.DuckDBPyConnection:
    # With one thread, DuckDB starts none of its own, and so survives a fork.
    off = ("enable_external_access", "autoinstall_known_extensions", "autoload_known_extensions")
    database = duckdb.connect(config={"threads": 1, **dict.fromkeys(off, False)})
    database.execute(
        "SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian';"
        " SET lock_configuration = true"
    ).fetchall()
    return database


@contextmanager
def _connection() -> Iterator[duckdb.DuckDBPyConnection]:
    """A new one for each use, as DuckDB calls a model from many threads."""
    try:
        with _database().cursor() as connection:
            yield connection
    except duckdb.Error as error:
        cause = str(error).removeprefix("Invalid Input Error: ").partition("\n\nLINE")[0]
        raise InputError(f"in TRANSFORM: {cause.rstrip()}") from None
