"""scikit-learn's arguments are accepted where they give its model, and refused elsewhere."""

import inspect
import warnings

import numpy as np
import pyarrow as pa
import pytest
from sklearn import linear_model
from sklearn.utils import all_estimators

import gpugnok as gg

pytestmark = pytest.mark.host_only

X = np.random.default_rng(0).normal(size=(120, 3))
y = 1 + (X[:, 0] + np.random.default_rng(1).normal(size=120) > 0)
PEERS = {name: kind for name, kind in all_estimators() if name.removeprefix("Hist") in gg.__all__}


@pytest.mark.parametrize("name", PEERS)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_every_default_of_scikit_learn_is_accepted(name):
    defaults = {key: p.default for key, p in inspect.signature(PEERS[name]).parameters.items()}
    defaults |= {key: 3 for key in ("n_estimators", "max_iter") if key in defaults}
    if name.startswith("GradientBoosting"):
        # scikit-learn's estimator checks set it wherever it exists, and boosting cannot honour it.
        del defaults["min_weight_fraction_leaf"]
    assert getattr(gg, name.removeprefix("Hist"))(**defaults).fit(X, y).n_features_in_ == 3


def test_two_numbers_of_rounds_are_announced():
    with pytest.warns(gg.ParameterWarning, match="max_iter=5 has no effect"):
        assert gg.GradientBoostingRegressor(n_estimators=3, max_iter=5).fit(X, y).n_iter_ == 3


def test_an_alpha_that_the_loss_ignores_is_announced():
    with pytest.warns(gg.ParameterWarning, match="l2_regularization"):
        model = gg.GradientBoostingRegressor(n_estimators=3, alpha=0.5).fit(X, y)
    plain = gg.GradientBoostingRegressor(n_estimators=3).fit(X, y)
    assert (model.predict(X) == plain.predict(X)).all()


@pytest.mark.parametrize(
    ("model", "nearest"),
    [
        (gg.DecisionTreeClassifier(splitter="random"), "max_features"),
        (gg.RandomForestRegressor(ccp_alpha=0.1), "max_leaf_nodes"),
        (gg.DecisionTreeRegressor(criterion="poisson"), "gradient boosting"),
        (gg.GradientBoostingClassifier(init=gg.LogisticRegression()), "offset"),
        (gg.GradientBoostingClassifier(min_impurity_decrease=0.1), "l2_regularization"),
        (gg.GradientBoostingRegressor(loss="huber", alpha=0.9), "huber_delta"),
        (gg.GradientBoostingRegressor(loss="quantile", quantile=0.1, alpha=0.9), "keep one"),
        (gg.LogisticRegression(solver="liblinear"), "lbfgs"),
        (gg.MLPClassifier(solver="lbfgs"), "adam"),
        (gg.MLPClassifier(learning_rate=0.1), "learning_rate_init"),
        (gg.MLPRegressor(loss="poisson"), "PoissonRegressor"),
        (gg.KMeans(algorithm="full"), "lloyd"),
    ],
    ids=str,
)
def test_a_value_that_we_lack_names_the_nearest(model, nearest):
    with pytest.raises(gg.InputError, match=nearest):
        model.fit(X, y)


@pytest.mark.parametrize(
    "given",
    [
        {"penalty": "l1", "solver": "saga"},
        {"penalty": "l2", "l1_ratio": None},
        {"penalty": "elasticnet", "l1_ratio": 0.5, "solver": "saga"},
        {"penalty": None, "C": 1.0},
        {"solver": "liblinear", "fit_intercept": False, "dual": True},
    ],
    ids=str,
)
def test_logistic_penalties_are_those_of_scikit_learn(given):
    given = {"C": 0.1, "tol": 1e-8, "max_iter": 5000} | given
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        peer = linear_model.LogisticRegression(**given).fit(X, y)
    np.testing.assert_allclose(
        gg.LogisticRegression(**given).fit(X, y).coef_, peer.coef_, atol=1e-5
    )


@pytest.mark.parametrize(
    ("given", "meant"),
    [({"penalty": None, "C": 0.1}, {"C": np.inf}), ({"penalty": "l2", "l1_ratio": 0.5}, {})],
)
def test_a_parameter_that_the_penalty_overrides_gets_a_warning(given, meant):
    with pytest.warns(gg.ParameterWarning, match="has no effect with penalty="):
        model = gg.LogisticRegression(**given).fit(X, y)
    np.testing.assert_array_equal(model.coef_, gg.LogisticRegression(**meant).fit(X, y).coef_)


def test_liblinear_is_refused_where_it_would_fit_each_class_against_the_rest():
    with pytest.raises(gg.InputError, match="OneVsRestClassifier"):
        gg.LogisticRegression(solver="liblinear", fit_intercept=False).fit(X, np.arange(120) % 3)


def test_boosting_takes_the_other_names_of_its_parameters():
    ours = gg.GradientBoostingRegressor(loss="quantile", quantile=0.8, n_estimators=4)
    theirs = gg.GradientBoostingRegressor(loss="quantile", alpha=0.8, max_iter=4)
    np.testing.assert_array_equal(*(m.fit(X, X[:, 0]).predict(X) for m in (ours, theirs)))


@pytest.mark.parametrize(("rows", "stops"), [(10_000, False), (10_001, True)])
def test_automatic_early_stopping_goes_by_the_number_of_rows(rows, stops):
    x = np.random.default_rng(0).normal(size=(rows, 1))
    auto, chosen = (
        gg.GradientBoostingRegressor(early_stopping=given, n_estimators=2).fit(x, x[:, 0])
        for given in ("auto", stops)
    )
    np.testing.assert_array_equal(auto.predict(x), chosen.predict(x))


def test_warnings_have_classes_of_their_own():
    with pytest.warns(gg.ParameterWarning, match="no effect"):
        gg.GradientBoostingClassifier(n_estimators=1, n_iter_no_change=3).fit(X, y)
    model = gg.DecisionTreeRegressor().fit(pa.table({"city": ["Oslo", "Rome"]}), [1, 2])
    with pytest.warns(gg.UnseenCategoryWarning, match="Lima") as caught:
        model.predict(pa.table({"city": ["Lima"]}))
    assert {gg.DataWarning, UserWarning} < set(caught[0].category.__mro__)
