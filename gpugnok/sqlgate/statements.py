"""What the parser makes of a script. Every `offset` counts characters from the script's start."""

from dataclasses import dataclass
from typing import TypeAlias

Value: TypeAlias = "bool | int | float | str | list[Value] | None"


@dataclass(frozen=True)
class Span:
    """A piece of the script and where it starts. Names and strings have lost their quotes."""

    text: str
    offset: int


@dataclass(frozen=True)
class Argument:
    name: Span | None
    type: Span


@dataclass(frozen=True)
class Option:
    key: Span
    value: Value


@dataclass(frozen=True)
class Statement:
    offset: int


@dataclass(frozen=True)
class Forwarded(Statement):
    """DuckDB's own SQL. `verb` is its first keyword."""

    text: str
    verb: str


@dataclass(frozen=True)
class CreateModel(Statement):
    name: Span
    or_replace: bool
    if_not_exists: bool
    signature: list[Argument] | None
    returns: Span | None
    type: Span
    options: list[Option]
    query: Forwarded


@dataclass(frozen=True)
class DropModel(Statement):
    name: Span
    if_exists: bool


@dataclass(frozen=True)
class DescribeModel(Statement):
    name: Span


@dataclass(frozen=True)
class ShowModels(Statement):
    pass
