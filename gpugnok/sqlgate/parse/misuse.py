"""Mistaken statements: BigQuery's, and those that would break a function or the database."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from gpugnok.sqlgate.catalog.store import Catalog
from gpugnok.sqlgate.parse.calls import SIGNATURES
from gpugnok.sqlgate.parse.lexer import Token, fold, tokenize, unquote
from gpugnok.sqlgate.parse.positions import StatementError
from gpugnok.sqlgate.parse.statements import Forwarded

PROBA = "_proba"
_QUALIFIERS = ("OR", "REPLACE", "TEMP", "TEMPORARY", "UNIQUE", "IF", "NOT", "EXISTS")
# After these, a name and a bracket are no call.
_BEFORE_OTHER_NAMES = ("TABLE", "EXISTS", "ON", "REFERENCES", "PRIMARY", "FOREIGN", ".")
_BIGQUERY_CALL = re.compile(r"\bML\s*\.\s*(\w+)\s*\(", re.IGNORECASE)
_UNKNOWN_TABLE_FUNCTION = re.compile(r"Table Function with name (\w+) does not exist")
_OUR_SPELLINGS = {
    "PREDICT|EXPLAIN_PREDICT": "{}('name', rows)",
    "EVALUATE|CONFUSION_MATRIX|ROC_CURVE": "{}('name' [, rows])",
    "WEIGHTS|FEATURE_IMPORTANCE|ARIMA_COEFFICIENTS": "weights('name')",
    "CENTROIDS|PRINCIPAL_COMPONENTS": "weights('name')",
    "TRAINING_INFO|FEATURE_INFO": "DESCRIBE MODEL name",
    "FORECAST": "forecast('name', h)",
    "TRIAL_INFO": "trials('name')",
}


@contextmanager
def hinting(statement: Forwarded) -> Iterator[None]:
    """Only a failure gets the hint, as a user may have a schema named `ml`."""
    try:
        yield
    except StatementError as error:
        call = _BIGQUERY_CALL.search(statement.text)
        for names, ours in _OUR_SPELLINGS.items():
            if call and (name := call[1].upper()) in names.split("|"):
                hint = f"ML.{name} is BigQuery's spelling, and here it is {ours.format(fold(name))}"
                raise StatementError(f"{hint}. {error}", statement.place(call.start())) from None
        if (unknown := _UNKNOWN_TABLE_FUNCTION.search(str(error))) and unknown[1] in SIGNATURES:
            cause = f"{unknown[1]} takes a model's name in plain quotes: {unknown[1]}('name', …)"
            raise StatementError(cause, error.offset) from None
        raise


def refuse_misuse(statement: Forwarded, catalog: Catalog) -> None:
    if statement.verb not in ("CREATE", "ALTER", "DROP"):
        return
    tokens = list(tokenize(statement.text))
    head = [token for token in tokens[1:10] if token.keyword not in _QUALIFIERS]
    kind = head[0].keyword if head else ""
    if kind in ("MACRO", "FUNCTION") and not any(token.text == "." for token in head[2:3]):
        suspects = head[1:2]
        cause = "is a model's function; DROP MODEL removes it, and frees its name"
    elif kind in ("TABLE", "INDEX") and statement.verb != "DROP":
        # DuckDB runs these again when it recovers from a crash, before any model is known to it.
        suspects = list(_called_in_definition(tokens))
        cause = (
            "is a model's function, which the definition of a table or an index cannot hold;"
            " call it in UPDATE, CREATE TABLE AS or a view"
        )
    else:
        return
    for token in suspects:
        key = fold(unquote(token))
        if catalog.current_ids([key, key.removesuffix(PROBA)]):
            raise StatementError(f"{unquote(token)!r} {cause}", statement.place(token.start))


def _called_in_definition(tokens: list[Token]) -> Iterator[Token]:
    depth = 0
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        depth += token.nesting
        if token.keyword == "AS" and depth == 0 and tokens[0].keyword == "CREATE":
            return  # the query of CREATE TABLE AS is not kept
        is_named = token.kind in ("word", "name") and before.keyword not in _BEFORE_OTHER_NAMES
        if is_named and after.text == "(":
            yield token
