"""Trees on tables that break histograms: indicators, large categories, outliers and few rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn import tree
from sklearn.metrics import r2_score, roc_auc_score

import gpugnok as gg
from gpugnok.algos.tree import binning, cuts
from gpugnok.algos.tree.bundling import Usage
from gpugnok.ops.tree.binning import Bin
from tests.support.tree_samples import KINDS, model_of, scores, table, target_of, tree_bits

host_only = pytest.mark.host_only


def one_hot(rows, seed=0):
    """Two categories' indicators, shuffled, two exclusive sparse numbers, and a dense one."""
    generator = np.random.default_rng(seed)
    a, b, side = (generator.integers(0, n, rows) for n in (12, 5, 9))
    sparse = [
        np.where(side == 0, generator.integers(-3, 4, rows), 0),
        np.where(side == 1, b, np.nan),
    ]
    X = np.column_stack([np.eye(12)[a], np.eye(5)[b], *sparse, generator.normal(size=rows)])
    y = a % 3 - (b == 1) + sparse[0] + np.nan_to_num(sparse[1]) + X[:, -1]
    return X[:, generator.permutation(X.shape[1])].astype(np.float32), y


def layouts(monkeypatch):
    found, real = [], binning.Binning.apply_for_training
    monkeypatch.setattr(
        binning.Binning, "apply_for_training", lambda *a: found.append(real(*a)) or found[-1]
    )
    return found


@pytest.mark.parametrize("name", ["forest of classes", "tree of numbers", "binary"])
def test_bundling_changes_no_tree(name, device, monkeypatch):
    X, y = one_hot(2100)
    model, seen = model_of(name, categorical_features=None, device=device), layouts(monkeypatch)
    bundled = tree_bits(model.fit(X, target_of(name, y)))
    monkeypatch.setattr(Usage, "joined", lambda parts: None)
    assert tree_bits(model.fit(X, target_of(name, y))) == bundled
    assert seen[0].n_groups <= 5 and seen[1].n_groups == X.shape[1]


def test_features_that_conflict_outside_the_sample_leave_their_bundle(device, monkeypatch):
    generator = np.random.default_rng(0)
    X = (generator.random((2100, 30)) < 0.04).astype(np.float32)
    y = X @ generator.normal(size=30)
    monkeypatch.setattr(binning, "_MOST_SAMPLE", 150)
    model = gg.DecisionTreeRegressor(max_depth=5, device=device)
    bundled = tree_bits(model.fit(X, y))
    monkeypatch.setattr(Usage, "joined", lambda parts: None)
    assert tree_bits(model.fit(X, y)) == bundled


@host_only
@pytest.mark.parametrize("seed", range(4))
def test_cuts_part_distinct_values_and_even_out_the_rest(seed):
    generator = np.random.default_rng(seed)
    smooth = generator.normal(size=3000)
    lines = [smooth, smooth.round(2), np.maximum(smooth, 0), smooth.round(), 0 * smooth]
    values = np.array(lines + [np.where(generator.random(3000) < 0.3, np.nan, v) for v in lines])
    for line, own in zip(values, cuts.find_cuts(values, None, 30)[0], strict=True):
        known = line[~np.isnan(line)]
        bins, counts = np.searchsorted(own, known), np.unique(known, return_counts=True)[1]
        sizes = np.bincount(bins)
        assert sizes.all() and len(sizes) == min(len(counts), 30) == np.isfinite(own).sum() + 1
        assert np.sort(sizes)[-2:][0] < 1.4 * len(known) / 30 or len(counts) < 30


@host_only
def test_cuts_are_rounded_down_to_the_rows_type():
    generator = np.random.default_rng(0)
    sizes = np.r_[0, 1, 1e-60, 1e300, np.inf, 10 ** generator.uniform(-46, 39, 500)]
    op = Bin(np.array([sizes, -sizes]), None)
    found = op.cuts_for(np.dtype("f4"))
    with np.errstate(over="ignore"):
        higher = np.nextafter(found, np.float32(np.inf))
    assert np.all((found == op.cuts) | (found < op.cuts) & (op.cuts < higher))
    np.testing.assert_array_equal(op.cuts_for(np.dtype("f8")), op.cuts)


