"""Limits on leaves and gains, the entropy criterion, and monotonic and interaction constraints."""

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, tree

import gpugnok as gg
from gpugnok.algos.tree import grower
from gpugnok.ops.tree.ensemble import CHILD, FEATURE
from tests.support.samples import traffic, with_fault
from tests.support.tree_samples import model_of, scores, table, target_of, tree_bits

X, Y = table(2300)
DIRECTIONS = [1, -1, 0, 0, 0, 1]
# With fewer values than bins, scikit-learn has the same cuts to choose from.
GRID = np.random.default_rng(0).integers(0, 30, (2000, 4)).astype(float)
SIGNAL = (
    GRID[:, 0] * np.sin(GRID[:, 1] / 4) + GRID[:, 2] + np.random.default_rng(1).gamma(2, 3, 2000)
)
WEIGHTS = np.random.default_rng(2).uniform(0.5, 2, 2000)

CONTROLLED = {
    "leaves": ("squared", {"max_leaf_nodes": 9, "max_depth": None}),
    "leaves of a forest": ("forest of classes", {"max_leaf_nodes": 12, "max_depth": 7}),
    "entropy": ("tree of classes", {"criterion": "entropy", "min_impurity_decrease": 0.004}),
    "monotone": ("quantile", {"monotonic_cst": DIRECTIONS, "max_depth": 4}),
    "sets": ("squared", {"interaction_cst": [[0, 1], [0, 2]], "min_child_weight": 90}),
    "pairs": ("poisson", {"interaction_cst": "pairwise", "max_leaf_nodes": 6}),
    "two classes": ("two classes", {"monotonic_cst": DIRECTIONS, "max_leaf_nodes": 14}),
}


def fit(name, rows=X, **settings):
    y = Y[: len(rows)]
    if name == "two classes":
        return model_of("forest of classes", **settings).fit(rows, y > 1)
    return model_of(name, **settings).fit(rows, target_of(name, y))


def paths(model):
    """The set of columns above each leaf."""
    for number in range(len(model._trees)):
        nodes, waiting = model._trees[number : number + 1].nodes, [(0, frozenset())]
        while waiting:
            at, above = waiting.pop()
            if (child := nodes[at, CHILD]) == at:
                yield above
            else:
                waiting += [(child + side, above | {nodes[at, FEATURE]}) for side in (0, 1)]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Regressor", {"max_leaf_nodes": 2}),
        ("Regressor", {"max_leaf_nodes": 40}),
        ("Regressor", {"max_leaf_nodes": 11, "max_depth": 4}),
        ("Regressor", {"min_impurity_decrease": 0.5}),
        ("Classifier", {"max_leaf_nodes": 25}),
        ("Classifier", {"min_impurity_decrease": 0.003}),
        ("Classifier", {"criterion": "entropy", "max_depth": 4}),
        ("Classifier", {"criterion": "log_loss", "max_leaf_nodes": 20}),
        ("Classifier", {"criterion": "entropy", "min_impurity_decrease": 0.01}),
    ],
    ids=str,
)
def test_a_tree_matches_scikit_learns(kind, settings):
    y = SIGNAL if kind == "Regressor" else np.digitize(SIGNAL, [10, 20, 35])
    ours, theirs = (
        getattr(library, f"DecisionTree{kind}")(min_samples_leaf=5, **settings).fit(
            GRID, y, WEIGHTS
        )
        for library in (gg, tree)
    )
    assert (ours.get_n_leaves(), ours.get_depth()) == (theirs.get_n_leaves(), theirs.get_depth())
    np.testing.assert_allclose(scores(ours, GRID), scores(theirs, GRID), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(ours.feature_importances_, theirs.feature_importances_, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"interaction_cst": [{0, 1}]},
        {"interaction_cst": "pairwise"},
    ],
    ids=str,
)
def test_best_first_boosting_matches_scikit_learns(settings):
    settings = {"max_leaf_nodes": 12, "max_depth": None, **settings}
    ours = gg.GradientBoostingRegressor(n_estimators=8, **settings).fit(GRID, SIGNAL)
    theirs = ensemble.HistGradientBoostingRegressor(max_iter=8, **settings).fit(GRID, SIGNAL)
    np.testing.assert_allclose(ours.predict(GRID), theirs.predict(GRID), rtol=1e-4, atol=1e-4)


