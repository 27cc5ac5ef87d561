"""Boosting's robust and log-link losses, offsets and watched metrics; forests' out-of-bag rows."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit, huber
from sklearn.metrics import get_scorer, mean_tweedie_deviance

import gpugnok as gg
from gpugnok.algos.tree import binning
from gpugnok.config import current_config
from gpugnok.draws import derive_key, upper_hashes
from tests.support.samples import traffic, with_fault
from tests.support.tree_samples import table, tree_bits

Classifier, Regressor = gg.GradientBoostingClassifier, gg.GradientBoostingRegressor
X, Y = table(2300)
OFFSET, WEIGHTS = X[:, 3] / 2, np.arange(len(X)) % 4 / 2
AMOUNTS = np.maximum(Y, 0)
_watching = {"early_stopping": True, "n_estimators": 2}
_bagged = {"n_estimators": 5, "max_samples": 0.05, "oob_score": True}
OPTIONS = {
    "huber": (Regressor, {"loss": "huber", "subsample": 0.8, "n_estimators": 2}, Y),
    "gamma": (Regressor, {"loss": "gamma", "n_estimators": 2}, AMOUNTS + 0.1),
    "tweedie": (Regressor, {"loss": "tweedie", "scoring": "r2", **_watching}, AMOUNTS),
    "auc": (Classifier, {"scoring": "roc_auc", **_watching}, Y > 1),
    "out of bag": (gg.RandomForestClassifier, _bagged, np.digitize(Y, [0, 2])),
}


def fit(name, rows=None, **settings):
    kind, own, y = OPTIONS[name]
    model = kind(**{"max_depth": 2, "max_bins": 15, "random_state": 0, **own, **settings})
    offset = {"offset": OFFSET[:rows]} if model._takes_offset else {}
    return model.fit(X[:rows], y[:rows], WEIGHTS[:rows], **offset)


def learnt(model):
    offset = {"offset": OFFSET} if model._takes_offset else {}
    found = [getattr(model, "predict_proba", model.predict)(X, **offset)]
    found += [
        getattr(model, name, None) for name in ("validation_score_", "oob_decision_function_")
    ]
    return np.concatenate([each.ravel() for each in found if each is not None])


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_is_the_same_anywhere_and_is_stored(name, accelerator, tmp_path):
    several = "emulated:2" if accelerator == "emulated" else accelerator
    one, split = fit(name, device="cpu"), fit(name, device="cpu", partitions=3)
    there, split_there = fit(name, device=accelerator), fit(name, device=several, partitions=3)
    for first, second in (one, split), (there, split_there):
        assert tree_bits(first) == tree_bits(second)
        np.testing.assert_array_equal(learnt(first), learnt(second))
    np.testing.assert_array_equal(one._trees.nodes, there._trees.nodes)
    exact = name in ("huber", "out of bag")  # otherwise each side has its own exponential
    np.testing.assert_allclose(learnt(there), learnt(one), rtol=0 if exact else 1e-5)
    one.save(tmp_path / "model")
    for copy in gg.load(tmp_path / "model", device="cpu"), pickle.loads(pickle.dumps(one)):
        np.testing.assert_array_equal(learnt(copy), learnt(one))


@pytest.mark.parametrize("name", ["huber", "tweedie", "out of bag"])
def test_an_option_survives_a_fault_at_any_launch(name, accelerator):
    def run():
        small = {"n_estimators": 2, "max_samples": 0.02} if name == "out of bag" else {}
        return fit(name, 150, device=accelerator, max_depth=1, min_samples_leaf=1, **small)

    expected = run()
    wanted = learnt(expected.set_params(device="cpu"))
    for after in range(traffic(expected)["launches"]):
        model = with_fault("lost", after, run)
        assert len(model.report_.to_dict()["faults"]) == 1
        np.testing.assert_allclose(learnt(model.set_params(device="cpu")), wanted, rtol=1e-5)


@pytest.mark.host_only
@pytest.mark.parametrize("loss", ["huber", "gamma", "tweedie", "tweedie of rare claims"])
def test_a_loss_reaches_lightgbms_held_out_deviance(loss):
    lightgbm = pytest.importorskip("lightgbm")
    (rows, signal), draw = table(24_000), np.random.default_rng(1)
    offset = np.log(draw.uniform(0.2, 2, len(rows)))
    mean = np.exp(signal / 3 + offset)
    y = {
        "huber": signal + offset + draw.standard_t(1.5, len(rows)),
        "gamma": draw.gamma(2, mean / 2),
        "tweedie": draw.gamma(draw.poisson(mean**0.5), mean**0.5),
        "tweedie of rare claims": draw.gamma(draw.poisson(mean**0.5 / 60), 1e4 * mean**0.5),
    }[loss]
    loss = loss.split()[0]
    train, test = slice(12_000), slice(12_000, None)
    ours = Regressor(loss=loss, max_depth=4, device="cpu")
    ours = ours.fit(rows[train], y[train], offset=offset[train]).predict(
        rows[test], offset=offset[test]
    )
    peer = lightgbm.LGBMRegressor(objective=loss, alpha=1.0, max_depth=4, verbose=-1, n_jobs=1)
    peer.fit(rows[train], y[train], init_score=offset[train])
    raw = peer.booster_.predict(rows[test], raw_score=True) + offset[test]
    if loss == "huber":
        found, wanted = (huber(1.0, y[test] - each).mean() for each in (ours, raw))
    else:
        power = 2 if loss == "gamma" else 1.5
        found, wanted = (
            mean_tweedie_deviance(y[test], m, power=power) for m in (ours, np.exp(raw))
        )
    assert found < 1.02 * wanted


@pytest.mark.host_only
def test_a_huber_fit_does_not_crawl_where_residuals_dwarf_delta():
    model = Regressor(loss="huber", n_estimators=60, device="cpu").fit(X, 1e6 * Y)
    limit = Regressor(loss="absolute_error", n_estimators=60, device="cpu").fit(X, Y)
    assert model.score(X, 1e6 * Y) == pytest.approx(limit.score(X, Y), abs=0.01)
    wanted = huber(1.0, 1e6 * Y - model.predict(X)).mean()
    assert model.report_.to_dict()["loss"][-1] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "huber"])
def test_an_offset_is_taken_from_the_target(loss, device):
    y, offset = np.rint(8 * Y), np.rint(8 * OFFSET)
    y[0] = 2.0**23  # the squared error clips it
    settings = {"loss": loss, "n_estimators": 2, "max_depth": 2, "max_bins": 15, "device": device}
    given = Regressor(**settings).fit(X, y, offset=offset)
    wanted = Regressor(**settings).fit(X, y - offset).predict(X)
    np.testing.assert_allclose(given.predict(X), wanted, rtol=1e-5, atol=1e-2)
    *_, last = given.staged_predict(X, offset=offset)
    np.testing.assert_allclose(last, wanted + offset, rtol=1e-5, atol=1e-2)


@pytest.mark.host_only
def test_a_fit_starts_from_the_best_constant_beside_its_offsets():
    idle = {"n_estimators": 1, "learning_rate": 1e-9, "device": "cpu"}
    model = Classifier(**idle).fit(X, Y > 1, WEIGHTS, offset=3 * OFFSET)
    chances = model.predict_proba(X, offset=3 * OFFSET)[:, 1]
    assert np.average(chances - (Y > 1), weights=WEIGHTS) == pytest.approx(0, abs=1e-6)
    np.testing.assert_allclose(chances, expit(model.decision_function(X) + 3 * OFFSET), rtol=1e-5)
    for power in 1, 1.3, 2:
        model = Regressor(loss="tweedie", power=power, **idle)
        means = model.fit(X, AMOUNTS + 1, WEIGHTS, offset=OFFSET).predict(X, offset=OFFSET)
        slopes = (AMOUNTS + 1 - means) * means ** (1 - power)
        assert np.average(slopes, weights=WEIGHTS) == pytest.approx(0, abs=1e-5)


@pytest.mark.host_only
def test_an_offset_column_is_read_again_by_predict_explain_and_validation():
    rows = pa.table({"a": X[:, 0], "b": X[:, 1], "exposure": OFFSET, "y": AMOUNTS})
    model = Regressor(loss="tweedie", n_estimators=5, early_stopping=True, scoring="r2")
    model.fit(gg.Dataset(rows, label="y", offset="exposure"), X_val=rows, y_val=AMOUNTS)
    assert model.validation_score_.max() == pytest.approx(model.score(rows, AMOUNTS), rel=1e-5)
    values, base_values, _ = model.explain(rows)
    np.testing.assert_allclose(np.exp(base_values + values.sum(1)), model.predict(rows), rtol=1e-5)


@pytest.mark.host_only
@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("scoring", ["roc_auc", "f1_macro", "r2", "neg_mean_absolute_error"])
def test_early_stopping_keeps_the_round_of_the_best_score(scoring, given):
    kinds = {"roc_auc": (Classifier, Y > 1), "f1_macro": (Classifier, np.digitize(Y, [0, 2]))}
    kind, y = kinds.get(scoring, (Regressor, Y))
    model = kind(early_stopping=True, scoring=scoring, n_iter_no_change=3, learning_rate=0.7)
    held = upper_hashes(derive_key(0, "held out"), 0, len(X)) < 0.1 * 2**32
    if given:
        validation = {"X_val": X[held], "y_val": y[held], "sample_weight_val": WEIGHTS[held]}
        model.fit(X[~held], y[~held], **validation)
    else:
        model.fit(X, y, WEIGHTS)
    assert len(model.validation_score_) == model.n_iter_ == model.best_iteration_ + 3
    assert model.validation_score_.argmax() + 1 == model.best_iteration_
    wanted = get_scorer(scoring)(model, X[held], y[held], sample_weight=WEIGHTS[held])
    assert model.validation_score_.max() == pytest.approx(wanted, rel=1e-6)


@pytest.mark.host_only
@pytest.mark.parametrize("kind", [gg.RandomForestClassifier, gg.RandomForestRegressor])
@pytest.mark.parametrize("max_samples", [None, 0.3])
def test_out_of_bag_scores_agree_with_held_out_rows(kind, max_samples):
    rows, y = table(15_000)
    y = np.digitize(y, [0, 2]) if kind is gg.RandomForestClassifier else y
    model = kind(60, max_samples=max_samples, oob_score=True, random_state=0, device="cpu")
    model.fit(rows[:3000], y[:3000])
    assert model.oob_score_ == pytest.approx(model.score(rows[3000:], y[3000:]), abs=0.02)
    assert model.score(rows[:3000], y[:3000]) > model.oob_score_ + 0.03
    drawn = model._trees.covers[model._trees.starts[:-1, 0]]
    assert drawn.mean() == pytest.approx(3000 * (max_samples or 1), rel=0.02)


@pytest.mark.host_only
def test_the_rows_out_of_bag_are_those_that_a_tree_did_not_learn():
    rows, y = np.arange(200.0)[:, None], np.random.default_rng(0).normal(size=200)
    model = gg.RandomForestRegressor(1, max_samples=100, oob_score=True, warm_start=True)
    with pytest.warns(UserWarning, match="drawn for every tree"):
        model.set_params(random_state=0).fit(rows, y)
    left_out = ~np.isclose(predicted := model.predict(rows), y, atol=1e-5)
    np.testing.assert_allclose(model.oob_prediction_, np.where(left_out, predicted, np.nan))

    whole = gg.RandomForestRegressor(20, max_samples=100, oob_score=True, random_state=0)
    model.set_params(n_estimators=20).fit(rows, y)
    np.testing.assert_array_equal(model.oob_prediction_, whole.fit(rows, y).oob_prediction_)
    with pytest.raises(gg.InputError, match="same rows"):
        model.fit(rows[1:], y[1:])
    assert not hasattr(whole.set_params(oob_score=False).fit(rows, y), "oob_score_")


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("model", "y", "arguments", "cause"),
    [
        (Regressor(loss="gamma"), AMOUNTS, {}, "gamma loss needs y above 0"),
        (Regressor(loss="tweedie"), Y, {}, "Tweedie loss of power 1.5 needs y of at least 0"),
        (Regressor(loss="tweedie", power=3), AMOUNTS, {}, "power must be from 1"),
        (Regressor(loss="huber", huber_delta=0), Y, {}, "huber_delta"),
        (Regressor(loss="poisson"), AMOUNTS, {"offset": 365 * OFFSET}, "log scale"),
        (Regressor(early_stopping=True, scoring="roc_auc"), Y, {}, "scoring must be one of"),
        (Regressor(**_watching), Y, {"offset": OFFSET, "X_val": X, "y_val": Y}, "offset_val"),
        (Classifier(), np.digitize(Y, [0, 2]), {"offset": OFFSET}, "two classes"),
        (Classifier(scoring="roc_auc", **_watching), np.digitize(Y, [0, 2]), {}, "y has 3; watch"),
        (
            Regressor(loss="poisson", **_watching),
            AMOUNTS,
            {"X_val": X, "y_val": Y},
            "validation rows, the Poisson loss needs y of at least 0",
        ),
        (
            Regressor(loss="gamma", **_watching),
            AMOUNTS + 1,
            {"X_val": X, "y_val": AMOUNTS},
            "validation rows, the gamma loss needs y above 0",
        ),
        (Regressor(n_jobs=0), Y, {}, "n_jobs"),
        (gg.RandomForestRegressor(bootstrap=False, oob_score=True), Y, {}, "oob_score needs"),
        (gg.RandomForestRegressor(bootstrap=False, max_samples=9), Y, {}, "max_samples needs"),
        (gg.RandomForestRegressor(max_samples=9999), Y, {}, "2,300 rows"),
        (gg.RandomForestRegressor(max_samples=1.5), Y, {}, "max_samples"),
    ],
)
def test_a_contradiction_is_named(model, y, arguments, cause):
    with pytest.raises(gg.InputError, match=cause):
        model.fit(X, y, **arguments)


@pytest.mark.host_only
def test_a_search_gives_each_fold_its_offsets():
    train, test = np.arange(1500), np.arange(1500, len(X))
    model, y = Classifier(n_estimators=3), Y > 1
    search = gg.GridSearch(model, {"max_depth": [2]}, scoring="neg_log_loss", cv=[(train, test)])
    search.fit(X, y, offset=Y)
    chances = model.set_params(max_depth=2).fit(X[train], y[train], offset=Y[train])
    chances = chances.predict_proba(X[test], offset=Y[test])[np.arange(len(test)), y[test] * 1]
    assert search.best_score_ == pytest.approx(np.log(chances).mean(), rel=0.01)


@pytest.mark.host_only
def test_the_options_in_sql():
    pytest.importorskip("duckdb")
    rows = pa.table({"a": X[:, 0], "b": X[:, 1], "e": OFFSET, "y": AMOUNTS})
    high = "SELECT a, b, e, y > 1 AS y FROM t"
    stopping = "offset = 'e', n_estimators = 4, early_stopping = TRUE, early_stopping_metric ="
    with gg.connect() as gate:
        gate.register("t", rows)

        def trained(name, kind, options, query="SELECT * FROM t"):
            gate.sql(
                f"CREATE MODEL {name} TYPE '{kind}' OPTIONS (label = 'y', {options}) AS {query}"
            )
            return gate.model(name)

        model = trained(
            "m", "gradient_boosting", f"loss = 'tweedie', power = 1.2, {stopping} 'rmse'"
        )
        assert (model.scoring, model.n_features_in_) == ("neg_root_mean_squared_error", 2)
        found = gate.sql("SELECT m(a, b, e) AS p FROM t")["p"]
        np.testing.assert_allclose(found, model.predict(rows), rtol=1e-6)
        options = f"{stopping} GRID('auc', 'f1'), scoring = 'log_loss', cv = 2"
        assert trained("g", "gradient_boosting", options, high).scoring in ("roc_auc", "f1")
        options = "n_estimators = 12, max_depth = 4, oob_score = TRUE, max_samples = GRID(0.1, 0.2)"
        assert 0.5 < trained("f", "random_forest", options, high).oob_score_ < 1


@pytest.mark.parametrize("loss", ["huber", "tweedie"])
def test_offsets_and_metrics_pass_through_a_device_in_pieces(loss, accelerator):
    rows, y, offset = np.tile(X[:, :3], (5, 1)), np.tile(AMOUNTS, 5), np.tile(OFFSET, 5)
    settings = {"loss": loss, "scoring": "r2", "max_depth": 1, "max_bins": 7, **_watching}
    whole = Regressor(**settings, device=accelerator).fit(rows, y, offset=offset)
    with gg.config_context(memory_limit=650_000, on_fault="raise"):
        pieces = Regressor(**settings, device=accelerator).fit(rows, y, offset=offset)
    assert traffic(pieces)["launches"] > traffic(whole)["launches"]
    assert tree_bits(pieces) == tree_bits(whole)
    np.testing.assert_array_equal(pieces.validation_score_, whole.validation_score_)


@pytest.mark.host_only
@pytest.mark.parametrize(("kind", "y"), [(Classifier, Y > 1), (Regressor, Y)])
def test_no_scoring_watches_the_models_own_score(kind, y):
    model = kind(scoring=None, **_watching).fit(X, y, X_val=X[:500], y_val=y[:500])
    watched = model.validation_score_[model.best_iteration_ - 1]
    assert watched == pytest.approx(model.score(X[:500], y[:500]))


@pytest.mark.host_only
@pytest.mark.parametrize("name", ["huber", "out of bag"])
def test_n_jobs_sets_the_threads_and_not_the_model(name, monkeypatch):
    threads, learn = [], binning.learn

    def noting(*arguments):
        threads.append(current_config().thread_count)
        return learn(*arguments)

    monkeypatch.setattr(binning, "learn", noting)
    one, *others = (tree_bits(fit(name, device="cpu", n_jobs=n)) for n in (1, 3, -1))
    assert others == [one, one]
    assert threads == [1, 3, current_config().thread_count]
