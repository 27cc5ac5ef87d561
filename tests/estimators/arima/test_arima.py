"""ARIMA's numbers: against published figures, dense linear algebra and statsmodels."""

import warnings

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.optimize import rosen, rosen_der
from scipy.stats import norm

import gpugnok as gg
from gpugnok.algos.arima import differencing, order_search
from gpugnok.algos.arima.batched_bfgs import BatchedBfgs
from gpugnok.doctor.parity import quick_checks
from gpugnok.engine.partitions import Partitions
from gpugnok.ops.arima import kalman as ops
from tests.support.arima_oracle import dense, simulate

pytestmark = pytest.mark.filterwarnings("error:.* encountered in :RuntimeWarning")

AIRLINE = {"order": (0, 1, 1), "seasonal_order": (0, 1, 1, 12)}


def stacked(series):
    return np.concatenate(series), np.repeat(np.arange(len(series)), list(map(len, series)))


def with_gaps(y, *places):
    y = y.copy()
    y[list(places)] = np.nan
    return y


def statsmodels_fit(y, order, seasonal_order=(0, 0, 0, 0), **options):
    sarimax = pytest.importorskip("statsmodels.tsa.statespace.sarimax")
    with warnings.catch_warnings(action="ignore"):
        model = sarimax.SARIMAX(y, order=order, seasonal_order=seasonal_order, **options)
        return model.fit(disp=False, maxiter=200, cov_type="none")


def test_kernels_agree_with_their_cpu_kernels(accelerator):
    verdicts = list(quick_checks(accelerator, "arima"))
    assert [problem for _, problem in verdicts] == [None] * 4, verdicts


def test_air_passengers(device, shared_file):
    y = np.log(np.loadtxt(shared_file("airpassengers.csv"), delimiter=",", skiprows=1, usecols=1))
    model = gg.ARIMA(**AIRLINE, device=device).fit(y)
    # Each figure is published to these digits.
    assert np.round([*model.ma_, *model.seasonal_ma_], 3).tolist() == [-0.402, -0.557]
    assert round(model.loglik_, 2) == 244.70
    assert round(float(np.exp(model.forecast(1)[0])), 1) == 450.4
    assert model.aicc_ == pytest.approx(-2 * model.loglik_ + 6 + 24 / 127)
    assert (model.series_, model.errors_, model.converged_) == (None, [None], True)
    assert model.report_.to_dict()["loss"][-1] == pytest.approx(-model.loglik_)


@pytest.fixture(scope="module")
def tourism(shared_file):
    rows = pq.read_table(shared_file("tourism_monthly.parquet")).to_pandas()

    def mase(model, every=1):
        chosen = rows[rows.series.isin(sorted(rows.series.unique())[::every])]
        known, ahead = chosen[~chosen.is_test], chosen[chosen.is_test].groupby("series").y
        naive = known.groupby("series").y.apply(lambda y: y.diff(12).abs().mean()).to_numpy()
        errors = model.fit(known.y, known.series).forecast(24) - np.array([y for _, y in ahead])
        return np.mean(np.abs(errors).mean(axis=1) / naive)

    return mase


@pytest.mark.host_only
def test_tourism_with_the_airline_model(tourism):
    assert tourism(gg.ARIMA(**AIRLINE, device="cpu")) <= 1.482  # statsmodels' figure


@pytest.mark.host_only
def test_tourism_with_chosen_orders(tourism):
    """StatsForecast 2.1.1's `AutoARIMA(season_length=12)` gets 1.4715 on these 122 series."""
    assert tourism(gg.ARIMA(season_length=12, device="cpu"), every=3) <= 1.02 * 1.4715


MODELS = {
    "white noise": ({"order": (0, 0, 0)}, {}),
    "random walk with drift": ({"order": (0, 1, 0), "fit_intercept": True}, {"d": 1}),
    "AR without a mean": ({"order": (3, 0, 0), "fit_intercept": False}, {"ar": [0.5, 0.2]}),
    "ARMA": ({"order": (2, 0, 1)}, {"ar": [1.1, -0.5], "ma": [0.4]}),
    "twice differenced": ({"order": (1, 2, 2)}, {"ar": [-0.6], "ma": [0.3, 0.4], "d": 2}),
    "seasonal drift": (
        {"order": (1, 0, 0), "seasonal_order": (0, 1, 1, 4), "fit_intercept": True},
        {"ar": [0.6], "seasonal_ma": [-0.5], "seasonal_d": 1, "season": 4},
    ),
    "everything": (
        {"order": (1, 1, 1), "seasonal_order": (2, 1, 1, 7)},
        {"ar": [0.5], "ma": [0.4], "seasonal_ar": [0.4], "d": 1, "seasonal_d": 1, "season": 7},
    ),
    "lags that pass the season": (
        {"order": (3, 0, 0), "seasonal_order": (1, 0, 1, 2)},
        {"ar": [0.3, 0, 0.3], "seasonal_ma": [0.6], "season": 2},
    ),
    "over-differenced": ({"order": (0, 1, 1), "seasonal_order": (0, 1, 1, 4)}, {}),
}
GAPS = {
    "whole": (),
    "inside": (20, 21, 22, 40, 70),
    "at both ends": (0, 1, 3, 5, 77, 78, 79),
    "one": (33,),
    "two together": (50, 51),
    "every third": range(2, 80, 3),
}


