"""The attributes and methods that code written for scikit-learn reads."""

import pickle

import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn import decomposition, neural_network
from sklearn.exceptions import ConvergenceWarning

import gpugnok as gg

pytestmark = pytest.mark.host_only

X = np.random.default_rng(0).normal(size=(120, 4)) * [3, 2, 1, 0.5]
y = np.array(["a", "b", "c"])[np.digitize(X[:, 0] + X[:, 1], [-1, 1])]


def test_a_forest_is_the_mean_of_its_estimators():
    forest = gg.RandomForestClassifier(5, max_depth=3, random_state=0).fit(X, y)
    trees = forest.estimators_
    assert (forest.n_classes_, forest.n_outputs_, len(trees), trees[0].max_depth) == (3, 1, 5, 3)
    shares = np.mean([tree.predict_proba(X) for tree in trees], axis=0)
    np.testing.assert_allclose(np.exp(forest.predict_log_proba(X)), shares, atol=1e-6)
    importances = np.mean([tree.feature_importances_ for tree in trees], axis=0)
    np.testing.assert_allclose(forest.feature_importances_, importances, atol=1e-6)
    np.testing.assert_array_equal(trees[2].apply(X), forest.apply(X)[:, 2])


def test_a_decision_path_runs_from_the_root_to_the_leaf():
    forest = gg.RandomForestClassifier(3, random_state=0).fit(X, y)
    (paths, starts), nodes = forest.decision_path(X), forest.dump_trees().to_pylist()
    expected = np.zeros((len(X), len(nodes)), int)
    for row, passed in zip(X, expected, strict=True):
        for first in starts[:-1]:
            node = nodes[first]
            passed[first] = 1
            while node["feature"] is not None:
                goes_left = row[int(node["feature"][1:])] <= node["threshold"]
                at = first + node["left" if goes_left else "right"]
                node, passed[at] = nodes[at], 1
    np.testing.assert_array_equal(paths.toarray(), expected)
    last = forest.estimators_[-1]
    np.testing.assert_array_equal(last.decision_path(X).toarray(), expected[:, starts[-2] :])
    assert last.max_features_ == 2


def test_a_network_of_endless_patience_runs_every_epoch():
    model = gg.MLPClassifier(2, tol=1e9, max_iter=15, n_iter_no_change=np.inf)
    with pytest.warns(ConvergenceWarning):
        assert model.fit(X, y).n_iter_ == 15


def test_boosting_counts_the_rounds_that_it_kept():
    model = gg.GradientBoostingClassifier(early_stopping=True, learning_rate=1, random_state=0)
    assert not hasattr(model, "n_estimators_") and not hasattr(model, "n_classes_")
    model.fit(X, y)
    assert model.n_estimators_ == len(list(model.staged_predict(X))) < model.n_iter_
    assert model.n_trees_per_iteration_ == 3


@pytest.mark.parametrize("kept", [2, 4])
@pytest.mark.parametrize("whiten", [False, True])
def test_the_covariance_of_pca_is_that_of_scikit_learn(kept, whiten):
    ours, peer = gg.PCA(kept, whiten=whiten).fit(X), decomposition.PCA(kept).fit(X)
    np.testing.assert_allclose(ours.get_covariance(), peer.get_covariance(), atol=1e-9)
    np.testing.assert_allclose(ours.get_precision(), peer.get_precision(), atol=1e-9)
    density = multivariate_normal(peer.mean_, peer.get_covariance())
    np.testing.assert_allclose(ours.score_samples(X), density.logpdf(X))


def test_a_singular_covariance_has_no_precision():
    model = gg.PCA().fit(X[:3])
    assert np.isneginf(model.score_samples(X)).all()
    with pytest.raises(gg.InputError, match="singular"):
        model.get_precision()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_partial_fits_of_the_same_rows_are_the_epochs_of_a_fit():
    settings = {"hidden_layer_sizes": 6, "batch_size": 32, "random_state": 0}
    whole, model = gg.MLPClassifier(max_iter=4, **settings).fit(X, y), gg.MLPClassifier(**settings)
    for _ in range(4):
        model = pickle.loads(pickle.dumps(model.partial_fit(X, y, classes=["c", "a", "b"])))
    np.testing.assert_array_equal(model.predict_proba(X), whole.predict_proba(X))
    assert (model.loss_curve_, model.out_activation_) == (whole.loss_curve_, "softmax")


def test_a_batch_may_lack_classes_but_not_add_any():
    model = gg.MLPClassifier(8, learning_rate_init=0.03, random_state=0)
    with pytest.raises(gg.InputError, match="needs classes"):
        model.partial_fit(X, y)
    for label in "cab" * 30:
        model.partial_fit(X[y == label], y[y == label], classes=["a", "b", "c"])
    with pytest.raises(gg.InputError, match="'d', which is not among"):
        model.partial_fit(X[:1], ["d"])
    assert model.score(X, y) > 0.9


def test_a_regressor_learns_from_a_stream_in_any_units():
    settings = {"hidden_layer_sizes": 8, "learning_rate_init": 0.02, "random_state": 0}
    ours, peer = gg.MLPRegressor(**settings), neural_network.MLPRegressor(**settings)
    target = X[:, 0] - X[:, 1]
    for part in [slice(1), *[slice(at, at + 20) for at in range(0, 120, 20)] * 15]:
        ours.partial_fit(X[part], 1e6 + 1e3 * target[part])
        peer.partial_fit(X[part], target[part])
    assert ours.score(X, 1e6 + 1e3 * target) > peer.score(X, target) - 0.02
