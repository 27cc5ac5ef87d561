"""ARIMA in SQL: time stamps, gaps, many series, and evaluating forecasts."""

import re

import numpy as np
import pyarrow as pa
import pytest

import gpugnok as gg
from tests.support.sql_gate import column, connect, metrics, refusal, row

VALUES = 50 + np.cumsum(np.random.default_rng(0).normal(size=60))
ORDER = "order = [0, 1, 1]"


@pytest.fixture
def gate():
    with connect(v=pa.table({"n": np.arange(60), "y": VALUES})) as gate:
        gate.sql("SET TimeZone = 'America/New_York'")
        yield gate


def alone(values, h):
    return gg.ARIMA((0, 1, 1), device="cpu").fit(values).forecast(h).tolist()


@pytest.mark.parametrize(
    "stamp",
    [
        "1900 + 5 * n",
        "DATE '2024-01-03' + to_weeks(n)",
        "(DATE '2019-01-15' + to_months(n))::DATE",
        "last_day(DATE '2019-01-01' + to_months(n))",
        "TIMESTAMP '2009-02-28 06:00' + to_months(3 * n)",
        "(TIMESTAMP '2024-01-01' + to_minutes(10 * n))::TIMESTAMP_NS",
        "(TIMESTAMP '2024-02-01' + to_days(n))::TIMESTAMPTZ",  # the clocks change in March
        "TIMESTAMPTZ '2024-11-01 00:00+00' + to_hours(n)",
        "timezone('UTC', TIMESTAMP '2019-01-01' + to_months(n))",
    ],
)
def test_time_stamps_go_on_from_rows_in_any_order_and_a_gap_is_missing(gate, stamp):
    rows = f"SELECT {stamp} AS t, y FROM v WHERE n NOT IN (1, 20) ORDER BY y"
    options = f"OPTIONS ({ORDER}, time = t)"
    created = row(gate, f"CREATE MODEL m TYPE 'arima' {options} AS {rows}")
    assert (created["rows"], created["imputed_cells"]) == (58, 2)
    found = gate.sql("FROM forecast('m', 14)")
    assert found.column_names == ["t", "step", "forecast", "lower", "upper", "error"]
    assert found["t"].to_pylist() == column(gate, f"SELECT {stamp} FROM range(60, 74) r(n)")
    gapped = np.where(np.isin(np.arange(60), (1, 20)), np.nan, VALUES)
    assert found["forecast"].to_pylist() == alone(gapped, 14)


def test_each_series_goes_on_from_its_own_end_and_a_bad_one_fails_alone(gate, tmp_path):
    rows = (
        "SELECT shop, item, n, y FROM v, (VALUES ('b', 1, 40), (NULL, 1, 60), ('b', 2, 1))"
        " s(shop, item, length) WHERE n < length"
    )
    options = f"OPTIONS ({ORDER}, time = n, series = [shop, item])"
    with pytest.warns(match="1 of 3 series have no model"):
        gate.sql(f"CREATE MODEL m TYPE 'sarima' {options} AS {rows}")
    gate.sql(f"EXPORT MODEL m TO '{tmp_path}/m'; IMPORT MODEL copy FROM '{tmp_path}/m'")
    query = "SELECT shop, item, n, forecast, error IS NULL FROM forecast('copy', 1) ORDER BY n"
    assert [list(each.values()) for each in gate.sql(query).to_pylist()] == [
        ["b", 2, 1, None, False],
        ["b", 1, 40, *alone(VALUES[:40], 1), True],
        [None, 1, 60, *alone(VALUES, 1), True],
    ]
    terms = "SELECT orders || term FROM weights('copy') WHERE shop IS NULL"
    assert column(gate, terms) == ["(0,1,1)ma1", "(0,1,1)sigma2"]
    assert gg.load(tmp_path / "m").forecast(2).shape == (3, 2)


def test_the_end_of_a_series_is_held_out_and_evaluated_beside_the_naive_forecast(gate):
    gate.sql(
        f"CREATE MODEL m TYPE 'arima' OPTIONS ({ORDER}, test_fraction = 0.1) AS SELECT y FROM v"
    )
    errors, naive = np.abs(VALUES[54:] - alone(VALUES[:54], 6)), np.abs(VALUES[54:] - VALUES[53])
    found = metrics(gate, "'m'")
    assert found["mase"] == pytest.approx(errors.mean() / np.abs(np.diff(VALUES[:54])).mean())
    assert metrics(gate, "'m'", "baseline")["mae"] == pytest.approx(naive.mean())
    assert metrics(gate, "'m', FROM v WHERE n >= 54") == found