def test_monotone_boosting_matches_xgboosts():
    xgboost = pytest.importorskip("xgboost")
    directions, shared = (1, -1, 1, 0), {"n_estimators": 8, "max_depth": 4, "min_child_weight": 30}
    ours = gg.GradientBoostingRegressor(monotonic_cst=directions, **shared).fit(GRID, SIGNAL)
    theirs = xgboost.XGBRegressor(
        monotone_constraints=directions, learning_rate=0.1, reg_lambda=0, n_jobs=1, **shared
    ).fit(GRID, SIGNAL)
    np.testing.assert_allclose(ours.predict(GRID), theirs.predict(GRID), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {"max_depth": 9}) for name in ("tree of numbers", "forest of numbers")),
        *(("two classes", {"max_depth": 9, "criterion": own}) for own in ("gini", "entropy")),
        *(
            (name, {"n_estimators": 12, "max_depth": 6, "learning_rate": 0.5})
            for name in ("binary", "squared", "quantile", "poisson")
        ),
        *(
            ("poisson", {"n_estimators": 12, "max_depth": 6, "loss": own})
            for own in ("huber", "tweedie")
        ),
    ],
)
def test_predictions_are_monotone_on_a_sweep(name, settings):
    def steps(model, column):
        rows = np.repeat(X[:80], 40, axis=0)
        rows[:, column] = np.tile(np.linspace(-3, 3, 40), 80)
        found = scores(model, rows).reshape(80, 40, -1)[..., -1]
        return np.diff(found) * DIRECTIONS[column]

    free, bound = fit(name, **settings), fit(name, monotonic_cst=DIRECTIONS, **settings)
    assert min(steps(free, column).min() for column in (0, 1, 5)) < 0
    assert min(steps(bound, column).min() for column in (0, 1, 5)) >= 0
    assert max(steps(bound, column).max() for column in (0, 1, 5)) > 0


@pytest.mark.parametrize("sign", [1, -1])
def test_missing_values_may_lie_on_either_side_of_a_monotone_column(sign, device):
    rows = np.where(np.arange(90) % 3, np.arange(90.0), np.nan)[:, None]
    y = sign * np.isnan(rows[:, 0])
    model = gg.DecisionTreeRegressor(monotonic_cst=[1], device=device).fit(rows, y)
    np.testing.assert_array_equal(model.predict(rows), y)


@pytest.mark.parametrize(
    ("given", "allowed"),
    [
        ("no_interactions", lambda path: len(path) == 1),
        ("pairwise", lambda path: len(path) <= 2),
        ([[0, 2], [0, 1], [3]], lambda path: any(path <= s for s in ({0, 2}, {0, 1}, {3}, {4, 5}))),
    ],
)
def test_a_path_keeps_to_one_set_of_columns(given, allowed):
    settings = {"n_estimators": 10, "max_depth": 5, "learning_rate": 0.8}
    assert not all(map(allowed, paths(fit("squared", **settings))))
    found = set(paths(fit("squared", interaction_cst=given, **settings)))
    assert all(map(allowed, found)) and len(found) > 2


def test_min_child_weight_is_a_sum_of_hessians():
    settings = {"n_estimators": 1, "min_samples_leaf": 1, "max_depth": None}
    y = np.median(SIGNAL) < SIGNAL  # so each row's first hessian is a quarter

    def least(model):
        return np.unique(scores(model, GRID), axis=0, return_counts=True)[1].min()

    classifier = gg.GradientBoostingClassifier(min_child_weight=9.9, **settings).fit(GRID, y)
    assert least(classifier) == 40
    regressor = gg.GradientBoostingRegressor(min_child_weight=90, **settings)
    assert least(regressor.fit(GRID, 1000 * SIGNAL, np.full(len(y), 3))) == 30
    counts = gg.GradientBoostingRegressor(
        loss="poisson", min_child_weight=24.5 * np.mean(SIGNAL + 50), **settings
    )
    assert least(counts.fit(GRID, SIGNAL + 50)) == 25


