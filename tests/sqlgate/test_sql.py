"""The SQL gate from Python: training, scoring, versions and refusals."""

import re
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import gpugnok as gg
from tests.support.sql_gate import column, refusal

duckdb = pytest.importorskip("duckdb")

CENTRES = np.array([[0.0, 1000.0], [10.0, 5000.0], [20.0, 1000.0]])
BLOB = np.arange(3000) % 3
POINTS = CENTRES[BLOB] + np.random.default_rng(0).normal(size=(3000, 2)) * [0.5, 100]
CREATE = "CREATE OR REPLACE MODEL m TYPE 'kmeans' OPTIONS (k = 3) AS SELECT x, y FROM points"


def open_gate(database=None, device="cpu"):
    gate = gg.connect(database, device=device)
    gate.sql("SET autoinstall_known_extensions = false")
    gate.register("points", pa.table({"x": POINTS[:, 0], "y": POINTS[:, 1], "blob": BLOB}))
    return gate


@pytest.fixture
def gate():
    with open_gate() as gate:
        yield gate


def centres(gate, name="m"):
    table = gate.sql(f"SELECT * EXCLUDE (cluster) FROM weights('{name}') ORDER BY cluster")
    return np.column_stack(table.columns)


def test_create_returns_one_row_about_the_run():
    with open_gate(device="emulated:2") as gate:
        (row,) = gate.sql(CREATE.replace("k = 3", "k = 3, partitions = 2")).to_pylist()
        report = gate.model("m").report_.to_dict()
    assert row.pop("seconds") > 0
    assert row == {
        "model": "m",
        "version": 1,
        "type": "kmeans",
        "task": "clustering",
        "rows": 3000,
        "test_rows": 0,
        "dropped_rows": 0,
        "imputed_cells": 0,
        "iterations": report["iterations"],
        "converged": True,
        "partitions": 2,
        "devices": "emulated:0, emulated:1",
        "run_id": report["run_id"],
    }


def test_the_function_the_weights_and_the_estimator_agree(gate):
    gate.sql(CREATE)
    model = gate.model("M")
    labels = np.array(column(gate, "SELECT m(x, y) FROM points"))
    np.testing.assert_array_equal(labels, model.predict(gate.sql("SELECT y, x FROM points")))
    np.testing.assert_array_equal(centres(gate), model.cluster_centers_)
    assert gate.sql("FROM weights('m')").column_names == ["cluster", "x", "y"]
    # In source units: each row's centre is the mean of its blob.
    means = np.array([POINTS[blob == BLOB].mean(axis=0) for blob in range(3)])
    np.testing.assert_allclose(centres(gate)[labels], means[BLOB], rtol=1e-6, atol=1e-6)


def test_options_reach_the_estimator_and_the_seed_is_zero(gate):
    gate.sql(CREATE)
    assert gate.model("m").random_state == 0
    gate.sql(CREATE.replace("k = 3", "N_CLUSTERS = 2, max_iters = 7, seed = 5, dtype = 'float32'"))
    model = gate.model("m")
    assert (model.n_clusters, model.max_iter, model.random_state) == (2, 7, 5)


def test_standardize_is_on_unless_turned_off(gate):
    # Unscaled, the noise in y drowns the gap in x between blobs 0 and 2.
    purity = "SELECT count(DISTINCT (blob, m(x, y))) FROM points"
    gate.sql(CREATE)
    assert column(gate, purity) == [3]
    gate.sql(CREATE.replace("k = 3", "k = 3, standardize = FALSE"))
    assert column(gate, purity)[0] > 3


def test_starting_centres_are_in_source_units(gate):
    gate.sql(CREATE.replace("k = 3", f"k = 3, init = {CENTRES[::-1].tolist()}, max_iters = 1"))
    assert column(gate, "SELECT m(x, y) FROM points") == (2 - BLOB).tolist()


