"""Trees against scikit-learn and XGBoost, and on tables as they come."""

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, tree
from sklearn.base import clone
from sklearn.metrics import log_loss, mean_pinball_loss, roc_auc_score

import gpugnok as gg
from bench.peers import trees as peers
from tests.support.tree_samples import model_of, scores, table, target_of, tree_bits

pytestmark = pytest.mark.host_only


def coarse(rows=3000, seed=0):
    """With fewer values than bins, binning loses nothing, so exact learners must agree."""
    generator = np.random.default_rng(seed)
    X = generator.integers(0, 40, (rows, 5)).astype(float)
    y = np.sin(X[:, 0] / 6) + X[:, 1] * X[:, 2] / 800 + generator.normal(0, 0.3, rows)
    return X, y, generator.uniform(0.5, 2, rows)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["DecisionTreeClassifier", "DecisionTreeRegressor"])
def test_a_tree_is_scikit_learns(name, seed):
    X, y, weights = coarse(seed=seed)
    settings = {"max_depth": 4, "min_samples_leaf": 40, "min_weight_fraction_leaf": 0.03 * seed}
    if name.endswith("Classifier"):
        y, settings["class_weight"] = np.digitize(y, [0, 1]), {0: 2, 1: 1, 2: 0.5}
    ours, theirs = (getattr(home, name)(**settings).fit(X, y, weights) for home in (gg, tree))
    # Weights are rounded to 24 bits.
    np.testing.assert_allclose(scores(ours, X), scores(theirs, X), atol=1e-6)
    np.testing.assert_allclose(ours.feature_importances_, theirs.feature_importances_, atol=1e-6)
    assert ours.get_depth() == theirs.get_depth()


@pytest.mark.parametrize("binary", [False, True])
def test_boosting_is_xgboosts(binary):
    xgboost = pytest.importorskip("xgboost")
    X, y, weights = coarse()
    X[np.random.default_rng(0).random(X.shape) < 0.1] = np.nan
    y = y > 0.5 if binary else y
    shared = {"n_estimators": 10, "max_depth": 3, "learning_rate": 0.3}
    kind = gg.GradientBoostingClassifier if binary else gg.GradientBoostingRegressor
    ours = kind(**shared, min_samples_leaf=1, l2_regularization=3).fit(X, y, weights)
    theirs = (xgboost.XGBClassifier if binary else xgboost.XGBRegressor)(
        **shared, reg_lambda=3, min_child_weight=0, n_jobs=1,
        base_score=float(np.average(y, weights=weights)),
    ).fit(X, y, sample_weight=weights)  # fmt: skip
    np.testing.assert_allclose(scores(ours, X), scores(theirs, X), atol=1e-5)  # it is in float32


def test_the_benchmarks_plain_boosting_is_xgboosts():
    xgboost = pytest.importorskip("xgboost")
    X, y, _ = coarse()
    plain = peers.plain_boosting(np, X, (y > 0.5) * 1, 6, 3)
    theirs = xgboost.XGBClassifier(
        n_estimators=6, max_depth=3, learning_rate=peers.LEARNING_RATE, reg_lambda=peers.PENALTY,
        min_child_weight=0, n_jobs=1, base_score=np.mean(y > 0.5),
    ).fit(X, y > 0.5)  # fmt: skip
    assert plain.trees == 6
    np.testing.assert_allclose(plain.predict(X), theirs.predict_proba(X)[:, 1], atol=1e-5)


@pytest.mark.parametrize("name", ["min_samples_leaf", "min_samples_split"])
def test_the_fewest_rows_may_be_a_share_of_those_with_weight(name):
    X, y, _ = coarse()
    ours = gg.DecisionTreeRegressor(**{name: 0.05}).fit(X, y, np.arange(len(X)) < 2000)
    theirs = tree.DecisionTreeRegressor(**{name: 0.05}).fit(X[:2000], y[:2000])
    np.testing.assert_allclose(ours.predict(X[:2000]), theirs.predict(X[:2000]), atol=1e-6)


