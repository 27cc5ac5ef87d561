"""Regression with ARIMA errors, its diagnostics and its updates, against statsmodels."""

import pickle
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning
from threadpoolctl import threadpool_limits

import gpugnok as gg
from gpugnok.testing import inject_fault
from tests.support.arima_oracle import simulate

pytestmark = pytest.mark.filterwarnings("error:.* encountered in :RuntimeWarning")

QUARTERLY = {"order": (0, 1, 1), "seasonal_order": (0, 1, 1, 4)}
AHEAD = 6


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread():
    """On statsmodels' tiny matrices, more threads only wait for one another."""
    with threadpool_limits(1):
        yield


def sales(seed, count, **truth):
    """A series, and its promotions and prices, which run on past its end."""
    generator = np.random.default_rng([seed, 1])
    X = pd.DataFrame(
        {
            "promo": generator.random(count + AHEAD) < 0.3,
            "price": generator.normal(50, 2, count + AHEAD),
        }
    )
    y = 200 + 9 * X.promo - 1.5 * X.price + simulate(seed, count + AHEAD, **truth)
    return y.to_numpy()[:count].copy(), X[:count].reset_index(drop=True), X[count:]


def shops(lengths=(40, 31, 52, 36)):
    truth = {"ma": [-0.4], "seasonal_ma": [-0.5], "d": 1, "seasonal_d": 1, "season": 4}
    parts = [sales(seed, count, **truth) for seed, count in enumerate(lengths)]
    parts[1][0][[9, 10]] = parts[2][0][[0, 7, 8, 20, 33, -1]] = np.nan
    ys, Xs, futures = zip(*parts, strict=True)
    labels = np.repeat(np.arange(len(lengths)), lengths)
    return parts, np.concatenate(ys), labels, pd.concat(Xs), pd.concat(futures)


def results(model, future):
    """Everything numeric, with a row for each series."""
    bounds = model.forecast_interval(AHEAD, X=future)
    parts = [model.loglik_, model.ljung_box_p_, model.intercept_, model.coef_, *bounds]
    return np.hstack([np.reshape(part, (len(model.errors_), -1)) for part in parts])


def sarimax(model, y, X):
    """The same model in statsmodels, with the intercept as a regressor, and our coefficients."""
    module = pytest.importorskip("statsmodels.tsa.statespace.sarimax")
    orders = {"order": model.order_, "seasonal_order": model.seasonal_order_}
    theirs = module.SARIMAX(y, design(model, X), **orders, use_exact_diffuse=True)
    return theirs, np.append(model.summary()["coefficient"], model.sigma2_)


def design(model, X, first=0):
    X = np.asarray(X, float)
    if "intercept" not in model.summary()["term"].to_pylist():
        return X
    differenced = model.order_[1] or model.seasonal_order_[1]
    return np.column_stack([(first + np.arange(len(X))) ** bool(differenced), X])


def assert_agrees_with_statsmodels(model, y, X, future):
    """Its optimisers are slow and stop short, so a Newton step finds its likelihood's peak."""
    from statsmodels.tools.numdiff import approx_fprime, approx_hess3

    theirs, ours = sarimax(model, y, X)
    errors = model.summary()["std_error"].to_numpy()
    steps = np.append(errors, model.sigma2_ / 10) / 100
    covariance = np.linalg.inv(-approx_hess3(ours, theirs.loglike, steps))
    peak = ours + covariance @ approx_fprime(ours, theirs.loglike, steps, centered=True)
    assert np.all(np.abs(peak - ours)[:-1] < 0.01 * errors)
    assert model.sigma2_ == pytest.approx(peak[-1], rel=1e-3)
    np.testing.assert_allclose(errors, np.sqrt(np.diag(covariance))[:-1], rtol=2e-3)
    found = theirs.filter(peak, cov_type="none")
    expected = found.get_forecast(len(future), exog=design(model, future, len(y)))
    near = {"atol": 0.01 * model.sigma2_**0.5, "rtol": 0}
    np.testing.assert_allclose(
        model.forecast(len(future), X=future), expected.predicted_mean, **near
    )
    bounds = np.transpose(model.forecast_interval(len(future), 0.9, X=future))
    np.testing.assert_allclose(bounds, expected.conf_int(alpha=0.1), **near)


