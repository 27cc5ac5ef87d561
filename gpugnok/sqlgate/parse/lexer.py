"""SQL text as tokens: enough to find where statements end, and to read the gate's own.

Quoting and comments follow DuckDB. Its tokenizer is not used, because it accepts unterminated
strings and because some statements must run without loading DuckDB.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Literal, NamedTuple, cast

from gpugnok.sqlgate.parse.positions import StatementError

Kind = Literal["word", "name", "string", "number", "symbol"]

MAX_STATEMENT_LENGTH = 1_000_000  # characters
MAX_NESTING = 200  # brackets open at once

# DuckDB reads a byte-order mark and the zero-width spaces as white space too.
_SPACE = r"\s\ufeff\u200b-\u200d\u2060"
_LETTER = rf"[^\x00-\x40\x5b-\x5e\x60\x7b-\x7f{_SPACE}]"
_DIGITS = r"[0-9]++(?:_[0-9]++)*+"
_TOKEN = re.compile(
    rf"""
      (?P<blank>   [{_SPACE}]++ | --[^\r\n]*+ )
    | (?P<comment> /\* )
    | (?P<string>  [eE]'(?:[^'\\]++|\\.|'')*+' | '(?:[^']++|'')*+' )
    | (?P<name>    "(?:[^"]++|"")*+" )
    | (?P<open>    [eE]?' | " )
    | (?P<dollar>  \$(?:{_LETTER}(?:{_LETTER}|[0-9])*+)?\$ )
    | (?P<word>    {_LETTER}(?:{_LETTER}|[0-9$])*+ )
    | (?P<number>  (?:{_DIGITS}(?:\.(?:{_DIGITS})?)? | \.{_DIGITS}) (?:[eE][-+]?[0-9]++)? )
    | (?P<symbol>  . )
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_NESTING = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)
_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")


class Token(NamedTuple):
    """`text` is as written, quotes included. A "name" is a quoted identifier."""

    kind: Kind
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def keyword(self) -> str:
        """A word in upper case, or a symbol. Quoted text is never a keyword."""
        return self.text.upper() if self.kind in ("word", "symbol") else ""

    @property
    def nesting(self) -> int:
        """1 for an opening bracket, −1 for a closing one, else 0."""
        return _NESTING.get(self.text, 0)


class Unterminated(StatementError):
    """The text ends inside a string, a quoted name or a comment."""


def tokenize(text: str) -> Iterator[Token]:
    if flaw := _NOT_TEXT.search(text):
        raise StatementError("this character is not text; is the script in UTF-8?", flaw.start())
    start = 0
    while match := _TOKEN.match(text, start):
        group, end = match.lastgroup, match.end()
        if group == "comment":
            end = _comment_end(text, start)
        elif group == "open":
            what = "quoted name" if match[0] == '"' else "string"
            raise Unterminated(f"this {what} is never closed", start)
        elif group == "dollar":
            closing = text.find(match[0], end)
            if closing < 0:
                raise Unterminated("this string is never closed", start)
            end = closing + len(match[0])
            yield Token("string", text[start:end], start)
        elif group != "blank":
            yield Token(cast(Kind, group), match[0], start)
        start = end


def split(text: str) -> Iterator[list[Token]]:
    """The tokens of each statement, without its semicolon. Empty statements are left out."""
    statement: list[Token] = []
    depth = 0
    for token in tokenize(text):
        if token.text == ";":
            if statement:
                yield statement
            statement, depth = [], 0
            continue
        statement.append(token)
        depth = max(depth + token.nesting, 0)
        if depth > MAX_NESTING:
            raise StatementError(f"brackets nest at most {MAX_NESTING} deep", token.start)
        if token.end - statement[0].start > MAX_STATEMENT_LENGTH:
            raise StatementError(
                f"a statement has at most {MAX_STATEMENT_LENGTH:,} characters;"
                " put long lists of values in a file, and read that",
                statement[0].start,
            )
    if statement:
        yield statement


def is_complete(text: str) -> bool:
    """Whether a shell should run `text` now, or wait for another line."""
    try:
        tokens = list(tokenize(text))
    except StatementError as error:
        return not isinstance(error, Unterminated)
    return not tokens or tokens[-1].text == ";"


def unquote(token: Token) -> str:
    """Of a word, a quoted name or a string in plain quotes."""
    mark = token.text[0]
    return token.text[1:-1].replace(mark * 2, mark) if mark in "'\"" else token.text


def called_names(text: str, depth: int = 0) -> set[str]:
    """The folded names of the functions that SQL calls, also in strings that `query` may run."""
    names: set[str] = set()
    with suppress(StatementError):
        for token, following in pairwise(tokenize(text)):
            if token.kind in ("word", "name") and following.text == "(":
                names.add(fold(unquote(token)))
            elif token.kind == "string" and "(" in token.text and not depth:
                names |= called_names(unquote(token).strip("$"), depth + 1)
    return names


def fold(name: str) -> str:
    """The key under which DuckDB knows a name: it ignores the case of ASCII letters only."""
    return name.encode(errors="replace").lower().decode()


def _comment_end(text: str, start: int) -> int:
    depth = 0
    for edge in _COMMENT_EDGE.finditer(text, start):
        depth += 1 if edge[0] == "/*" else -1
        if depth == 0:
            return edge.end()
    raise Unterminated("this comment is never closed", start)