def effects(levels, rows_each, seed=0):
    generator = np.random.default_rng(seed)
    effect, codes = generator.normal(size=levels), np.arange(levels).repeat(rows_each)
    frame = pd.DataFrame({"code": [f"c{n}" for n in codes], "x": generator.normal(size=len(codes))})
    return frame, *(effect[codes] + generator.normal(0, 0.3, len(codes)) for _ in range(2))


@host_only
@pytest.mark.parametrize(("levels", "rows_each", "least"), [(600, 40, 0.91), (3000, 30, 0.90)])
def test_a_category_of_many_levels_keeps_its_signal(levels, rows_each, least):
    frame, y, fresh = effects(levels, rows_each)
    assert r2_score(fresh, gg.GradientBoostingRegressor().fit(frame, y).predict(frame)) > least


def test_every_level_of_a_large_category_can_have_its_own_value(device, tmp_path):
    number = np.arange(600).repeat(3)
    frame = pd.DataFrame({"x": np.zeros(1800), "code": [f"c{n}" if n else None for n in number]})
    model = gg.DecisionTreeRegressor(device=device).fit(frame, number % 2)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(gg.load(tmp_path / "model", device).predict(frame), number % 2)
    assert model.feature_importances_.tolist() == [0, 1]


@host_only
def test_past_the_last_part_the_rarest_levels_share_a_bin(monkeypatch):
    monkeypatch.setattr(cuts, "_MOST_PARTS", 2)
    number = np.r_[np.arange(506).repeat(4), np.arange(506, 552).repeat(2)]
    frame = pd.DataFrame({"code": [f"c{n}" for n in number]})
    found = gg.DecisionTreeRegressor().fit(frame, number).predict(frame)
    np.testing.assert_allclose(found, np.where(number < 506, number, 528.5))


@host_only
def test_a_category_of_noise_is_not_learnt(shared_file):
    frame = pd.read_parquet(shared_file("adult.parquet"))
    test, y = frame.pop("is_test").to_numpy(), frame.pop("income")
    frame["noise"] = [f"n{k}" for k in np.random.default_rng(0).integers(0, 200, len(frame))]
    model = gg.GradientBoostingClassifier().fit(frame[~test], y[~test])
    assert roc_auc_score(y[test], model.predict_proba(frame[test])[:, 1]) > 0.927
    assert model.feature_importances_[-1] < 0.05


@pytest.mark.parametrize("outlier", [1e7, 1e12, -1e30])
def test_an_outlying_target_blurs_no_other_row(outlier, device):
    generator = np.random.default_rng(0)
    X = np.column_stack([generator.integers(0, 8, 1100), np.arange(1100) == 7]).astype(float)
    y = np.sin(X[:, 0]) * 3 + generator.normal(0, 0.3, 1100)
    y[7] = outlier
    found = gg.DecisionTreeRegressor(device=device).fit(X, y).predict(X)
    means = pd.Series(y).groupby([*X.T]).transform("mean")
    np.testing.assert_allclose(found, means, rtol=1e-6, atol=1e-5)


@host_only
def test_a_forest_fits_the_other_rows_as_without_an_outlier():
    (X, y), (X_new, y_new) = table(2000), table(2000, seed=1)
    model = gg.RandomForestRegressor(10, random_state=0)
    usual = np.median(np.abs(model.fit(X, y).predict(X_new) - y_new))
    y[5] = 1e12
    assert np.median(np.abs(model.fit(X, y).predict(X_new) - y_new)) < 1.15 * usual
    assert model.predict(X[5:6]) > 1e11