MODELS = {
    "mean": ({"order": (2, 0, 1)}, {"ar": [1.1, -0.5], "ma": [0.4]}),
    "drift": ({"order": (1, 1, 0), "fit_intercept": True}, {"ar": [0.5], "d": 1}),
    "seasonal": (
        QUARTERLY,
        {"ma": [-0.4], "seasonal_ma": [-0.5], "d": 1, "seasonal_d": 1, "season": 4},
    ),
}


@pytest.mark.parametrize("gaps", [[], [40], [20, 21, 22, 60, 99]], ids=["whole", "one", "many"])
@pytest.mark.parametrize(("settings", "truth"), MODELS.values(), ids=MODELS)
def test_estimates_errors_and_forecasts_are_those_of_statsmodels(settings, truth, gaps):
    pytest.importorskip("statsmodels")
    y, X, future = sales(0, 100, **truth)
    y[gaps] = np.nan
    model = gg.ARIMA(**settings, device="cpu").fit(y, X=X)
    assert_agrees_with_statsmodels(model, y, X, future)


@pytest.mark.host_only
@pytest.mark.parametrize("orders", [((1, 0, 1), (0, 1, 1, 7)), ((1, 0, 0), (1, 0, 0, 7))])
def test_daily_flights_with_the_weather(orders, shared_file):
    pytest.importorskip("statsmodels")
    flights, weather = (
        pd.read_parquet(shared_file(f"{n}.parquet")) for n in ("flights", "weather")
    )
    X = weather.groupby(["month", "day"])[["precip", "wind_speed"]].mean()
    y = flights.groupby(["month", "day"]).dep_time.count()[X.index].to_numpy(float)
    model = gg.ARIMA(*orders, device="cpu").fit(y[:-14], X=X[:-14])
    assert_agrees_with_statsmodels(model, y[:-14], X[:-14], X[-14:])
    theirs, ours = sarimax(model, y[:-14], X[:-14])
    with warnings.catch_warnings(action="ignore"):
        assert theirs.fit(disp=False, maxiter=15, cov_type="none").llf < theirs.loglike(ours) + 1e-6
    rain = model.summary().to_pandas().set_index("term").loc["precip"]
    assert rain.upper < 0 and rain.p_value < 0.01


@pytest.mark.parametrize(("settings", "truth"), MODELS.values(), ids=MODELS)
def test_residuals_ljung_box_and_update_are_those_of_statsmodels(settings, truth, device):
    diagnostic = pytest.importorskip("statsmodels.stats.diagnostic")
    y, X, future = sales(1, 90, **truth)
    y[[30, 70, 77, 89]] = np.nan
    model = gg.ARIMA(**settings, device=device).fit(y[:70], X=X[:70])
    theirs, ours = sarimax(model, y[:70], X[:70])
    filtered, lost = (
        theirs.filter(ours, cov_type="none"),
        model.order_[1] + 4 * model.seasonal_order_[1],
    )
    expected = np.where(np.arange(70) < lost, np.nan, filtered.resid)
    np.testing.assert_allclose(model.residuals(y[:70], X=X[:70]), expected, atol=1e-7)

    standardised = filtered.standardized_forecasts_error[0][~np.isnan(expected)]
    lags, terms = 2 * model.seasonal_order_[3] or 10, theirs.k_params - theirs.k_exog - 1
    test = diagnostic.acorr_ljungbox(standardised, [lags], model_df=terms)
    assert model.ljung_box_p_ == pytest.approx(test.lb_pvalue.item(), rel=1e-6)

    before = model.summary()
    model.update(y[70:71], X=X[70:71]).update(y[71:], X=X[71:])
    appended = filtered.append(y[70:], exog=design(model, X[70:], 70))
    ahead = appended.get_forecast(AHEAD, exog=design(model, future, 90))
    bounds = np.transpose(model.forecast_interval(AHEAD, X=future))
    np.testing.assert_allclose(bounds, ahead.conf_int(), rtol=1e-8)
    assert model.summary().equals(before)


def test_the_ljung_box_test_tells_a_wrong_model_from_the_right_one():
    y = np.concatenate([simulate(seed, 200, ar=[0.7]) for seed in range(300)])
    labels = np.arange(len(y)) // 200
    right, wrong = (gg.ARIMA((p, 0, 0), device="cpu").fit(y, labels) for p in (1, 0))
    assert np.mean(right.ljung_box_p_ < 0.05) == pytest.approx(0.05, abs=0.038)
    assert wrong.ljung_box_p_.max() < 1e-6


