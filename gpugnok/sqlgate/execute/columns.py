"""The part that each column of a training query plays, and checks of the signature against them."""

from dataclasses import dataclass, replace
from typing import Any

from duckdb import DuckDBPyRelation
from duckdb.sqltypes import BIGINT, DuckDBPyType

from gpugnok.data import sql_types
from gpugnok.data.sql_text import identifier, list_literal, literal
from gpugnok.data.sql_types import ALL_FAMILIES, NUMBERS, family, fetched_type, holds
from gpugnok.data.transform import Transform, columns_read
from gpugnok.errors import InputError, StatementWarning, warn
from gpugnok.estimators.shared.forecasting import SeriesColumns
from gpugnok.estimators.shared.tasks import CLASSIFICATION, FORECASTING, SUPERVISED
from gpugnok.sqlgate.execute.database import Database
from gpugnok.sqlgate.execute.options import Options
from gpugnok.sqlgate.parse.lexer import fold
from gpugnok.sqlgate.parse.positions import StatementError, placed, suggestion
from gpugnok.sqlgate.parse.statements import CreateModel, Span


@dataclass(frozen=True)
class Roles:
    """Columns are named as the query spells them."""

    types: dict[str, DuckDBPyType]
    features: list[str]  # for a forecast, the series' keys
    categorical: list[str]
    label: str | None
    weight: str | None
    split_by: str | None
    time: str | None
    regressors: list[str]
    #: It is also the last of the `features`, as every call of the model needs it.
    offset: str | None = None
    #: It reads the `features`, and makes the columns that `categorical` and `offset` name.
    transform: Transform | None = None
    #: Wide integers that are read as BIGINT. As DOUBLE, those above 2⁵³ would merge.
    narrowed: tuple[str, ...] = ()

    def exact(self, names: list[Any]) -> "Roles":
        wide = [n for n, kind in self.types.items() if n in names and sql_types.is_wide(kind)]
        types = self.types | dict.fromkeys(wide, BIGINT)
        return replace(self, types=types, narrowed=(*self.narrowed, *wide))

    def with_exact_keys(self, options: Options) -> "Roles":
        """For the columns whose values are compared: classes, categories and series' keys."""
        tasks = [options.get("task")] if "task" in options.given else list(options.kind.classes)
        keys = self.features if tasks == [FORECASTING] else self.categorical
        return self.exact([*keys, self.label] if tasks == [CLASSIFICATION] else keys)

    def transformed(self) -> "Roles":
        """The roles in the rows that the transform makes."""
        if self.transform is None:
            return self
        made = self.transform.types()
        roles = replace(self, types=self.types | made, features=list(made))
        _check_types(roles, is_series=False)
        return roles

    def series(self) -> SeriesColumns:
        return SeriesColumns(self.features, self.label, self.time, self.regressors)

    def stored_type(self, name: str) -> str:
        return "VARCHAR" if family(self.types[name]) == "text" else str(self.types[name])

    def selected(self) -> list[str]:
        """SQL for the columns that training reads."""
        names = *self.features, self.label, self.weight, self.time, *self.regressors
        return [
            sql_types.training_column(name, self.stored_type(name), name in self.narrowed)
            for name in dict.fromkeys(names)
            if name
        ]


def assign_roles(rows: DuckDBPyRelation, statement: CreateModel, options: Options) -> Roles:
    spelling: dict[str, str] = {}
    for name in rows.columns:
        if fold(name) in spelling:
            raise InputError(f"the query has two columns named {name!r}; rename one with AS")
        spelling[fold(name)] = name
    types = dict(zip(rows.columns, rows.types, strict=True))
    taken: dict[str, str] = {}
    made = {fold(name): name for name in statement.transform}

    def named(key: str) -> list[str]:
        value, names = options.get(key, []), []
        known = spelling | made if key in ("offset", "categorical") else spelling
        for typed in value if isinstance(value, list) else [value]:
            if fold(typed) not in known:
                cause = f"the query has no column {typed!r}{suggestion(typed, types)} for {key}"
                raise options.refusal(key, cause)
            names.append(name := known[fold(typed)])
            if taken.setdefault(name, key) != key and (taken[name], key) != ("time", "split_by"):
                raise options.refusal(key, f"column {name!r} is already named by {taken[name]}")
        return list(dict.fromkeys(names))

    label, weight, time, split_by = (
        next(iter(named(key)), None) for key in ("label", "sample_weight", "time", "split_by")
    )
    series, regressors, offset = named("series"), named("regressors"), named("offset")
    free = [name for name in types if name not in taken]
    is_series = FORECASTING in options.kind.classes
    if is_series and made:
        raise InputError("a forecast has no TRANSFORM; compute its columns in the query")
    if is_series and time is None:
        dated = [name for name in free if family(types[name]) in ("date", "time")]
        time = free.pop(free.index(dated[0])) if len(dated) == 1 else None
    if label is None and (is_series or any(task in SUPERVISED for task in options.kind.classes)):
        others = 0 if is_series else len((statement.signature or ())[len(offset) :]) or None
        label = _label(free, others)
        free.remove(label)
        taken[label] = "label"
    if is_series and (spare := ", ".join(map(repr, free))):
        if time is None:
            cause = "no column is named as the time"
            raise InputError(f"{cause}; write OPTIONS (time = …) for one of {spare}")
        cause = f"the forecast does not use {spare}"
        warn(f"{cause}; OPTIONS (regressors = […]) would", StatementWarning)
    if not is_series and not free:
        raise InputError("the query has no column left to learn from")

    features, categorical = series if is_series else free + offset, named("categorical")
    special = label, weight, split_by, time, regressors, next(iter(offset), None)
    roles = Roles(types, features, categorical, *special)
    if made:
        return _with_transform(roles, statement.transform)
    _check_types(roles, is_series)
    return roles