def test_the_weight_column_is_not_a_feature(gate):
    gate.sql(
        "CREATE MODEL m(DOUBLE) TYPE 'kmeans' OPTIONS (k = 1, sample_weight = 'W')"
        " AS FROM (VALUES (3, 0.0), (1, 8.0), (0, 99.0)) t(w, x)"
    )
    np.testing.assert_allclose(centres(gate), [[2.0]], rtol=1e-6)


def test_nulls_are_counted_and_imputed_alike_in_training_and_scoring(gate):
    created = gate.sql(
        "CREATE MODEL m TYPE 'kmeans' OPTIONS (k = 3, init = [[0], [50], [100]]) AS"
        " SELECT unnest([0, 0, 49, 51, 100, 100, NULL, NULL]) AS x"
    )
    assert created["imputed_cells"].to_pylist() == [2]
    assert column(gate, "SELECT m(unnest([NULL, 0, 100]))") == [1, 0, 2]
    assert column(gate, "SELECT m(NULL)") == [1]


def test_decimals_booleans_and_integers_are_features(gate):
    gate.sql(
        "CREATE TABLE t AS SELECT (range / 4)::DECIMAL(6, 2) d, range >= 4 b, range::HUGEINT h,"
        " range::UTINYINT u, range::FLOAT f FROM range(8);"
        "CREATE MODEL m(DECIMAL(6, 2), BOOLEAN, BIGINT, DOUBLE, FLOAT) RETURNS VARCHAR"
        " TYPE 'kmeans' OPTIONS (k = 2) AS FROM t"
    )
    labels = column(gate, "SELECT m(d, b, h, u, f) FROM t")
    assert labels in (["0"] * 4 + ["1"] * 4, ["1"] * 4 + ["0"] * 4)


def test_a_fraction_is_not_rounded_to_an_integer_argument(gate):
    gate.sql(
        "CREATE MODEL m(n INT) TYPE 'kmeans' OPTIONS (k = 2, init = [[0], [4]])"
        " AS SELECT unnest([0, 0, 4, 4])"
    )
    assert column(gate, "SELECT m(unnest([1.8, 2.2]))") == [0, 1]


def test_a_later_connection_calls_the_model_in_views_and_tables(tmp_path):
    with open_gate(tmp_path / "data.duckdb") as gate:
        gate.sql(f"{CREATE}; CREATE TABLE t AS FROM points")
        gate.sql("CREATE VIEW scored AS SELECT m(x, y) FROM t; CREATE VIEW w AS FROM weights('m')")
        labels, weights = column(gate, "FROM scored"), gate.sql("FROM w")
    with open_gate(tmp_path / "data.duckdb") as gate:
        assert column(gate, "CREATE TABLE kept AS FROM scored; FROM kept") == labels
        assert gate.sql("FROM w") == weights


def test_a_replace_or_a_drop_reaches_other_connections(tmp_path):
    clusters = "SELECT count(DISTINCT m(x, y)) FROM points"
    with open_gate(tmp_path / "data.duckdb") as reader:
        with open_gate(tmp_path / "data.duckdb") as writer:
            writer.sql(CREATE)
            assert column(reader, clusters) == [3]
            assert writer.sql(CREATE.replace("3", "2"))["version"].to_pylist() == [2]
        assert column(reader, clusters) == [2]
        assert len(centres(reader)) == 2
        with open_gate(tmp_path / "data.duckdb") as writer:
            writer.sql("DROP MODEL m; DROP MODEL IF EXISTS m")
        assert "does not exist" in refusal(reader, "SELECT ^m(1, 2)")
        assert reader.sql("SHOW MODELS").num_rows == 0


def test_models_outlive_a_rollback(gate):
    gate.sql(f"CREATE TABLE t (a INT); BEGIN; {CREATE}; INSERT INTO t SELECT m(x, y) FROM points")
    refusal(gate, "INSERT INTO t SELECT ^nope")
    assert column(gate, "ROLLBACK; SELECT count(*) FROM t") == [0]
    assert column(gate, "SELECT count(DISTINCT m(x, y)) FROM points") == [3]
    gate.sql("BEGIN; DROP MODEL m; SELECT 1; ROLLBACK")
    assert "does not exist" in refusal(gate, "SELECT ^m(1, 2)")