@pytest.mark.parametrize("settings", [QUARTERLY, {"season_length": 4}], ids=["given", "search"])
def test_a_series_has_the_same_bits_alone_and_among_interleaved_others(settings):
    parts, y, labels, X, future = shops()
    model = gg.ARIMA(**settings, device="cpu")
    alone = [clone(model).fit(own, X=known) for own, known, _ in parts]
    mixed = np.argsort(np.concatenate([np.arange(len(own)) for own, _, _ in parts]), kind="stable")
    model.fit(y[mixed], labels[mixed], X=X.iloc[mixed])
    expected = [results(own, part[2]) for own, part in zip(alone, parts, strict=True)]
    np.testing.assert_array_equal(results(model, future), np.vstack(expected))
    errors = np.concatenate([own.summary()["std_error"] for own in alone])
    np.testing.assert_array_equal(model.summary()["std_error"], errors)
    residuals = [own.residuals(p[0], X=p[1]) for own, p in zip(alone, parts, strict=True)]
    found = model.residuals(y[mixed], labels[mixed], X=X.iloc[mixed])
    np.testing.assert_array_equal(found, np.concatenate(residuals)[mixed])


def run_all(model):
    _, y, labels, X, future = shops()
    fitted, some = results(model.fit(y, labels, X=X), future), np.isin(labels, [1, 3])
    residuals = model.residuals(y, labels, X=X)
    updated = results(model.update(y[some], labels[some], X=X[some]), future)
    np.testing.assert_array_equal(updated[[0, 2]], fitted[[0, 2]])
    return np.concatenate([fitted.ravel(), residuals, updated.ravel()])


@pytest.mark.host_only
def test_whole_series_spread_over_devices_with_the_same_bits():
    expected = run_all(gg.ARIMA(**QUARTERLY, device="emulated"))
    for count, rows in ((2, [71, 88]), (7, [40, 31, 52, 36])):
        model = gg.ARIMA(**QUARTERLY, device=f"emulated:{count}")
        np.testing.assert_array_equal(run_all(model), expected)
        assert [part["rows"] for part in model.report_.to_dict()["partitions"]] == rows
    recovering = gg.config_context(on_fault="fallback")
    with pytest.warns(gg.FallbackWarning), recovering, inject_fault("lost", 9):
        found = run_all(gg.ARIMA(**QUARTERLY, device="emulated:2"))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_a_search_differences_the_errors_and_not_the_regressors_part():
    walk, noise = simulate(0, 200, d=1), simulate(1, 200, ar=[0.4])
    assert gg.ARIMA(device="cpu").fit(5 * walk + noise).order_[1] == 1
    model = gg.ARIMA(device="cpu").fit(5 * walk + noise, X=walk)
    assert model.order_[1] == 0 and model.coef_ == pytest.approx([5], abs=0.1)
    unknowns = len(model.summary()) + 1
    assert model.aicc_ == pytest.approx(-2 * model.loglik_ + 2 * unknowns * 200 / (199 - unknowns))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["constant", "zero", "collinear", "season", "trend"])
def test_a_regressor_that_tells_nothing_in_one_series_is_dropped_there(kind, dtype):
    _, y, labels, X, future = shops()
    t, own = np.arange(len(y)), labels == 2
    useless = {
        "constant": 7.1,
        "zero": 0,
        "collinear": X.price / 3 - 0.7 * X.promo + 1,
        "season": t % 4 == 1,
        "trend": 0.1 * t,
    }[kind]
    extra = np.where(own, useless, np.random.default_rng(0).normal(size=len(y)))
    y, X = y.astype(dtype), X.assign(extra=extra).astype(dtype)
    with pytest.warns(UserWarning, match="constant or collinear.*'extra' in series 2$"):
        model = gg.ARIMA(**QUARTERLY, device="cpu").fit(y, labels, X=X)
    assert (model.coef_[:, 2] == 0).tolist() == [False, False, True, False]
    without = gg.ARIMA(**QUARTERLY, device="cpu").fit(y[own], X=X[own].drop(columns="extra"))
    future = future.assign(extra=np.repeat([0, 0, np.nan, 0], AHEAD))
    expected = without.forecast(AHEAD, X=future[2 * AHEAD : 3 * AHEAD])
    np.testing.assert_array_equal(model.forecast(AHEAD, X=future)[2], expected)
    assert model.aicc_[2] == without.aicc_
    assert model.summary()["term"].to_pylist().count("extra") == 3


