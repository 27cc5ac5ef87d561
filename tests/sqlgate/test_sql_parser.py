"""The lexer and the parser, which need neither DuckDB nor an estimator."""

import random

import pytest

from gpugnok.data.sql_text import identifier, literal
from gpugnok.errors import InputError
from gpugnok.sqlgate.parse.calls import first_call
from gpugnok.sqlgate.parse.lexer import is_complete
from gpugnok.sqlgate.parse.parser import parse
from gpugnok.sqlgate.parse.positions import StatementError, locate
from gpugnok.sqlgate.parse.statements import (
    CreateModel,
    DescribeModel,
    DropModel,
    Forwarded,
    Grid,
    ShowModels,
)

TRAFFIC = """CREATE OR REPLACE MODEL traffic_clusters(DOUBLE, DOUBLE, DOUBLE, DOUBLE)
  RETURNS INT
  TYPE 'kmeans'
  OPTIONS (k = 8, max_iters = 100, partitions = 4)
  AS SELECT f0, f1, f2, f3 FROM weekly_traffic_features;"""

HIDDEN_SEMICOLONS = [
    "SELECT ';'",
    "SELECT 'it''s; so'",
    r"SELECT e'\';'",
    r"SELECT '\'",
    'SELECT 1 AS "a;""b"',
    "SELECT $$;'$$",
    "SELECT $é$;$$;$é$",
    "SELECT /* ; /* ' */ ; */ 1",
    "SELECT -- ;'\n1",
    "SELECT 1 AS a$b$",
]


def options_of(text):
    (statement,) = parse(f"CREATE MODEL m TYPE 'kmeans' OPTIONS ({text}) AS FROM t")
    return {option.key.text: option.value for option in statement.options}


def test_the_main_statement():
    (statement,) = parse(TRAFFIC)
    assert (statement.name.text, statement.or_replace) == ("traffic_clusters", True)
    assert [(item.name, item.type.text) for item in statement.signature] == [(None, "DOUBLE")] * 4
    assert (statement.returns.text, statement.type.text) == ("INT", "kmeans")
    assert [(item.key.text, item.value) for item in statement.options] == [
        ("k", 8),
        ("max_iters", 100),
        ("partitions", 4),
    ]
    assert statement.query.text == "SELECT f0, f1, f2, f3 FROM weekly_traffic_features"


def test_argument_names_are_optional_and_types_may_have_several_words():
    (statement,) = parse(
        'create model if not exists m(a int, double precision, "b c" decimal(4, 1), x double'
        " precision) returns double[] type 'pca' as from t"
    )
    assert statement.if_not_exists
    assert [(item.name and item.name.text, item.type.text) for item in statement.signature] == [
        ("a", "int"),
        (None, "double precision"),
        ("b c", "decimal(4, 1)"),
        ("x", "double precision"),
    ]
    assert statement.returns.text == "double[]"


def test_option_values_keep_their_types():
    found = options_of("A = -1, b = 1_000, c = 1e-4, d = 2., e = 'it''s', f = TRUE, g = null,")
    assert repr(found) == repr(
        {"a": -1, "b": 1000, "c": 1e-4, "d": 2.0, "e": "it's", "f": True, "g": None}
    )
    assert options_of('init = [[0, -.5], []], w = "My w"') == {"init": [[0, -0.5], []], "w": "My w"}


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("show models", ShowModels),
        ("\ufeffSHOW\u00a0MODELS", ShowModels),
        ("DROP /* it */ MODEL IF EXISTS m", DropModel),
        ('DESCRIBE MODEL "m"', DescribeModel),
        ("CREATE MODEL type TYPE 'kmeans' AS FROM t", CreateModel),
        ("DESCRIBE model", Forwarded),
        ("DESCRIBE model.t", Forwarded),
        ('SHOW "models"', Forwarded),
        ("CREATE TABLE model (a INT)", Forwarded),
        ("SELECT 'DROP MODEL m'", Forwarded),
    ],
)
def test_only_model_statements_are_taken_from_duckdb(text, kind):
    assert [type(statement) for statement in parse(text)] == [kind]


def test_statements_split_where_duckdb_splits_them():
    script = ";;\n".join(HIDDEN_SEMICOLONS) + "; -- the end"
    assert [statement.text for statement in parse(script)] == HIDDEN_SEMICOLONS
    duckdb = pytest.importorskip("duckdb")
    assert len(duckdb.extract_statements(script)) == len(HIDDEN_SEMICOLONS)


