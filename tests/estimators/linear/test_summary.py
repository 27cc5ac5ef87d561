"""The coefficient table of least squares, against statsmodels."""

import pickle
import warnings

import numpy as np
import pyarrow as pa
import pytest
from sklearn import datasets
from sklearn.exceptions import NotFittedError

import gpugnok as gg
from tests.support.linear_samples import uneven_weights

X, y = datasets.load_diabetes(return_X_y=True, scaled=False)
INFERENCE = ["std_error", "statistic", "p_value", "lower", "upper"]


def assert_like_statsmodels(table, design, target, weights=1.0, level=0.95):
    api = pytest.importorskip("statsmodels.regression.linear_model")
    with warnings.catch_warnings(action="ignore"):  # of collinear columns
        fit = api.WLS(target, design, weights).fit()
    expected = [fit.params, fit.bse, fit.tvalues, fit.pvalues, *fit.conf_int(1 - level).T]
    for name, values in zip(["coefficient", *INFERENCE], expected, strict=True):
        np.testing.assert_allclose(table[name].to_numpy(), values, rtol=1e-7, err_msg=name)


@pytest.mark.parametrize("collinear", [False, True])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weighted", [False, True])
def test_it_matches_statsmodels_on_real_data(collinear, intercept, weighted):
    rows = np.column_stack([X, X[:, 0] - 2 * X[:, 1]]) if collinear else X
    weights = uneven_weights(len(X)) if weighted else np.ones(len(X))
    with warnings.catch_warnings(action="ignore" if collinear else "error"):
        model = gg.LinearRegression(fit_intercept=intercept, device="cpu").fit(rows, y, weights)
    design, kept = np.column_stack([np.ones((len(X), int(intercept))), rows]), weights > 0
    table = model.summary(0.9)
    assert table.column_names == ["term", "coefficient", *INFERENCE]
    assert table["term"].to_pylist()[:2] == ["intercept", "x0", "x1"][1 - intercept :][:2]
    assert_like_statsmodels(table, design[kept], y[kept], weights[kept], 0.9)


@pytest.mark.parametrize("standardize", [False, True])
def test_terms_have_the_sources_names_and_units(standardize, tmp_path):
    pytest.importorskip("duckdb")
    band = np.array(["low", "mid", "high"])[np.digitize(X[:, 0], [35, 60])]
    with gg.connect() as gate:
        gate.register("t", pa.table({"bmi": X[:, 2], "band": band, "y": y}))
        options = f"label = 'y', standardize = {standardize}"
        gate.sql(f"CREATE MODEL m TYPE 'linear_regression' OPTIONS ({options}) AS FROM t")
        gate.sql(f"EXPORT MODEL m TO '{tmp_path / 'exported'}'")
    model = gg.load(tmp_path / "exported")
    terms = model.summary()["term"].to_pylist()
    assert terms[:2] == ["intercept", "bmi"] and {*terms[2:]} == {"band=low", "band=high"}
    design = np.column_stack([np.ones(len(X)), X[:, 2], *(band == term[5:] for term in terms[2:])])
    assert_like_statsmodels(model.summary(), design, y)
    model.save(tmp_path / "model")
    for copy in (gg.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert copy.summary() == model.summary()


@pytest.mark.parametrize("model", [gg.LinearRegression(), gg.Ridge(0), gg.Lasso(0)], ids=str)
def test_several_targets_each_get_their_rows(model, tmp_path):
    targets = {"progress": y, "sugar": X[:, 9]}
    model.set_params(device="cpu").fit(X[:, :4], pa.table(targets)).save(tmp_path / "model")
    table, design = gg.load(tmp_path / "model").summary(), np.column_stack([y * 0 + 1, X[:, :4]])
    assert table["target"].to_pylist() == ["progress"] * 5 + ["sugar"] * 5
    for at, target in enumerate(targets.values()):
        assert_like_statsmodels(table.slice(5 * at, 5), design, target)


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (gg.LinearRegression(alpha=1.0), 442),
        (gg.LinearRegression(positive=True), 442),
        (gg.LinearRegression(), 11),
        (gg.Ridge(), 442),
        (gg.Lasso(), 442),
    ],
    ids=str,
)
def test_where_the_tests_do_not_hold_they_are_null(model, rows):
    model.set_params(device="cpu").fit(X[:rows], y[:rows])
    table = model.set_params(alpha=0, fit_intercept=False).summary()  # the fit decides
    assert table["coefficient"].to_pylist() == [model.intercept_, *model.coef_]
    assert all(table[name].null_count == 11 for name in INFERENCE)


def test_moments_batches_and_groups_give_the_same_tests():
    design, stream = np.column_stack([np.ones(len(X)), X[:, :4]]), gg.LinearRegression(device="cpu")
    stream.partial_fit(X[:99, :4], y[:99]).partial_fit(gg.Moments.of(X[99:, :4], y[99:]))
    assert_like_statsmodels(stream.summary(), design, y)
    odd = np.arange(len(X)) % 2 == 1
    models = gg.fit_many(gg.LinearRegression(device="cpu"), X[:, :4], y, groups=odd)
    assert_like_statsmodels(models[True].summary(), design[odd], y[odd])


def test_a_released_model_gives_its_table_or_says_what_it_lacks():
    model = gg.LinearRegression(device="cpu").fit(X, y)
    expected = model.summary()
    del model._has_intercept, model._degrees_of_freedom
    assert model.summary() == expected
    del model._summary  # as with encoded columns
    with pytest.raises(gg.InputError, match=r"fitted by gpugnok 0\.1\.0.*fit it again"):
        model.summary()


def test_misuse_is_named():
    with pytest.raises(NotFittedError):
        gg.Ridge().summary()
    with pytest.raises(gg.InputError, match=r"^level must"):
        gg.Ridge(device="cpu").fit(X, y).summary(95)