def test_only_the_ratio_of_class_weights_matters():
    X, y, _ = coarse()
    usual, tiny = (
        gg.GradientBoostingClassifier(n_estimators=3, class_weight={0: k, 1: 2 * k}).fit(X, y > 0.5)
        for k in (1, 2.0**-30)
    )
    np.testing.assert_allclose(scores(tiny, X), scores(usual, X), rtol=1e-12)


@pytest.mark.parametrize("loss", ["absolute_error", "quantile", "poisson"])
def test_other_losses_fit_as_well_as_scikit_learns(loss):
    X, y, _ = coarse()
    y = np.random.default_rng(0).poisson(np.exp(y)) if loss == "poisson" else y
    quantile = 0.9 if loss == "quantile" else 0.5

    def misfit(model):
        found = model.fit(X, y).predict(X)
        if loss == "poisson":
            return np.mean(found - y + y * np.log(np.maximum(y, 1) / found))
        return mean_pinball_loss(y, found, alpha=quantile)

    shared = {"loss": loss, "quantile": quantile, "max_depth": 3}
    ours = gg.GradientBoostingRegressor(n_estimators=60, **shared)
    assert misfit(ours) < 1.02 * misfit(
        ensemble.HistGradientBoostingRegressor(max_iter=60, **shared)
    )
    if loss != "poisson":
        assert np.mean(y <= ours.predict(X)) == pytest.approx(quantile, abs=0.02)


def test_a_leaf_of_the_quantile_loss_holds_its_weighted_quantile():
    generator = np.random.default_rng(0)
    side, weights = np.arange(1001) % 2, generator.integers(1, 5, 1001)
    y = generator.normal(size=1001) + 10 * side
    model = gg.GradientBoostingRegressor(
        loss="quantile", quantile=0.25, n_estimators=1, learning_rate=1
    ).fit(side[:, None], y, weights)
    expected = [
        np.quantile(y[side == s], 0.25, weights=weights[side == s], method="inverted_cdf")
        for s in (0, 1)
    ]
    np.testing.assert_allclose(model.predict([[0], [1]]), expected, atol=1e-6)


def test_an_unlimited_tree_learns_every_row_and_exclusive_or():
    X, y, _ = coarse(2000)
    X, at = np.unique(X, axis=0, return_index=True)
    np.testing.assert_allclose(
        gg.DecisionTreeRegressor().fit(X, y[at]).predict(X), y[at], atol=1e-9
    )
    corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    assert gg.DecisionTreeClassifier().fit(corners, [0, 1, 1, 0]).score(corners, [0, 1, 1, 0]) == 1


@pytest.mark.parametrize("missing_is", [0, 1, 2])
def test_missing_values_learn_their_way(missing_is):
    x = np.r_[np.arange(100.0), np.full(30, np.nan)][:, None]
    y = np.r_[np.arange(100) >= 50 if missing_is < 2 else np.zeros(100), np.full(30, missing_is)]
    assert gg.DecisionTreeClassifier(max_depth=1).fit(x, y).score(x, y) == 1


def test_categories_split_as_sets_and_an_unseen_one_is_missing():
    number = np.arange(2000) % 20
    frame = pd.DataFrame({"town": [f"t{n}" if n else None for n in number]})
    y = np.isin(number, [0, 3, 4, 11, 18]) * 5.0
    model = gg.DecisionTreeRegressor(max_depth=1).fit(frame, y)
    np.testing.assert_array_equal(model.predict(frame), y)
    with pytest.warns(UserWarning, match="town"):
        assert model.predict(pd.DataFrame({"town": ["new"]})).tolist() == [5]


