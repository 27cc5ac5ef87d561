"""Frames as users have them go straight into every model."""

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model
from sklearn.base import clone, is_classifier
from sklearn.model_selection import KFold, cross_val_score

import gpugnok as gg

ROWS = 300
MODELS = [
    gg.LinearRegression(),
    gg.Ridge(),
    gg.Lasso(alpha=0.01),
    gg.PoissonRegressor(),
    gg.LogisticRegression(),
    gg.KMeans(3, random_state=0),
    gg.PCA(2),
    gg.MLPRegressor((4,), max_iter=2, random_state=0),
]


@pytest.fixture(scope="module")
def trips():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "km": rng.uniform(1, 30, ROWS),
            "city": rng.choice(["Bern", "Oslo", "Rome"], ROWS, p=[0.5, 0.3, 0.2]),
            "car": pd.Categorical(rng.choice(["van", "cab"], ROWS)),
            "day": pd.Timestamp("1970-01-01") + pd.to_timedelta(rng.integers(9, size=ROWS), "D"),
        }
    )
    return X, X.km / 10 + 2 * (X.city == "Oslo") + rng.uniform(size=ROWS)


def outputs(model, X):
    names = ("predict_proba", "transform", "predict")
    return next(getattr(model, name) for name in names if hasattr(model, name))(X)


def by_hand(X, model):
    """The model's encoded columns, made with pandas."""
    numbers = X.assign(day=(X.day - pd.Timestamp(0)).dt.days)
    return pd.get_dummies(numbers, prefix_sep="=")[model.encoded_features_].to_numpy(float)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_a_mixed_frame_gives_the_model_of_its_encoded_matrix(trips, model, sparse, tmp_path):
    X, y = trips
    y = y > 2.5 if is_classifier(model) else y
    given = X.astype({"km": pd.SparseDtype(float, 0.0)}) if sparse else X
    fitted = clone(model).fit(given, y)
    matrix, found = by_hand(X, fitted), outputs(fitted, given)
    np.testing.assert_allclose(found, outputs(clone(model).fit(matrix, y), matrix), atol=1e-6)

    fitted.save(tmp_path / "model")
    np.testing.assert_array_equal(outputs(gg.load(tmp_path / "model"), given.iloc[:, ::-1]), found)
    if hasattr(fitted, "explain"):
        assert fitted.explain(given).values.shape == X.shape
        assert fitted.summary()["term"].to_pylist()[1:] == fitted.encoded_features_


def test_a_mixed_frame_s_model_runs_in_onnx(trips):
    runtime = pytest.importorskip("onnxruntime")
    X, y = trips
    model = gg.Ridge().fit(X, y)
    feed = {name: X[name].to_numpy(object) for name in ("city", "car")}
    feed |= {"km": X.km.to_numpy(), "day": X.day.to_numpy("M8[us]").astype(np.int64)}
    (found,) = runtime.InferenceSession(model.to_onnx().SerializeToString()).run(None, feed)
    np.testing.assert_allclose(found.ravel(), model.predict(X))


@pytest.mark.parametrize("alphas", [[0.0, 30.0], [30.0, 0.0]])
def test_each_candidate_of_a_search_gets_its_own_encoding(trips, alphas):
    X, y = trips
    search = gg.GridSearch(gg.Ridge(), {"alpha": alphas}, cv=KFold(3)).fit(X, y)
    alone = [cross_val_score(gg.Ridge(alpha=alpha), X, y, cv=3).mean() for alpha in alphas]
    np.testing.assert_allclose(search.cv_results_["mean_test_score"], alone)


def test_fit_many_encodes_each_group(trips):
    X, y = trips
    for car, model in gg.fit_many(gg.Ridge(), X, y, groups="car").items():
        own = X.car == car
        oracle = linear_model.Ridge().fit(by_hand(X[own], model), y[own])
        np.testing.assert_allclose(model.coef_, oracle.coef_)