@pytest.mark.parametrize("gaps", GAPS.values(), ids=GAPS)
@pytest.mark.parametrize(("settings", "truth"), MODELS.values(), ids=MODELS)
def test_likelihood_forecasts_and_intervals_are_exact(settings, truth, gaps):
    pytest.importorskip("statsmodels")
    y = with_gaps(3 * simulate(1, 80, **truth) + 10, *gaps)
    model = gg.ARIMA(**settings, device="cpu").fit(y)
    loglik, means, deviations = dense(model, y, 9)
    # The oracle solves dense systems whose condition reaches 1e8.
    assert model.loglik_ == pytest.approx(loglik, abs=1e-5)
    np.testing.assert_allclose(model.forecast(9), means, rtol=1e-7, atol=1e-6)
    for bound, tail in zip(model.forecast_interval(9, 0.8), (0.1, 0.9), strict=True):
        np.testing.assert_allclose(bound, norm.ppf(tail, means, deviations), rtol=1e-7, atol=1e-5)
    # The optimiser saw the same likelihood, though without gaps it came from the other filter.
    assert model.report_.to_dict()["loss"][-1] == pytest.approx(-loglik, abs=1e-4)


@pytest.mark.parametrize("gaps", [(), (30, 31, 90)], ids=["whole", "gaps"])
@pytest.mark.parametrize(
    ("name", "trend"), [("ARMA", "c"), ("twice differenced", "n"), ("seasonal drift", "c")]
)
def test_the_maximum_is_that_of_statsmodels(name, trend, gaps):
    settings, truth = MODELS[name]
    y = with_gaps(simulate(2, 150, **truth) + 2, *gaps)
    model = gg.ARIMA(**settings, device="cpu").fit(y)
    theirs = statsmodels_fit(y, model.order_, model.seasonal_order_, trend=trend)
    terms = [*model.ar_, *model.ma_, *model.seasonal_ma_, model.sigma2_]
    # statsmodels starts from a large variance, not an infinite one, and stops sooner.
    assert model.loglik_ == pytest.approx(theirs.llf, abs=2e-3)
    np.testing.assert_allclose(terms, theirs.params[-len(terms) :], atol=2e-3)
    bounds = np.transpose(model.forecast_interval(8))
    np.testing.assert_allclose(bounds, theirs.get_forecast(8).conf_int(), atol=0.02)


def test_a_mixed_model_finds_the_peak_at_the_end_of_its_ridge():
    """A cycle in differences looks like negative correlation from the middle of the ridge."""
    series = [simulate(seed, 120, ar=[0.9], ma=[-0.99], d=1) for seed in range(6)]
    model = gg.ARIMA((1, 1, 1), device="cpu").fit(*stacked(series))
    theirs = [statsmodels_fit(y, (1, 1, 1)).llf for y in series]
    assert np.all(model.loglik_ > np.array(theirs) - 1e-3)


def test_models_stay_stationary_and_invertible():
    steps = np.arange(70.0)
    noise = np.random.default_rng(0).normal(size=(4, 70))
    hard = [1.08**steps + noise[0], (-1) ** steps + noise[1] / 99, np.diff(noise[2]), steps**2]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model = gg.ARIMA((2, 0, 2), device="cpu").fit(*stacked(hard))
    assert model.errors_ == [None] * 4 and np.isfinite(model.forecast_interval(50)).all()
    for terms in (*-model.ar_, *model.ma_):
        assert np.abs(np.roots([1, *terms])).max() < 1


def test_intervals_cover_what_they_promise():
    truth = {"ma": [-0.4], "seasonal_ma": [-0.6], "d": 1, "seasonal_d": 1, "season": 12}
    series = np.array([simulate(seed, 212, **truth) for seed in range(600)])
    model = gg.ARIMA(**AIRLINE, device="cpu").fit(*stacked(series[:, :200]))
    lower, upper = model.forecast_interval(12, level=0.9)
    # Three standard errors of a share of 600.
    assert np.mean((lower < series[:, 200:]) & (series[:, 200:] < upper)) == pytest.approx(
        0.9, abs=0.037
    )
    assert [model.ma_.mean(), model.seasonal_ma_.mean()] == pytest.approx([-0.4, -0.6], abs=0.02)