def test_only_or_replace_replaces(gate):
    first = gate.sql(CREATE)
    assert "exists" in refusal(gate, "CREATE MODEL ^M TYPE 'kmeans' AS FROM points")
    assert gate.sql("CREATE MODEL IF NOT EXISTS m TYPE 'kmeans' AS FROM no_such_table") == first


def test_show_and_describe(gate):
    gate.sql(CREATE)
    (shown,) = gate.sql("SHOW MODELS").to_pylist()
    assert shown["signature"] == "(x DOUBLE, y DOUBLE) RETURNS INTEGER"
    described = dict(zip(*gate.sql("DESCRIBE MODEL m").to_pydict().values(), strict=True))
    assert described["query"] == "SELECT x, y FROM points"
    assert described["options"] == "k = 3"
    assert described["partition 0"] == "3000 rows on cpu"


def test_awkward_names_stay_text(gate):
    name, feature = '"Ü\'; DROP ""雲"""', '"a\'""; --"'
    gate.sql(f"CREATE MODEL {name} TYPE 'kmeans' OPTIONS (k = 1) AS SELECT x {feature} FROM points")
    assert column(gate, f"SELECT {name}(1)") == [0]
    assert column(gate, "SHOW MODELS") == ['Ü\'; DROP "雲"']
    assert gate.sql("FROM weights('Ü''; DROP \"雲\"')").column_names == ["cluster", "a'\"; --"]


def test_a_device_fault_is_warned_of_and_recorded():
    with open_gate(device="emulated") as gate, gg.config_context(on_fault="fallback"):
        with gg.testing.inject_fault("lost", after=2), pytest.warns(gg.FallbackWarning) as warned:
            created = gate.sql(CREATE)
        assert len(warned) == 1
        assert created["devices"].to_pylist() == ["cpu"]
        assert "fault 0" in column(gate, "DESCRIBE MODEL m")