def test_a_forest_draws_rows_and_columns_anew_for_each_tree_and_seed():
    X, y = table(2000)
    fits = [gg.RandomForestRegressor(20, random_state=seed).fit(X, y) for seed in (0, 0, 1)]
    assert tree_bits(fits[0]) == tree_bits(fits[1]) != tree_bits(fits[2])
    # A tree has a leaf for nearly every row that it drew, which is 1 − 1/e of them.
    assert len(fits[0]._trees.values) / 20 / len(X) == pytest.approx(0.632, abs=0.01)
    X_new, y_new = table(2000, seed=1)
    theirs = ensemble.RandomForestRegressor(20, random_state=0).fit(X, y)
    assert fits[0].score(X_new, y_new) > theirs.score(X_new, y_new) - 0.01
    np.testing.assert_allclose(fits[0].feature_importances_, theirs.feature_importances_, atol=0.02)


@pytest.mark.parametrize("name", ["forest of classes", "binary", "softmax", "quantile"])
def test_a_warm_start_grows_the_trees_of_one_fit(name):
    X, y = table(1500)
    y = target_of(name, y)
    model = model_of(name, warm_start=True).fit(X, y).set_params(n_estimators=5).fit(X, y)
    assert tree_bits(model) == tree_bits(model_of(name, n_estimators=5).fit(X, y))
    with pytest.raises(gg.InputError, match="warm start has 5"):
        model.set_params(n_estimators=3).fit(X, y)


@pytest.mark.parametrize("name", ["binary", "softmax"])
def test_each_stage_is_a_shorter_model_whose_loss_was_reported(name):
    X, y = table(1500)
    y = target_of(name, y)
    model = model_of(name, n_estimators=3).fit(X, y)
    stages = list(model.staged_predict_proba(X))
    for count, stage in enumerate(stages, 1):
        np.testing.assert_array_equal(
            stage, scores(model_of(name, n_estimators=count).fit(X, y), X)
        )
    expected = [log_loss(y, stage) for stage in stages]
    np.testing.assert_allclose(model.report_.to_dict()["loss"], expected, rtol=1e-5)
    assert [*model.staged_predict(X)][-1].tolist() == model.predict(X).tolist()


@pytest.mark.parametrize("given", [False, True])
def test_early_stopping_keeps_the_best_round(given):
    (X, y), (X_val, y_val) = table(600), table(500, seed=1)
    model = gg.GradientBoostingRegressor(
        learning_rate=0.5, min_samples_leaf=2, early_stopping=True, n_iter_no_change=4,
        validation_fraction=0.3, random_state=0,
    ).fit(X, y, **({"X_val": X_val, "y_val": y_val} if given else {}))  # fmt: skip
    assert model.best_iteration_ == np.argmin(model.validation_loss_) + 1 == model.n_iter_ - 4
    stages = list(model.staged_predict(X_val))
    assert len(stages) == model.best_iteration_
    if given:
        expected = [np.mean((stage - y_val) ** 2) / 2 for stage in stages]
        np.testing.assert_allclose(model.validation_loss_[: len(stages)], expected, rtol=1e-5)
    else:  # rows that had been trained on would be fitted far better
        assert model.validation_loss_[-1] > 5 * model.report_.to_dict()["loss"][-1]


@pytest.mark.parametrize("scale", [2.0**900, 2.0**-900])
def test_early_stopping_holds_where_squares_are_out_of_range(scale):
    X, y, _ = coarse(600)
    model = gg.GradientBoostingRegressor(
        learning_rate=0.5, early_stopping=True, n_iter_no_change=2, tol=0, random_state=0
    )
    expected = model.fit(X, y).best_iteration_
    assert model.fit(X, y * scale).best_iteration_ == expected > 1


def test_a_warm_start_with_no_seed_holds_the_same_rows_out():
    X, y, _ = coarse()
    model = gg.GradientBoostingRegressor(n_estimators=4, early_stopping=True, warm_start=True)
    expected = clone(model).fit(X, y).validation_loss_[2:]
    model.set_params(n_estimators=2).fit(X, y).set_params(n_estimators=4).fit(X, y)
    np.testing.assert_array_equal(model.validation_loss_, expected)


