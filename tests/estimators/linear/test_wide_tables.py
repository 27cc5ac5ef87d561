"""Least squares and PCA of many columns: by cuBLAS in tiles, or from the rows if they are few."""

import numpy as np
import pytest
from scipy.linalg import LinAlgWarning
from sklearn import decomposition, linear_model

import gpugnok as gg
from gpugnok.algos.linear import few_rows
from gpugnok.kernels.runtime.stream import Stream
from tests.support.linear_samples import assert_alike, fitted_bits, gap, regression, uneven_weights
from tests.support.samples import traffic

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def wide():
    """2,000 columns around three strong factors, and the centred rows' products in float64."""
    generator = np.random.default_rng(0)
    X = generator.normal(size=(2040, 3)) * [1, 0.7, 0.4] @ generator.normal(size=(3, 2000))
    X = (X + generator.normal(5, 1, X.shape)).astype("float32")
    y = X[:, ::9].sum(axis=1) + generator.normal(0, 30, len(X)).astype("float32")
    centred = X - X.mean(axis=0, dtype=float)
    return X, y, centred.T @ centred, centred.T @ y


def test_2000_columns_take_one_pass_of_tiled_products(wide, device, monkeypatch):
    (X, y, products, with_y), tiles, multiply = wide, [], Stream.multiply

    def noting(stream, out, *rest):
        tiles.append(out.shape)
        multiply(stream, out, *rest)

    monkeypatch.setattr(Stream, "multiply", noting)
    model = gg.LinearRegression(alpha=2e4).fit(gg.Dataset(X, y, device=device))
    expected = np.linalg.solve(products + 2e4 * np.eye(2000), with_y)
    assert traffic(model)["passes"] == 1 and gap(model.coef_, expected) < 1e-4
    predicted = (X[:50] - X.mean(axis=0, dtype=float)) @ expected + y.mean(dtype=float)
    assert gap(model.set_params(device=device).predict(X[:50]), predicted) < 1e-5
    if device != "cpu":  # the tiles below the diagonal are left out
        assert 2002**2 / 2 < sum(lines * length for lines, length in tiles) < 0.8 * 2002**2


def test_the_leading_components_of_2000_columns(wide, device):
    X, _, products, _ = wide
    model = gg.PCA(3, device=device).fit(X)
    squares, lines = np.square(model.singular_values_), model.components_
    assert gap(lines @ products, squares[:, None] * lines) < 1e-6
    assert gap(lines @ lines.T, np.eye(3)) < 1e-12
    assert gap(model.explained_variance_ratio_, squares / np.trace(products)) < 1e-6
    assert model.noise_variance_ == pytest.approx(1, abs=0.01)  # so no factor was left out


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weighted", [False, True])
def test_ridge_on_few_rows_matches_scikit_learn_and_the_moments(intercept, weighted, monkeypatch):
    X, y = regression(60, 150)
    Y, weights = np.column_stack([y, np.sin(y)]), uneven_weights(60) if weighted else None
    settings = {"alpha": 30, "fit_intercept": intercept}
    ours = gg.LinearRegression(**settings, device="cpu").fit(X, Y, weights)
    theirs = linear_model.Ridge(**settings, solver="svd").fit(X, Y, weights)
    assert gap(ours.coef_, theirs.coef_) < 1e-11 and gap(ours.predict(X), theirs.predict(X)) < 1e-11
    monkeypatch.setattr(few_rows, "suits", lambda columns: False)
    assert_alike(ours, gg.LinearRegression(**settings, device="cpu").fit(X, Y, weights), 1e-9)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-11)])
@pytest.mark.parametrize("rank", [7, 59])
def test_few_rows_give_the_answer_of_least_norm(rank, dtype, tolerance):
    generator = np.random.default_rng(0)
    exact = generator.normal(size=(60, rank)) @ generator.normal(size=(rank, 400)) + 3
    X, y = exact.astype(dtype), generator.normal(size=60).astype(dtype)
    with pytest.warns(LinAlgWarning, match=f"400 features have rank {rank}:"):
        model = gg.LinearRegression(device="cpu").fit(X, y)
    expected = np.linalg.lstsq(exact - exact.mean(axis=0), y - y.mean(dtype=float), rcond=1e-10)[0]
    assert gap(model.coef_, expected) < tolerance
    assert np.isnan(model.coef_stderr_).all() == (rank == 59)  # no residuals are left to judge by


@pytest.mark.parametrize("wanted", [3, 0.7, None])
@pytest.mark.parametrize("taper", [1, 0.8])
def test_pca_of_few_rows_matches_scikit_learn(wanted, taper):
    X = regression(40, 150)[0] * taper ** np.arange(150)
    ours, theirs = gg.PCA(wanted, device="cpu"), decomposition.PCA(wanted, svd_solver="full")
    assert gap(ours.fit_transform(X), theirs.fit_transform(X)) < 1e-11
    # Centring leaves the fortieth component no variance, and so no direction.
    ours.components_[39:] = theirs.components_[39:]
    assert_alike(ours, theirs, 1e-9)


@pytest.mark.parametrize("count", [1, 2, 30])
def test_identical_rows_have_no_slopes_and_no_variance(count):
    X, y = np.tile(regression(1, 150)[0], (count, 1)), np.arange(count)
    with pytest.warns(LinAlgWarning, match="rank 0"):
        model = gg.LinearRegression(device="cpu").fit(X, y)
    assert not model.coef_.any() and model.intercept_ == pytest.approx(y.mean())
    assert not gg.PCA(1, whiten=True, device="cpu").fit_transform(X).any()


def test_few_rows_cost_no_matrix_of_columns_by_columns():
    """It would take 80 GB."""
    X = np.random.default_rng(0).standard_normal((12, 100_000), np.float32)
    model = gg.LinearRegression(alpha=1e-3, device="cpu").fit(X, X[:, 0])
    assert gap(model.predict(X), X[:, 0]) < 1e-4
    assert gg.PCA(2, device="cpu").fit(X).components_.shape == (2, 100_000)


@pytest.mark.parametrize("model", [gg.LinearRegression(alpha=1.0), gg.PCA(2)], ids=str)
def test_few_rows_give_the_same_bits_anywhere_and_keep_no_moments(model, accelerator, tmp_path):
    X, y = regression(1100, 131)
    weights = 1.0 * (np.arange(1100) % 11 == 0)
    expected = fitted_bits(model.set_params(device="cpu").fit(X[::11], y[::11]))
    model.fit(X, y).set_params(device=accelerator, partitions=2).fit(X, y, weights)
    model.save(tmp_path / "model")
    assert fitted_bits(gg.load(tmp_path / "model")) == expected
    with pytest.raises(gg.InputError, match="keeps no moments"):
        model.partial_fit(X, y)