@pytest.mark.parametrize(
    ("marked", "cause"),
    [
        ("m TYPE ^'kmean' AS $", "did you mean 'kmeans'"),
        ("m TYPE 'mlp' AS ^$", "no column is named as the label"),
        ("m TYPE 'mlp' OPTIONS (^label = 'why') AS $", "no column 'why'"),
        ("m TYPE 'mlp' OPTIONS (label = y, ^class_weight = 'balanced') AS $", "to regression"),
        ("m TYPE 'linear_regression' AS ^SELECT 1 x, 'a' AS label", "is text, and regression"),
        ("m TYPE 'linear_regression' AS ^SELECT 1 x, NULL::INT AS label", "NULL in every row"),
        ("m(DOUBLE) RETURNS ^FLOAT TYPE 'linear_regression' AS $", "write RETURNS DOUBLE"),
        ("m RETURNS ^INT TYPE 'decision_tree' AS SELECT 1, 'a' AS label", "the prediction a;"),
        ("m RETURNS ^DOUBLE TYPE 'pca' AS $", r"write RETURNS DOUBLE\[\]"),
        ("m # OPTIONS (^max_itres = 3) AS $", "did you mean 'max_iter"),
        ("m # OPTIONS (^test_fraction = 20) AS $", "below 1"),
        ("m # OPTIONS (^test_fraction = 0.1) AS $ LIMIT 3", "holds out 0 of the 3 rows"),
        ("m # OPTIONS (^split = 'time') AS $", "needs split_by"),
        ("m # OPTIONS (split = 'custom', ^split_by = y) AS $", "needs a boolean"),
        ("m # OPTIONS (^warm_start = TRUE) AS $", "not supported"),
        ("m # OPTIONS (k = 2, ^n_clusters = 2) AS $", "repeats 'k'"),
        ("m # OPTIONS (seed = 1, ^k = 0) AS $", "n_clusters"),
        ("m # OPTIONS (^k = 3001) AS $", "3,?001.*3,?000|3,?000.*3,?001"),
        ("m # OPTIONS (^standardize = 'no') AS $", "TRUE or FALSE"),
        ("m # OPTIONS (^dtype = 'int8') AS $", "'float32' or 'float64'"),
        ("m # OPTIONS (^sample_weight = 'w') AS $", "no column 'w'"),
        ("m(^DOUBLE) # AS $", "1 argument.*2 features: x, y"),
        ("m(DOUBLE, ^INT) # AS $", "INTEGER, but column 'y' is DOUBLE"),
        ("m(DOUBLE, ^TEXT) # AS $", "VARCHAR, but column 'y' is DOUBLE"),
        ("m(DOUBLE, ^DUBBLE) # AS $", "not a SQL type"),
        ("m(^y DOUBLE, x DOUBLE) # AS $", "bind by position"),
        ("m(a DOUBLE, ^A DOUBLE) # AS $", "two arguments"),
        ("m RETURNS ^BOOLEAN # AS $", "cannot hold the prediction 7"),
        ("m RETURNS ^TINYINT # OPTIONS (k = 129) AS $", "cannot hold the prediction 128"),
        ("m RETURNS ^DATE # AS $", "cannot hold"),
        ("^ABS # AS $", "already a SQL function"),
        ("^coalesce # AS $", "already a SQL function"),
        ("^ifnull # AS $", "already a SQL function"),
        ("^weights # AS $", "already a SQL function"),
        ("^predict # AS $", "already a SQL function"),
        ("m # AS SELECT 'é', ^z FROM points", '"z" not found'),
        ("m # AS ^$ WHERE x > 999", "no rows"),
        ("m # AS ^SELECT x, y AS X FROM points", "two columns named"),
        ("m # AS ^SELECT x, [1] l FROM points", "column 'l' is INTEGER"),
        ("m # AS ^SELECT x, 'id' || y AS id FROM points", "'id' looks like an identifier"),
        ("^m_proba # AS $", "gives the probabilities of model 'm'"),
        ("m # AS ^SELECT x, 'inf'::DOUBLE big FROM points", "'big'.*infinit"),
        ("m # AS ^DELETE FROM kept RETURNING a", "expected a query"),
    ],
)
def test_a_refused_create_says_why_and_where_and_loses_nothing(gate, marked, cause):
    gate.sql(f"CREATE TABLE kept AS SELECT 1 a; {CREATE}")
    before = gate.sql("SHOW MODELS"), gate.sql("FROM weights('m')"), gate.sql("FROM kept")
    marked = marked.replace("#", "TYPE 'kmeans'").replace("$", "SELECT x, y FROM points")
    assert re.search(cause, refusal(gate, f"CREATE OR REPLACE MODEL {marked}"))
    assert (gate.sql("SHOW MODELS"), gate.sql("FROM weights('m')"), gate.sql("FROM kept")) == before


@pytest.mark.parametrize(
    "content",
    [
        b"mass,year\n39.5,2007\nNA,2008\n40.5,2009\n",
        "mass;year\n39,5;2007\n40,5;2009\n".encode("utf-16"),
        b"Birds,\r\nmass,year\r\n39.5,2007\r\n\r\n40.5,2009\r\n",
    ],
)
def test_a_plain_path_reads_a_csv_file_as_it_was_meant(gate, tmp_path, content, recwarn):
    (path := tmp_path / "birds.csv").write_bytes(content)
    gate.sql(f"CREATE MODEL m TYPE 'kmeans' OPTIONS (k = 1) AS FROM '{path}'")
    np.testing.assert_allclose(centres(gate), [[40, 2008]])
    assert set(column(gate, f"SELECT prediction FROM predict('m', '{path}')")) == {0}