@pytest.mark.parametrize(
    ("marked", "cause"),
    [
        ("CREATE MODEL ^TYPE 'kmeans' AS FROM t", "the model's name"),
        ("CREATE MODEL ^s.m TYPE 'kmeans' AS FROM t", "no schema"),
        ("CREATE MODEL m ^AS FROM t", "expected TYPE"),
        ("CREATE MODEL m TYPE ^kmeans AS FROM t", "single quotes"),
        ("CREATE MODEL m(^) TYPE 'kmeans' AS FROM t", "a type"),
        ("CREATE MODEL m(a INT ^TYPE 'kmeans' AS FROM t", "expected ',' or '\\)'"),
        ("CREATE MODEL m RETURNS ^TYPE 'kmeans' AS FROM t", "a type"),
        ("CREATE MODEL m TYPE 'kmeans' OPTIONS (k ^8) AS FROM t", "'='"),
        ("CREATE MODEL m TYPE 'kmeans' OPTIONS (k = 2 ^+ 2) AS FROM t", "','"),
        ("CREATE MODEL m TYPE 'kmeans' OPTIONS (k = [^GRID(4, 6)]) AS FROM t", "whole option's"),
        ("CREATE MODEL m TYPE 'kmeans' OPTIONS (k = GRID^()) AS FROM t", "at least one value"),
        ("CREATE MODEL m TYPE 'kmeans' OPTIONS (k = [[[[[[[[^" + "[" * 50, "nest at most"),
        ("CREATE MODEL m TYPE 'kmeans' OPTIONS (k = ^" + "9" * 5000, "at most 100 digits"),
        ("CREATE MODEL m TYPE 'kmeans' AS^; SELECT 1", "the training query"),
        ("CREATE OR REPLACE MODEL ^IF NOT EXISTS m TYPE 'kmeans' AS FROM t", "not both"),
        ("DROP MODEL m ^CASCADE", "the end of the statement"),
        ("SELECT 1; ALTER MODEL m ^CANCEL", "CANCEL TRAINING, RESTORE VERSION or RENAME TO"),
        ("ALTER MODEL m RESTORE VERSION ^1.5", "a version's number"),
        ("EXPORT MODEL m ^FROM 'file'", "TO 'file'"),
        ("IMPORT MODEL m FROM ^file", "single quotes"),
        ("SELECT " + "(" * 200 + "^" + "(" * 100_000, "nest at most 200"),
        ("SELECT 1; ^SELECT '" + "x" * 1_000_000 + "'", "at most 1,000,000 characters"),
        ("SELECT 'é', ^'it''s", "never closed"),
        ('SELECT ^"a', "never closed"),
        ("SELECT ^/* /* */", "never closed"),
        ("SELECT ^$a$ $$", "never closed"),
        ("SELECT 1^\0", "not text"),
    ],
    ids=lambda value: value[:50],
)
def test_an_error_points_at_its_place(marked, cause):
    with pytest.raises(StatementError, match=cause) as caught:
        parse(marked.replace("^", ""))
    assert caught.value.offset == marked.index("^")


def test_an_error_shows_its_line():
    script = "SELECT 1;\r\n\tSELECT é oops;\r\nSELECT 3"
    error = locate(StatementError("bad", script.index("oops")), script, 0)
    assert type(error) is InputError
    assert str(error) == "line 2, column 11: bad\n     SELECT é oops;\n              ^"


def test_any_name_or_string_survives_quoting():
    draw = random.Random(0)
    for _ in range(300):
        text = "".join(draw.choices(["'", '"', ";", "--", "/*", "$$", "\\", "\n", "雲", "a"], k=6))
        (statement,) = parse(
            f"CREATE MODEL {identifier(text)} TYPE 'x' OPTIONS (a = {literal(text)}) AS FROM t"
        )
        assert statement.name.text == statement.options[0].value == text


def test_any_options_are_read_back_whatever_the_spacing():
    draw = random.Random(2)

    def gap():
        return draw.choice(["", " ", "\r\n", "/* ) */", "-- ;'\n", "\u00a0"])

    def made(depth):
        """A value, and one way to write it."""
        kind = draw.randrange(5 if depth < 4 else 4)
        if kind == 4:
            items = [made(depth + 1) for _ in range(draw.randrange(4))]
            return [v for v, _ in items], f"[{f'{gap()},'.join(text for _, text in items)}{gap()}]"
        value = [
            draw.randrange(-(10**20), 10**20),
            draw.gauss(0, 1) * 10.0 ** draw.randrange(-30, 30),
            draw.choice([True, False, None]),
            "".join(draw.choices("'\",)]; 雲", k=3)),
        ][kind]
        return value, literal(value) if kind == 3 else repr(value).replace("None", "NULL")

    for _ in range(300):
        (value, text), (other, more) = made(0), made(0)
        found = options_of(f"a{gap()}={gap()}{text}, b = grid{gap()}({text},{gap()}{more})")
        assert repr(found) == repr({"a": value, "b": Grid([value, other])})


@pytest.mark.parametrize(
    "whole",
    [
        TRAFFIC,
        "ALTER MODEL m RESTORE VERSION 2; EXPORT MODEL m TO 'a'; IMPORT MODEL m FROM 'a'",
        "CREATE MODEL m TYPE 'mlp' OPTIONS (a = GRID([1], [2, 3]), b = {'x': 1}) AS FROM t",
        "WITH a AS (FROM t) FROM predict('m', (FROM a)), evaluate('m', a) LIMIT 3",
    ],
    ids=lambda text: text[:20],
)
def test_a_mangled_statement_parses_or_is_refused_with_a_place(whole):
    draw = random.Random(1)
    refused = 0
    for _ in range(1500):
        start = draw.randrange(len(whole))
        junk = "".join(draw.choices("()[]{}:,;='\"-+._e1 ²", k=draw.randrange(3)))
        text = whole[:start] + junk + whole[start + draw.randrange(12) :]
        try:
            for statement in parse(text):
                if isinstance(statement, Forwarded):
                    first_call(statement, lambda name: False)
        except StatementError as error:
            assert 0 <= error.offset <= len(text)
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(
    ("text", "complete"),
    [("SELECT 1; -- done", True), ("", True), ("SELECT 1", False), ("SELECT ';", False)],
)
def test_a_shell_waits_for_the_semicolon(text, complete):
    assert is_complete(text) is complete
