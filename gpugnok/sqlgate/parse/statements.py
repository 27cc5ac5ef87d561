"""What the parser makes of a script. Every `offset` counts characters from the script's start."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

QUERY_VERBS = ("SELECT", "WITH", "FROM", "VALUES", "TABLE", "PIVOT", "UNPIVOT", "(")

Value: TypeAlias = "bool | int | float | str | list[Value] | dict[Value, Value] | None"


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
class Grid:
    """The values that a search tries."""

    values: list[Value]


@dataclass(frozen=True)
class Option:
    key: Span
    value: "Value | Grid"
    text: str  # as written, from the key to the end of the value


@dataclass(frozen=True)
class Statement:
    offset: int


@dataclass(frozen=True)
class Forwarded(Statement):
    """DuckDB's own SQL. `verb` is its first keyword."""

    text: str
    verb: str
    #: Once the text is rewritten: the offset that each of its characters came from.
    places: Sequence[int] | None = field(default=None, repr=False)

    def place(self, index: int) -> int:
        if self.places is None:
            return self.offset + index
        return self.places[min(index, len(self.places) - 1)]

    def spliced(self, *parts: str | slice, at: int, verb: str | None = None) -> "Forwarded":
        """New SQL, from slices of this text and from new text, which is placed at index `at`."""
        own = self.places or range(self.offset, self.offset + len(self.text))
        text, places = "", list[int]()
        for part in parts:
            text += part if isinstance(part, str) else self.text[part]
            places += [own[at]] * len(part) if isinstance(part, str) else own[part]
        return Forwarded(places[0], text, verb or self.verb, places)


@dataclass(frozen=True)
class OfModel(Statement):
    name: Span


@dataclass(frozen=True)
class CreateModel(OfModel):
    or_replace: bool
    if_not_exists: bool
    signature: list[Argument] | None
    returns: Span | None
    #: Each feature's name, and its expression.
    transform: dict[str, Span]
    type: Span
    options: list[Option]
    query: Forwarded


@dataclass(frozen=True)
class DropModel(OfModel):
    if_exists: bool


class DescribeModel(OfModel):
    """`DESCRIBE MODEL name`."""


class CancelTraining(OfModel):
    """`ALTER MODEL name CANCEL TRAINING`."""


@dataclass(frozen=True)
class RestoreVersion(OfModel):
    number: int | Forwarded


@dataclass(frozen=True)
class RenameModel(OfModel):
    other: Span


@dataclass(frozen=True)
class ExportModel(OfModel):
    path: Span
    as_onnx: bool = False


@dataclass(frozen=True)
class ImportModel(OfModel):
    path: Span


@dataclass(frozen=True)
class TransferDatabase(Statement):
    """`EXPORT DATABASE` or `IMPORT DATABASE`."""

    folder: Span
    whole: Forwarded
    database: str | None  # that of `EXPORT DATABASE name TO`


class ShowModels(Statement):
    """`SHOW MODELS`."""
