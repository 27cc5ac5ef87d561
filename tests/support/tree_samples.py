"""Data and comparisons for the tests of trees."""

import numpy as np

import gpugnok as gg


def table(rows, width=6, dtype="float32", seed=0):
    """Rows with gaps in column 0 and categories in column 2, and a number that depends on them."""
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(rows, width))
    X[:, 2] = generator.integers(0, 9, rows)
    y = 2 * X[:, 0] + X[:, 1] * X[:, -1] + X[:, 2] % 3 + generator.normal(0, 0.3, rows)
    X[generator.random(rows) < 0.1, 0] = np.nan
    return X.astype(dtype), y


def tree_bits(model):
    trees = model._trees
    arrays = trees.nodes, trees.masks, trees.values, trees.covers, model._base, model._binning.cuts
    return [array.tobytes() for array in arrays]


def scores(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


def _three(y):
    return np.digitize(y, [0, 2])


#: Each kind of model: its class, small settings, and what makes its target from a number.
KINDS = {
    "tree of classes": (gg.DecisionTreeClassifier, {"max_depth": 5}, _three),
    "tree of numbers": (gg.DecisionTreeRegressor, {"max_depth": 5}, np.asarray),
    "forest of classes": (gg.RandomForestClassifier, {"n_estimators": 2, "max_depth": 5}, _three),
    "forest of numbers": (
        gg.RandomForestRegressor,
        {"n_estimators": 2, "max_depth": 4},
        np.asarray,
    ),
    "binary": (gg.GradientBoostingClassifier, {"subsample": 0.8, "max_features": 4}, np.signbit),
    "softmax": (gg.GradientBoostingClassifier, {"max_depth": 2}, _three),
    "squared": (gg.GradientBoostingRegressor, {"l2_regularization": 2}, np.asarray),
    "quantile": (gg.GradientBoostingRegressor, {"loss": "quantile", "quantile": 0.8}, np.asarray),
    "poisson": (gg.GradientBoostingRegressor, {"loss": "poisson"}, lambda y: np.rint(np.abs(y))),
}


def model_of(name, **settings):
    kind, own, _ = KINDS[name]
    rounds = {"n_estimators": 2, "max_depth": 3} if "Boosting" in kind.__name__ else {}
    shared = {"max_bins": 31, "categorical_features": [2], "random_state": 0}
    return kind(**{**shared, **rounds, **own, **settings})


def target_of(name, y):
    return KINDS[name][2](y)
