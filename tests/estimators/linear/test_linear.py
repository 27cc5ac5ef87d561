"""Least squares against scikit-learn, statsmodels and NIST's certified values."""

import json

import numpy as np
import pytest
from scipy.linalg import LinAlgWarning
from sklearn import datasets, linear_model
from sklearn.exceptions import DataConversionWarning

import gpugnok as gg
from tests.support.linear_samples import gap, regression, uneven_weights
from tests.support.samples import traffic

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("alpha", [0, 40])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weighted", [False, True])
def test_it_matches_scikit_learn(alpha, intercept, weighted, device):
    X, y = regression()
    weights = uneven_weights(len(X)) if weighted else None
    ours = gg.LinearRegression(alpha=alpha, fit_intercept=intercept, device=device)
    theirs = linear_model.Ridge(alpha, fit_intercept=intercept, solver="svd")
    for model in (ours, theirs):
        model.fit(X, y, weights)
    assert gap(ours.coef_, theirs.coef_) < 1e-12
    assert gap(ours.intercept_, theirs.intercept_) < 1e-12
    assert gap(ours.predict(X), theirs.predict(X)) < 1e-12
    assert ours.score(X, y, weights) == pytest.approx(theirs.score(X, y, weights), rel=1e-12)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weighted", [False, True])
def test_standard_errors_match_statsmodels_on_real_data(intercept, weighted):
    api = pytest.importorskip("statsmodels.regression.linear_model")
    X, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    weights = uneven_weights(len(X)) if weighted else np.ones(len(X))
    ours = gg.LinearRegression(fit_intercept=intercept, device="cpu").fit(X, y, weights)
    design, kept = np.column_stack([np.ones((len(X), int(intercept))), X]), weights > 0
    theirs = api.WLS(y[kept], design[kept], weights[kept]).fit()
    found = [(ours.intercept_, ours.coef_), (ours.intercept_stderr_, ours.coef_stderr_)]
    for parts, expected in zip(found, (theirs.params, theirs.bse), strict=True):
        np.testing.assert_allclose(np.append(*parts)[1 - intercept :], expected, rtol=1e-9)


def test_ridge_errors_are_those_of_the_sandwich():
    X, y = regression(60)
    model = gg.LinearRegression(alpha=25, device="cpu").fit(X, y)
    centred = X - X.mean(axis=0)
    solver = np.linalg.solve(centred.T @ centred + 25 * np.eye(5), centred.T)
    variance = np.square(y - model.predict(X)).sum() / (60 - 1 - np.trace(centred @ solver))
    assert gap(model.coef_stderr_, np.sqrt(variance * np.square(solver).sum(axis=1))) < 1e-12


def test_many_targets_take_one_pass_and_equal_separate_fits(device):
    X, y = regression()
    Y = np.column_stack([y, np.sin(y), 1e6 * np.cos(X[:, 0])])
    model = gg.LinearRegression(device=device).fit(X, Y)
    assert traffic(model)["passes"] == 2 + 1  # the first two place the rows
    assert model.predict(X).shape == Y.shape
    for column, target in enumerate(Y.T):
        alone = gg.LinearRegression(device="cpu").fit(X, target)
        for name in ("coef_", "intercept_", "coef_stderr_"):
            assert gap(getattr(model, name)[column], getattr(alone, name)) < 1e-11


def nist_sets(shared_file):
    for name, entry in json.loads(shared_file("nist_linear.json").read_text()).items():
        X = np.array(entry["x"], float).reshape(len(entry["y"]), -1)
        X = X ** np.arange(1, entry["degree"] + 1) if entry["degree"] > 1 else X
        yield name, X, np.array(entry["y"], float), entry


def assert_certified(name, model, entry):
    tolerance = 1e-5 if name.lower().replace(" ", "") in ("wampler5", "filip") else 1e-9
    found = np.append(model.intercept_, model.coef_)[not entry["fit_intercept"] :]
    np.testing.assert_allclose(found, entry["certified"], rtol=tolerance, err_msg=name)


@pytest.mark.parametrize("partitions", [1, 3, 8])
def test_the_nist_sets_reach_their_digits(shared_file, partitions):
    """Repeating the rows leaves the answer as it is, and gives every partition some."""
    for name, X, y, entry in nist_sets(shared_file):
        times = 1 if partitions == 1 else 1024 * partitions // len(X)
        model = gg.LinearRegression(
            fit_intercept=entry["fit_intercept"], partitions=partitions, device="cpu"
        ).fit(np.tile(X, (times, 1)), np.tile(y, times))
        assert_certified(name, model, entry)
        if times == 1:
            errors = np.append(model.intercept_stderr_, model.coef_stderr_)
            expected = entry["standard_errors"]
            np.testing.assert_allclose(errors[-len(expected) :], expected, rtol=1e-5, atol=1e-9)


