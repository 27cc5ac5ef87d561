"""Versions, the positive class, thresholds, curves and explanations in SQL."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics as oracle

import gpugnok as gg
from tests.support.sql_gate import column, connect, metrics, refusal, row

RNG = np.random.default_rng(5)
AGE, PLAN = RNG.integers(18, 60, 600), RNG.choice(["basic", "plus", "pro"], 600)
SCORE = (40 - AGE) / 9 + (PLAN == "basic") + RNG.logistic(size=600) - 1.5
FATE, WEIGHT = np.where(SCORE > 0, "churned", "stayed"), RNG.uniform(0.2, 3, 600)
CUSTOMERS = pa.table({"age": AGE, "plan": PLAN, "fate": FATE, "w": WEIGHT, "score": SCORE})


def create(name, options="", kind="logistic_regression", columns="age, plan, fate"):
    return (
        f"CREATE OR REPLACE MODEL {name} TYPE '{kind}' OPTIONS (label = 'fate'{options})"
        f" AS SELECT {columns} FROM t"
    )


@pytest.fixture(scope="module")
def gate():
    with connect(t=CUSTOMERS) as gate:
        gate.sql(create("m"))
        gate.sql(create("m", ", positive_class = 'churned'"))
        gate.sql(create("r", kind="linear_regression", columns="age, plan, score AS fate"))
        gate.sql(create("three", columns="age, plan AS fate"))
        yield gate


def test_training_and_describe_name_the_positive_class(gate, caplog):
    assert list(row(gate, create("plain")))[-1] == "run_id"  # as for every other model
    assert "the positive class is 'stayed'" in caplog.text
    caplog.clear()
    gate.sql(create("plain", ", positive_class = 'stayed'"))
    gate.sql(create("flag", columns="age, fate = 'stayed' AS fate"))
    assert not caplog.text
    gate.sql(create("flag", ", positive_class = FALSE", columns="age, fate = 'stayed' AS fate"))
    for name, label in [("m", "churned"), ("flag", "false")]:
        described = gate.sql(f"DESCRIBE MODEL {name}").to_pylist()
        assert {"property": "positive_class", "value": label} in described


@pytest.mark.parametrize(("version", "positive"), [(1, "stayed"), (2, "churned")])
@pytest.mark.parametrize("threshold", [None, 0.3])
def test_the_positive_class_and_the_threshold_govern_every_function(
    gate, version, positive, threshold
):
    given = f"'m', t, version := {version}" + f", threshold := {threshold}" * bool(threshold)
    scored = gate.sql(f"FROM predict({given})").to_pydict()
    shares, truth = np.array(scored["probability"]), positive == FATE
    assert scored["probability"] == [dict(each)[positive] for each in scored["probabilities"]]
    called = shares >= (threshold or 0.5)
    assert np.array_equal(np.array(scored["prediction"]) == positive, called)
    found = metrics(gate, given)
    assert found["auc"] == pytest.approx(oracle.roc_auc_score(truth, shares))
    for name in ("accuracy", "precision", "recall", "f1"):
        assert found[name] == pytest.approx(getattr(oracle, f"{name}_score")(truth, called))
    assert gate.sql(f"FROM confusion_matrix({given})").to_pydict() == {
        "actual": ["churned", "churned", "stayed", "stayed"],
        "predicted": ["churned", "stayed"] * 2,
        "rows": oracle.confusion_matrix(FATE, scored["prediction"]).ravel().tolist(),
    }


def test_a_weighted_roc_curve_with_ties_is_scikit_learns(gate):
    options = ", positive_class = 'churned', sample_weight = 'w'"
    gate.sql(create("weighted", options, columns="age, plan, fate, w"))
    shares = column(gate, "SELECT probability FROM predict('weighted', t)")
    given = {"pos_label": "churned", "sample_weight": WEIGHT}
    false, true, thresholds = oracle.roc_curve(FATE, shares, drop_intermediate=False, **given)
    precision = oracle.precision_recall_curve(FATE, shares, **given)[0][-2::-1]
    for rows in ("", ", t"):
        curve = gate.sql(f"FROM roc_curve('weighted'{rows})").to_pydict()
        assert curve["threshold"] == thresholds.tolist()
        assert curve["true_positive_rate"] == pytest.approx(true)
        assert curve["false_positive_rate"] == pytest.approx(false)
        assert curve["precision"] == pytest.approx([None, *precision])


def test_a_stored_curve_is_thinned_to_points_of_the_whole_one(gate):
    gate.sql(create("fine", columns="age, w, fate"))
    stored, whole = (gate.sql(f"FROM roc_curve('fine'{r})").to_pylist() for r in ("", ", t"))
    assert 100 < len(stored) <= 200 < len(whole)
    assert all(point in whole for point in stored)
    assert (stored[0], stored[-1]) == (whole[0], whole[-1])


def test_a_confusion_matrix_has_empty_cells_and_unknown_labels(gate):
    assert sum(stored := column(gate, "SELECT rows FROM confusion_matrix('three')")) == 600
    assert len(stored) == 9
    with pytest.warns(UserWarning, match="none of the model's classes"):
        cells = gate.sql("FROM confusion_matrix('three', (SELECT 30 AS age, 'x' AS fate))")
    assert cells["rows"].to_pylist() == [0] * 9 + [1]
    assert cells["actual"][-1].as_py() is None


def test_a_version_may_be_any_expression(gate):
    first = metrics(gate, "'m', t, version := 1")
    assert first != metrics(gate, "'m'")
    assert metrics(gate, "'m', version := (SELECT 3 - 2)") == pytest.approx(first)
    within = "WITH v AS (SELECT 1 AS n) SELECT value FROM evaluate('m', version := (FROM v))"
    assert column(gate, within) == pytest.approx(list(first.values()))
    gate.sql(create("narrowed"))
    gate.sql(create("narrowed", columns="age, fate"))
    assert "plan" in column(gate, "SELECT feature FROM weights('narrowed', version := 1)")
    assert "plan" not in column(gate, "SELECT feature FROM weights('narrowed')")


@pytest.mark.parametrize("name", ["m", "r", "three", "boosted", "counts"])
def test_contributions_add_up_to_the_raw_score(gate, name):
    if name == "boosted":
        gate.sql(
            create(name, ", n_estimators = 3, positive_class = 'churned'", "gradient_boosting")
        )
    if name == "counts":
        gate.sql(create(name, ", offset = 'w'", "poisson_regression", "w, plan, age AS fate"))
    table = gate.sql(f"FROM explain_predict('{name}', t)")
    assert table.drop_columns(["baseline", "contributions"]) == gate.sql(
        f"FROM predict('{name}', t)"
    )
    parts = [dict(each) for each in table["contributions"].to_pylist()]
    total = table["baseline"].to_numpy() + [sum(each.values()) for each in parts]
    if name == "three":
        expected = gate.model(name).decision_function(CUSTOMERS.select(["age"])).max(axis=1)
    elif name in ("m", "boosted"):
        expected = -np.log(1 / table["probability"].to_numpy() - 1)
    else:
        expected = (np.log if name == "counts" else np.array)(table["prediction"].to_numpy())
    assert total == pytest.approx(expected, abs=1e-5)
    assert list(parts[0]) == {"three": ["age"], "counts": ["plan"]}.get(name, ["age", "plan"])
    assert gate.sql(f"FROM explain_predict('{name}', (FROM t LIMIT 0))").schema == table.schema


def test_a_feature_may_have_the_name_of_an_added_column(gate):
    gate.sql("CREATE MODEL k TYPE 'kmeans' OPTIONS (k = 2) AS SELECT age AS distance FROM t")
    with pytest.warns(UserWarning, match="that of predict is 'distance_1'"):
        scored = gate.sql("FROM predict('k', (SELECT age AS distance FROM t))")
    assert scored.column_names == ["distance", "prediction", "distance_1"]
    assert scored["distance"].to_pylist() == AGE.tolist()


def test_the_new_names_are_not_reserved():
    with connect(t=CUSTOMERS) as gate:
        gate.sql(create("roc_curve", columns="plan, fate"))
        gate.sql("CREATE MACRO confusion_matrix(a) AS upper(a)")
        gate.sql("CREATE MACRO explain_predict(a, b) AS TABLE SELECT b")
        assert column(gate, "SELECT roc_curve('pro') || confusion_matrix('x')") == ["stayedX"]
        assert column(gate, "FROM explain_predict('m', 7)") == [7]


@pytest.mark.parametrize(
    ("marked", "cause"),
    [
        (create("x", ", ^positive_class = 'left'"), "must be 'churned' or 'stayed', not 'left'"),
        (create("x", ", ^positive_class = 'pro'", columns="age, plan AS fate"), "this model has 3"),
        ("FROM ^predict('m', t, version := 9)", "no version 9; its versions are 1, 2"),
        ("FROM ^predict('m', t, version := NULL)", "version"),
        ("FROM ^predict('m', t, threshold := 30)", "from 0 to 1, not 30"),
        ("FROM ^predict('three', t, threshold := 0.3)", "two classes"),
        ("FROM ^predict('m', t, 0.3)", "by name version or threshold"),
        ("FROM ^evaluate('m', threshold := 0.3)", "threshold needs rows"),
        ("FROM ^roc_curve('three')", "has 3"),
        ("FROM ^explain_predict(m, t)", "name in plain quotes"),
        ("FROM ^confusion_matrix('r', t)", "does regression"),
    ],
)
def test_refusals(gate, marked, cause):
    assert cause in refusal(gate, marked)


@pytest.mark.parametrize("wide", ["HUGEINT", "UHUGEINT", "DECIMAL(20, 0)"])
def test_wide_integers_that_a_double_would_merge_stay_apart(gate, wide):
    gate.sql(
        f"CREATE OR REPLACE TABLE wide AS SELECT ((1::BIGINT << 53) + i % 2)::{wide} AS id,"
        " 9.0 * (i % 2) + hash(i) % 7 / 9 AS x FROM range(60) t(i);"
        "CREATE OR REPLACE MODEL c TYPE 'logistic_regression' OPTIONS (label = id) AS FROM wide;"
        "CREATE OR REPLACE MODEL v TYPE 'linear_regression' "
        " OPTIONS (label = x, categorical = id) AS FROM wide;"
        "CREATE OR REPLACE MODEL s TYPE 'arima' OPTIONS (series = id, order = [0, 0, 0])"
        " AS FROM wide"
    )
    assert column(gate, "SELECT bool_and(c(x) = id AND abs(v(id) - x) < 1) FROM wide") == [True]
    assert metrics(gate, "'c', wide")["accuracy"] == 1
    assert column(gate, "SELECT id FROM forecast('s', 1)") == [2**53, 2**53 + 1]
    for features in ("id", "id % 2 AS id"):
        gate.sql(
            f"CREATE OR REPLACE MODEL v TRANSFORM ({features}) TYPE 'linear_regression'"
            " OPTIONS (label = x, categorical = id) AS FROM wide"
        )
        scored = "SELECT max(abs(v(id) - x) + abs(prediction - x)) < 2 FROM predict('v', wide)"
        assert column(gate, scored) == [True]
    beyond = f"SELECT x, (id::HUGEINT * 2000)::{wide} AS label FROM wide"
    with pytest.raises(gg.InputError, match="column 'label' must fit BIGINT"):
        gate.sql(f"CREATE MODEL beyond TYPE 'logistic_regression' AS {beyond}")
