"""Linear models on sparse rows: the optimum, at a cost that follows the non-zeros."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from scipy import sparse
from sklearn import linear_model
from sklearn.base import clone

import gpugnok as gg
from gpugnok.algos.linear import directions
from gpugnok.doctor.checks import sparse as checks
from gpugnok.doctor.parity import difference, place, run_ops
from gpugnok.engine.memory.sparse_rows import SparseRows
from gpugnok.ops.linear.gram import Gram
from gpugnok.ops.linear.sparse import SparseGram, SparseLossAndGradient
from gpugnok.testing import inject_fault
from tests.support.every_model import bits


def words(rows, width, length=12, dtype="float64"):
    """Rows like TF-IDF's, with a few common columns and many rare ones, and a linear score."""
    generator = np.random.default_rng(width)
    columns = (width * generator.random(rows * length) ** 3).astype(np.int32)
    values = generator.uniform(0.1, 0.6, rows * length).astype(dtype)
    X = sparse.csr_array(
        (values, columns, length * np.arange(rows + 1, dtype=np.int32)), (rows, width)
    )
    X.sum_duplicates()
    return X, X @ generator.normal(0, 2, width) + generator.normal(size=rows)


@pytest.fixture
def never_expanded(monkeypatch):
    monkeypatch.setattr(SparseRows, "read_into", lambda *_: pytest.fail("rows were expanded"))


@pytest.mark.parametrize("shape", checks.SHAPES, ids=str)
def test_sparse_passes_give_what_the_dense_ones_do_in_float64(shape):
    values, weights = (a if a is None else a.astype("float64") for a in checks.sparse_sample(shape))
    ops = checks.every_op(values, shape.k)

    def dense(op):
        if isinstance(op, SparseGram):
            own = op.stored
            return Gram(own.shift + op.rest[:-1] / own.shrink, own.shrink, own.scale, pair=own.pair)
        return op.dense if isinstance(op, SparseLossAndGradient) else op

    found = run_ops(ops, checks.place(values, weights, shape.k, "cpu"))
    expected = run_ops([dense(op) for op in ops], place(values, weights, shape.k, "cpu"))
    for op, ours, theirs in zip(ops, found, expected, strict=True):
        for pair in zip(ours, theirs, strict=True):
            assert difference(*pair, 1e-12) is None, type(op)


@pytest.mark.parametrize(("width", "classes"), [(300, 2), (4000, 2), (4000, 3)])
def test_logistic_regression_reaches_scikit_learns_optimum(width, classes, never_expanded):
    X, score = words(2500, width)
    y = np.searchsorted(np.quantile(score, np.arange(1, classes) / classes), score)
    weights = np.arange(len(y)) % 3
    theirs = linear_model.LogisticRegression(solver="newton-cg", tol=1e-10).fit(X, y, weights)
    ours, cut = (
        gg.LogisticRegression(tol=1e-7, device="cpu", partitions=partitions).fit(X, y, weights)
        for partitions in (1, 3)
    )
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-4)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-4)
    assert bits(cut) == bits(ours)


