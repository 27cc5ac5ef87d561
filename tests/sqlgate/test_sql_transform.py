"""`TRANSFORM` gives what the same expressions in the query give, wherever the model is used."""

import warnings

import numpy as np
import pytest
from safetensors import safe_open

import gpugnok as gg
from gpugnok.estimators.storage import model_file

pytestmark = pytest.mark.host_only

FEATURES = "ln(age) AS age, age // 10 AS decade, upper(town) AS town, month(day) AS month, pay"
PEOPLE = """
    CREATE TABLE t AS
    SELECT (18 + hash(i) % 60)::INT AS age, ['aden', 'Bern', 'bern'][i % 3 + 1] AS town,
           DATE '2024-01-01' + i::INT AS day, nullif(i % 50, 7)::INT AS pay, i AS id,
           (age + hash(i, 1) % 20 > 55)::INT AS label
    FROM range(3000) r(i)
"""
RAW = "SELECT age, town, day, pay, label FROM t"


@pytest.fixture
def gate():
    with gg.connect(device="cpu") as gate:
        gate.sql(PEOPLE)
        yield gate


def column(gate, query):
    return gate.sql(query).column(0).to_pylist()


def train(gate, features=FEATURES, kind="logistic_regression", options="", query=RAW):
    gate.sql(
        f"CREATE OR REPLACE MODEL m TRANSFORM ({features}) TYPE '{kind}' OPTIONS ({options})"
        f" AS {query}"
    )


@pytest.mark.parametrize("kind", ["logistic_regression", "linear_regression", "kmeans"])
def test_every_function_takes_the_raw_columns(gate, kind):
    label = "" if kind == "kmeans" else ", label"
    options = "categorical = ['month']"
    train(gate, kind=kind, options=options)
    gate.sql(f"CREATE VIEW made AS SELECT {FEATURES}{label} FROM t")
    gate.sql(f"CREATE MODEL plain TYPE '{kind}' OPTIONS ({options}) AS FROM made")
    expected = column(gate, "SELECT prediction FROM predict('plain', made)")
    assert len(set(expected)) > 1
    assert column(gate, "SELECT prediction FROM predict('m', t)") == expected
    assert column(gate, "SELECT m(age, town, day, pay) FROM t") == expected
    assert gate.sql("FROM evaluate('m')") == gate.sql("FROM evaluate('plain')")
    assert gate.sql("FROM evaluate('m', t)") == gate.sql("FROM evaluate('plain', made)")
    assert gate.sql("FROM weights('m')") == gate.sql("FROM weights('plain')")
    if label:
        found = gate.sql("SELECT baseline, contributions FROM explain_predict('m', t)")
        assert found == gate.sql(
            "SELECT baseline, contributions FROM explain_predict('plain', made)"
        )
    assert gate.sql("FROM predict('m', (FROM t LIMIT 0))").num_rows == 0
    facts = dict(zip(*gate.sql("DESCRIBE MODEL m").to_pydict().values(), strict=True))
    assert (facts["column day"], facts["feature age"]) == ("DATE", "DOUBLE: ln(age)")


def test_it_goes_with_the_file_to_python_and_back(gate, tmp_path):
    train(gate, options="test_fraction = 0.2, C = GRID(0.1, 1)")
    expected = column(gate, "SELECT probability FROM predict('m', t)")
    gate.sql(f"EXPORT MODEL m TO '{tmp_path}/m'")
    with safe_open(tmp_path / "m", "numpy") as file:
        assert file.metadata()["format_version"] == "3"
    model, rows = gg.load(tmp_path / "m"), gate.sql("FROM t")
    listed = [list(row.values())[:4] for row in rows.to_pylist()]
    gate.sql(f"COPY t TO '{tmp_path}/t.parquet'")
    for given in (rows, rows.to_pandas(), gg.read(tmp_path / "t.parquet"), listed):
        assert model.predict_proba(given)[:, 1].tolist() == expected
    explained = model.explain(rows)
    assert explained.feature_names == ["age", "decade", "town", "month", "pay"]
    scores = explained.base_values + explained.values.sum(axis=1)
    np.testing.assert_allclose(scores, model.decision_function(rows), atol=1e-9)

    model.save(tmp_path / "saved")
    for name in ("m", "saved"):
        gate.sql(f"IMPORT MODEL again FROM '{tmp_path / name}'")
        assert column(gate, "SELECT probability FROM predict('again', t)") == expected
        assert column(gate, "SELECT again_proba(age, town, day, pay)[1] FROM t") == expected
    with pytest.raises(gg.InputError, match="not a Dataset"):
        model.predict(gg.Dataset(rows.select(["age"])))
    with pytest.raises(gg.InputError, match="cannot go on training"):
        model.set_params(warm_start=True).fit(rows, rows["label"])
    model.set_params(warm_start=False).fit(rows.select(["id"]), rows["label"])
    assert len(model.predict(rows.select(["id"]))) == 3000


@pytest.mark.parametrize(
    ("features", "offset"), [("town, ln(age) AS lived", "lived"), ("town", "x")]
)
def test_the_offset_is_a_feature_or_a_column(gate, features, offset):
    gate.sql("CREATE VIEW v AS SELECT age, town, ln(age) AS x, label FROM t")
    train(gate, features, "poisson_regression", f"offset = '{offset}'", "FROM v")
    gate.sql(
        "CREATE MODEL plain TYPE 'poisson_regression' OPTIONS (offset = 'x')"
        " AS SELECT town, x, label FROM v"
    )
    found, expected = (gate.sql(f"FROM predict('{name}', v)") for name in ("m", "plain"))
    assert found == expected
    found, expected = (gate.model(name).explain(found) for name in ("m", "plain"))
    assert found.base_values.tolist() == expected.base_values.tolist()


