"""Ridge, lasso and elastic net against scikit-learn, and against their optimality conditions."""

import numpy as np
import pyarrow as pa
import pytest
from scipy import optimize
from sklearn import datasets, linear_model, model_selection
from sklearn.exceptions import ConvergenceWarning

import gpugnok as gg
from gpugnok.algos.linear import moments
from tests.support.linear_samples import gap, one_hot, regression, uneven_weights
from tests.support.samples import traffic

pytestmark = pytest.mark.filterwarnings("error")

DIABETES = datasets.load_diabetes(return_X_y=True, scaled=False)
TIGHT = {"tol": 1e-14, "max_iter": 10**6}


def violation(model, X, y, weights=None):
    """How far the optimality conditions are from holding, as a correlation with the target."""
    X, y = X.astype(float), y.astype(float)
    shares = np.ones(len(X)) / len(X) if weights is None else weights / weights.sum()
    residuals, b = y - X @ model.coef_ - model.intercept_, model.coef_
    if model.fit_intercept:
        assert abs(shares @ residuals) < 1e-6 * y.std()
        X, y = X - shares @ X, y - shares @ y
    l1, l2 = model.alpha * model.l1_ratio, model.alpha * (1 - model.l1_ratio)
    pull = shares * residuals @ X - l2 * b
    at_zero = (pull if model.positive else np.abs(pull)) - l1
    excess = np.where(b == 0, at_zero, np.abs(pull - l1 * np.sign(b)))
    return (excess / np.sqrt((shares @ X**2 + l2 + 1e-300) * (shares @ y**2))).max()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Ridge", {"alpha": 300.0}),
        ("Ridge", {"fit_intercept": False}),
        ("Lasso", {"alpha": 8.0}),
        ("Lasso", {"alpha": 0.01}),
        ("Lasso", {"alpha": 3.0, "fit_intercept": False}),
        ("Lasso", {"positive": True}),
        ("ElasticNet", {"alpha": 20.0}),
        ("ElasticNet", {"l1_ratio": 0.1, "positive": True}),
    ],
)
def test_it_matches_scikit_learn_on_real_data(name, settings, weighted):
    (X, y), weights = DIABETES, uneven_weights(442) if weighted else None
    ours = getattr(gg, name)(**settings, device="cpu").fit(X, y, weights)
    theirs = getattr(linear_model, name)(**settings, **TIGHT).fit(X, y, weights)
    assert gap(ours.coef_, theirs.coef_) < 1e-9 and gap(ours.predict(X), theirs.predict(X)) < 1e-9
    np.testing.assert_array_equal(ours.coef_ == 0, theirs.coef_ == 0)
    assert ours.report_.to_dict()["converged"] and getattr(ours, "dual_gap_", 0) < 1e-7


@pytest.mark.parametrize("name", ["Ridge", "Lasso", "ElasticNet"])
def test_it_takes_scikit_learns_parameters_with_their_defaults(name):
    theirs = getattr(linear_model, name)().get_params()
    assert theirs.items() <= getattr(gg, name)().get_params().items()


@pytest.mark.parametrize("model", [gg.LinearRegression(), gg.Ridge(500.0)], ids=str)
def test_positive_gives_non_negative_least_squares(model):
    X, y = (part - part.mean(axis=0) for part in DIABETES)
    stacked = np.vstack([X, np.sqrt(model.alpha) * np.eye(10)])
    expected, _ = optimize.nnls(stacked, np.append(y, np.zeros(10)))
    found = model.set_params(positive=True, device="cpu").fit(*DIABETES).coef_
    assert gap(found, expected) < 1e-11 and np.array_equal(found == 0, expected == 0)


@pytest.mark.parametrize("seed", range(60))
def test_converged_means_optimal_on_awkward_tables(seed):
    """One-hot, repeated, nearly collinear and constant columns, any units, and few rows."""
    generator = np.random.default_rng(seed)
    X, y = one_hot(generator.choice([25, 60, 1500]), seed=seed)
    near = X[:, :3] @ generator.normal(size=(3, 4)) + generator.normal(0, 1e-3, (len(X), 4))
    noise = generator.normal(size=(len(X), generator.choice([0, 300])))
    X = np.hstack([X, near, X[:, [0, 4]], 1 - X[:, [5]], np.full((len(X), 1), 3.0), noise])
    X *= 10.0 ** generator.integers(-3, 4, X.shape[1]) if seed % 2 else 1
    weights = uneven_weights(len(X)) if seed % 3 == 0 else None
    model = gg.ElasticNet(
        10 ** generator.uniform(-5, 0),
        l1_ratio=generator.choice([1, 1, 0.999, 0.5, 0.01]),
        fit_intercept=seed % 5 > 0,
        positive=seed % 7 == 0,
        device="cpu",
    ).fit(X, y, weights)
    assert violation(model, X, y, weights) < 1e-9
    assert not model.positive or model.coef_.min() >= 0


def test_the_least_penalty_that_removes_every_column_leaves_exact_zeros():
    X, y = DIABETES
    most = np.abs((y - y.mean()) @ (X - X.mean(axis=0))).max() / len(X)
    assert not gg.Lasso(most, device="cpu").fit(X, y).coef_.any()
    assert gg.Lasso(most * (1 - 1e-9), device="cpu").fit(X, y).sparse_coef_.nnz == 1


