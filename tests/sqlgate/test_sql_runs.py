"""Runs are listed and cancelled, and one that ends badly leaves the earlier version whole."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpugnok as gg
from gpugnok.engine.progress import Callback, with_callback
from tests.support.sql_gate import column, connect, row, start

pytestmark = pytest.mark.host_only

ROWS = "SELECT hash(range) % 999 / 9 AS x, (hash(-range) % 999 + x) / 9 AS label FROM range(3000)"
QUICK = f"CREATE OR REPLACE MODEL m TYPE 'linear_regression' AS {ROWS}"
ENDLESS = (
    "CREATE OR REPLACE MODEL m TYPE 'gradient_boosting'"
    f" OPTIONS (n_estimators = 1_000_000, max_depth = 1) AS {ROWS}"
)
LATEST = "SELECT last(status) AS status FROM training_runs()"


def wait_for(gate, condition):
    deadline = time.monotonic() + 240
    while not column(gate, f"FROM training_runs() WHERE status = 'running' AND {condition}"):
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture
def database(tmp_path):
    with connect(tmp_path / "data.duckdb") as gate:
        gate.sql(QUICK)
    return tmp_path / "data.duckdb"


def test_runs_are_listed_with_their_endings():
    with connect() as gate:
        created = row(gate, QUICK)
        with pytest.raises(gg.InputError):
            gate.sql(f"{QUICK} WHERE false")
        good, bad = gate.sql("CREATE TABLE t AS FROM training_runs(); FROM t").to_pylist()
    assert (good["run_id"], good["status"], good["version"]) == (created["run_id"], "succeeded", 1)
    assert (bad["status"], bad["error"]) == ("failed", "the query gave no rows to train on")


@pytest.mark.parametrize(
    "model",
    [
        "'kmeans' OPTIONS (k = 30, tol = 0)",
        "'logistic_regression' OPTIONS (tol = 0)",
        "'random_forest' OPTIONS (max_depth = 3)",
        "'gradient_boosting'",
        "'mlp' OPTIONS (hidden_layer_sizes = [16, 8])",
        "'arima' OPTIONS (order = [2, 0, 2], time = n, label = x)",
    ],
)
@pytest.mark.filterwarnings("ignore:a forecast goes by")
def test_any_algorithm_stops_within_one_iteration(database, model):
    rows = f"SELECT x, label > 60 AS label, row_number() OVER () AS n FROM ({ROWS})"
    seen = []
    with connect(database) as gate, gg.connect(database) as other:

        def cancel(progress):
            seen.append(progress.iteration)
            other.sql("ALTER MODEL m CANCEL TRAINING")

        with with_callback(Callback(cancel)), pytest.raises(gg.TrainingCancelled):
            gate.sql(f"CREATE OR REPLACE MODEL m TYPE {model} AS {rows}")
        assert seen == [1]
        assert (row(gate, LATEST)["status"], row(gate, "SHOW MODELS")["version"]) == (
            "cancelled",
            1,
        )


def test_another_thread_on_the_same_connection_cancels_a_run_in_its_query():
    with connect() as gate, ThreadPoolExecutor(1) as pool:
        slow = "SELECT sum(range)::DOUBLE FROM range(1_000_000_000_000)"
        training = pool.submit(gate.sql, f"CREATE MODEL m TYPE 'kmeans' AS {slow}")
        wait_for(gate, "true")
        assert row(gate, "ALTER MODEL M CANCEL TRAINING")["status"] == "cancelling"
        assert isinstance(training.exception(60), gg.TrainingCancelled)
        assert (row(gate, LATEST)["status"], column(gate, "SHOW MODELS")) == ("cancelled", [])


@pytest.mark.parametrize(
    ("ending", "code", "status"),
    [("cancel", 1, "cancelled"), ("SIGINT", 130, "cancelled"), ("SIGKILL", -9, "failed")],
)
def test_another_process_trains_beside_a_run_and_sees_it_end(database, ending, code, status):
    with gg.connect(database, "cpu") as gate, start("sql", database, "-c", ENDLESS) as process:
        try:
            wait_for(gate, "iteration > 0 AND loss > 0")
            with pytest.warns(UserWarning, match="another process holds the lock"):
                assert column(
                    gate, QUICK.replace(" m ", " other ") + "; SELECT other(1) = m(1)"
                ) == [True]
            with pytest.raises(gg.InputError, match="lock"):
                gate.sql("CREATE TABLE lost AS SELECT 1")
            if ending == "cancel":
                gate.sql("ALTER MODEL m CANCEL TRAINING")
            else:
                process.send_signal(getattr(signal, ending))
            assert process.wait(60) == code
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
        statuses = column(gate, "SELECT status FROM training_runs()")
        assert statuses == ["succeeded", status, "succeeded"]
        assert column(gate, "CREATE TABLE kept AS SELECT other(1) = m(1); FROM kept") == [True]
    assert sorted(path.suffix for path in database.parent.iterdir()) == [".duckdb", ".models"]


def test_a_full_disk_fails_the_run_and_keeps_the_earlier_version(database):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    large = ENDLESS.replace("1_000_000, max_depth = 1", "100, min_samples_leaf = 1")
    with connect(database) as gate:
        before = column(gate, large.replace(" m ", " warm ") + "; DROP MODEL warm; SELECT m(1)")
        room = 60_000 + database.with_suffix(".duckdb.models-wal").stat().st_size
        fill = Callback(lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1])))
        try:
            with (
                with_callback(fill),
                pytest.raises(gg.InputError, match="cannot use the model catalog"),
            ):
                gate.sql(large)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (row(gate, LATEST)["status"], column(gate, "SELECT m(1)")) == ("failed", before)
