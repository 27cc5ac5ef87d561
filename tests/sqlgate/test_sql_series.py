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
        "timezone('Europe/Berlin', TIMESTAMP '2019-01-01' + to_months(n))",
        "DATE '2024-01-01' + (n // 5 * 7 + n % 5)::INT",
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


def test_a_stray_stamp_is_named_and_costs_only_its_own_series(gate):
    weekly = "SELECT DATE '2024-01-01' + to_weeks(n) AS t, s, y FROM v, range(2) r(s)"
    rows = f"{weekly} UNION ALL SELECT DATE '2024-01-09', 1, 0"
    with pytest.warns(match="series 1 steps from t = 2024-01-08.* to 2024-01-09"):
        gate.sql(f"CREATE MODEL m TYPE 'arima' OPTIONS ({ORDER}, series = s) AS {rows}")
    assert column(gate, "SELECT forecast FROM forecast('m', 1)") == [*alone(VALUES, 1), None]


def test_a_frame_s_midnights_go_on_in_its_own_zone(gate):
    pd = pytest.importorskip("pandas")
    days = pd.date_range("2024-01-20", periods=80, tz="Europe/Berlin")
    for frame in (
        pd.DataFrame({"t": days[:60], "y": VALUES}),
        pa.table({"t": days[:60], "y": VALUES}),
    ):
        gate.register("f", frame)
        gate.sql(
            f"CREATE OR REPLACE MODEL m TYPE 'arima' OPTIONS ({ORDER}) AS SELECT t d, y FROM f"
        )
        assert column(gate, "SELECT d FROM forecast('m', 20)") == list(days[60:])


def test_a_series_without_any_label_is_reported(gate):
    rows = "SELECT s, n, CASE WHEN s = 1 AND n < 58 THEN y END AS y FROM v, range(2) r(s)"
    with pytest.warns(match="1 of 2 series have no model"):
        created = row(
            gate, f"CREATE MODEL m TYPE 'arima' OPTIONS ({ORDER}, time = n, series = s) AS {rows}"
        )
    assert (created["rows"], created["dropped_rows"]) == (58, 62)
    found = gate.sql("SELECT s, n, forecast, error IS NULL FROM forecast('m', 1)").to_pylist()
    expected = [[0, 60, None, False], [1, 58, *alone(VALUES[:58], 1), True]]
    assert [list(line.values()) for line in found] == expected


def test_sarima_finds_the_week_in_daily_flights(gate, shared_file):
    gate.sql(
        "CREATE TABLE d AS SELECT make_date(year, month, day) AS t, count(*) AS y"
        f" FROM '{shared_file('flights.parquet')}' WHERE month BETWEEN 3 AND 6 GROUP BY ALL"
    )
    for kind, options, is_weekly in [
        ("sarima", "", True),
        ("arima", "", False),
        ("sarima", ORDER, False),
    ]:
        gate.sql(f"CREATE OR REPLACE MODEL m TYPE '{kind}' OPTIONS ({options}) AS FROM d")
        assert gate.model("m").seasonal_order_[3] == 7 * is_weekly


@pytest.fixture
def promoted(gate):
    gate.sql(
        "CREATE TABLE p AS SELECT s, 'x' AS k, DATE '2024-01-01' + n::INT AS t, n,"
        " (hash(n, s) % 3 = 0) AS promo, y + 5 * promo::INT AS y FROM v, range(2) r(s);"
        f"CREATE MODEL m TYPE 'arima' OPTIONS ({ORDER}, series = [s, k], regressors = promo)"
        " AS SELECT * EXCLUDE n FROM p WHERE n < 55"
    )
    return gate.sql("FROM p ORDER BY s, n")