def test_a_season_that_is_never_seen_is_not_forecast(device):
    pytest.importorskip("statsmodels")
    y = simulate(3, 70, ar=[0.5], seasonal_d=1, season=7)
    y[5::7] = y[6::7] = np.nan
    model = gg.ARIMA((1, 0, 0), (0, 1, 0, 7), device=device).fit(y)
    loglik, means, _ = dense(model, y, 14)
    weekend = np.arange(14) % 7 >= 5
    assert model.loglik_ == pytest.approx(loglik)
    np.testing.assert_allclose(model.forecast(14), np.where(weekend, np.nan, means))
    assert np.array_equal(np.isnan(model.forecast_interval(14)), [weekend, weekend])


@pytest.mark.parametrize(("scale", "shift"), [(1e-200, 0), (1e200, 0), (1, 1e9)])
@pytest.mark.parametrize("gaps", [(), (7, 30)], ids=["whole", "gaps"])
@pytest.mark.parametrize("d", [0, 1])
def test_units_do_not_matter(d, gaps, scale, shift):
    y = with_gaps(simulate(4, 100, ar=[0.6], d=d), *gaps)
    offset = shift * (1 + d * np.arange(103) / 1000)
    plain = gg.ARIMA((1, d, 0), fit_intercept=True, device="cpu").fit(y)
    moved = gg.ARIMA(**plain.get_params()).fit(y * scale + offset[:100])
    # Beside 1e9 a value keeps seven decimals.
    assert moved.ar_ == pytest.approx(plain.ar_, abs=1e-6)
    bounds = (np.array(moved.forecast_interval(3)) - offset[100:]) / scale
    np.testing.assert_allclose(bounds, plain.forecast_interval(3), atol=1e-5)


def test_a_long_series_does_not_overflow_the_product_of_its_variances():
    pytest.importorskip("statsmodels")
    y = simulate(5, 6000, d=1)
    y[1::2] = np.nan  # each of 3,000 predictions has twice the shocks' variance
    model = gg.ARIMA((0, 1, 0), device="cpu").fit(y)
    steps = np.diff(y[::2])
    assert model.loglik_ == pytest.approx(norm.logpdf(steps, 0, np.sqrt(np.mean(steps**2))).sum())


def test_kpss_is_that_of_statsmodels():
    kpss = pytest.importorskip("statsmodels.tsa.stattools").kpss
    series = [simulate(0, 200), simulate(1, 200, d=1), with_gaps(simulate(2, 200), *range(9, 99))]
    with warnings.catch_warnings(action="ignore"):
        whole = [y[~np.isnan(y)] for y in series]
        expected = [kpss(y, nlags=int(3 * np.sqrt(len(y)) / 13))[0] for y in whole]
    np.testing.assert_allclose(differencing.kpss(np.transpose(series)), expected, rtol=1e-10)


def test_seasonal_strength_is_near_that_of_stl():
    stl = pytest.importorskip("statsmodels.tsa.seasonal").STL
    wave = np.sin(np.arange(180) * np.pi / 6)
    series = [simulate(k, 180) + np.arange(180) / 9 + k * wave for k in (0, 1, 2, 4, 9)]
    parts = [stl(y, 12, seasonal=11, seasonal_deg=0).fit() for y in series]
    expected = [1 - part.resid.var() / (part.resid + part.seasonal).var() for part in parts]
    # Moving averages stand in for its local regressions.
    np.testing.assert_allclose(
        differencing.seasonal_strength(np.transpose(series), 12), expected, atol=0.05
    )


def test_the_search_finds_the_differencing_and_does_as_well_as_the_true_orders():
    truths = [
        ((2, 0, 0), (0, 0, 0, 4), {"ar": [0.6, -0.5]}),
        ((0, 1, 1), (0, 0, 0, 4), {"ma": [0.7], "d": 1}),
        ((0, 2, 0), (0, 0, 0, 4), {"d": 2}),
        ((1, 0, 0), (0, 1, 0, 4), {"ar": [-0.5], "seasonal_d": 1, "season": 4}),
    ]
    series = [simulate(6, 300, **truth) for _, _, truth in truths]
    model = gg.ARIMA(season_length=4, device="cpu").fit(*stacked(series))
    for at, (order, seasonal_order, _) in enumerate(truths):
        true = gg.ARIMA(order, seasonal_order, device="cpu").fit(series[at])
        assert (model.order_[at, 1], model.seasonal_order_[at, 1]) == (order[1], seasonal_order[1])
        assert model.aicc_[at] <= true.aicc_ + 1e-6


