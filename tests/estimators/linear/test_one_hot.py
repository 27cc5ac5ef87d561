"""One-hot tables take one pass, and lose nothing by it."""

import warnings

import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import LinAlgWarning
from sklearn import decomposition, linear_model

import gpugnok as gg
from tests.support.linear_samples import fitted_bits, gap, one_hot, uneven_weights
from tests.support.samples import traffic

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("form", ["plain", "weighted", "standardised", "mostly ones"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ridge_and_least_squares_are_exact_in_one_pass(dtype, form):
    X, y = one_hot()
    X = {"standardised": (X - X.mean(0)) / X.std(0), "mostly ones": 1 - X}.get(form, X)
    X, y = X.astype(dtype), y.astype(dtype)
    weights = uneven_weights(len(X)) if form == "weighted" else np.ones(len(X))
    exact = X.astype(float), y.astype(float), weights
    given = weights if form == "weighted" else None
    for ours in (gg.Ridge(device="cpu"), gg.LinearRegression(alpha=1.0, device="cpu")):
        expected = linear_model.Ridge(solver="svd").fit(*exact)
        assert gap(ours.fit(X, y, given).coef_, expected.coef_) < 1e-9
        assert traffic(ours)["passes"] == 2 + 1  # the first two validate and profile the columns

    with pytest.warns(LinAlgWarning, match=f"rank {X.shape[1] - 3}"):
        ours = gg.LinearRegression(device="cpu").fit(X, y, given)
    centred = [part - np.average(part, 0, weights) for part in exact[:2]]
    roots = np.sqrt(weights)
    expected = np.linalg.lstsq(centred[0] * roots[:, None], centred[1] * roots, rcond=1e-9)[0]
    assert gap(ours.coef_, expected) < 1e-8 and traffic(ours)["passes"] == 2 + 1


@pytest.mark.parametrize("count", [12, None])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pca_is_exact_in_one_pass(dtype, count):
    X, _ = one_hot(dtype=dtype)
    ours = gg.PCA(count, device="cpu").fit(X)
    theirs = decomposition.PCA(count, svd_solver="full").fit(X.astype(float))
    kept = slice(count or X.shape[1] - 3)
    np.testing.assert_allclose(ours.singular_values_[kept], theirs.singular_values_[kept], 1e-9)
    assert gap(ours.components_[:12], theirs.components_[:12]) < 1e-8
    assert traffic(ours)["passes"] == 2 + 1


def test_a_number_that_nearly_follows_from_the_indicators_is_still_refined():
    X, y = one_hot()
    within = np.random.default_rng(1).normal(size=len(X))
    X, y = np.column_stack([X, 1e9 * X[:, 3] + within]), y + 5 * within
    with warnings.catch_warnings(action="ignore", category=LinAlgWarning):
        model = gg.LinearRegression(device="cpu").fit(X, y)
    assert model.rank_ == X.shape[1] - 3 and model.coef_[-1] == pytest.approx(5, abs=0.1)


def test_any_split_gives_the_same_bits_and_devices_agree(accelerator):
    (X, y), weights = one_hot(2100, "float32"), uneven_weights(2100)
    X[weights == 0] = 1e38
    one, three = (gg.Ridge(device="cpu", partitions=n).fit(X, y, weights) for n in (1, 3))
    assert fitted_bits(one) == fitted_bits(three)
    assert gap(gg.Ridge(device=accelerator).fit(X, y, weights).coef_, one.coef_) < 1e-10


@pytest.mark.parametrize("model", [gg.Ridge(), gg.ElasticNet(0.01)], ids=str)
def test_sparse_rows_give_the_same_fit(model):
    X, y = one_hot(1501)
    expected = model.set_params(device="cpu").fit(X, y).coef_
    assert gap(model.fit(sparse.csr_array(X), y).coef_, expected) < 1e-9


@pytest.mark.parametrize("form", ["plain", "standardised", "mostly ones"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_glms_hessian_skips_the_zeros_and_gives_statsmodels_errors(dtype, form, monkeypatch):
    api = pytest.importorskip("statsmodels.api")
    generator, weights = np.random.default_rng(0), uneven_weights(3000)
    levels = np.eye(16)[generator.integers(0, 16, 3000)][:, 1:]
    X = np.column_stack([levels, generator.normal(size=3000)])
    y = generator.poisson(np.exp(X @ generator.normal(0, 0.5, 16)))
    X = {"standardised": (X - X.mean(0)) / X.std(0), "mostly ones": 1 - X}.get(form, X)
    X, kept = X.astype(dtype), weights > 0
    monkeypatch.setattr("gpugnok.fallback.linear.gram._add_gram", None)
    one, three = (
        gg.PoissonRegressor(alpha=0, device="cpu", partitions=n).fit(X, y, weights) for n in (1, 3)
    )
    assert fitted_bits(one) == fitted_bits(three)

    design, family = api.add_constant(X[kept].astype(float)), api.families.Poisson()
    expected = api.GLM(y[kept], design, family, var_weights=weights[kept]).fit(tol=1e-12)
    np.testing.assert_allclose(one.summary()["coefficient"], expected.params, atol=1e-3)
    np.testing.assert_allclose(one.summary()["std_error"], expected.bse, rtol=1e-4)


def test_a_device_fits_the_same_glm(accelerator):
    X, y = one_hot(1100, "float32")
    on_cpu, there = (
        gg.LogisticRegression(device=device).fit(X, y > np.median(y))
        for device in ("cpu", accelerator)
    )
    assert gap(there.coef_, on_cpu.coef_) < 1e-3 and there.n_iter_ <= on_cpu.n_iter_ + 1
