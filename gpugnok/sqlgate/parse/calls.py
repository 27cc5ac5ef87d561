"""Finding the functions that take rows, such as `predict('name', rows)`, in a statement.

No macro can stand for them, since a macro's argument cannot be a table or a subquery.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from gpugnok.sqlgate.parse.lexer import Token, tokenize, unquote
from gpugnok.sqlgate.parse.positions import StatementError
from gpugnok.sqlgate.parse.statements import QUERY_VERBS, Forwarded, Span


class _Signature(NamedTuple):
    #: After the model's name, in order. The first `required` of them have no default.
    parameters: tuple[str, ...]
    required: int
    usage: str
    #: Those that are given only by name.
    keywords: tuple[str, ...] = ("version",)


_SCORING = _Signature(("rows",), 1, "table or (query)", ("version", "threshold"))
SIGNATURES = {
    **dict.fromkeys(("predict", "explain_predict"), _SCORING),
    **dict.fromkeys(("evaluate", "confusion_matrix"), _SCORING._replace(required=0)),
    "roc_curve": _Signature(("rows",), 0, _SCORING.usage),
    **dict.fromkeys(("weights", "trials"), _Signature((), 0, "version := n")),
    "forecast": _Signature(("h", "level", "future"), 1, "h, future := rows"),
    "backtest": _Signature(("rows", "horizon", "windows"), 2, "rows, horizon := h, windows := 3"),
}
#: Their macros go by other names, so that these stay free for the user's own.
LISTINGS = {name: f"gpugnok_{name}" for name in ("models", "model_versions")}
_MAYBE = re.compile("|".join(SIGNATURES), re.IGNORECASE)
# Their text is kept and run later, when the rows that were scored now would be gone.
_KEPT = re.compile(
    r"PREPARE |CREATE (OR REPLACE )?(TEMP |TEMPORARY )?(RECURSIVE )?(VIEW|MACRO|FUNCTION) "
)


@dataclass(frozen=True)
class Call:
    function: str
    model: Span
    #: A query of the rows alone, inside the common table expressions that the call can see.
    rows: Forwarded | None
    #: The call's place in the statement's text.
    start: int
    end: int
    #: Such a query of each other argument's value, by its name.
    arguments: dict[str, Forwarded]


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


def with_listings(statement: Forwarded, is_users: Callable[[str], bool]) -> Forwarded:
    """With calls of `LISTINGS` under the names of their macros."""
    tokens = list(tokenize(statement.text)) if "model" in statement.text.lower() else []
    for at in reversed(range(1, len(tokens) - 2)):
        before, name, opened, first = tokens[at - 1 : at + 3]
        key, is_source = name.text.lower(), before.keyword in ("FROM", "JOIN")
        is_call = is_source or (before.keyword in (",", "(") and first.text[0] in "')")
        if key in LISTINGS and opened.text == "(" and is_call and not is_users(key):
            parts = slice(name.start), LISTINGS[key], slice(name.end, None)
            statement = statement.spliced(*parts, at=name.start)
    return statement


def first_call(statement: Forwarded, is_users: Callable[[str], bool]) -> Call | None:
    """The call that ends first, whose rows therefore depend on no other call. `is_users` tells
    whether the user has a function of some name, which goes before one that is not reserved."""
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
            level, inner = levels[-2:]
            if _is_call(tokens, words, inner, is_users):
                return _call(statement, tokens, words, at, levels)
            opened = levels.pop().opened
            if level.with_start is not None and words[opened - 1] in ("AS", "MATERIALIZED"):
                level.visible = slice(level.with_start, token.end)
                level.with_start = level.with_start if words[at + 1] == "," else None
    return None


def _starts_expressions(words: list[str]) -> bool:
    return words[0] == "RECURSIVE" or (
        words[0] != "ORDINALITY" and words[1] in ("AS", "(", "USING")
    )


def _is_call(
    tokens: list[Token], words: list[str], inner: _Level, is_users: Callable[[str], bool]
) -> bool:
    opened = inner.opened
    function = words[opened - 1].lower()
    if (words[opened], tokens[opened + 1].text[0]) != ("(", "'") or words[opened - 2] == ".":
        return False
    if function == "forecast":
        return any(_keyword(words, comma + 1) in ("future", "version") for comma in inner.commas)
    if function in ("evaluate", "weights", "trials"):  # with the name alone, each is a macro
        return words[opened + 2] == ","
    return function == "predict" or (function in SIGNATURES and not is_users(function))


def _keyword(words: list[str], at: int) -> str:
    """The name of an argument that starts here, as in `level := 0.9`; else empty."""
    return words[at].lower() if words[at + 1 : at + 3] in ([":", "="], ["=", ">"]) else ""


def _arguments(
    signature: _Signature, words: list[str], inner: _Level, closed: int
) -> dict[str, range] | None:
    """Each argument's tokens, or None if they do not fit the signature."""
    found: dict[str, range] = {}
    name, is_bare = "", False
    for comma, stop in pairwise([*inner.commas, closed]):
        keyword = _keyword(words, comma + 1)
        if is_bare and not keyword:  # a query without brackets may have commas of its own
            found[name] = range(found[name].start, stop)
            continue
        name = keyword or next(iter(signature.parameters[len(found) :]), "")
        start = comma + (4 if keyword else 1)
        if name in found or name not in signature.parameters + signature.keywords or start >= stop:
            return None
        found[name], is_bare = range(start, stop), _is_bare(words[start])
    is_whole = found.keys() >= {*signature.parameters[: signature.required]}
    return found if is_whole and words[inner.opened + 2] in (",", ")") else None


