"""Recursive descent over the gate's statements. All other SQL is forwarded unread."""

from gpugnok.sqlgate.parse import statements as ast
from gpugnok.sqlgate.parse.lexer import Token, fold, split, unquote
from gpugnok.sqlgate.parse.positions import StatementError
from gpugnok.sqlgate.parse.statements import Forwarded, Span, Statement, Value

MAX_LIST_DEPTH = 8
MAX_NUMBER_LENGTH = 100

_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_CONSTANTS = {"TRUE": True, "FALSE": False, "NULL": None}
# In `(DOUBLE PRECISION)` the first word is part of the type, and not an argument's name.
_TWO_WORD_TYPES = {
    ("DOUBLE", "PRECISION"),
    ("CHARACTER", "VARYING"),
    *((clock, word) for clock in ("TIME", "TIMESTAMP") for word in ("WITH", "WITHOUT")),
}


def parse(script: str) -> list[Statement]:
    return [_Parser(script, tokens).statement() for tokens in split(script)]


class _Parser:
    def __init__(self, script: str, tokens: list[Token]) -> None:
        self._script = script
        self._tokens = tokens
        self._index = 0
        self._end = Token("symbol", "", tokens[-1].end)

    def statement(self) -> Statement:
        offset = self._peek().start
        if self._accept("CREATE", "MODEL"):
            return self._create_model(offset, or_replace=False)
        if self._accept("CREATE", "OR", "REPLACE", "MODEL"):
            return self._create_model(offset, or_replace=True)
        if self._accept("DROP", "MODEL"):
            if_exists = self._accept("IF", "EXISTS")
            return self._finished(ast.DropModel(offset, self._model_name(), if_exists))
        if self._accept("SHOW", "MODELS"):
            return self._finished(ast.ShowModels(offset))
        # `DESCRIBE model` and `DESCRIBE model.t` are about the user's tables.
        if self._peek(2).kind != "symbol" and self._accept("DESCRIBE", "MODEL"):
            return self._finished(ast.DescribeModel(offset, self._model_name()))
        if self._accept("ALTER", "MODEL"):
            return self._finished(self._alter_model(offset, self._model_name()))
        if self._accept("EXPORT", "MODEL"):
            return self._finished(self._export_model(offset, self._model_name(), self._path("TO")))
        if self._accept("IMPORT", "MODEL"):
            return self._finished(ast.ImportModel(offset, self._model_name(), self._path("FROM")))
        whole = self._rest()
        if self._accept("EXPORT", "DATABASE") or self._accept("IMPORT", "DATABASE"):
            database = unquote(self._take()) if self._peek(1).keyword == "TO" else None
            self._accept("TO")
            if self._peek().text.startswith("'"):
                return ast.TransferDatabase(offset, self._string("a folder"), whole, database)
        return whole

    def _alter_model(self, offset: int, name: Span) -> Statement:
        if self._accept("CANCEL", "TRAINING"):
            return ast.CancelTraining(offset, name)
        if self._accept("RENAME", "TO"):
            return ast.RenameModel(offset, name, self._model_name())
        if not self._accept("RESTORE", "VERSION"):
            raise self._unexpected("CANCEL TRAINING, RESTORE VERSION or RENAME TO")
        if self._peek().text == "(":
            query, self._index = self._rest(), len(self._tokens)
            return ast.RestoreVersion(offset, name, query)
        digits = self._peek().text
        if self._peek().kind != "number" or not digits.isdigit() or len(digits) > 18:
            raise self._unexpected("a version's number, or (a query of one)")
        return ast.RestoreVersion(offset, name, int(self._take().text))

    def _export_model(self, offset: int, name: Span, path: Span) -> ast.ExportModel:
        if not self._accept("("):
            return ast.ExportModel(offset, name, path)
        self._expect("FORMAT", "FORMAT onnx")
        if fold(self._peek().text) not in ("onnx", "'onnx'"):
            raise self._unexpected("onnx, the one format besides gpugnok's own")
        self._take()
        self._expect(")", "')'")
        return ast.ExportModel(offset, name, path, as_onnx=True)

    def _path(self, preposition: str) -> Span:
        self._expect(preposition, f"{preposition} 'file'")
        return self._string("a file's name in single quotes")

    def _create_model(self, offset: int, *, or_replace: bool) -> ast.CreateModel:
        condition = self._peek()
        if_not_exists = self._accept("IF", "NOT", "EXISTS")
        if or_replace and if_not_exists:
            raise StatementError("use OR REPLACE or IF NOT EXISTS, not both", condition.start)
        name = self._model_name()
        signature = self._signature() if self._accept("(") else None
        stops = ("TRANSFORM", "TYPE", "OPTIONS", "AS")
        returns = self._type(until=stops) if self._accept("RETURNS") else None
        transform = self._transform() if self._accept("TRANSFORM") else {}
        self._expect("TYPE", "TYPE, as in TYPE 'kmeans'")
        model_type = self._string("the model's type in single quotes, such as 'kmeans'")
        options = self._options() if self._accept("OPTIONS") else []
        self._expect("AS", "AS and the training query")
        if self._peek() is self._end:
            raise self._unexpected("the training query")
        head = offset, name, or_replace, if_not_exists, signature, returns, transform
        return ast.CreateModel(*head, model_type, options, self._rest())

    def _transform(self) -> dict[str, Span]:
        self._expect("(", "'(' and the features, as in TRANSFORM (ln(age) AS age, town)")
        features: dict[str, Span] = {}
        while not features or not self._accept(")"):
            start, expression = self._index, self._balanced("an expression", until=("AS",))
            if self._index == start + 1 and self._peek().keyword != "AS":
                self._index = start  # a column names itself
            else:
                self._expect("AS", "AS and the feature's name")
            name = self._name("a column, or an expression AS a feature's name")
            if fold(name.text) in map(fold, features):
                raise StatementError(f"two features are named {name.text!r}", name.offset)
            features[name.text] = expression
            if self._peek().keyword != ")":
                self._expect(",", "',' or ')'")
        return features

    def _model_name(self) -> Span:
        if self._peek().keyword == "TYPE" and self._peek(1).kind == "string":
            raise self._unexpected("the model's name")
        name = self._name("the model's name")
        if self._peek().keyword == ".":
            raise StatementError("a model's name has no schema or database", name.offset)
        return name

    def _signature(self) -> list[ast.Argument]:
        arguments = [self._argument()]
        while self._accept(","):
            arguments.append(self._argument())
        self._expect(")", "',' or ')'")
        return arguments

    def _argument(self) -> ast.Argument:
        first, second = self._peek(), self._peek(1)
        stops = ("RETURNS", "TYPE")
        named = (
            second.kind in ("word", "name")
            and second.keyword not in stops
            and (first.keyword, second.keyword) not in _TWO_WORD_TYPES
        )
        name = self._name("an argument's name or type") if named else None
        return ast.Argument(name, self._type(until=stops))

    def _type(self, *, until: tuple[str, ...]) -> Span:
        """The text of a type, for DuckDB to interpret."""
        if self._peek().kind not in ("word", "name"):
            raise self._unexpected("a type, such as DOUBLE")
        return self._balanced("a type, such as DOUBLE", until=until)

    def _balanced(self, expected: str, *, until: tuple[str, ...]) -> Span:
        """The text up to a comma, a closing bracket or one of these words, outside any bracket."""
        first, depth = self._peek(), 0
        while self._peek() is not self._end:
            if depth == 0 and self._peek().keyword in (",", ")", "]", *until):
                break
            depth += self._take().nesting
        if self._peek() is first:
            raise self._unexpected(expected)
        return Span(self._script[first.start : self._peek(-1).end], first.start)

    def _options(self) -> list[ast.Option]:
        self._expect("(", "'(' and the options")
        options: list[ast.Option] = []
        while not self._accept(")"):
            key = self._name("an option's name")
            self._expect("=", f"'=' and a value for {key.text}")
            value = (
                self._grid()
                if self._peek(1).text == "(" and self._accept("GRID")
                else self._value(0)
            )
            text = self._script[key.offset : self._peek(-1).end]
            options.append(ast.Option(Span(fold(key.text), key.offset), value, text))
            if self._peek().keyword != ")":
                self._expect(",", "',' or ')'")
        return options

    def _grid(self) -> ast.Grid:
        opening, values = self._peek(), self._value(0)
        if not isinstance(values, list) or not values:
            raise StatementError("GRID needs at least one value", opening.start)
        return ast.Grid(values)

    def _value(self, depth: int) -> Value:
        token = self._peek()
        if token.kind == "string":
            return self._string("a value").text
        if token.kind == "number" or token.keyword in ("-", "+"):
            return self._number()
        if token.keyword in _CONSTANTS:
            return _CONSTANTS[self._take().keyword]
        if self._accept("GRID", "("):
            raise StatementError(
                "GRID(…) is a whole option's value, as in GRID([8], [8, 8])", token.start
            )
        if token.text not in _CLOSERS:
            return self._name("a number, a string, TRUE, FALSE, NULL or a [list]").text
        if depth == MAX_LIST_DEPTH:
            raise StatementError(f"lists nest at most {MAX_LIST_DEPTH} deep", token.start)
        closer = _CLOSERS[self._take().text]
        items: list[Value] = []
        pairs: dict[Value, Value] = {}
        while not self._accept(closer):
            if closer == "}" and self._peek().text in _CLOSERS:
                raise self._unexpected("a label, as in {'yes': 3}")
            items.append(self._value(depth + 1))
            if closer == "}":
                self._expect(":", "':' and a value")
                pairs[items[-1]] = self._value(depth + 1)
            if self._peek().keyword != closer:
                self._expect(",", f"',' or '{closer}'")
        return pairs if closer == "}" else items

    def _number(self) -> int | float:
        sign = self._take().text if self._peek().kind == "symbol" else ""
        if self._peek().kind != "number":
            raise self._unexpected("a number")
        token = self._take()
        if len(token.text) > MAX_NUMBER_LENGTH:
            raise StatementError(f"a number has at most {MAX_NUMBER_LENGTH} digits", token.start)
        is_whole = token.text.replace("_", "").isdigit()
        return int(sign + token.text) if is_whole else float(sign + token.text)

    def _string(self, expected: str) -> Span:
        token = self._peek()
        if token.kind != "string":
            raise self._unexpected(expected)
        if not token.text.startswith("'"):
            raise StatementError("write this string in plain single quotes", token.start)
        return Span(unquote(self._take()), token.start)

    def _name(self, expected: str) -> Span:
        token = self._peek()
        if token.kind == "word":
            return Span(self._take().text, token.start)
        if token.kind == "name" and len(token.text) > 2:
            return Span(unquote(self._take()), token.start)
        raise self._unexpected(expected)

    def _rest(self) -> Forwarded:
        first = self._peek()
        return Forwarded(first.start, self._script[first.start : self._end.start], first.keyword)

    def _finished(self, statement: Statement) -> Statement:
        if self._peek() is not self._end:
            raise self._unexpected("the end of the statement")
        return statement

    def _peek(self, ahead: int = 0) -> Token:
        index = self._index + ahead
        return self._tokens[index] if index < len(self._tokens) else self._end

    def _take(self) -> Token:
        token = self._peek()
        self._index += 1
        return token

    def _accept(self, *keywords: str) -> bool:
        found = all(self._peek(ahead).keyword == word for ahead, word in enumerate(keywords))
        if found:
            self._index += len(keywords)
        return found

    def _expect(self, keyword: str, expected: str) -> None:
        if not self._accept(keyword):
            raise self._unexpected(expected)

    def _unexpected(self, expected: str) -> StatementError:
        token = self._peek()
        found = "the end of the statement" if token is self._end else token.text[:40]
        return StatementError(f"expected {expected}, found {found}", token.start)
