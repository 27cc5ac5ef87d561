"""Finding `predict('name', rows)` and `evaluate('name', rows)` in a statement.

No macro can stand for them, since a macro's argument cannot be a table.
"""

import re
from dataclasses import dataclass, field

from gpugnok.sqlgate.parse.lexer import Token, tokenize, unquote
from gpugnok.sqlgate.parse.positions import StatementError
from gpugnok.sqlgate.parse.statements import QUERY_VERBS, Forwarded, Span

_MAYBE = re.compile("predict|evaluate", re.IGNORECASE)
# Their text is kept and run later, when the rows that were scored now would be gone.
_KEPT = re.compile(
    r"PREPARE |CREATE (OR REPLACE )?(TEMP |TEMPORARY )?(RECURSIVE )?(VIEW|MACRO|FUNCTION) "
)


@dataclass(frozen=True)
class Call:
    function: str
    model: Span
    #: A query of the rows alone, inside the common table expressions that the call can see.
    rows: Forwarded
    #: The call's place in the statement's text.
    start: int
    end: int


@dataclass
class _Level:
    """An open bracket, and the `WITH` clause directly inside it."""

    opened: int
    with_start: int | None = None
    #: The text of the expressions that are complete so far.
    visible: slice | None = None
    #: Whether the tokens are now those between SELECT and FROM.
    is_selecting: bool = False
    #: Where its commas are, among the tokens.
    commas: list[int] = field(default_factory=list)


def first_call(statement: Forwarded) -> Call | None:
    """The call that ends first, whose rows therefore depend on no other call."""
    if not _MAYBE.search(statement.text):
        return None
    tokens, levels = list(tokenize(statement.text)), [_Level(-1)]
    words = [token.keyword for token in tokens] + [""] * 4
    for at, token in enumerate(tokens):
        if token.nesting > 0:
            levels.append(_Level(at))
        elif words[at] == ",":
            levels[-1].commas.append(at)
        elif words[at] in ("SELECT", "FROM"):
            levels[-1].is_selecting = words[at] == "SELECT"
        elif words[at] == "WITH" and _starts_expressions(words[at + 1 : at + 4]):
            levels[-1].with_start = token.start
        elif token.nesting < 0 and len(levels) > 1:
            inner, level = levels.pop(), levels[-1]
            opened = inner.opened
            if _is_call(tokens, words, opened):
                return _call(statement, tokens, words, inner, at, levels)
            if level.with_start is not None and words[opened - 1] in ("AS", "MATERIALIZED"):
                level.visible = slice(level.with_start, token.end)
                level.with_start = level.with_start if words[at + 1] == "," else None
    return None


def _starts_expressions(words: list[str]) -> bool:
    return words[0] == "RECURSIVE" or (
        words[0] != "ORDINALITY" and words[1] in ("AS", "(", "USING")
    )


def _is_call(tokens: list[Token], words: list[str], opened: int) -> bool:
    function = words[opened - 1]
    return (
        (function == "PREDICT" or (function == "EVALUATE" and words[opened + 2] == ","))
        and (words[opened], tokens[opened + 1].text[0]) == ("(", "'")
        and words[opened - 2] != "."
    )


def _call(
    statement: Forwarded,
    tokens: list[Token],
    words: list[str],
    inner: _Level,
    closed: int,
    levels: list[_Level],
) -> Call:
    opened = inner.opened
    head, name, first = tokens[opened - 1], tokens[opened + 1], opened + 3
    function = head.text.lower()
    is_bare = words[first] in QUERY_VERBS and words[first] != "("
    # A third argument would be read as one more table, and joined to the rows.
    has_more = len(inner.commas) > 1 and not is_bare
    if words[opened + 2] != "," or first == closed or has_more:
        cause = f"{function} takes a model's name and rows: {function}('name', table or (query))"
        raise StatementError(cause, statement.place(head.start))
    if levels[-1].is_selecting and words[opened - 2] in ("SELECT", ","):
        cause = f"{function}(…) gives a table, so it goes after FROM; name(…) scores one row"
        raise StatementError(cause, statement.place(head.start))
    if _KEPT.match(" ".join(words[:7])):
        raise StatementError(
            f"{function}('name', rows) runs at once, so a view, a macro or a prepared statement"
            " cannot hold it; call the model as name(…) there, or use CREATE TABLE AS",
            statement.place(head.start),
        )
    source = slice(tokens[first].start, tokens[closed - 1].end)
    parts: list[str | slice] = ["SELECT * FROM ", *(("(", source, ")") if is_bare else [source])]
    # To look at a few predictions, only those need be made.
    before, after = words[: opened - 1], words[closed + 1 : len(tokens)]
    is_peek = before in (["FROM"], ["SELECT", "*", "FROM"]) and after == ["LIMIT", ""]
    if function == "predict" and is_peek and tokens[-1].text.isdigit():
        parts.append(f" LIMIT {tokens[-1].text}")
    for level in reversed(levels):
        if level.visible is not None:
            parts = [level.visible, " SELECT * FROM (", *parts, ")"]
    rows = statement.spliced(*parts, at=source.start, verb="SELECT")
    model = Span(unquote(name), statement.place(name.start))
    return Call(function, model, rows, head.start, tokens[closed].end)