def test_the_search_adds_a_drift_only_where_it_pays_and_keeps_what_is_given():
    walk = simulate(7, 200, d=1)
    series = stacked([walk - np.linspace(0, walk[-1] - walk[0], 200), walk + np.arange(200)])
    model = gg.ARIMA(device="cpu").fit(*series)
    assert model.intercept_ == pytest.approx([0, 1], abs=0.2) and model.intercept_[0] == 0
    assert not gg.ARIMA(fit_intercept=False, device="cpu").fit(*series).intercept_.any()
    given = gg.ARIMA(seasonal_order=(1, 0, 0, 4), device="cpu").fit(*series)
    assert given.seasonal_order_.tolist() == [[1, 0, 0, 4]] * 2
    given = gg.ARIMA((2, 1, 0), season_length=4, device="cpu").fit(*series)
    assert given.order_.tolist() == [[2, 1, 0]] * 2


@pytest.mark.parametrize("y", [[50, 52, 49], [10, 20, 8, 15], [3, 0, 9, 0, 1, 7]])
def test_the_search_keeps_the_mean_of_a_very_short_series(y):
    assert gg.ARIMA(device="cpu").fit(y).forecast(2) == pytest.approx([np.mean(y)] * 2)
    assert gg.ARIMA(fit_intercept=False, device="cpu").fit(y).intercept_ == 0


@pytest.mark.parametrize("season", [52, 168])
def test_the_search_keeps_a_strong_seasonal_term_in_a_long_season(season):
    y = simulate(8, 12 * season, seasonal_ma=[-0.7], seasonal_d=1, season=season)
    model = gg.ARIMA(season_length=season, device="cpu").fit(
        y + 9 * np.sin(np.arange(len(y)) % season)
    )
    assert model.seasonal_order_[1:3] == (1, 1)
    assert model.seasonal_ma_ == pytest.approx([-0.7], abs=0.1)


@pytest.mark.parametrize("months", [20, 24])
def test_a_strong_season_is_found_in_two_cycles_and_noise_is_not_taken_for_one(months):
    t, noise = np.arange(months + 12), np.random.default_rng(0).normal(0, 3, (200, months + 12))
    strong = 100 + t / 2 + 28 * np.sin(t * np.pi / 6) + noise
    model = gg.ARIMA(season_length=12, device="cpu").fit(*stacked(strong[:, :months]))
    assert np.all(model.seasonal_order_[:, 1] == 1)
    assert np.abs(model.forecast(12) - strong[:, months:]).mean() < 7
    for plain in (noise, noise.cumsum(axis=1)):
        assert model.fit(*stacked(plain[:, :months])).seasonal_order_[:, 1].mean() < 0.1


def test_a_few_gaps_in_a_long_season_keep_the_linear_filter(monkeypatch):
    y = simulate(9, 1680, ma=[-0.4], seasonal_ma=[-0.6], d=1, seasonal_d=1, season=168)
    filters, run = set(), Partitions.reduce

    def noting(rows, op):
        if isinstance(op, ops.Likelihoods):
            filters.add(tuple(op.jobs.table[0, [ops.FULL_FILTER, ops.PULSES]]))
        return run(rows, op)

    monkeypatch.setattr(Partitions, "reduce", noting)
    model = gg.ARIMA((0, 1, 1), (0, 1, 1, 168), device="cpu").fit(with_gaps(y, 30, 900, 901))
    assert filters == {(False, 3)}
    # The reported likelihood comes from the full filter, and the optimiser's from the other.
    assert model.report_.to_dict()["loss"][-1] == pytest.approx(-model.loglik_, abs=1e-4)


def test_the_root_test_agrees_with_the_roots():
    terms = np.random.default_rng(0).normal(0, 0.5, (3, 300))
    expected = [np.abs(np.roots([*column[::-1], 1])).min() > 1.2 for column in terms.T]
    assert 30 < sum(expected) < 270
    assert order_search._roots_beyond(terms, 1.2).tolist() == expected


def test_the_optimiser_crosses_curved_valleys_and_backs_off_from_walls():
    starts, walls = np.random.default_rng(0).uniform(-1.2, 1.2, (2, 20)), []

    def objective(live, points):
        values = np.where(rosen(points) > 2 * rosen(starts[:, live]), np.inf, rosen(points))
        walls.extend(np.isinf(values))
        return values, np.transpose([rosen_der(point) for point in points.T])

    descent = BatchedBfgs(objective, starts, 1e-8, 2.0)
    for _ in range(150):
        if len(descent.live):
            descent.advance()
    assert len(descent.live) == 0 and sum(walls) > 10
    np.testing.assert_allclose(descent.points, 1, atol=1e-5)
