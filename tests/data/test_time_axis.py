"""Series on their time axis. pandas' own date ranges are the oracle."""

import datetime
import tracemalloc
import warnings

import numpy as np
import pyarrow as pa
import pytest

import gpugnok as gg
from gpugnok.algos.arima.season import choose_season
from gpugnok.data import series_keys
from gpugnok.data.series import arrange, arrange_known
from gpugnok.data.series_frames import forecast_frame
from gpugnok.estimators.storage.bundles import bundle, unbundle

pd = pytest.importorskip("pandas")
offsets = pd.offsets


def next_times(arranged, h):
    axis, count = unbundle(bundle(arranged.axis)), len(arranged.lengths)
    zeros = np.zeros((count, h))
    frame = forecast_frame(arranged.labels, axis, zeros, zeros, zeros, [None] * count)
    return frame[axis["name"]].to_pylist()


def check_calendar(stamps, h=30, absent=(7, 20, 21)):
    n = len(stamps) - h
    rows = np.random.default_rng(0).permutation(np.delete(np.arange(n), list(absent)))
    found = arrange(pd.Series(rows * 1.0, stamps[rows]))
    expected = np.where(np.isin(np.arange(n), absent), np.nan, np.arange(n))
    np.testing.assert_array_equal(found.values, expected)
    np.testing.assert_array_equal(found.values[found.places], rows)
    assert next_times(found, h) == list(stamps[n:])
    later = pd.Series([1.0, 2.0], stamps[[n + 2, n]])
    more = arrange_known(later, None, None, None, found.axis, after=True)
    np.testing.assert_array_equal(more.values, [2, np.nan, 1])
    assert next_times(more, 1) == [stamps[n + 3]]


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
@pytest.mark.parametrize("start", ["1965-01-30", "2021-01-30 09:00"])
@pytest.mark.parametrize(
    "freq",
    [
        *("D", "3D", "W-WED", "2W", "10min", "5h", "MS", "ME", "QS", "QE", "B", "2B", "BME"),
        *("BMS", "BQE", "WOM-3FRI", "LWOM-THU", "SMS", "SME", "bh"),
        offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu"),
        offsets.CustomBusinessDay(weekmask="Mon Wed Fri"),
        offsets.CustomBusinessDay(weekmask="Mon Tue Wed Thu Fri Sat"),
    ],
    ids=str,
)
def test_shuffled_stamps_with_gaps_go_on_as_pandas_has_them(freq, start, zone):
    h = 6 if "Q" in str(freq) else 30  # Arrow knows no change of the clocks after 2037
    stamps = pd.date_range(start, periods=h + (40 if h == 6 else 130), freq=freq)
    check_calendar(stamps.tz_localize(zone), h)


@pytest.mark.parametrize(
    "stamps",
    [
        pd.date_range("2024-02-01", periods=70, tz="America/New_York"),  # it changes later
        pd.date_range("2024-10-31", periods=140, freq="h", tz="America/New_York"),
        pd.date_range("2024-03-01", periods=200, freq="6h").tz_localize("America/New_York"),
        pd.date_range("2019-01-01", periods=90, freq="MS", tz="UTC").tz_convert("US/Eastern"),
        pd.date_range("2024-01-01", periods=200, tz="Europe/London").tz_convert("UTC"),
        pd.date_range("2018-09-01", periods=120).tz_localize(
            "America/Sao_Paulo", nonexistent="shift_forward"
        ),
        pd.date_range("1900-01-01", periods=90, freq="YE"),
    ],
    ids=["midnights", "hours", "local hours", "UTC months", "lost zone", "no midnight", "years"],
)
def test_a_change_of_the_clocks_is_no_gap(stamps):
    check_calendar(stamps)


@pytest.mark.parametrize("freq", ["M", "Q-NOV", "Y", "W", "D", "h"])
def test_periods_go_on_by_their_starts(freq):
    periods = pd.period_range("1990-01-01", periods=30, freq=freq)
    kept = periods[:25].delete(3)[::-1]
    for found in (arrange(pd.Series(1.0, kept)), arrange(np.ones(24), None, pd.Series(kept))):
        assert np.flatnonzero(np.isnan(found.values)).tolist() == [3]
        assert next_times(found, 5) == list(periods[25:].to_timestamp())


def test_every_library_s_stamps_are_read_alike():
    pl = pytest.importorskip("polars")
    months = np.array(["2024-04", "2024-01", "2024-02"], "M8[M]")
    days = months.astype("M8[D]")
    kinds = [months, days, days.astype("M8[ns]"), days.tolist(), list(days), pa.array(days)]
    kinds += [pl.Series(days), pl.DataFrame({"t": days}), pd.Series(days), days.astype(str)]
    for time in kinds:
        found = arrange([4.0, 1.0, 2.0], None, time)
        np.testing.assert_array_equal(found.values, [1, 2, np.nan, 4])
        assert str(next_times(found, 1)[0]).startswith("2024-05-01")
    assert next_times(arrange([1, 2, 3], None, [1990, 2005, 1995]), 2) == [2010, 2015]
    spans = pd.to_timedelta([0, 10, 20], "s")
    assert next_times(arrange([1, 2, 3], None, spans), 1) == [datetime.timedelta(seconds=30)]