def _is_bare(word: str) -> bool:
    return word in QUERY_VERBS and word != "("


def _call(
    statement: Forwarded, tokens: list[Token], words: list[str], closed: int, levels: list[_Level]
) -> Call:
    *levels, inner = levels
    opened = inner.opened
    head, name = tokens[opened - 1], tokens[opened + 1]
    signature = SIGNATURES[function := head.text.lower()]
    if (given := _arguments(signature, words, inner, closed)) is None:
        cause = (
            f"{function} takes a model's name{' and rows' * bool(signature.parameters)}:"
            f" {function}('name', {signature.usage}), and by name {' or '.join(signature.keywords)}"
        )
        raise StatementError(cause, statement.place(head.start))
    if levels[-1].is_selecting and words[opened - 2] in ("SELECT", ","):
        cause = f"{function}(…) gives a table, so it goes after FROM; name(…) scores one row"
        raise StatementError(cause, statement.place(head.start))
    if _KEPT.match(" ".join(words[:7])):
        scalar = "call the model as name(…) there, or " * (function in ("predict", "evaluate"))
        raise StatementError(
            f"{function}('name', {'rows' if 'rows' in given else '…'}) runs at once, so a view, a"
            f" macro or a prepared statement cannot hold it; {scalar}use CREATE TABLE AS",
            statement.place(head.start),
        )
    # To look at a few predictions, only those need be made.
    before, after = words[: opened - 1], words[closed + 1 : len(tokens)]
    is_peek = before in (["FROM"], ["SELECT", "*", "FROM"]) and after == ["LIMIT", ""]
    is_peek &= signature is _SCORING and tokens[-1].text.isdigit()
    queries = {}
    for key, own in given.items():
        span = slice(tokens[own[0]].start, tokens[own[-1]].end)
        parts: list[str | slice] = ["(", span, ")"] if _is_bare(words[own[0]]) else [span]
        if key in ("rows", "future"):
            key, parts = "rows", ["SELECT * FROM ", *parts, f" LIMIT {tokens[-1].text}" * is_peek]
        else:
            parts = ["SELECT ", *parts]
        for level in reversed(levels):
            if level.visible is not None:
                parts = [level.visible, " SELECT * FROM (", *parts, ")"]
        queries[key] = statement.spliced(*parts, at=span.start, verb="SELECT")
    model = Span(unquote(name), statement.place(name.start))
    return Call(function, model, queries.pop("rows", None), head.start, tokens[closed].end, queries)
