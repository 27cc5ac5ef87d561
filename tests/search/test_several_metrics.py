"""Several metrics, scores on the training rows, and the other arguments of `GridSearchCV`."""

import numpy as np
import pytest
from sklearn.exceptions import FitFailedWarning
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV

import gpugnok as gg

pytestmark = pytest.mark.host_only

X = np.random.default_rng(0).normal(size=(90, 4))
y = X[:, 0] + np.random.default_rng(1).standard_t(2, size=90)
GRID = {"alpha": [0.1, 30.0, 1000.0]}
# The first is computed where the rows are, and the second on a copy.
METRICS = {"r2": "r2", "median": "neg_median_absolute_error"}


@pytest.mark.parametrize("model", [gg.Ridge(), Ridge()], ids=["placed", "copied"])
@pytest.mark.parametrize(
    "settings",
    [
        {"scoring": METRICS, "refit": "median"},
        {"scoring": list(METRICS.values()), "refit": False},
        {"scoring": METRICS, "refit": lambda results: 1},
        {"scoring": "r2", "n_jobs": 1},
    ],
    ids=["dict", "list", "function", "one"],
)
def test_the_results_are_those_of_scikit_learn(model, settings):
    settings = settings | {"cv": 3, "return_train_score": True}
    ours = gg.GridSearch(model, GRID, **settings).fit(X, y)
    peer = GridSearchCV(Ridge(), GRID, **settings).fit(X, y)
    assert ours.cv_results_.keys() == peer.cv_results_.keys() | {"error"}
    for name, values in peer.cv_results_.items():
        if "_test_" in name or "_train_" in name:
            np.testing.assert_allclose(ours.cv_results_[name], values, atol=1e-7, err_msg=name)
    for name in ("best_index_", "best_params_", "best_score_", "multimetric_"):
        assert getattr(ours, name, None) == pytest.approx(getattr(peer, name, None))
    if hasattr(peer, "best_score_"):
        assert ours.score(X, y) == pytest.approx(peer.score(X, y))


def test_candidates_that_share_trees_have_each_metric_of_their_own_rounds():
    model, grid = gg.GradientBoostingRegressor(), {"max_iter": [6, 2]}
    settings = {"scoring": METRICS, "refit": "r2", "cv": 2, "return_train_score": True}
    together = gg.GridSearch(model, grid, **settings).fit(X, y).cv_results_
    for at, rounds in enumerate(grid["max_iter"]):
        alone = gg.GridSearch(model, {"n_estimators": [rounds]}, **settings).fit(X, y).cv_results_
        for name in ("mean_test_r2", "mean_train_r2", "mean_test_median", "mean_train_median"):
            assert together[name][at] == alone[name][0]


def test_a_failed_candidate_gets_the_error_score_and_never_wins():
    search = gg.GridSearch(gg.Ridge(), {"alpha": [-1.0, 1.0]}, error_score=5)
    with pytest.warns(FitFailedWarning):
        search.fit(X, y)
    assert (search.cv_results_["mean_test_score"][0], search.best_index_) == (5, 1)
    with pytest.raises(gg.InputError, match=r"^alpha must"):
        search.set_params(error_score="raise").fit(X, y)