@pytest.mark.filterwarnings("error")
def test_divergence_and_validation_rows_of_no_weight_are_explained():
    X, y = table(600)
    with pytest.raises(gg.InputError, match="diverged; lower the learning_rate"):
        gg.GradientBoostingRegressor(learning_rate=1e30).fit(X, y)
    model = gg.GradientBoostingClassifier(early_stopping=True, class_weight={0: 0})
    with pytest.raises(gg.InputError, match="leaves X_val's rows no weight"):
        model.fit(X, np.arange(600) % 3, X_val=X[:5], y_val=np.zeros(5, int))


def test_too_few_rows_to_hold_out_and_a_negative_count_are_explained():
    with pytest.raises(gg.InputError, match=r"0\.0001 of 3 rows"):
        gg.GradientBoostingRegressor(
            early_stopping=True, validation_fraction=1e-4, random_state=0
        ).fit(np.eye(3), [1, 2, 3])
    with pytest.raises(gg.InputError, match="Poisson loss needs y of at least 0"):
        gg.GradientBoostingRegressor(loss="poisson").fit(np.eye(3), [1, -2, 3])


FLIGHTS = """
    SELECT carrier, origin, dest, f.hour, distance, temp, humid, wind_speed, wind_gust, precip,
        pressure, visib, arr_delay > 15 AS label, f.day % 5 = 0 AS is_test
    FROM read_parquet($1) f LEFT JOIN read_parquet($2) USING (origin, time_hour)
    WHERE arr_delay IS NOT NULL ORDER BY time_hour, carrier, flight, f.day
"""
MODELS = {
    "boosting": gg.GradientBoostingClassifier(random_state=0),
    "forest": gg.RandomForestClassifier(max_depth=16, random_state=0),
    "tree": gg.DecisionTreeClassifier(max_depth=10),
}


@pytest.mark.parametrize(
    ("data", "model", "peers"),
    [
        *(("adult", *pair) for pair in zip(MODELS, (0.932, 0.917, 0.901), strict=True)),
        *(("letter", *pair) for pair in zip(MODELS, (0.952, 0.952, 0.710), strict=True)),
        ("flights", "boosting", 0.710),
        ("flights", "tree", 0.671),
    ],
)
def test_quality_on_public_data_reaches_the_peers(data, model, peers, shared_file):
    """The figures are XGBoost's and LightGBM's for boosting, and otherwise scikit-learn's."""
    if data == "flights":
        files = [str(shared_file(f"{name}.parquet")) for name in ("flights", "weather")]
        frame = pytest.importorskip("duckdb").connect().execute(FLIGHTS, files).df()
    else:
        frame = pd.read_parquet(shared_file(f"{data}.parquet"))
    test = frame.pop("is_test").to_numpy()
    y = frame.pop({"adult": "income", "letter": "letter", "flights": "label"}[data])
    fitted = MODELS[model].fit(frame[~test], y[~test])
    if data == "letter":
        found = fitted.score(frame[test], y[test])
    else:
        found = roc_auc_score(y[test], fitted.predict_proba(frame[test])[:, 1])
    assert found >= peers - (0.015 if model == "tree" else 0.005)


def test_boosting_on_thousands_of_tail_numbers_reaches_lightgbm(shared_file):
    lightgbm = pytest.importorskip("lightgbm")
    files = [str(shared_file(f"{name}.parquet")) for name in ("flights", "weather")]
    query = FLIGHTS.replace("SELECT", "SELECT tailnum,")
    frame = pytest.importorskip("duckdb").connect().execute(query, files).df()
    frame = frame.astype(dict.fromkeys(["tailnum", "carrier", "origin", "dest"], "category"))
    frame = frame.sample(75_000, random_state=0)
    test, y = frame.pop("is_test").to_numpy(), frame.pop("label")
    models = gg.GradientBoostingClassifier(), lightgbm.LGBMClassifier(n_jobs=1, verbose=-1)
    fitted = [model.fit(frame[~test], y[~test]) for model in models]
    with pytest.warns(UserWarning, match="training did not see"):
        ours, theirs = (roc_auc_score(y[test], m.predict_proba(frame[test])[:, 1]) for m in fitted)
    assert ours >= theirs - 0.003