def test_the_hard_nist_sets_reach_their_digits_in_the_kernels(shared_file, accelerator):
    hard = [entry for entry in nist_sets(shared_file) if entry[1].shape[1] in (5, 10)]
    assert len(hard) > 1
    for name, X, y, entry in hard:
        model = gg.LinearRegression(partitions=2, device=accelerator)
        assert_certified(name, model.fit(np.tile(X, (60, 1)), np.tile(y, 60)), entry)


@pytest.mark.parametrize("flaw", ["duplicate", "collinear", "constant", "too few rows"])
def test_lost_rank_gives_the_answer_of_least_norm_and_a_warning(flaw, device):
    X, y = regression(4 if flaw == "too few rows" else 1500)
    X[:, 4] = {"duplicate": X[:, 0], "collinear": 3 * X[:, 1] - X[:, 2] + 7}.get(flaw, 0.1)
    with pytest.warns(LinAlgWarning, match="rank"):
        model = gg.LinearRegression(device=device).fit(X, y)
    centred = X - X.mean(axis=0)
    expected, _, rank, _ = np.linalg.lstsq(centred, y - y.mean(), rcond=1e-10)
    assert model.rank_ == rank and gap(model.coef_, expected) < 1e-10
    assert gap(model.predict(X), centred @ expected + y.mean()) < 1e-10


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_any_units_and_conditioning_give_the_exact_fit(seed, dtype):
    generator = np.random.default_rng(seed)
    rows, width = generator.integers(40, 3000), generator.integers(2, 20)
    weakest = np.finfo(dtype).eps ** generator.uniform(0, 0.45)
    turn = np.linalg.qr(generator.normal(size=(width, width)))[0]
    plain = generator.normal(size=(rows, width)) * np.geomspace(1, weakest, width) @ turn
    units = 2.0 ** generator.integers(-30, 30, width)
    X = ((plain + generator.normal(0, 3, width)) * units).astype(dtype)
    noise = 10 ** generator.uniform(-6, 0) * generator.normal(size=rows)
    y = (plain @ generator.normal(size=width) + noise).astype(dtype)
    centred = X / units - (X / units).mean(axis=0)
    expected = np.linalg.lstsq(centred, y - y.astype(float).mean())[0]
    model = gg.LinearRegression(device="cpu").fit(X, y)
    # One pass may lose three digits. The oracle itself loses as many as the condition number has.
    limit = 1e3 * np.finfo(dtype).eps + 100 * np.finfo(float).eps / weakest
    assert model.rank_ == width and gap(model.coef_ * units, expected) < limit


def test_float32_rows_far_from_zero_lose_nothing_more(device):
    X, y = regression(width=32, dtype="float32")
    X += 20_000
    expected = linear_model.LinearRegression().fit(X.astype(float), y.astype(float))
    model = gg.LinearRegression(device=device).fit(X, y)
    assert gap(model.coef_, expected.coef_) < 1e-5
    assert gap(model.predict(X), expected.predict(X.astype(float))) < 1e-5


@pytest.mark.parametrize("offset", [3e7, 1e12])
def test_a_target_that_float32_rows_round_away_gets_a_warning(offset):
    (X, y), model = regression(), gg.LinearRegression(device="cpu")
    with pytest.warns(DataConversionWarning, match="y.* is read as float32"):
        model.fit(X.astype("float32"), y + offset)
    model.fit(X, y + offset).fit(X.astype("float32"), np.full(len(X), offset + 0.1))


def test_a_constant_target_has_no_slopes():
    model = gg.LinearRegression(device="cpu").fit(regression()[0], np.full(2500, 0.1))
    assert not model.coef_.any() and model.intercept_ == 0.1


def test_a_bad_target_is_named(device):
    X, y = regression()
    y[1200] = np.inf
    with pytest.raises(gg.InputError, match=r"y.* 1 infinite value, first in row 1200"):
        gg.LinearRegression(device=device).fit(X, y)
    with pytest.raises(gg.InputError, match="y has 7 rows, but X has 2500"):
        gg.LinearRegression(device=device).fit(X, y[:7])