def test_the_connection_cannot_change_a_feature(gate):
    query = "SELECT age, day::TIMESTAMP AT TIME ZONE 'UTC' + to_hours(id) AS seen, label FROM t"
    gate.sql(f"CREATE TABLE u AS {query}")
    train(gate, "sqrt(age) AS age, hour(seen) AS hour", query="FROM u")
    expected = gate.sql("SELECT m_proba(age, seen)[1] AS p FROM u")
    gate.sql("SET TimeZone = 'Asia/Tokyo'; CREATE MACRO sqrt(x) AS 0")
    assert gate.sql("SELECT m_proba(age, seen)[1] AS p FROM u") == expected


def test_no_input_is_rounded_unseen(gate):
    train(gate, kind="linear_regression")
    whole, same, half = gate.sql(
        "SELECT m(30, 'aden', '2024-03-01', 2), m(30.0, 'aden', '2024-03-01', 2.0),"
        " m(30, 'aden', '2024-03-01', 2.4)"
    ).columns
    assert whole == same != half
    assert column(gate, "SELECT isfinite(m(NULL, NULL, NULL, NULL))") == [True]
    with pytest.raises(gg.InputError, match=r"'age' was INTEGER in training.* hold 30\.5"):
        gate.sql("SELECT m(30.5, 'aden', '2024-03-01', 2)")
    with pytest.raises(gg.InputError, match="'age' has 1 infinite"):
        gate.sql("SELECT m(0, 'aden', '2024-03-01', 2)")


NOT_ALLOWED = [
    ("(SELECT max(age) FROM t)", "subquery"),
    ("age IN (SELECT 1)", "subquery"),
    ("age - avg(age)", r"avg\("),
    ("age - avg(age) OVER ()", "window"),
    ("age + random()", r"random\("),
    ("day - current_date", "'current_date' is not a column"),
    ("age(day)", r"age\("),
    ("mine(age)", r"mine\("),
    ("town || current_setting('threads')", "current_setting"),
    ("age + getvariable('v')", "getvariable"),
    ("unnest([age, age])", "unnest"),
    ("COLUMNS('age')", "COLUMNS"),
    ("age + $1", "parameter"),
    ("ln(town)", "No function matches"),
]


@pytest.mark.parametrize(("expression", "cause"), NOT_ALLOWED)
def test_only_deterministic_expressions_of_one_row_are_trained(gate, expression, cause):
    gate.sql("CREATE MACRO mine(x) AS x + 1")
    with pytest.raises(gg.InputError, match=cause):
        train(gate, f"{expression} AS x")


def test_a_file_is_checked_like_a_statement(gate, tmp_path):
    train(gate)
    gate.sql(f"EXPORT MODEL m TO '{tmp_path}/m'")
    contents = model_file.parse((tmp_path / "m").read_bytes(), "m")
    own = contents.description["transform"]
    broken = [("age) FROM t WHERE (true", "not one"), ("age); SELECT (1", "not one")]
    changes = [("expressions", *pair) for pair in NOT_ALLOWED + broken]
    for part, text, cause in [*changes, ("inputs", "INT) + (1", "reads numbers")]:
        changed = {part: {"$pairs": [["age", text], *own[part]["$pairs"][1:]]}}
        (tmp_path / "bad").write_bytes(contents.with_entry("transform", own | changed))
        with pytest.raises(gg.InputError, match=cause):
            gg.load(tmp_path / "bad")
        with pytest.raises(gg.InputError, match=cause):
            gate.sql(f"IMPORT MODEL bad FROM '{tmp_path}/bad'")


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        ("ln(age)", "expected AS"),
        ("", "expected an expression"),
        ("*", "expected a column"),
        ("age, ln(age) AS AGE", "two features"),
        ("age + label AS x", "the label"),
        ("age AS label", "is the label"),
        ("1 AS one", "reads no column"),
        ("[age] AS x", r"INTEGER\[\]"),
    ],
)
def test_a_slip_is_named(gate, features, cause):
    with pytest.raises(gg.InputError, match=cause):
        train(gate, features)


def test_formats_that_cannot_hold_it_say_so(gate, tmp_path):
    train(gate, kind="decision_tree")
    assert set(column(gate, "FROM weights('m')")) == {"age", "decade", "town", "month", "pay"}
    with pytest.raises(gg.InputError, match=r"ONNX cannot hold .* TRANSFORM"):
        gate.sql(f"EXPORT MODEL m TO '{tmp_path}/m.onnx' (FORMAT onnx)")
    with pytest.raises(gg.InputError, match="Treelite cannot hold"):
        gate.model("m").to_treelite()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["logistic_regression", "decision_tree"])
def test_preprocessing_that_was_left_out_gets_a_warning(gate, kind):
    gate.sql(f"CREATE MODEL m TYPE '{kind}' AS SELECT ln(age) AS age, day, label FROM t")
    cause = r"column 'age' lie outside its training range, 2\.89037 to 4\.34381.*TRANSFORM"
    for query in ("FROM predict('m', t)", "SELECT m(age, day) FROM t", "FROM evaluate('m', t)"):
        with pytest.warns(UserWarning, match=cause):
            gate.sql(query)
    with pytest.warns(UserWarning, match=cause):
        gate.model("m").predict(gate.sql("FROM t"))
    with warnings.catch_warnings(action="error"):
        gate.sql("SELECT m(ln(age) + 0.2, day + 9000) FROM t; SELECT m(99, '2024-01-01')")