@pytest.mark.parametrize("case", CONTROLLED)
def test_kernels_and_partitions_grow_the_same_trees(case, accelerator):
    name, settings = CONTROLLED[case]
    expected = fit(name, device="cpu", **settings)
    assert tree_bits(fit(name, device="cpu", partitions=3, **settings)) == tree_bits(expected)
    found = fit(name, device=accelerator, partitions=2, **settings)
    if name == "poisson":  # each side has its own exponential
        np.testing.assert_array_equal(found._trees.nodes, expected._trees.nodes)
    else:
        assert tree_bits(found) == tree_bits(expected)
        np.testing.assert_array_equal(found._trees.gains, expected._trees.gains)
    np.testing.assert_array_equal(found._trees.depths, expected._trees.depths)


def test_best_first_needs_no_histogram_for_every_leaf(monkeypatch):
    settings = {"max_leaf_nodes": 20, "max_depth": None, "max_bins": 15}
    expected = fit("tree of numbers", device="cpu", **settings)
    monkeypatch.setattr(grower, "_LEAST_TURN_WORDS", 1)
    found = fit("tree of numbers", device="emulated:2", partitions=2, **settings)
    assert tree_bits(found) == tree_bits(expected)


def test_a_fault_at_any_launch_gives_the_same_tree(accelerator):
    settings = {"max_leaf_nodes": 3, "monotonic_cst": DIRECTIONS, "criterion": "entropy"}

    def run():
        return fit(
            "two classes", X[:600], n_estimators=1, max_bins=7, device=accelerator, **settings
        )

    expected = run()
    for after in range(traffic(expected)["launches"]):
        assert tree_bits(with_fault("lost", after, run)) == tree_bits(expected)


FRAME = pd.DataFrame({"age": X[:, 0], "debt": X[:, 1], "town": [f"t{n:.0f}" for n in X[:, 2]]})


@pytest.mark.parametrize(
    ("monotonic", "sets"),
    [
        ({"age": 1, "debt": -1}, [["age", "town"]]),
        ({0: 1, 1: -1}, [{0, 2}]),
        (pd.Series({"debt": -1, "age": 1, "town": 0}), [[0, 2]]),
        (np.array([1, -1, 0]), [(0, "town"), ["debt"]]),
    ],
)
def test_columns_go_by_name_or_position_and_are_saved(monotonic, sets, tmp_path):
    def model(monotonic_cst, interaction_cst):
        return gg.GradientBoostingRegressor(
            n_estimators=4, monotonic_cst=monotonic_cst, interaction_cst=interaction_cst
        )

    expected = model([1, -1, 0], [[0, 2]]).fit(FRAME, Y)
    model(monotonic, sets).fit(FRAME, Y).save(tmp_path / "model")
    loaded = gg.load(tmp_path / "model")
    assert tree_bits(loaded) == tree_bits(expected)
    assert tree_bits(loaded.fit(FRAME, Y)) == tree_bits(expected)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("squared", {"monotonic_cst": {"town": 1}}, "'town', whose categories"),
        ("squared", {"monotonic_cst": {"agee": 1}}, "monotonic_cst names column 'agee'"),
        ("squared", {"monotonic_cst": [1, 0]}, "each of the 3 columns"),
        ("squared", {"monotonic_cst": [0, 2, 0]}, "2 for column 'debt'"),
        ("softmax", {"monotonic_cst": [1, 0, 0]}, "two classes, but y has 3"),
        ("tree of classes", {"monotonic_cst": [1, 0, 0]}, "two classes, but y has 3"),
        ("squared", {"interaction_cst": [0, 1]}, "interaction_cst must be"),
        ("squared", {"interaction_cst": [[0, 3]]}, "interaction_cst names column 3"),
        ("squared", {"min_child_weight": -1}, "min_child_weight"),
        ("squared", {"max_leaf_nodes": 1}, "max_leaf_nodes"),
        ("tree of numbers", {"criterion": "entropy"}, "criterion"),
        ("tree of numbers", {"min_impurity_decrease": np.nan}, "min_impurity_decrease"),
    ],
)
def test_a_contradictory_control_is_named(name, settings, message):
    with pytest.raises(gg.InputError, match=message):
        model_of(name, **settings).fit(FRAME, target_of(name, Y))