def test_a_column_of_ones_stands_in_for_an_intercept_that_is_not_fitted():
    y, X, _ = sales(0, 80, ar=[0.5])
    usual = gg.ARIMA((1, 0, 0), device="cpu").fit(y, X=X)
    own = gg.ARIMA((1, 0, 0), fit_intercept=False, device="cpu").fit(y, X=X.assign(one=1))
    assert own.coef_ == pytest.approx([*usual.coef_, usual.intercept_], rel=1e-6)


def test_the_regressors_units_and_a_near_perfect_fit_do_not_matter():
    y, X, future = sales(2, 100, ar=[0.6])
    X, future = X.round(), future.round()  # so that the shift below rounds nothing
    plain = gg.ARIMA((1, 0, 0), device="cpu").fit(y, X=X)

    def moved(frame):
        return frame.assign(promo=frame.promo * 1e-150, price=frame.price + 1e7)

    model = gg.ARIMA((1, 0, 0), device="cpu").fit(y + 1e6 * X.price, X=moved(X))
    assert model.ar_ == pytest.approx(plain.ar_, abs=1e-5)
    found = model.forecast(AHEAD, X=moved(future)) - 1e6 * future.price
    np.testing.assert_allclose(found, plain.forecast(AHEAD, X=future), atol=0.01)


def test_bad_regressors_cost_only_their_own_rows_or_series():
    _, y, labels, X, future = shops()
    clean = results(gg.ARIMA(**QUARTERLY, device="cpu").fit(y, labels, X=X), future)
    X = X.assign(price=np.where(np.arange(len(y)) == 45, np.inf, X.price))
    with pytest.warns(FitFailedWarning, match="series 1 has an infinite value at position 5"):
        model = gg.ARIMA(**QUARTERLY, device="cpu").fit(y, labels, X=X)
    np.testing.assert_array_equal(results(model, future)[[0, 2, 3]], clean[[0, 2, 3]])
    assert 1 not in model.summary()["series"].to_pylist()
    with pytest.warns(UserWarning, match="series 1 has an infinite value"):
        assert np.isnan(model.residuals(y, labels, X=X)[labels == 1]).all()

    X = X.assign(price=X.price.replace(np.inf, np.nan))
    with pytest.warns(UserWarning, match="1 of 159 rows lack a regressor.*'price' in series 1"):
        found = results(model.fit(y, labels, X=X), future)
    y[45] = np.nan
    np.testing.assert_array_equal(found, results(model.fit(y, labels, X=X), future))


def test_future_regressors_are_bound_by_name_and_checked(tmp_path):
    _, y, labels, X, future = shops()
    model = gg.ARIMA(**QUARTERLY, device="cpu").fit(y, labels, X=X)
    model.save(tmp_path / "model")
    for copy in (gg.load(tmp_path / "model", "cpu"), pickle.loads(pickle.dumps(model))):
        assert copy.regressor_names_ == ["promo", "price"] and copy.summary().equals(
            model.summary()
        )
        for same in (future[["price", "promo"]].assign(note="a"), future.to_numpy(float)):
            np.testing.assert_array_equal(results(copy, same), results(model, future))
    lacking = future.assign(price=np.where(np.arange(len(future)) == 8, np.nan, 1))
    for wrong, message in [
        (None, r"has regressors \('promo', 'price'\); pass their values as X"),
        (future[1:], "X has 23 rows, but needs h = 6 for each of 4 series"),
        (future[["promo"]], "no column 'price'"),
        (np.ones(24), "X has 1 columns"),
        (lacking, "regressor 'price' is missing for series 1 at step 3"),
    ]:
        with pytest.raises(gg.InputError, match=message):
            model.forecast(AHEAD, X=wrong)
    with pytest.raises(gg.InputError, match="X has 158 rows, but y has 159"):
        model.fit(y, labels, X=X[1:])
    with pytest.raises(gg.InputError, match=r"'kind' holds text.*make an indicator"):
        model.fit(y, labels, X=X.assign(kind="a"))
    with pytest.raises(gg.InputError, match="fitted without regressors"):
        model.fit(y, labels).forecast(AHEAD, X=future)
    with pytest.raises(gg.InputError, match="the limit is"):
        model.forecast(10**9)