def test_future_regressors_are_matched_by_series_and_time(gate, promoted):
    y, promo = (promoted[name].to_numpy().reshape(2, 60) for name in ("y", "promo"))
    expected = [
        gg.ARIMA((0, 1, 1)).fit(y[s, :55], X=promo[s, :55]).forecast(3, X=promo[s, 55:58])
        for s in range(2)
    ]
    for arguments in (
        "3, future := p",
        "1 + 2, future := (FROM p ORDER BY y), level := 0.5",
        "future => SELECT promo, t, k, s FROM p, h := 3",
    ):
        found = column(gate, f"SELECT forecast FROM forecast('m', {arguments})")
        assert found == np.ravel(expected).tolist()
    found = metrics(gate, "'m', FROM p WHERE n IN (55, 57)")
    assert found["mae"] == pytest.approx(np.abs(y[:, 55:58] - expected)[:, ::2].mean())
    assert "promo" in column(gate, "SELECT term FROM weights('m')")
    for arguments, cause in [
        ("", "needs the future values of promo"),
        (
            ", future := FROM p WHERE n <> 56 OR s = 0",
            r"missing for series .*1.*x.* at t = 2024-02-26",
        ),
        (", future := (FROM p UNION ALL FROM p)", "two rows for series .* at t = 2024-02-25"),
        (", future := SELECT s, k, t FROM p", "no column 'promo'"),
        (", future := p, levels := 1", "h, future := rows"),
    ]:
        with pytest.raises(gg.InputError, match=cause):
            gate.sql(f"FROM forecast('m', 3{arguments})")


def test_a_backtest_is_that_of_python_and_its_name_is_not_reserved(gate, promoted):
    found = gate.sql("FROM backtest('m', p, horizon := 4, windows := 2)")
    given = {"X": promoted.select(["promo"]), "time": promoted["t"], "horizon": 4, "windows": 2}
    expected = gg.backtest(gg.ARIMA((0, 1, 1)), promoted["y"], promoted.select(["s", "k"]), **given)
    assert found.to_pydict() == expected.to_pydict()
    assert len(gate.sql("WITH c AS (FROM p) FROM backtest('m', c, horizon := 4)")) == 6
    gate.sql("CREATE MACRO backtest(a, b) AS TABLE SELECT a || b")
    assert column(gate, "FROM backtest('m', 'ine')") == ["mine"]
    gate.sql("DROP MACRO TABLE backtest")
    gate.sql("CREATE MODEL backtest TYPE 'kmeans' OPTIONS (k = 1) AS SELECT k, n FROM p")
    assert column(gate, "SELECT backtest('x', 3)") == [0]


def test_a_model_from_python_keeps_its_keys_times_and_regressors(gate, promoted, tmp_path):
    keys, rows = ["s", "k"], gate.sql("FROM p WHERE n < 55")
    model = gg.ARIMA((0, 1, 1))
    model.fit(rows["y"], rows.select(keys), X=rows.select(["promo"]), time=rows.select(["t"]))
    model.save(tmp_path / "m")
    gate.sql(f"IMPORT MODEL own FROM '{tmp_path}/m'")
    ours, theirs = (gate.sql(f"FROM forecast('{name}', 2, future := p)") for name in ("m", "own"))
    assert ours == theirs
    later = gate.sql("FROM p WHERE n = 55")
    trained = gate.model("m").update(
        later["y"], later.select(keys), X=later["promo"], time=later["t"]
    )
    frame = trained.forecast_frame(1, X=[0, 0])
    assert (
        frame.select([*keys, "t"]).to_pydict()
        == gate.sql("SELECT s, k, t FROM p WHERE n = 56").to_pydict()
    )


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
        ("FROM ^forecast('m', 3, future := v)", "has no regressors"),
        ("FROM ^backtest('m', v)", "horizon := h"),
        ("FROM ^backtest('m', v, horizon := 20)", "leave nothing to fit"),
        ("# (time = n, regressors = x) AS ^SELECT *, 'a' x FROM v", "regressors that are numbers"),
        ("FROM ^predict('m', v)", "use forecast"),
        ("^SELECT m()", "use forecast"),
        ("FROM ^evaluate('m', v)", "no row lies after the end"),
    ],
)
def test_a_mistake_is_named(gate, marked, cause):
    gate.sql(f"CREATE MODEL m TYPE 'arima' OPTIONS ({ORDER}, time = n) AS FROM v")
    marked = marked.replace("#", "CREATE OR REPLACE MODEL m TYPE 'arima' OPTIONS")
    assert re.search(cause, refusal(gate, marked))
