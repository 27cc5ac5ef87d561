"""Every type of model through its life in SQL, with scores checked by scikit-learn."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics as sk
from sklearn.linear_model import LinearRegression

import gpugnok as gg
from gpugnok.data.inputs import as_table
from gpugnok.estimators.shared.encoded import FrameFeatures
from gpugnok.estimators.storage import model_file
from tests.support.sql_gate import column, connect, metrics, refusal, row

pytest.importorskip("duckdb")

from gpugnok.data import spooling
from gpugnok.estimators.shared import table_training
from gpugnok.sqlgate.execute import streaming

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

COUNT = 3000
draw = np.random.default_rng(0)
X, SHOP, DAY = draw.normal(size=COUNT), draw.integers(3, size=COUNT), draw.integers(300, size=COUNT)
AMOUNT = 2 * X + 3 * SHOP + DAY / 100 + draw.normal(size=COUNT)
SALES = pa.table(
    {
        "id": np.arange(COUNT),
        "x": pa.array(X, mask=np.arange(COUNT) % 50 == 0),
        "shop": np.array(["it's", 'a;"b', "雲"])[SHOP],
        "day": [dt.date(2024, 1, 1) + dt.timedelta(int(day)) for day in DAY],
        "amount": AMOUNT,
        "big": AMOUNT > 5,
        "size": np.array(["=small", "mid'", "top"])[np.digitize(AMOUNT, [3, 6])],
        "w": draw.integers(1, 4, size=COUNT),
        "is_test": np.arange(COUNT) % 4 == 1,
    }
)
TEST = SALES.filter(SALES["is_test"])
FEATURES = "x, shop, day"


@pytest.fixture
def gate():
    with connect(sales=SALES) as gate:
        yield gate


def create(gate, kind, label=None, options="split_by = is_test", more=", is_test", name="m"):
    selected = FEATURES + (f", {label} AS label" if label else "") + more
    statement = f"MODEL {name} TYPE '{kind}' OPTIONS ({options}) AS SELECT {selected} FROM sales"
    return row(gate, f"CREATE OR REPLACE {statement}")


@pytest.mark.parametrize(
    ("kind", "options", "label", "task", "error"),
    [
        ("kmeans", "k = 4", None, "clustering", "mean_squared_distance"),
        ("pca", "k = 2", None, "projection", "reconstruction_error"),
        ("linear_regression", "alpha = 0", "amount", "regression", "rmse"),
        ("logistic_regression", "C = 10", "big", "classification", "log_loss"),
        ("multinomial_logistic_regression", "max_iters = 50", "size", "classification", "log_loss"),
        ("decision_tree", "max_depth = 4", "big::INT", "classification", "log_loss"),
        ("random_forest", "n_estimators = 5", "amount::DECIMAL(6, 2)", "regression", "mae"),
        ("gradient_boosting", "max_iters = 10", "size", "classification", "log_loss"),
        ("mlp", "hidden_layer_sizes = [16, 8]", "1000 * amount", "regression", "rmse"),
        ("dnn", "hidden_layer_sizes = [16, 8]", "big", "classification", "log_loss"),
    ],
)
def test_a_model_lives_through_a_restart_and_a_file(tmp_path, kind, options, label, task, error):
    def answers(gate, name):
        queries = (f"SELECT {name}({FEATURES}) FROM sales", f"FROM predict('{name}', sales)")
        queries += (f"FROM weights('{name}')", f"FROM evaluate('{name}')")
        return [[each.to_pylist() for each in gate.sql(query).columns] for query in queries]

    with connect(tmp_path / "a.duckdb", sales=SALES) as gate:
        created = create(gate, kind, label, f"{options}, split_by = is_test")
        assert (created["task"], created["rows"], created["test_rows"]) == (task, 2250, 750)
        assert created["imputed_cells"] == 60
        assert metrics(gate, "'m'")[error] < 0.8 * metrics(gate, "'m'", "baseline")[error]
        given = f"'m', SELECT *, {label or 0} AS label FROM sales WHERE is_test"
        assert metrics(gate, given) == pytest.approx(metrics(gate, "'m'"), rel=1e-9)
        assert {"column shop", f"metric {error}", "loss"} <= set(column(gate, "DESCRIBE MODEL m"))
        first = answers(gate, "m")
        gate.sql(f"EXPORT MODEL m TO '{tmp_path}/it''s; 雲'")
    with connect(tmp_path / "a.duckdb", sales=SALES) as gate:
        assert answers(gate, "m") == first
    with connect(sales=SALES) as gate:
        assert row(gate, f"IMPORT MODEL other FROM '{tmp_path}/it''s; 雲'")["type"] == kind
        assert answers(gate, "other") == first

    model, ([called], predicted, *_) = gg.load(tmp_path / "it's; 雲", device="cpu"), first
    added = predicted[SALES.num_columns :]
    if kind == "pca":
        assert called == model.transform(SALES).tolist() == np.transpose(added).tolist()
    else:
        assert called == model.predict(SALES).tolist() == added[0]
    if kind == "kmeans":
        np.testing.assert_allclose(added[1], model.transform(SALES).min(axis=1), rtol=1e-9)


def test_two_classes_get_the_metrics_of_scikit_learn(gate):
    create(
        gate,
        "decision_tree",
        "big",
        "max_depth = 2, split_by = is_test, sample_weight = w",
        ", is_test, w",
    )
    truth, weights = TEST["big"].to_numpy(), {"sample_weight": TEST["w"].to_numpy()}
    chances = gate.model("m").predict_proba(TEST)[:, 1]  # few values, so many ties
    chosen = {
        "accuracy": sk.accuracy_score,
        "precision": sk.precision_score,
        "recall": sk.recall_score,
        "f1": sk.f1_score,
    }
    expected = {name: score(truth, chances > 0.5, **weights) for name, score in chosen.items()}
    expected |= {
        "auc": sk.roc_auc_score(truth, chances, **weights),
        "log_loss": sk.log_loss(truth, chances, **weights),
    }
    assert metrics(gate, "'m'") == pytest.approx(expected)
    (share,) = column(gate, "SELECT sum(w * big::INT) / sum(w) FROM sales WHERE NOT is_test")
    naive = metrics(gate, "'m'", "baseline")
    assert naive["log_loss"] == pytest.approx(sk.log_loss(truth, [share] * len(truth), **weights))
    assert (naive["auc"], naive["precision"]) == (0.5, None)
    same = f"probability = probabilities[true] AND probabilities = m_proba({FEATURES})"
    assert (
        column(gate, f"SELECT probability FROM predict('m', sales) WHERE is_test AND {same}")
        == chances.tolist()
    )


def test_many_classes_and_numbers_get_the_metrics_of_scikit_learn(gate):
    create(gate, "logistic_regression", "size")
    truth, model = TEST["size"].to_pylist(), gate.model("m")
    assert metrics(gate, "'m'") == pytest.approx(
        {
            "accuracy": sk.accuracy_score(truth, model.predict(TEST)),
            "balanced_accuracy": sk.balanced_accuracy_score(truth, model.predict(TEST)),
            "macro_f1": sk.f1_score(truth, model.predict(TEST), average="macro"),
            "log_loss": sk.log_loss(truth, model.predict_proba(TEST)),
        }
    )
    assert (
        column(gate, "SELECT weight FROM weights('m') WHERE class = 'top'")[:-1]
        == model.coef_[2].tolist()
    )

    create(gate, "linear_regression", "amount")
    pair = TEST["amount"], gate.model("m").predict(TEST)
    expected = sk.root_mean_squared_error(*pair), sk.mean_absolute_error(*pair), sk.r2_score(*pair)
    assert tuple(metrics(gate, "'m'").values()) == pytest.approx(expected)
    endless = "FROM ^evaluate('m', SELECT *, 'inf'::DOUBLE AS label FROM sales)"
    assert "'label' has 3,000 infinite values; filter" in refusal(gate, endless)


def test_clusters_and_components_are_evaluated_in_standardised_units(gate):
    rows = np.column_stack([AMOUNT, DAY])
    rows = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    gate.sql(
        "CREATE MODEL m TYPE 'kmeans' OPTIONS (k = 3, tol = 0) AS SELECT amount, day FROM sales"
    )
    found, labels = metrics(gate, "'m'"), gate.model("m").predict(SALES)
    assert found["davies_bouldin"] == pytest.approx(sk.davies_bouldin_score(rows, labels))
    assert found["explained_variance"] == pytest.approx(
        1 - gate.model("m").inertia_ / (rows**2).sum()
    )
    gate.sql(
        "CREATE MODEL p TYPE 'pca' OPTIONS (k = 1, whiten = TRUE) AS SELECT amount, day FROM sales"
    )
    least = np.linalg.eigvalsh(rows.T @ rows / COUNT)[0]
    assert metrics(gate, "'p'") == pytest.approx(
        {"reconstruction_error": least, "explained_variance": 1 - least / 2}
    )


def test_coefficients_are_under_the_source_columns_names(gate):
    gate.sql(
        "CREATE MODEL m(INT, TEXT) TYPE 'linear_regression' AS SELECT w, shop, amount FROM sales"
    )
    found = gate.sql("FROM weights('m')").to_pydict()
    assert found["feature"] == ["w", "shop", "shop", "(intercept)"]
    rows = [SALES["w"], *(SALES["shop"].to_numpy() == level for level in found["category"][1:3])]
    oracle = LinearRegression().fit(np.column_stack(rows), AMOUNT)
    np.testing.assert_allclose(found["weight"], [*oracle.coef_, oracle.intercept_], rtol=1e-9)


@pytest.mark.parametrize("kind", ["gradient_boosting", "mlp"])
def test_importances_add_up_to_one_and_put_noise_last(gate, kind):
    create(gate, kind, "amount", "max_iters = 60, task = 'regression'", ", w")
    found = gate.sql("FROM weights('m')").to_pydict()
    assert (set(found["feature"][:2]), sum(found["importance"])) == (
        {"x", "shop"},
        pytest.approx(1),
    )


def test_rows_without_a_label_are_dropped_and_counted(gate):
    created = create(
        gate,
        "decision_tree",
        "CASE WHEN id >= 100 THEN 3 + 4 * big::INT END",
        "task = 'classification'",
        "",
    )
    assert (created["rows"], created["dropped_rows"]) == (2900, 100)
    assert set(column(gate, f"SELECT m({FEATURES}) FROM sales")) == {3, 7}
    assert set(column(gate, "SELECT evaluated_on FROM evaluate('m')")) == {"training rows"}


def test_many_training_rows_are_evaluated_on_a_sample_and_it_says_so(gate, monkeypatch):
    monkeypatch.setattr(table_training, "MOST_EVALUATED_ROWS", 1000)
    monkeypatch.setattr(spooling, "_MOST_BATCH_ROWS", 700)
    gate.register("sales", SALES.sort_by("amount"))
    create(gate, "linear_regression", "amount", "", "")
    about = row(gate, "SELECT DISTINCT evaluated_on, rows FROM evaluate('m')")
    assert about == {"evaluated_on": "sample of the training rows", "rows": 1000}
    assert metrics(gate, "'m'") == pytest.approx(
        metrics(gate, "'m', SELECT *, amount AS label FROM sales"), rel=0.1
    )


def test_columns_of_any_type_score_alike_in_sql_and_in_python(gate):
    gate.sql(
        "SET TimeZone = 'Asia/Tokyo'; CREATE TABLE t AS SELECT (day + to_hours(w))::TIMESTAMPTZ a,"
        " day::TIMESTAMP_NS b, TIME '00:00' + to_minutes(id) c,"
        " size::ENUM('top', '=small', 'mid''') d,"
        " big e, x::DECIMAL(5, 2) f, (1::BIGINT << 60) + w g, amount FROM sales;"
        "CREATE MODEL m TYPE 'linear_regression' OPTIONS (label = amount, categorical = [g],"
        " alpha = 1) AS FROM t"
    )
    expected = gate.model("m").predict(gate.sql("FROM t"))
    np.testing.assert_allclose(column(gate, "SELECT m(a, b, c, d, e, f, g) FROM t"), expected)
    np.testing.assert_allclose(column(gate, "SELECT prediction FROM predict('m', t)"), expected)
    assert len(column(gate, "FROM weights('m') WHERE feature = 'g'")) == 3


def test_an_unseen_category_is_missing_and_warned_of(gate):
    create(gate, "linear_regression", "amount")
    with pytest.warns(UserWarning, match="did not see, such as 'new'"):
        assert column(gate, "SELECT m(1, 'new', NULL) = m(1, NULL, NULL)") == [True]


def held_out(gate, options, rows="SELECT id, day, shop FROM sales"):
    """How many rows are held out, and the means of the others."""
    created = row(
        gate, f"CREATE OR REPLACE MODEL m TYPE 'kmeans' OPTIONS (k = 1, {options}) AS {rows}"
    )
    return created["test_rows"], row(gate, "FROM weights('m')")


def test_a_random_hold_out_goes_by_the_seed_and_not_by_the_order(gate):
    count, means = held_out(gate, "test_fraction = 0.25")
    again = held_out(gate, "test_fraction = 0.25", "SELECT id, day, shop FROM sales ORDER BY x")
    assert (count, means) == (750, pytest.approx(again[1], rel=1e-9))
    assert held_out(gate, "test_fraction = 0.25, seed = 1")[1]["id"] != pytest.approx(means["id"])
    # Copies of a row fall on both sides.
    count, means = held_out(gate, "split = 'random'", "SELECT range % 2 AS x FROM range(5000)")
    assert (count, means["x"]) == (1000, pytest.approx(0.5, abs=0.02))


@pytest.mark.filterwarnings("ignore:column .shop. has values that training did not see")
def test_a_hold_out_by_time_or_group_keeps_equal_values_together(gate):
    tens = "SELECT id // 10 AS part, id // 10 AS copy FROM sales"
    assert held_out(gate, "split = 'time', split_by = part, test_fraction = 0.101", tens) == (
        300,
        {"cluster": 0, "copy": pytest.approx(134.5)},
    )
    count, shares = held_out(
        gate, "split = 'group', split_by = g", "SELECT shop g, shop FROM sales"
    )
    assert count in np.bincount(SHOP) and len(shares) == 1 + 2


def test_predict_reads_any_rows_and_feeds_any_statement(gate, tmp_path, monkeypatch):
    create(gate, "linear_regression", "amount")
    monkeypatch.setattr(spooling, "_MOST_BATCH_ROWS", 700)
    monkeypatch.setattr(streaming, "_HELD_BYTES", 100_000)
    monkeypatch.chdir(tmp_path)
    expected = column(gate, f"SELECT m({FEATURES}) FROM sales")
    gate.sql("COPY sales TO 'a.parquet'; BEGIN; CREATE TEMP TABLE t AS FROM sales")
    for script in [
        "SELECT prediction FROM predict('M', t)",
        "SELECT p.prediction FROM PREDICT /* ) */ ('m', 'a.parquet') AS p",
        "SELECT prediction FROM predict('m', (SELECT day AS DAY, shop, x FROM t))",
        "WITH a AS (FROM t), b AS MATERIALIZED (WITH c(x) AS (SELECT x, * EXCLUDE (x) FROM a)"
        " FROM predict('m', c)), d AS (SELECT 1) SELECT prediction FROM b",
        "SELECT b.prediction FROM predict('m', t) a JOIN predict('m', t) b USING (id) ORDER BY id",
        "CREATE TABLE s AS SELECT prediction FROM predict('m', t) WHERE id < 9;"
        " INSERT INTO s WITH r AS (FROM t WHERE id >= 9) SELECT prediction FROM predict('m', r);"
        " FROM s",
        "COPY (SELECT prediction FROM predict('m', t)) TO 'b.parquet'; FROM 'b.parquet'",
    ]:
        assert column(gate, script) == expected, script
    assert gate.sql("FROM predict('m', (FROM t LIMIT 0))").shape == (0, SALES.num_columns + 1)
    assert len(gate.sql("FROM predict('m', SELECT t.* FROM range(1_000_000_000), t) LIMIT 3")) == 3
    assert column(gate, "SHOW TABLES") == ["s", "sales", "t"]


def test_predict_passes_other_columns_on_unchanged(gate):
    create(gate, "kmeans")
    gate.sql(
        "CREATE TABLE t AS SELECT x, shop, day, (1::HUGEINT << 126) + id h, uuid() u, '01'::BIT b,"
        " 'a'::ENUM('a', 'b') e, {'k y': [1]} s, '{}'::JSON j, INTERVAL 1 MONTH i, NULL n,"
        " 1 AS value, '01:00:00+02'::TIMETZ z, 'infinity'::DATE d,"
        " '\\xFF'::BLOB bytes FROM sales LIMIT 9;"
        "CREATE TABLE s AS SELECT * EXCLUDE (prediction, distance) FROM predict('m', t)"
    )
    assert gate.sql("DESCRIBE s") == gate.sql("DESCRIBE t")
    assert column(gate, "SELECT count(*) FROM (FROM s INTERSECT FROM t)") == [9]


def test_predict_runs_on_the_connections_device_and_functions_on_the_cpu(tmp_path, accelerator):
    with connect(tmp_path / "a.duckdb", sales=SALES) as gate:
        create(gate, "kmeans")
    with connect(tmp_path / "a.duckdb", accelerator, sales=SALES) as gate:
        with gg.testing.inject_fault("lost", after=0):
            called = column(gate, f"SELECT m({FEATURES}) FROM sales")
            with pytest.raises(gg.DeviceError):
                gate.sql("FROM predict('m', sales)")
        assert column(gate, "SELECT prediction FROM predict('m', sales)") == called


def test_rows_that_outgrow_the_memory_limit_give_the_same_model(gate, monkeypatch, tmp_path):
    def trained():
        create(gate, "logistic_regression", "size", "test_fraction = 0.3", "")
        return gate.sql("FROM weights('m')"), gate.sql("FROM evaluate('m')")

    held = trained()
    monkeypatch.setattr(spooling, "_MOST_BATCH_ROWS", 700)
    with gg.config_context(memory_limit=30_000):
        weights, metrics = trained()
        assert (weights, metrics["value"].to_pylist()) == (
            held[0],
            pytest.approx(held[1]["value"].to_pylist()),
        )
        with (
            gg.config_context(temp_directory=tmp_path / "absent"),
            pytest.raises(OSError, match="absent"),
        ):
            trained()


def test_restore_goes_back_and_deletes_nothing(gate):
    score = "SELECT m(1, NULL, NULL)"
    scores = [
        create(gate, "linear_regression", f"{n} * amount") and column(gate, score) for n in (1, 2)
    ]
    assert row(gate, "ALTER MODEL m RESTORE VERSION 1")["version"] == 1
    assert column(gate, score) == scores[0] != scores[1]
    assert create(gate, "logistic_regression", "big")["version"] == 3
    assert len(column(gate, "SELECT m_proba(1, NULL, NULL)")[0]) == 2
    assert column(gate, f"ALTER MODEL m RESTORE VERSION 2; {score}") == scores[1]
    assert "does not exist" in refusal(gate, "SELECT ^m_proba(1, NULL, NULL)")


def test_a_model_fitted_in_python_is_imported(gate, tmp_path):
    model = gg.DecisionTreeClassifier(max_depth=3, device="cpu")
    model.fit(SALES.select(["x", "shop", "day"]), SALES["size"]).save(tmp_path / "m")
    gate.sql(f"IMPORT MODEL m FROM '{tmp_path}/m'")
    assert column(gate, f"SELECT m({FEATURES}) FROM sales") == model.predict(SALES).tolist()
    found = metrics(gate, "'m', SELECT *, size AS label FROM sales")
    assert found["accuracy"] == pytest.approx(model.score(SALES, SALES["size"]))
    assert "no stored metrics" in refusal(gate, "^FROM evaluate('m')")


def test_a_bad_file_is_not_imported_and_no_other_file_is_overwritten(gate, tmp_path):
    create(gate, "logistic_regression", "big")
    path = tmp_path / "m"
    gate.sql(f"EXPORT MODEL m TO '{path}'; EXPORT MODEL m TO '{path}'")
    content = path.read_bytes()
    parsed = model_file.parse(content, "m")

    def redefined(**changes):
        description = parsed.description | {"sql": parsed.description["sql"] | changes}
        return model_file.assembled(description, parsed.tensors)

    for bad, cause in [
        (content[:-9], "cut short"),
        (content[:-1] + bytes([content[-1] ^ 1]), "damaged"),
        (content.replace(b'"format_version":"1"', b'"format_version":"9"'), "upgrade gpugnok"),
        (redefined(returns="INT); DROP TABLE t; --"), "is not a type"),
        (redefined(classes=[1, 2, 3]), "another model"),
        (redefined(report={}), "not a valid model"),
        (b"a,b\n1,2\n", "not a gpugnok model"),
    ]:
        path.write_bytes(bad)
        assert cause in refusal(gate, f"IMPORT MODEL m FROM ^'{path}'")
    assert row(gate, "SHOW MODELS")["version"] == 1
    assert "is not a model file" in refusal(gate, f"EXPORT MODEL m TO ^'{path}'")
    assert path.read_bytes() == b"a,b\n1,2\n"
    assert "No such file" in refusal(gate, f"EXPORT MODEL m TO ^'{tmp_path}/no/m'")
    assert "already a SQL function" in refusal(gate, f"IMPORT MODEL ^sum FROM '{path}'")


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_column_profile_gives_the_statistics_that_passes_would(standardize, dtype):
    values = np.column_stack([SALES["x"], 20_000 + AMOUNT, np.full(COUNT, -0.1)]).astype(dtype)
    model = gg.KMeans(device="cpu")
    table = FrameFeatures(values, as_table(values), None, standardize, None).table_for(model)
    known, table.surveyed = table.surveyed, None
    with model._training(table, None) as run:
        measured = run.columns
    np.testing.assert_array_equal([known.low, known.high], [measured.low, measured.high])
    for name, value in vars(measured).items():  # but for rounding the rows to float32
        np.testing.assert_allclose(getattr(known, name), value, rtol=1e-7, atol=1e-7)


def test_labels_that_are_none_of_the_classes_are_warned_of(gate):
    create(gate, "logistic_regression", "size")
    rows = f"(SELECT {FEATURES}, upper(size) AS label FROM sales)"
    with pytest.warns(
        UserWarning, match="in 3,000 of 3,000 rows, column 'label' is none of.*'top'"
    ):
        assert metrics(gate, f"'m', {rows}")["accuracy"] == 0


@pytest.mark.parametrize(
    ("kind", "label", "cause"),
    [
        ("logistic_regression", "0.5::DOUBLE", "holds 0.5, which is no class"),
        ("logistic_regression", "'one'", "needs at least 2 classes"),
        ("linear_regression", "1 / id", "has 1 infinite value"),
    ],
)
def test_a_bad_label_is_named_by_its_column(gate, kind, label, cause):
    head = f"CREATE MODEL m TYPE '{kind}' OPTIONS (label = cost)"
    refused = refusal(gate, f"{head} AS ^SELECT x, {label} AS cost FROM sales")
    assert refused.startswith(f"column 'cost', the label, {cause}")


@pytest.mark.parametrize(
    "value",
    [
        "big",
        "DATE '1969-12-30' + w::INT",
        "TIMESTAMP '2024-02-29 23:59:58' + to_seconds(w)",
        "TIME '07:10' + to_minutes(w)",
    ],
)
def test_weights_spell_categories_as_sql_does(gate, value):
    rows = f"SELECT {value} AS c, amount AS label FROM sales"
    gate.sql(
        f"CREATE MODEL m TYPE 'linear_regression' OPTIONS (categorical = c, alpha = 1) AS {rows}"
    )
    levels = column(gate, "SELECT category FROM weights('m') WHERE feature = 'c'")
    assert set(levels) == set(column(gate, f"SELECT c::VARCHAR FROM ({rows})"))