def test_a_fit_that_stops_short_says_so_and_a_warm_start_goes_on():
    X, y = regression(60, 400)
    model = gg.Lasso(1e-4, max_iter=1, warm_start=True, device="cpu")
    with pytest.warns(ConvergenceWarning, match="max_iter=1 "):
        model.fit(X, y)
    assert not model.report_.to_dict()["converged"] and violation(model, X, y) > 1e-9
    short = model.dual_gap_
    assert violation(model.set_params(max_iter=1000).fit(X, y), X, y) < 1e-12
    assert model.dual_gap_ < 1e-6 * short and model.fit(X, y).n_iter_ == 1
    assert model.fit(*DIABETES).coef_.shape == (10,)


@pytest.mark.parametrize("ratio", [1, 0.01])
def test_a_wide_table_needs_no_matrix_of_its_columns(ratio):
    generator = np.random.default_rng(0)
    X = generator.normal(size=(30, 40_000))
    y = X[:, :3].sum(axis=1)
    model = gg.ElasticNet(0.05, l1_ratio=ratio, device="cpu").fit(X, y)
    assert violation(model, X, y) < 1e-11
    assert (np.count_nonzero(model.coef_) < 30) == (ratio == 1)


@pytest.mark.parametrize(
    ("name", "alpha"), [("Ridge", np.array([1.0, 900.0, 1.0])), ("Lasso", 0.5), ("ElasticNet", 0.5)]
)
def test_several_targets_share_the_pass(name, alpha, tmp_path):
    X, y = regression()
    Y = np.column_stack([y, np.sin(y) + X[:, 1], -y])
    gg_kind, their_kind = getattr(gg, name), getattr(linear_model, name)
    ours, theirs = gg_kind(alpha, device="cpu").fit(X, Y), their_kind(alpha, **TIGHT).fit(X, Y)
    assert traffic(ours)["passes"] == 2 + 1
    ours.save(tmp_path / "model")
    for model in (ours, gg.load(tmp_path / "model", "cpu")):
        assert gap(model.coef_, theirs.coef_) < 1e-10
        assert gap(model.predict(X), theirs.predict(X)) < 1e-10
    column = gg_kind(device="cpu").fit(X, Y[:, :1])
    assert gap(column.predict(X), their_kind(**TIGHT).fit(X, Y[:, :1]).predict(X)) < 1e-10


def test_ridge_needs_an_alpha_for_each_target():
    with pytest.raises(gg.InputError, match="alpha has 2 values, for 1 targets"):
        gg.Ridge([1, 2]).fit(*DIABETES)


@pytest.mark.parametrize("kind", [gg.Ridge, gg.Lasso, gg.ElasticNet])
def test_moments_and_batches_give_the_fit_of_the_rows(kind):
    (X, y), weights, stream = DIABETES, uneven_weights(442), kind(device="cpu")
    parts = [(X[at::3], y[at::3], weights[at::3]) for at in range(3)]
    total = sum(gg.Moments.of(x, t, sample_weight=w, device="cpu") for x, t, w in parts)
    for part in parts:
        stream.partial_fit(*part)
    expected = kind(device="cpu").fit(X, y, weights)
    for model in (stream, kind().fit(total)):
        assert gap(model.coef_, expected.coef_) < 1e-10
        assert gap(model.intercept_, expected.intercept_) < 1e-10


def test_a_search_sums_each_fold_once(monkeypatch):
    (X, y), folds, summed = DIABETES, model_selection.KFold(3), []
    real = moments.gram_matrix
    monkeypatch.setattr(moments, "gram_matrix", lambda *a, **k: summed.append(1) or real(*a, **k))
    grid = {"alpha": [0.1, 3.0, 30.0], "l1_ratio": [0.3, 1.0]}
    ours = gg.GridSearch(gg.ElasticNet(device="cpu"), grid, cv=folds).fit(X, y)
    theirs = model_selection.GridSearchCV(linear_model.ElasticNet(**TIGHT), grid, cv=folds).fit(
        X, y
    )
    assert len(summed) == 3 + 1  # the last is the refit
    assert gap(*(search.cv_results_["mean_test_score"] for search in (ours, theirs))) < 1e-9


def test_float32_rows_are_summed_again_only_if_the_chosen_columns_need_it():
    X, y = regression(dtype="float32")
    X = np.column_stack([X, X[:, 0] + np.random.default_rng(1).normal(0, 3e-3, len(X))])
    X, y = X.astype("float32"), (y + 300 * (X[:, 5] - X[:, 0])).astype("float32")
    for alpha, passes in [(0.3, 1), (1e-5, 2)]:
        model = gg.Lasso(alpha, device="cpu").fit(X, y)
        exact = gg.Lasso(alpha, device="cpu").fit(X.astype(float), y.astype(float))
        assert traffic(model)["passes"] == 2 + passes and gap(model.coef_, exact.coef_) < 1e-5


@pytest.mark.parametrize(
    ("name", "options", "peer"),
    [
        ("ridge", "alpha = 40", linear_model.Ridge(40)),
        ("lasso", "alpha = 2", linear_model.Lasso(2, **TIGHT)),
        ("elastic_net", "l1_ratio = 0.9", linear_model.ElasticNet(l1_ratio=0.9, **TIGHT)),
    ],
)
def test_sql_penalises_the_standardised_columns(name, options, peer):
    pytest.importorskip("duckdb")
    (X, y), names = DIABETES, [f"x{at}" for at in range(10)]
    peer.fit((X - X.mean(axis=0)) / X.std(axis=0), y)
    with gg.connect() as gate:
        gate.register("t", pa.table({**dict(zip(names, X.T, strict=True)), "y": y}))
        gate.sql(f"CREATE MODEL m TYPE '{name}' OPTIONS ({options}, label = 'y') AS FROM t")
        found = gate.sql("FROM weights('m')")
    assert gap(found["weight"].to_numpy()[:-1], peer.coef_ / X.std(axis=0)) < 1e-9
    assert found["standard_error"].null_count == 11
