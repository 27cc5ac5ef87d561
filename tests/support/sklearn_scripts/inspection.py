"""Find which columns a forest uses, and how."""

import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.ensemble import RandomForestRegressor
from sklearn.feature_selection import SelectFromModel
from sklearn.inspection import partial_dependence, permutation_importance

X, y = make_friedman1(1200, 7, random_state=0)
forest = RandomForestRegressor(20, max_depth=8, n_jobs=-1, random_state=0).fit(X[:800], y[:800])
spread = np.std([tree.feature_importances_ for tree in forest.estimators_], axis=0)
assert (spread > 0).all()
drops = permutation_importance(forest, X[800:], y[800:], n_repeats=2, random_state=0)
assert sorted(drops.importances_mean.argsort()[:2]) == [5, 6]
assert SelectFromModel(forest, prefit=True).get_support(indices=True).tolist() == [0, 1, 3]
assert (np.diff(partial_dependence(forest, X, [3], grid_resolution=4)["average"]) > 0).all()
score = forest.score(X[800:], y[800:])