def test_each_series_has_its_own_day_and_end_under_a_key_of_several_columns():
    parts = [("b", 1, "2024-01-01", 9), ("a", 2, "2024-01-03", 5), ("a", 1, "2023-01-06", 7)]
    rows = pd.concat(
        pd.DataFrame({"shop": shop, "item": item, "t": pd.date_range(t, periods=n, freq="7D")})
        for shop, item, t, n in parts
    ).sample(frac=1, random_state=0)
    y, keys = rows["t"].dt.day_of_year.to_numpy(), rows[["shop", "item"]]
    pairs = list(keys.itertuples(index=False, name=None))
    kinds = [keys, pa.table(keys.reset_index(drop=True)), keys.to_numpy(), pairs]
    for series in [*kinds, [rows["shop"], rows["item"]], pd.MultiIndex.from_frame(keys)]:
        found = arrange(y, series, rows["t"])
        assert found.labels.tolist() == [("a", 1), ("a", 2), ("b", 1)]
        assert found.values.tolist() == [*range(6, 49, 7), *range(3, 32, 7), *range(1, 58, 7)]
    assert [str(t.date()) for t in next_times(found, 1)] == [
        "2023-02-24",
        "2024-02-07",
        "2024-03-04",
    ]
    stored = unbundle(bundle(series_keys.to_entries(found.labels)))
    assert series_keys.from_entries(stored).tolist() == found.labels.tolist()
    more = arrange_known([5.0], [("a", 2)], ["2024-02-14"], found.labels, found.axis, after=True)
    assert more.lengths.tolist() == [0, 2, 0]


@pytest.mark.filterwarnings("ignore:.* follow a coarser calendar")
def test_chance_gaps_make_no_calendar_and_a_season_of_seven_keeps_the_weekends():
    days, generator = pd.date_range("2024-01-01", periods=28), np.random.default_rng(0)
    for _ in range(50):
        kept = days.delete(generator.choice(np.arange(1, 27), 5, replace=False))
        assert arrange(pd.Series(1.0, kept)).lengths == [28]
    working = pd.Series(1.0, pd.bdate_range("2024-01-01", periods=30))
    assert [arrange(working, season=s).lengths[0] for s in (1, 5, 7)] == [30, 30, 40]
    with pytest.warns(match="otherwise absent: time = 2024-01-13"):
        arrange(pd.concat([working, pd.Series(1.0, pd.to_datetime(["2024-01-13"]))]))
    daily = pd.Series(1.0, pd.date_range("2024-01-01", periods=40))
    both, labels = pd.concat([working, daily]), np.repeat(["a", "b"], [30, 40])
    with pytest.warns(match="2024-01-06 of series 'b'.* a season of 5 needs"):
        arrange(both, labels, season=5)


def test_air_passengers_are_read_by_their_dates(shared_file):
    values = pd.read_csv(shared_file("airpassengers.csv")).iloc[:, -1].to_numpy(float)
    dated = pd.Series(values, pd.date_range("1949", periods=144, freq="MS"))
    model = gg.ARIMA((0, 1, 1), (0, 1, 1, 12))
    first = model.fit(dated[::-1]).forecast_frame(1).to_pylist()[0]
    assert (first["time"], round(first["forecast"])) == (datetime.datetime(1961, 1, 1), 447)
    gapped = model.fit(np.where(np.isin(np.arange(144), (50, 90)), np.nan, values)).forecast(12)
    found = model.fit(dated.drop(dated.index[[50, 90]])).forecast(12)
    np.testing.assert_array_equal(found, gapped)


MONTHS = pd.date_range("2020-01-01", periods=30, freq="MS")


@pytest.mark.parametrize(
    ("stamps", "cause"),
    [
        (MONTHS.delete(9).insert(9, pd.Timestamp("2020-10-02")), "rest: time = 2020-10-02[;.]"),
        (pd.date_range("2024", periods=29).insert(3, pd.Timestamp("2024-01-03 12:00")), "03 12:00"),
        (pd.to_datetime(np.arange(30) ** 2, unit="D"), "closest from time = 1970-01-01 to"),
        (MONTHS[:29].insert(0, MONTHS[4]), "two rows at time = 2020-05-01"),
        (MONTHS[:29].insert(0, pd.NaT), "missing in 1 rows"),
    ],
)
def test_stamps_that_fit_no_calendar_are_shown_and_an_index_of_them_is_ignored(stamps, cause):
    with pytest.raises(gg.InputError, match=cause):
        arrange(np.arange(30.0), None, stamps)
    with pytest.warns(match=f"{cause}.*keep their order"):
        found = arrange(pd.Series(np.arange(30.0), stamps))
    assert found.values.tolist() == list(range(30))


