"""Poisson, gamma and Tweedie regression against scikit-learn and statsmodels."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn import datasets, linear_model, metrics
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold

import gpugnok as gg
from gpugnok.algos.linear import hessians
from tests.support.linear_samples import fitted_bits, gap, regression, uneven_weights
from tests.support.samples import with_fault

pytestmark = pytest.mark.filterwarnings("error")

DIABETES, PROGRESSION = datasets.load_diabetes(return_X_y=True, scaled=False)
FAMILIES = [
    ("PoissonRegressor", {}),
    ("GammaRegressor", {}),
    ("TweedieRegressor", {}),
    ("TweedieRegressor", {"power": 1.5}),
    ("TweedieRegressor", {"power": 3}),
    ("TweedieRegressor", {"power": 1, "link": "identity"}),
]


def claims(rows=2500):
    """Features, counts, and the logarithms of their exposures."""
    X, generator = regression(rows)[0], np.random.default_rng(1)
    offset = np.log(generator.uniform(0.1, 10, rows))
    rates = np.exp((X - X.mean(axis=0)) @ [0.3, -0.5, 0, 0.2, 0] - 1)
    return X, generator.poisson(rates * np.exp(offset)).astype(float), offset


@pytest.mark.parametrize(("name", "family"), FAMILIES, ids=str)
@pytest.mark.parametrize("alpha", [0, 0.01])
def test_it_matches_scikit_learn_on_real_data(name, family, alpha):
    X, y, weights = DIABETES, PROGRESSION, uneven_weights(len(DIABETES))
    X = X[:, :2] if family.get("link") == "identity" else X  # whose means then stay positive
    ours = getattr(gg, name)(alpha=alpha, tol=1e-8, **family, device="cpu").fit(X, y, weights)
    theirs = getattr(linear_model, name)(alpha=alpha, solver="newton-cholesky", tol=1e-11, **family)
    theirs.fit(X, y, weights)
    assert gap(ours.coef_, theirs.coef_) < 1e-6 and gap(ours.predict(X), theirs.predict(X)) < 1e-7
    assert ours.score(X, y, weights) == pytest.approx(theirs.score(X, y, weights), abs=1e-7)


@pytest.mark.parametrize("power", [0, 1, 1.5, 2])
@pytest.mark.parametrize("unit", [1e-6, 1e6])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_default_tolerance_suits_targets_in_any_unit(power, unit, dtype):
    X, model = DIABETES.astype(dtype), gg.TweedieRegressor(power=power, alpha=0, device="cpu")
    expected = model.fit(DIABETES, PROGRESSION).predict(DIABETES)
    assert gap(model.fit(X, unit * PROGRESSION).predict(X) / unit, expected) < 1e-4


@pytest.mark.parametrize("power", [0, 1, 1.5, 2])
@pytest.mark.parametrize("intercept", [True, False])
def test_offsets_weights_and_the_summary_match_statsmodels(power, intercept, tmp_path):
    api = pytest.importorskip("statsmodels.api")
    X, y, weights = DIABETES[:, 1:], PROGRESSION, 0.5 + uneven_weights(len(DIABETES))
    offset, design = np.log(DIABETES[:, 0]), api.add_constant(X) if intercept else X
    families, log = api.families, api.families.links.Log()
    family = {0: families.Gaussian(), 1: families.Poisson(), 2: families.Gamma(log)}.get(
        power, families.Tweedie(log, 1.5)
    )
    theirs = api.GLM(y, design, family, offset, var_weights=weights).fit(tol=1e-12)
    ours = gg.PoissonRegressor() if power == 1 else gg.TweedieRegressor(power=power)
    ours.set_params(alpha=0, tol=1e-9, fit_intercept=intercept, device="cpu")
    ours.fit(X, y, weights, offset=offset).save(tmp_path / "model")
    loaded = gg.load(tmp_path / "model", "cpu")
    table = loaded.summary()
    assert gap(loaded.predict(X, offset=offset), theirs.fittedvalues) < 1e-6
    np.testing.assert_allclose(table["std_error"], theirs.bse, rtol=1e-6)
    np.testing.assert_allclose(table["p_value"], theirs.pvalues, atol=1e-5)
    assert gap(table["upper"], theirs.conf_int()[:, 1]) < 1e-6


@pytest.mark.parametrize("power", [0, 1, 1.5])
@pytest.mark.parametrize("largest", [2500, 0], ids=["matrix", "diagonal"])
def test_the_elastic_net_meets_its_optimality_conditions(power, largest, monkeypatch):
    monkeypatch.setattr(hessians, "LARGEST_MATRIX", largest)
    X, y, offset = claims()
    X = np.column_stack([X, np.eye(4)[np.arange(len(X)) % 4]])
    model = gg.TweedieRegressor(power=power, alpha=0.05, l1_ratio=0.8, tol=1e-9, device="cpu")
    means, coef = model.fit(X, y, offset=offset).predict(X, offset=offset), model.coef_
    residuals = (means - y) * (means ** (1 - power) if power else 1)
    slopes = residuals @ X / len(X) + 0.01 * coef
    assert abs(residuals.mean()) < 1e-8 and 0 < np.count_nonzero(coef) < len(coef)
    assert np.abs(slopes + 0.04 * np.sign(coef))[coef != 0].max() < 1e-7
    assert np.abs(slopes[coef == 0]).max() <= 0.04


def test_offsets_give_the_same_bits_at_any_split_and_survive_a_fault(accelerator):
    X, y, offset = claims()

    def fit(device, partitions=1):
        model = gg.PoissonRegressor(alpha=0, tol=1e-9, device=device, partitions=partitions)
        return model.fit(X, y, offset=offset)

    one, three = fit(accelerator), fit(accelerator, 3)
    assert fitted_bits(one) == fitted_bits(three)
    assert gap(one.predict(X, offset=offset), fit("cpu").predict(X, offset=offset)) < 1e-8
    assert gap(with_fault("oom", 6, lambda: fit(accelerator)).coef_stderr_, one.coef_stderr_) < 1e-8


def test_the_gaussian_family_with_a_log_link_matches_statsmodels():
    api = pytest.importorskip("statsmodels.api")
    family = api.families.Gaussian(api.families.links.Log())
    theirs = api.GLM(PROGRESSION, api.add_constant(DIABETES), family).fit(tol=1e-12)
    ours = gg.TweedieRegressor(link="log", alpha=0, tol=1e-8, device="cpu")
    assert gap(ours.fit(DIABETES, PROGRESSION).coef_, theirs.params[1:]) < 1e-6
    np.testing.assert_allclose(ours.coef_stderr_, theirs.bse[1:], rtol=1e-6)


def test_a_far_cell_that_agrees_changes_nothing():
    X, y, _ = claims()
    expected = gg.PoissonRegressor(alpha=0, device="cpu").fit(X, y).coef_
    X, y = np.vstack([X, [0, 1e9, 0, 0, 0]]), np.append(y, 0)
    assert gap(gg.PoissonRegressor(alpha=0, device="cpu").fit(X, y).coef_, expected) < 1e-3


def test_a_level_with_no_events_has_no_finite_coefficient():
    X, y, _ = claims()
    X[:, 0] = (y == 0) & (np.arange(len(y)) % 9 == 0)
    with pytest.warns(ConvergenceWarning, match="set apart some rows"):
        model = gg.PoissonRegressor(alpha=0, device="cpu").fit(X, y)
    assert model.summary()["std_error"].null_count == 6


def test_a_perfect_fit_converges_and_a_warm_start_stays_there():
    X = claims()[0]
    y = np.exp(X @ [0.1, 0.2, 0, 0, -0.1])
    model = gg.GammaRegressor(alpha=0, warm_start=True, device="cpu").fit(X, y)
    assert gap(model.predict(X), y) < 1e-9 and model.fit(X, y).n_iter_ == 1


def test_a_dataset_names_the_offsets_column_for_later_rows(tmp_path):
    X, y, offset = claims()
    frame = pa.table({**dict(zip("abcde", X.T, strict=True)), "y": y, "exposure": offset})
    expected = gg.PoissonRegressor(device="cpu").fit(X, y, offset=offset)
    data = gg.Dataset(frame[:1500], label="y", offset="exposure", device="cpu").append(frame[1500:])
    gg.PoissonRegressor().fit(data).save(tmp_path / "model")
    model = gg.load(tmp_path / "model", "cpu")
    for rows in (data, frame):
        np.testing.assert_allclose(model.predict(rows), expected.predict(X, offset=offset))
    np.testing.assert_allclose(model.predict(frame, offset=0), expected.predict(X))
    with pytest.raises(gg.InputError, match="column 'exposure', which X does not have"):
        model.predict(frame.drop_columns("exposure"))
    with pytest.raises(gg.InputError, match="LinearRegression takes no offset"):
        gg.LinearRegression().fit(data)


@pytest.mark.parametrize("scoring", [None, "r2"])
@pytest.mark.parametrize("with_offset", [True, False])
def test_a_search_trains_and_scores_with_the_offsets(scoring, with_offset):
    (X, y, offset), folds = claims(), KFold(2)
    offset = offset * with_offset
    model = gg.PoissonRegressor(alpha=0.1, tol=1e-8, device="cpu")
    search = gg.GridSearch(model, {"alpha": [0.1]}, scoring=scoring, cv=folds)
    search.fit(X, y, offset=offset if with_offset else None)
    scores = []
    for train, test in folds.split(X):
        model.fit(X[train], y[train], offset=offset[train])
        means = model.predict(X[test], offset=offset[test])
        scores.append(metrics.d2_tweedie_score(y[test], means, power=int(scoring is None)))
    assert search.best_score_ == pytest.approx(np.mean(scores), abs=1e-7)
    assert gap(search.best_estimator_.coef_, model.fit(X, y, offset=offset).coef_) < 1e-7


@pytest.mark.parametrize("alpha", ["0", "GRID(0, 100)"])
def test_in_sql_the_offset_is_the_last_argument(alpha, tmp_path):
    pytest.importorskip("duckdb")
    api = pytest.importorskip("statsmodels.api")
    X, y, offset = claims()
    theirs = api.GLM(y, api.add_constant(X[:, :2]), api.families.Poisson(), offset).fit()
    pytest.importorskip("pyarrow.parquet").write_table(
        pa.table({"o": offset, "a": X[:, 0], "b": X[:, 1], "y": y}), tmp_path / "t.parquet"
    )
    with gg.connect(device="cpu") as gate:
        gate.sql(f"CREATE TABLE t AS FROM '{tmp_path}/t.parquet'")
        gate.sql(
            f"CREATE MODEL m TYPE 'poisson_regression' OPTIONS (label = 'y', offset = 'o',"
            f" alpha = {alpha}, test_fraction = 0) AS FROM t"
        )
        gate.sql(f"EXPORT MODEL m TO '{tmp_path}/m'")
        gate.sql(f"IMPORT MODEL n FROM '{tmp_path}/m'")
        found = gate.sql("SELECT m(a, b, o), n(a, b, o) FROM t").columns
        errors = gate.sql("SELECT standard_error FROM weights('m')").column(0)
    np.testing.assert_allclose(found, [theirs.fittedvalues] * 2, rtol=1e-4)
    np.testing.assert_allclose(errors, np.roll(theirs.bse, -1), rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "y", "offset", "message"),
    [
        (gg.PoissonRegressor(), [1, 2, -1], None, "y holds -1.*0 or more"),
        (gg.PoissonRegressor(), [0, 0, 0], None, "no value above 0"),
        (gg.GammaRegressor(), [1, 2, 0], None, "y holds 0.*above 0"),
        (gg.GammaRegressor(), np.ones((3, 2)), None, "1d array"),
        (gg.GammaRegressor(), [1, np.nan, 3], 0, "y has 1 NaN"),
        (gg.PoissonRegressor(), [1, 2, 3], [0, -np.inf, 0], "offset is -inf in row 1"),
        (gg.PoissonRegressor(), [1, 2, 3], [0, 0], "offset has shape"),
        (gg.GammaRegressor(), [1, 2, 3], [0, 5000, 0], "log scale"),
    ],
)
def test_bad_targets_and_offsets_are_refused(model, y, offset, message):
    with pytest.raises(gg.InputError, match=message):
        model.set_params(device="cpu").fit(np.eye(3), y, offset=offset)
