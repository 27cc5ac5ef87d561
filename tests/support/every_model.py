"""A small fit of every partitioned algorithm, and what must not change with its placement."""

from functools import partial

import numpy as np

import gpugnok as gg

WIDTH = 8


def table(rows, seed=0):
    """Features, numbers to predict, and weights of which some are zero."""
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(rows, WIDTH)).astype("float32")
    y = X[:, 0] * X[:, 1] + X[:, 2] + generator.normal(0, 0.3, rows).astype("float32")
    return X, y, generator.integers(0, 4, rows).astype("float32")


_trees = {"max_bins": 16, "random_state": 0}
MODELS = {
    "kmeans": partial(gg.KMeans, 3, max_iter=3, random_state=0),
    "linear": gg.LinearRegression,
    "logistic": gg.LogisticRegression,
    "pca": partial(gg.PCA, 3),
    "forest": partial(gg.RandomForestClassifier, n_estimators=1, max_depth=4, **_trees),
    "boosting": partial(gg.GradientBoostingRegressor, n_estimators=2, max_depth=3, **_trees),
    "mlp": partial(gg.MLPRegressor, (4,), batch_size=1500, max_iter=2, random_state=0),
}


def labels_for(name, y):
    return y > 0 if name in ("logistic", "forest") else y


def fitted(name, X, y=None, weights=None, **placement):
    y = None if y is None else labels_for(name, y)
    return MODELS[name](**placement).fit(X, y, sample_weight=weights)


def bits(model):
    """Every loss on the way, and all that was learnt."""
    found = {"loss": model.report_.to_dict()["loss"]}
    for name in ("cluster_centers_", "labels_", "coef_", "intercept_", "components_"):
        if hasattr(model, name):
            found[name] = np.asarray(getattr(model, name)).tobytes()
    if hasattr(model, "coefs_"):
        found["layers"] = [layer.tobytes() for layer in (*model.coefs_, *model.intercepts_)]
    if hasattr(model, "_trees"):
        found["trees"] = model._trees.nodes.tobytes(), model._trees.values.tobytes()
    assert len(found) > 1
    return found


def partitions(model, key):
    return [partition[key] for partition in model.report_.to_dict()["partitions"]]