def test_a_column_that_is_constant_or_far_from_zero_loses_no_digits():
    X, y = words(2500, 200)
    stamps = 1.7e9 + np.arange(len(y))
    X = sparse.hstack([X, np.column_stack([stamps, np.full(len(y), 0.1)])], "csr")
    ours, dense = (gg.LinearRegression(alpha=1.0, device="cpu").fit(x, y) for x in (X, X.toarray()))
    np.testing.assert_allclose(ours.coef_, dense.coef_, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "settings", "rows"),
    [
        ("Ridge", {"alpha": 0.5}, 1500),
        ("Ridge", {"alpha": [0.5, 3.0], "fit_intercept": False}, 1500),
        ("Lasso", {"alpha": 1e-3}, 1500),
        ("ElasticNet", {"alpha": 1e-3}, 1500),
        ("LinearRegression", {}, 600),
        ("PoissonRegressor", {"alpha": 1e-3}, 1500),
    ],
)
@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
def test_wide_regressions_agree_with_scikit_learn(name, settings, rows, never_expanded, tmp_path):
    X, y = words(rows, 3000)
    y = np.column_stack([y, np.sin(y)]) if np.ndim(settings.get("alpha")) else np.abs(y)
    weights = 1 + np.arange(rows) % 3
    more = {} if name == "LinearRegression" else {"max_iter": 5000}
    theirs = getattr(linear_model, name)(**settings, **more, tol=1e-11).fit(X, y, weights)
    ours, cut = (
        getattr(gg, name)(**settings, **more, tol=1e-7, device="cpu", partitions=partitions)
        for partitions in (1, 2)
    )
    assert bits(ours.fit(X, y, weights)) == bits(cut.fit(X, y, weights))
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-3)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-3)
    if name in ("Lasso", "ElasticNet"):
        assert np.array_equal(ours.coef_ == 0, theirs.coef_ == 0)
    ours.save(tmp_path / "model")
    assert np.array_equal(gg.load(tmp_path / "model").predict(X), ours.predict(X))
    assert ours.summary()["p_value"].null_count == len(ours.summary())


def test_what_wide_sparse_rows_cannot_have_is_refused():
    X, y = words(50_000, 300_000, 2)
    with pytest.raises(gg.InputError, match="positive=True takes at most 2,500 sparse columns"):
        gg.Lasso(positive=True, device="cpu").fit(X, y)
    for fit in (gg.PCA(2, device="cpu").fit, partial(gg.Moments.of, device="cpu")):
        with pytest.raises(gg.InputError, match="the moments of 300,000 sparse columns need"):
            fit(X)


def test_a_wide_fit_allocates_less_than_twice_the_matrix(never_expanded, monkeypatch):
    # This is a million rows and columns in small, so the optimiser's budget shrinks with it.
    monkeypatch.setattr(directions, "_PAIRS_BYTES", directions._PAIRS_BYTES * 6 // 100)
    X, score = words(60_000, 60_000, 30, "float32")
    model = gg.LogisticRegression(device="cpu")
    model.fit(X[:50], score[:50] > 0)
    tracemalloc.start()
    try:
        model.fit(X, score > 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * (X.data.nbytes + X.indices.nbytes + X.indptr.nbytes)


REGRESSIONS = [
    gg.Ridge(),
    gg.Lasso(0.002),
    gg.ElasticNet(0.002),
    gg.PoissonRegressor(alpha=0.01, tol=1e-9),
    gg.GammaRegressor(alpha=0.01, l1_ratio=0.5, tol=1e-9),
    gg.TweedieRegressor(power=1.5, alpha=0.01, tol=1e-9),
]


def amounts(rows):
    generator = np.random.default_rng(0)
    X = sparse.random(rows, 30, 0.05, "csr", float, generator)
    return X, generator.gamma(4, np.exp(X @ generator.normal(size=30)) / 4)


@pytest.mark.parametrize("model", REGRESSIONS, ids=lambda model: type(model).__name__)
def test_each_regression_gives_the_dense_fit_with_the_same_bits_at_any_split(model, device):
    X, y = amounts(2100)
    one, three = (clone(model).set_params(device=device, partitions=n).fit(X, y) for n in (1, 3))
    assert np.array_equal(one.coef_, three.coef_) and one.intercept_ == three.intercept_
    dense = clone(model).set_params(device="cpu").fit(X.toarray(), y)
    np.testing.assert_allclose(one.predict(X), dense.predict(X.toarray()), rtol=1e-6)


@pytest.mark.parametrize("model", REGRESSIONS, ids=lambda model: type(model).__name__)
def test_each_regression_survives_a_fault_at_every_launch(model):
    (X, y), model = amounts(200), clone(model).set_params(device="emulated")
    expected = model.fit(X, y).coef_
    for after in range(model.report_.to_dict()["traffic"]["launches"]):
        with (
            pytest.warns(gg.FallbackWarning),
            gg.config_context(on_fault="fallback"),
            inject_fault(("oom", "lost")[after % 2], after),
        ):
            np.testing.assert_allclose(model.fit(X, y).coef_, expected, atol=1e-6)