def test_a_constant_series_leaves_the_others_their_likelihood(gate):
    gate.sql(
        f"CREATE MODEL m TYPE 'arima' OPTIONS (time = 'n', series = 's', {ORDER}) AS"
        " SELECT n, y, 1 AS s FROM v UNION ALL SELECT n, 7, 2 FROM v"
    )
    found = {line["metric"]: line["value"] for line in gate.sql("FROM evaluate('m')").to_pylist()}
    assert found["log_likelihood"] == gg.ARIMA((0, 1, 1), device="cpu").fit(VALUES).loglik_


def test_a_stray_stamp_that_shortens_every_series_step_is_named(gate):
    weekly = "SELECT DATE '2024-01-01' + to_weeks(n) AS t, s, y FROM v, range(2) r(s)"
    rows = f"{weekly} UNION ALL SELECT DATE '2024-01-09', 1, 0"
    with pytest.warns(match="closest from t = 2024-01-08.* of series 1 to 2024-01-09"):
        gate.sql(f"CREATE MODEL m TYPE 'arima' OPTIONS ({ORDER}, series = s) AS {rows}")


def test_air_passengers_after_a_restart(shared_file, tmp_path):
    with connect(tmp_path / "a.duckdb") as gate:
        count = gate.sql(f"FROM '{shared_file('airpassengers.csv')}'").column_names[-1]
        gate.sql(
            "CREATE MODEL m TYPE 'sarima'"
            " OPTIONS (order = [0, 1, 1], seasonal_order = [0, 1, 1, 12])"
            f" AS SELECT DATE '1948-12-01' + to_months(row_number() OVER ()) AS month, ln({count})"
            f" FROM '{shared_file('airpassengers.csv')}'"
        )
    with connect(tmp_path / "a.duckdb") as gate:
        assert metrics(gate, "'m'")["log_likelihood"] == pytest.approx(244.70, abs=0.01)
        wide, narrow = (
            row(gate, f"FROM forecast('m', 1{more})") for more in ("", ", level := 0.5")
        )
        assert "time" in column(gate, "DESCRIBE MODEL m")
    assert (wide["month"].year, np.exp(wide["forecast"])) == (1961, pytest.approx(450.4, abs=0.05))
    assert wide["lower"] < narrow["lower"] < wide["forecast"] < narrow["upper"] < wide["upper"]


def test_the_tourism_series_reach_their_mase(gate, shared_file):
    options = "order = [0, 1, 1], seasonal_order = [0, 1, 1, 12], time = t, series = series"
    rows = f"FROM '{shared_file('tourism_monthly.parquet')}'"
    gate.sql(f"CREATE MODEL m TYPE 'sarima' OPTIONS ({options}, split_by = is_test) AS {rows}")
    assert metrics(gate, "'m'")["mase"] == pytest.approx(1.482, abs=0.005)
    assert metrics(gate, "'m'", "baseline")["mase"] == pytest.approx(1.631, abs=0.001)
    assert metrics(gate, f"'m', {rows} WHERE is_test") == pytest.approx(metrics(gate, "'m'"))


@pytest.mark.parametrize(
    ("marked", "cause"),
    [
        ("# (time = t) AS ^SELECT n // 2 t, y FROM v", "two rows at t = 0"),
        ("# (time = t) AS ^SELECT n * n * n t, y FROM v", "not evenly spaced"),
        ("# (time = t) AS ^SELECT nullif(n, 3) t, y FROM v", "'t' is NULL in 1 rows"),
        ("# () AS ^SELECT 'infinity'::DATE t, y FROM v", "infinite"),
        ("# (time = t) AS ^SELECT 'May' t, y FROM v", "'t' is VARCHAR"),
        ("# (label = y) AS ^FROM v", "no column is named as the time"),
        ("# (time = n, ^partitions = 2) AS FROM v", "a series cannot be split"),
        ("# (time = n, ^split = 'random') AS FROM v", "held out at its end"),
        ("^FROM forecast('m', 0)", "h must be"),
        ("^FROM forecast('m', 1_000_000_000)", "the limit is"),
        ("^FROM forecast('m', 3, level := 95)", "between 0 and 1"),
        ("FROM ^predict('m', v)", "use forecast"),
        ("^SELECT m()", "use forecast"),
        ("FROM ^evaluate('m', v)", "no row lies after the end"),
    ],
)
def test_a_mistake_is_named(gate, marked, cause):
    gate.sql(f"CREATE MODEL m TYPE 'arima' OPTIONS ({ORDER}, time = n) AS FROM v")
    marked = marked.replace("#", "CREATE OR REPLACE MODEL m TYPE 'arima' OPTIONS")
    assert re.search(cause, refusal(gate, marked))