@host_only
@pytest.mark.parametrize("name", ["binary", "softmax", "squared", "poisson"])
def test_narrow_pairs_cost_no_accuracy(name, monkeypatch):
    X, y = table(3000)
    y, model = target_of(name, y), model_of(name, n_estimators=10)
    expected = model.fit(X, y).report_.to_dict()["loss"]
    monkeypatch.setattr("gpugnok.algos.tree.quantization.NARROW_ROWS", 0)
    np.testing.assert_allclose(model.fit(X, y).report_.to_dict()["loss"], expected, rtol=1e-4)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "settings", [{"loss": "absolute_error"}, {"loss": "quantile", "quantile": 0.3}]
)
def test_a_quantile_is_learnt_where_most_residuals_are_zero(settings, sign, device):
    x = (np.arange(1000) >= 900) * 1.0
    model = gg.GradientBoostingRegressor(n_estimators=1, learning_rate=1, device=device, **settings)
    assert model.fit(x[:, None], 10 * sign * x).predict([[0], [1]]).tolist() == [0, 10 * sign]


@host_only
def test_boosting_says_what_it_could_not_do_or_did_not_use():
    x = np.arange(39.0)[:, None]
    with pytest.warns(UserWarning, match="constant; min_samples_leaf asks for 20 of the 39"):
        gg.GradientBoostingClassifier().fit(x, x[:, 0] > 19)
    X, y = table(300)
    with pytest.warns(UserWarning, match="n_iter_no_change=5 has no effect"):
        model = gg.GradientBoostingRegressor(n_estimators=3, n_iter_no_change=5).fit(X, y)
    assert not model.report_.to_dict()["converged"]
    assert "3 (ran all its rounds)" in repr(model.report_)


@pytest.mark.parametrize("kind", [gg.DecisionTreeClassifier, gg.RandomForestClassifier])
def test_one_class_is_fitted(kind, device, tmp_path):
    X = table(50)[0]
    model = kind(device=device, **({"n_estimators": 2} if "Forest" in kind.__name__ else {}))
    model.fit(X, ["only"] * 50).save(tmp_path / "model")
    for copy in (model, gg.load(tmp_path / "model", device)):
        assert copy.predict(X[:2]).tolist() == ["only", "only"]
        assert copy.predict_proba(X[:2]).tolist() == [[1], [1]]


@host_only
def test_nodes_keep_scikit_learns_covers_and_gains():
    generator = np.random.default_rng(0)
    X, weights = generator.integers(0, 30, (2000, 3)).astype(float), generator.uniform(1, 2, 2000)
    y = 50 * np.sin(X[:, 0] / 5) + X[:, 1] + generator.normal(size=2000)
    ours = gg.DecisionTreeRegressor(max_depth=3).fit(X, y, weights)._trees
    theirs = tree.DecisionTreeRegressor(max_depth=3).fit(X, y, weights).tree_
    covers, inner = theirs.weighted_n_node_samples, theirs.children_left > 0
    errors = covers * theirs.impurity
    gains = (errors - errors[theirs.children_left] - errors[theirs.children_right]) * inner
    np.testing.assert_allclose(np.sort(ours.covers), np.sort(covers), rtol=1e-5)
    np.testing.assert_allclose(np.sort(ours.gains), np.sort(gains), rtol=1e-4)


@host_only
@pytest.mark.parametrize("name", KINDS)
def test_a_wide_table_gives_the_same_bits_on_any_threads(name):
    X, y = table(150, 700)
    found = []
    for threads in (1, 3):
        gg.set_config(threads=threads)
        model = model_of(name, device="cpu").fit(X, target_of(name, y))
        found.append((tree_bits(model), scores(model, X).tobytes()))
    assert found[0] == found[1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("tied_columns", [0, 3, 15])
def test_a_short_table_is_cut_between_all_its_values(dtype, tied_columns):
    values = np.random.default_rng(0).lognormal(0, 9, (20, 50)).astype(dtype)
    values[:tied_columns, ::3], values[:tied_columns, 1] = 1, np.nan
    values[-1, 1] = np.nextafter(values[-1, 0], np.inf)
    for line, own in zip(values, cuts.find_cuts(values, None, 255)[0], strict=True):
        distinct, finite = np.unique(line[~np.isnan(line)]).astype(float), own[own < np.inf]
        assert np.all((distinct[:-1] <= finite) & (finite < distinct[1:]))
        np.testing.assert_allclose(own[: len(finite)], (distinct[:-1] + distinct[1:]) / 2, 1e-15)