def test_dates_keys_and_an_automatic_season(tmp_path):
    days = pd.bdate_range("2024-01-01", periods=106)
    rows = pd.concat(
        pd.DataFrame(
            {"town": "Ely", "shop": shop, "day": days, "promo": np.arange(106) % 7 == shop}
        )
        for shop in (1, 2)
    )
    truth = 10.0 * rows.day.dt.day_of_week**2 + 20 * rows.promo
    rows["y"] = truth + np.random.default_rng(0).normal(size=len(rows))

    def given(chosen):
        some = rows[chosen].sample(frac=1, random_state=0)
        return {"y": some.y, "series": some[["town", "shop"]], "X": some.promo, "time": some.day}

    model = gg.ARIMA(season_length="auto", device="cpu").fit(**given(rows.day < days[95]))
    assert model.seasonal_order_[:, 3].tolist() == [5, 5] and model.regressor_names_ == ["promo"]
    assert model.summary()["series"][0].as_py() == {"town": "Ely", "shop": 1}
    model.update(**given(rows.day.between(days[97], days[99]))).save(tmp_path / "model")
    model, ahead = gg.load(tmp_path / "model", "cpu"), rows.day >= days[100]
    frame = model.forecast_frame(6, X=rows[ahead]).to_pandas()
    assert frame.day.tolist() == rows.day[ahead].tolist()
    assert frame.shop.tolist() == rows.shop[ahead].tolist()
    np.testing.assert_allclose(frame.forecast, truth[ahead], atol=3)
    with pytest.raises(gg.InputError, match=r"'promo' is missing for .*2\) at day = 2024-05-21"):
        model.forecast(6, X=np.where(np.arange(12) == 7, np.nan, 0))
    with pytest.raises(gg.InputError, match="is not after the series' end"):
        model.update(**given(rows.day == days[99]))


def test_regressors_whose_dates_contradict_their_order_are_refused():
    y, X, future = sales(0, 40, ar=[0.5])
    days, model = pd.date_range("2024-01-01", periods=46), gg.ARIMA((1, 0, 0), device="cpu")
    y, X, future = pd.Series(y, days[:40]), X.set_axis(days[:40]), future.set_axis(days[40:])
    with pytest.raises(gg.InputError, match="the dates of y in another order"):
        model.fit(y, X=X[::-1])
    expected = model.fit(y, X=X).forecast(AHEAD, X=future)
    np.testing.assert_array_equal(model.fit(y[::-1], X=X[::-1]).forecast(AHEAD, X=future), expected)
    with pytest.raises(gg.InputError, match="do not rise"):
        model.forecast(AHEAD, X=future[::-1])


@pytest.mark.parametrize("name", ["0.1.0/ARIMA.pickle", "1/arima.safetensors"])
def test_a_released_model_updates_and_has_a_summary_without_errors(name):
    path = Path(__file__).parents[2] / "released" / name
    model = pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else gg.load(path)
    model.set_params(device="cpu")
    expected, summary = np.atleast_2d(model.forecast(3)), model.summary()
    assert summary["std_error"].null_count == len(summary) > 0 == summary["coefficient"].null_count
    assert np.isnan(model.ljung_box_p_).all() and model.regressor_names_ == []
    # A value that is just as forecast changes no later forecast.
    frame = model.update(expected[:, 0], model.series_).forecast_frame(2)
    np.testing.assert_allclose(frame["forecast"], expected[:, 1:].ravel(), rtol=1e-12)


def test_an_update_passes_over_steps_of_the_season_that_the_fit_never_had():
    y = simulate(3, 84, ar=[0.5], seasonal_d=1, season=7)
    known = np.where(np.arange(84) % 7 >= 5, np.nan, y)
    model = gg.ARIMA((1, 0, 0), (0, 1, 0, 7), device="cpu").fit(known[:70])
    expected = pickle.loads(pickle.dumps(model)).update(known[70:]).forecast(7)
    with pytest.warns(UserWarning, match="4 values were passed over"):
        np.testing.assert_array_equal(model.update(y[70:]).forecast(7), expected)
    assert np.isnan(expected).tolist() == [False] * 5 + [True] * 2


@pytest.mark.parametrize("dates", [pd.bdate_range, partial(pd.period_range, freq="M")])
def test_future_regressors_with_other_dates_than_the_forecasts_get_a_warning(dates):
    draw = np.random.default_rng(0)
    X = pd.DataFrame({"price": draw.random(46)}, dates("2024-01-01", periods=46))
    y = 3 * X.price + draw.normal(size=46)
    model = gg.ARIMA((1, 0, 0)).fit(y[:40], X=X[:40])
    with warnings.catch_warnings(action="error"):
        model.forecast(3, X=X[40:43])
        by_position = model.forecast(3, X=X[43:].to_numpy())
    with pytest.warns(UserWarning, match="row 0 of X is dated .* used for the forecast at"):
        np.testing.assert_array_equal(model.forecast(3, X=X[43:]), by_position)
