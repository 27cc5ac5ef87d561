"""What a script needs to manage versions, and to move models with their database."""

import warnings

import numpy as np
import pytest

import gpugnok as gg

pytestmark = pytest.mark.host_only

LINE = "CREATE OR REPLACE MODEL {} TYPE 'linear_regression' AS SELECT {}, label FROM t"


@pytest.fixture
def gate(tmp_path):
    """Three versions of `m`, of which only the second has the column that matters."""
    with gg.connect(tmp_path / "data.duckdb", device="cpu") as gate:
        gate.sql(
            "CREATE TABLE t AS SELECT i % 7 AS a, i % 5 AS b, 2 * a AS label FROM range(99) r(i)"
        )
        for features in ("b AS a", "a", "b * b AS a"):
            gate.sql(LINE.format("m", features))
        yield gate


def column(gate, query):
    return gate.sql(query).column(0).to_pylist()


def test_a_script_restores_the_best_version(gate):
    gate.sql("CREATE VIEW history AS FROM model_versions('m')")
    assert gate.sql("FROM history").column_names == ["version", "in_use", "created", "metrics"]
    assert column(gate, "SELECT in_use FROM history") == [False, False, True]
    assert column(gate, "SELECT metrics['r2'] FROM history WHERE in_use") == column(
        gate, "SELECT value FROM evaluate('m') WHERE metric = 'r2'"
    )
    gate.sql("ALTER MODEL m RESTORE VERSION (SELECT arg_max(version, metrics['r2']) FROM history)")
    assert column(gate, "SELECT in_use FROM history") == [False, True, False]
    assert column(gate, "SELECT m(3)") == pytest.approx([6])
    gate.sql("ALTER MODEL m RESTORE VERSION (SELECT 2::HUGEINT)")
    for query in ("SELECT 1 WHERE false", "SELECT version FROM history", "SELECT 1.5", "SELECT 9"):
        with pytest.raises(gg.InputError, match=r"version|one row|More than"):
            gate.sql(f"ALTER MODEL m RESTORE VERSION ({query})")
    assert gate.sql("FROM models()") == gate.sql("SHOW MODELS")
    assert column(gate, "SELECT version FROM models()") == [2]
    assert gate.sql("DROP MODEL m; FROM models()").num_rows == 0


def test_the_new_names_stay_free(gate):
    gate.sql("CREATE TABLE models (a INT); INSERT INTO models (a) VALUES (4)")
    assert column(gate, "SELECT a FROM models, models() AS listed") == [4]
    assert column(gate, "CREATE MACRO models() AS TABLE SELECT 5; FROM models()") == [5]
    gate.sql(LINE.format("model_versions", "a"))
    assert column(gate, "SELECT model_versions(2)") == pytest.approx([4])


def test_a_model_is_renamed_with_its_versions(gate):
    expected = column(gate, "CREATE VIEW v AS SELECT m(a) FROM t; FROM v")
    gate.sql(LINE.format("other", "a"))
    for name, cause in [("other", "exists"), ("abs", "already a SQL function")]:
        with pytest.raises(gg.InputError, match=cause):
            gate.sql(f"ALTER MODEL m RENAME TO {name}")
    with pytest.warns(UserWarning, match="'m' is still called by 'v'"):
        gate.sql("ALTER MODEL m RENAME TO Best")
    assert column(gate, "SHOW MODELS") == ["Best", "other"]
    assert column(gate, "SELECT best(a) FROM t") == expected
    assert column(gate, "ALTER MODEL best RESTORE VERSION 2") == ["Best"]
    with pytest.raises(gg.InputError, match="does not exist"):
        gate.sql("FROM v")


def test_arguments_that_change_under_a_view_get_a_warning(gate):
    with warnings.catch_warnings(action="error"):
        gate.sql(LINE.format("m", "a, b"))
    gate.sql("CREATE VIEW v AS SELECT m(a, b), m(a := a, b := b) AS named FROM t")
    with pytest.warns(UserWarning, match=r"were \(a, b\), and are now \(b, a\).* 'v'.*b := "):
        gate.sql(LINE.format("m", "b, a"))
    assert column(gate, "SELECT named FROM v") == pytest.approx(column(gate, "SELECT label FROM t"))
    with pytest.warns(UserWarning, match=r"are now \(a, b\)"):
        gate.sql("ALTER MODEL m RESTORE VERSION 4")


def test_models_go_with_an_exported_database(gate, tmp_path):
    gate.sql("CREATE MODEL n TRANSFORM (b * b AS c) TYPE 'ridge' AS SELECT b, label FROM t")
    gate.sql("ALTER MODEL m RESTORE VERSION 2; CREATE VIEW v AS SELECT m(a), n(b) FROM t")
    for named in ("", "Data TO"):
        gate.sql(f"EXPORT DATABASE {named} '{tmp_path}/out' (FORMAT parquet)")
    gate.sql(f"ATTACH ':memory:' AS side; EXPORT DATABASE side TO '{tmp_path}/side'")
    gate.sql(f"EXPORT DATABASE data TO '{tmp_path}/named'")
    assert {file.parent.name for file in tmp_path.glob("*/*.models")} == {"out", "named"}
    with gg.connect(device="cpu") as other:
        other.sql("CREATE TABLE t (x INT)")
        with pytest.raises(gg.InputError, match="already exists"):
            other.sql(f"IMPORT DATABASE '{tmp_path}/out'")
        assert other.sql("SHOW MODELS").num_rows == 0
        other.sql(f"DROP TABLE t; IMPORT DATABASE '{tmp_path}/out'")
        for query in ("FROM v", "SHOW MODELS", "FROM model_versions('m')"):
            assert other.sql(query) == gate.sql(query)
        other.sql("ALTER MODEL m RESTORE VERSION 1; DROP VIEW v; DROP TABLE t")
        with pytest.warns(UserWarning, match="model 'm' exists") as caught:
            other.sql(f"IMPORT DATABASE '{tmp_path}/out'")
        assert len(caught) == 1  # n is the same in both
        assert column(other, "SELECT version FROM models()") == [1, 1]
        assert other.sql("FROM t") == gate.sql("FROM t")


def test_onnx_is_written_when_it_is_asked_for(gate, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    with pytest.warns(UserWarning, match="FORMAT onnx"):
        gate.sql(f"EXPORT MODEL m TO '{tmp_path}/m.onnx'")
    gate.sql(f"EXPORT MODEL m TO '{tmp_path}/m.onnx' (FORMAT onnx)")
    (found,) = runtime.InferenceSession(tmp_path / "m.onnx").run(None, {"a": np.array([3.0])})
    assert found.ravel().tolist() == pytest.approx(column(gate, "SELECT m(3)"))
    with pytest.raises(gg.InputError, match="not a model file"):
        gate.sql(f"EXPORT MODEL m TO '{tmp_path}/data.duckdb' (FORMAT onnx)")
    with pytest.raises(gg.InputError, match="expected onnx"):
        gate.sql(f"EXPORT MODEL m TO '{tmp_path}/m' (FORMAT pmml)")
