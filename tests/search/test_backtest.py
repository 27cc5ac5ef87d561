"""Backtests, and the searches of ARIMA that share their rolling origins."""

import numpy as np
import pytest
from sklearn.exceptions import FitFailedWarning

import gpugnok as gg

pd = pytest.importorskip("pandas")


def shops(lengths=(60, 45)):
    generator, parts = np.random.default_rng(0), []
    for shop, n in zip("ba", lengths, strict=True):
        promo = generator.integers(0, 2, n) * 1.0
        y = 20 + 6 * promo + generator.normal(size=n).cumsum()
        days = pd.bdate_range("2024-01-01", periods=n)
        parts.append(pd.DataFrame({"shop": shop, "day": days, "promo": promo, "y": y}))
    return pd.concat(parts, ignore_index=True)


def test_each_window_is_that_of_a_fit_to_the_earlier_values():
    rows, model = shops().drop([10, 57]), gg.ARIMA((0, 1, 1))
    mixed = rows.sample(frac=1, random_state=0)
    found = gg.backtest(
        model,
        mixed["y"],
        mixed["shop"],
        X=mixed[["promo"]],
        time=mixed["day"],
        horizon=5,
        windows=2,
    )
    assert found.column_names == ["series", "window", "mae", "rmse", "mase", "coverage", "error"]
    assert found["series"].to_pylist() == ["a", "a", "b", "b"] and not hasattr(model, "series_")
    for line in found.to_pylist():
        own = rows[rows["shop"] == line["series"]].set_index("day").asfreq("B")
        y, promo = own["y"].to_numpy(), own[["promo"]].fillna(0).to_numpy()
        cut = len(y) - 5 * (3 - line["window"])
        fitted, truth = gg.ARIMA((0, 1, 1)).fit(y[:cut], X=promo[:cut]), y[cut : cut + 5]
        misses = np.abs(truth - fitted.forecast(5, X=promo[cut : cut + 5]))
        lower, upper = fitted.forecast_interval(5, X=promo[cut : cut + 5])
        assert [line[name] for name in ("mae", "rmse", "mase", "coverage")] == pytest.approx(
            [
                np.nanmean(misses),
                np.nanmean(misses**2) ** 0.5,
                np.nanmean(misses) / np.nanmean(np.abs(np.diff(y[:cut]))),
                ((lower <= truth) & (truth <= upper))[~np.isnan(truth)].mean(),
            ]
        )


def test_a_short_series_fails_only_its_own_windows():
    rows = shops((60, 11))
    with pytest.warns(FitFailedWarning):
        found = gg.backtest(gg.ARIMA((0, 1, 1)), rows["y"], rows[["shop"]].assign(k=1), horizon=5)
    assert found.column_names[:3] == ["shop", "k", "window"]
    errors = found["error"].to_pylist()
    assert "series ('a', 1) has no values before" in errors[0] and "('a', 1)" in errors[1]
    assert errors[2:] == [None] * 4 and found["mae"].null_count == 2
    lone = gg.backtest(gg.ARIMA((0, 1, 1)), rows["y"][:11], horizon=5, windows=2)
    assert lone["error"].is_null().to_pylist() == [False, True]


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (gg.KMeans(), {"horizon": 2}, "must be a gpugnok.ARIMA"),
        (gg.ARIMA(), {"horizon": 0}, "horizon must be"),
        (gg.ARIMA(), {"horizon": 2, "windows": 10**12}, "leave nothing to fit"),
        (gg.ARIMA((1, 9, 0)), {"horizon": 2}, "order may difference"),
        (gg.ARIMA(), {"horizon": 2, "X": np.ones(3)}, "X has 3 rows"),
    ],
)
def test_a_mistake_is_named(model, options, cause):
    with pytest.raises(gg.InputError, match=cause):
        gg.backtest(model, np.arange(30.0) % 7, **options)


def test_the_season_is_chosen_from_the_dates_in_each_window():
    y = np.resize([0, 5, 9, 2, -7], 60) + np.random.default_rng(0).normal(0, 0.3, 60)
    dated = pd.Series(y, pd.bdate_range("2024-01-01", periods=60))[::-1]
    chosen, given = (
        gg.backtest(gg.ARIMA((0, 0, 0), (0, 1, 1), season_length=season), dated, horizon=5)
        for season in ("auto", 5)
    )
    assert chosen == given and max(given["mae"].to_pylist()) < 1


def test_a_search_takes_times_and_regressors_and_scores_as_a_backtest_does():
    rows = shops((60, 60)).sample(frac=1, random_state=0)
    given = {"series": rows["shop"], "time": rows["day"]}
    search = gg.GridSearch(gg.ARIMA(), {"order": [(0, 1, 1), (0, 0, 0)]}, cv=2)
    search.fit(rows["y"], regressors=rows[["promo"]], **given)
    found = gg.backtest(
        gg.ARIMA((0, 1, 1)), rows["y"], X=rows["promo"], horizon=20, windows=2, **given
    )
    assert search.cv_results_["mean_test_score"][0] == pytest.approx(-np.mean(found["mae"]))
    frame = search.forecast_frame(1, X=pd.DataFrame({"promo": [0, 1]}))
    assert frame["day"].to_pylist() == [pd.Timestamp("2024-03-25")] * 2


def test_a_fold_in_which_no_series_can_be_fitted_fails_its_candidate():
    rows, grid = shops((40, 40)), {"seasonal_order": [None, (0, 1, 1, 12)]}
    with pytest.warns(FitFailedWarning):
        search = gg.GridSearch(gg.ARIMA((0, 1, 1)), grid, cv=3).fit(rows["y"], series=rows["shop"])
    good, bad = search.cv_results_["error"]
    assert good is None and "no series could be fitted in fold 0: series 'a'" in bad
    assert np.isnan(search.cv_results_["mean_test_score"][1]) and search.best_index_ == 0