def test_a_query_looks_up_only_the_models_that_it_calls(tmp_path):
    with open_gate(tmp_path / "data.duckdb") as gate:
        gate.sql(f"{CREATE}; EXPORT MODEL m TO '{tmp_path}/m'")
        gate.sql("".join(f"IMPORT MODEL {name} FROM '{tmp_path}/m';" for name in "abcd"))
        gate.sql("CREATE VIEW v AS SELECT a(1, 2); CREATE MACRO f() AS b(1, 2)")
    declared = "SELECT function_name FROM duckdb_functions() WHERE length(function_name) = 1"
    with open_gate(tmp_path / "data.duckdb") as gate:
        gate.sql("BEGIN; CREATE TABLE t AS SELECT f(), * FROM v, query('SELECT c(1, 2)'); COMMIT")
        assert column(gate, f"{declared} AND database_name = 'temp' ORDER BY 1") == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("marked", "cause"),
    [
        ("SELECT 'é'; SELECT 'é', ^nope FROM points", '"nope" not found'),
        ("SELECT 1 FROM ^FROM points", "syntax error"),
        ("SELECT ^m(1)", r"m\(x, y\)"),
        ("^SELECT m('one', 2)", "Could not convert"),
        ("^SELECT m('inf'::DOUBLE, 2)", r"m\(…\): .*'x'.*infinite(?!.* row)"),
        ("^FROM weights('mm')", "no model 'mm' .did you mean 'm'"),
        ("FROM predict(^'mm', points)", "did you mean 'm'"),
        ("SELECT ^predict('m', points)", "goes after FROM"),
        ("SELECT x, ^predict('m', points) FROM points", "goes after FROM"),
        ("FROM ^predict('m', points, range(2))", "a model's name and rows"),
        ("FROM ^predict('m')", "a model's name and rows"),
        ("FROM predict('m', (SELECT 'é', ^z FROM points))", '"z" not found'),
        ("SELECT 1 FROM predict('m', points) WHERE ^z", '"z" not found'),
        ("FROM ^predict('m', (SELECT 1 x))", "no column 'y'"),
        ("FROM ^predict('m', predict('m', points))", "column 'prediction', which predict adds"),
        ("FROM predict('m', ^(SELECT 'one' x, 2 y))", "Could not convert"),
        ("CREATE VIEW v AS FROM ^predict('m', points)", "a view.*cannot hold it"),
        ("FROM ^evaluate('m', (FROM points LIMIT 0))", "no rows"),
        ("^FROM forecast('m', 3)", "does not forecast"),
        ("^FROM trials('m')", "did not come from a search"),
        ("^ALTER MODEL m RESTORE VERSION 7", "no version 7; its versions are 1"),
        ("ALTER MODEL ^m CANCEL TRAINING", "is not training"),
        ("FROM ^statement", "statement does not exist"),
        ("DROP MODEL ^other", "no model 'other'"),
        ("DESCRIBE MODEL ^other", "no model 'other'"),
    ],
)
def test_other_errors_have_a_cause_and_a_place(gate, marked, cause):
    gate.sql(CREATE)
    assert re.search(cause, refusal(gate, marked))


def test_a_script_stops_at_its_first_error(gate):
    refusal(gate, "CREATE TABLE t AS SELECT 1; SELECT ^nope; DROP TABLE t")
    assert column(gate, "FROM t") == [1]
    assert gate.sql("-- nothing").shape == (0, 0)


def test_ctrl_c_stops_the_query_at_once_and_keeps_the_earlier_version(gate):
    gate.sql(CREATE)
    main = threading.main_thread().ident
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    timer = threading.Timer(0.5, signal.pthread_kill, (main, signal.SIGINT))
    timer.start()
    started = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            gate.sql(f"{CREATE}, (SELECT sum(range) s FROM range(100_000_000_000)) WHERE s > 0")
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, before)
    assert time.monotonic() - started < 10
    assert gate.sql("SHOW MODELS")["version"].to_pylist() == [1]
    assert column(gate, "SELECT count(DISTINCT m(x, y)) FROM points") == [3]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames_can_be_registered(gate, library):
    gate.register("my frame", pytest.importorskip(library).DataFrame({"a": [1, 2]}))
    assert column(gate, 'SELECT sum(a) FROM "my frame"') == [3]