@pytest.mark.parametrize(
    ("series", "time", "cause"),
    [
        (["a"], ["2022-06-01"], "not after the series' end, at time = 2022-06-01"),
        (["a"], ["2022-07-02"], "2022-07-02 of series 'a' is not on .* steps of 1 month"),
        (["a", "a"], ["2022-07-01"] * 2, "two rows"),
        (["b"], ["2022-07-01"], "series 'b' is not among"),
        (["a"], [3], "holds int64"),
        (["a"], ["July"], "must be a column of dates"),
    ],
)
def test_later_rows_must_continue_the_axis(series, time, cause):
    found = arrange(np.ones(30), ["a"] * 30, MONTHS)
    with pytest.raises(gg.InputError, match=cause):
        arrange_known(np.ones(len(time)), series, time, found.labels, found.axis, after=True)


def test_a_regressor_in_the_place_of_the_labels_gets_a_warning():
    for promo in (np.arange(40) % 3 // 2 * 1.0, np.arange(40) % 3 == 0, np.arange(40) % 4 / 2):
        with pytest.warns(match="X="):
            assert arrange(np.ones(40), promo).labels.tolist() == np.unique(promo).tolist()
    arrange(np.ones(40), np.repeat([101.0, 102.0], 20))


def test_sorted_rows_are_not_copied():
    y, series = np.ones(400_000, np.float32), np.repeat(np.arange(2000), 200)
    time = np.tile(np.busday_offset("2024-01-01", np.arange(200)), 2000).astype("M8[us]")
    arrange(y[:400], series[:400], time[:400])
    hours = np.arange(len(y)).astype("M8[h]").astype("M8[us]")
    assert next_times(arrange(y, None, hours), 1) == [np.datetime64(len(y), "h").item()]
    for labels, stamps, most in ((series, None, 1), (series, time, 2), (None, hours, 1)):
        tracemalloc.start()
        found = arrange(y, labels, stamps)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert np.shares_memory(found.values, y) and found.places is None
        assert peak < most * y.nbytes


@pytest.mark.parametrize(
    ("freq", "n", "season"),
    [
        *(("MS", 24, 12), ("QS", 24, 4), ("D", 60, 7), ("B", 60, 5), ("W", 160, 52)),
        *(("h", 700, 24), ("h", 900, 168), ("bh", 200, 8), (None, 200, 12), (None, 300, 19)),
    ],
)
def test_the_season_is_found_from_the_step_and_the_values(freq, n, season):
    generator = np.random.default_rng(season)
    y = (
        0.05 * np.arange(n)
        + generator.normal(size=n)
        + 8 * np.sin(np.arange(n) * 2 * np.pi / season)
    )
    y += np.resize(3 * generator.normal(size=season), n)
    found = arrange(y, None, freq and pd.date_range("2021-01-04", periods=n, freq=freq))
    assert choose_season(found.values, found.lengths, found.axis) == season


@pytest.mark.parametrize("freq", ["D", "MS", None])
def test_noise_and_random_walks_rarely_get_a_season(freq):
    noise = np.random.default_rng(0).normal(size=(20, 120))
    time = freq and pd.date_range("2000", periods=120, freq=freq)
    each = [arrange(y, None, time) for y in [*noise, *noise.cumsum(axis=1), np.ones(120)]]
    assert sum(choose_season(own.values, own.lengths, own.axis) > 1 for own in each) <= 2


@pytest.mark.filterwarnings("ignore:time has a few rows on weekdays")
@pytest.mark.parametrize(("usual", "own"), [("MS", "QS"), ("D", "B"), ("D", "W"), ("h", "2h")])
def test_a_series_on_a_coarser_calendar_than_the_rest_gets_a_warning(usual, own):
    fine, coarse = (pd.date_range("2001-01-01", periods=40, freq=f) for f in (usual, own))
    labels = np.repeat(np.arange(21), 40)
    with pytest.warns(UserWarning, match="times of series 20 follow a coarser calendar"):
        arrange(np.zeros(840), labels, np.concatenate([fine] * 20 + [coarse]))
    holed = pd.date_range("2001-01-01", periods=60, freq=usual)
    holed = holed[np.sort(np.random.default_rng(0).permutation(60)[:40])]
    with warnings.catch_warnings(action="error"):
        arrange(np.zeros(840), labels, np.concatenate([fine] * 20 + [holed]))


@pytest.mark.parametrize(
    ("seasons", "chosen", "warning"),
    [
        ((12, 12, 7), 12, "chose 12 for all series, but 1 of the 3 .* such as 7"),
        ((1, 1, 1, 1, 7), 1, "chose no season for all series, but 1 of the 5"),
        ((12, 12, 4, 1), 12, None),
    ],
)
def test_a_series_whose_season_is_outvoted_gets_a_warning(seasons, chosen, warning):
    draw = np.random.default_rng(0)
    values = np.concatenate([np.resize(draw.normal(0, 5, season), 240) for season in seasons])
    values += draw.normal(size=len(values))
    with pytest.warns(match=warning) if warning else warnings.catch_warnings(action="error"):
        assert choose_season(values, np.full(len(seasons), 240), None) == chosen