def _with_transform(roles: Roles, features: dict[str, Span]) -> Roles:
    expressions = {name: expression.text for name, expression in features.items()}
    read: list[str] = []
    for name, expression in features.items():
        with placed(expression.offset):
            read += columns_read(expression.text, list(roles.types))
            if roles.label in read:
                raise InputError(f"a feature cannot be made from {roles.label!r}, the label")
            if fold(name) in map(fold, filter(None, (roles.label, roles.weight))):
                raise InputError(f"{name!r} is the label or the weight; rename the feature")
    if roles.offset and roles.offset not in expressions:
        expressions[roles.offset] = identifier(roles.offset)
        read.append(roles.offset)
    roles = roles.exact(read)
    inputs = {name: fetched_type(roles.stored_type(name)) for name in roles.types if name in read}
    return replace(roles, features=list(inputs), transform=Transform(inputs, expressions))


def argument_names(database: Database, statement: CreateModel, roles: Roles) -> list[str]:
    """The scalar function's arguments. Refuses a signature that does not fit the features."""
    features = roles.features
    if statement.signature is None:
        return features
    if len(statement.signature) != len(features):
        raise StatementError(
            f"the signature has {len(statement.signature)} arguments, but the query has"
            f" {len(features)} features: {', '.join(features)}",
            statement.signature[0].type.offset,
        )
    feature_keys = {fold(feature) for feature in features}
    names: dict[str, str] = {}
    for argument, feature in zip(statement.signature, features, strict=True):
        declared, actual = database.resolve_type(argument.type), roles.types[feature]
        if not holds(family(declared), family(actual)):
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


def return_type(database: Database, written: Span, own: str, values: list[Any]) -> str:
    """The type that `RETURNS` names, if each of these predictions survives the trip through it."""
    declared = database.resolve_type(written)
    item = dict(declared.children)["child"] if declared.id == "list" else declared
    fits = isinstance(item, DuckDBPyType) and item.id != "enum" and family(item) is not None
    lost = database.execute(
        f"SELECT v::VARCHAR FROM unnest({list_literal(values, own)}) t(v) WHERE NOT {fits}"
        f" OR v IS DISTINCT FROM TRY_CAST(TRY_CAST(v AS {declared if fits else own}) AS {own})"
    )
    if lost:
        raise StatementError(
            f"RETURNS {declared} cannot hold the prediction {lost[0][0]};"
            f" write RETURNS {own}, or leave it out",
            written.offset,
        )
    return str(declared)


def _label(free: list[str], others: int | None) -> str:
    for name in free:
        if fold(name) == "label":
            return name
    if others == len(free) - 1:
        return free[-1]
    example = literal(free[-1] if free else "y")
    raise InputError(
        f"no column is named as the label; write OPTIONS (label = {example}), or select it AS label"
    )


def _check_types(roles: Roles, is_series: bool) -> None:
    wanted = [
        *(
            (name, ALL_FAMILIES, "numbers, booleans, text, dates and times")
            for name in roles.features
        ),
        (
            roles.label,
            NUMBERS if is_series else (*NUMBERS, "text"),
            f"a label of numbers{'' if is_series else ', booleans or text'}",
        ),
        *((name, NUMBERS, "regressors that are numbers or booleans") for name in roles.regressors),
        (roles.weight, NUMBERS, "weights that are numbers"),
        (roles.offset, NUMBERS, "offsets that are numbers"),
        (roles.time, ("whole", "date", "time"), "times that are integers, dates or time stamps"),
    ]
    for name, families, what in wanted:
        if name is not None and family(roles.types[name]) not in families:
            raise InputError(
                f"column {name!r} is {roles.types[name]}, and this model takes {what};"
                " convert it in the query"
            )