def test_misuse_from_python_is_an_input_error(gate, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    for action, cause in [
        (lambda: gg.connect(device="gpu0"), "gpu0"),
        (lambda: gg.connect(tmp_path), "is a folder"),
        (lambda: gg.connect(tmp_path / "no" / "data.duckdb"), "there is no folder"),
        (lambda: gg.connect(notes).sql("SELECT 1"), "not a valid DuckDB database"),
        (lambda: gg.connect(f"{notes}.models"), "holds the models of notes.txt"),
        (lambda: gate.register("t", 7), "int"),
        (lambda: gate.model("m"), "no model 'm'"),
        (lambda: gate.sql(None), "must be a string"),
        (lambda: gate.close() or gate.sql("SELECT 1"), "closed"),
    ]:
        with pytest.raises(gg.InputError, match=cause):
            action()
    assert notes.read_text() == "mine"


def test_the_manuals_examples_run(gate):
    page = (Path(__file__).parents[2] / "docs" / "sql.md").read_text()
    results = [gate.sql(script) for script in re.findall(r"```sql\n(.*?)```", page, re.DOTALL)]
    assert [len(result) for result in results] == [5000, 1, 4, 3, 1, 3 * 6, 3, 1]


@pytest.mark.parametrize(
    "marked",
    [
        "ALTER TABLE t ALTER x TYPE INT USING ^m(x, 1)",
        "ALTER TABLE t ADD COLUMN c INT DEFAULT ^M(1, 1)",
        'CREATE UNIQUE INDEX i ON t (^"m"(x, 1))',
        "CREATE TEMP TABLE u (x DOUBLE, c INT AS (^m(x, 1)))",
        "CREATE TABLE IF NOT EXISTS u (x DOUBLE CHECK (^m(x, 1) > 0))",
        "CREATE OR REPLACE MACRO ^m(x) AS x",
        "DROP MACRO IF EXISTS ^m",
    ],
)
def test_a_models_function_stays_out_of_definitions_that_it_would_break(gate, marked):
    gate.sql(f"{CREATE}; CREATE TABLE t AS SELECT x FROM points")
    assert "is a model's function" in refusal(gate, marked)
    gate.sql(
        "CREATE TABLE m (x INT PRIMARY KEY); CREATE TABLE n (x INT REFERENCES m (x));"
        " CREATE INDEX j ON m (x); CREATE MACRO one(x) AS m(x, 1000);"
        " CREATE TABLE scored (c) AS SELECT m(x, y) FROM points"
    )
    assert column(gate, "SELECT count(DISTINCT c) FROM scored") == [3]


@pytest.mark.parametrize("query", ["FROM training_runs()", "FROM weights('m')", "SELECT m(1, 1)"])
def test_a_failed_transaction_asks_for_its_rollback(gate, query):
    gate.sql(f"{CREATE}; {query}; BEGIN")
    with pytest.raises(gg.InputError, match="stop"):
        gate.sql("SELECT error('stop')")
    with pytest.raises(gg.InputError, match="ROLLBACK"):
        gate.sql(query)
    assert gate.sql(f"ROLLBACK; {query}").num_rows


def test_a_file_of_rows_is_not_taken_for_a_database_that_would_keep_nothing(tmp_path):
    (path := tmp_path / "rows.csv").write_text("x\n1\n")
    with gg.connect(path) as gate, pytest.raises(gg.InputError, match="a file of rows"):
        gate.sql("CREATE TABLE lost AS SELECT 1")
    assert list(tmp_path.iterdir()) == [path]


def test_predict_scores_the_columns_that_keep_their_names_in_a_join(gate):
    gate.sql(f"{CREATE}; CREATE TABLE far AS SELECT 20 AS x, 1000 AS y")
    scored = "predict('m', points CROSS JOIN far)"
    assert column(gate, f"SELECT bool_and(prediction = m(x, y)) FROM {scored}") == [True]
