"""`GRID(…)` and `trials`."""

import re
import threading

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import confusion_matrix, make_scorer, recall_score
from sklearn.model_selection import cross_val_predict, cross_validate

import gpugnok as gg
from gpugnok.engine.progress import Callback, with_callback
from tests.support.sql_gate import column, connect, metrics, refusal, row

draw = np.random.default_rng(0)
X = draw.normal(size=(3000, 2))
ROWS = pa.table(
    {
        "a": X[:, 0],
        "b": X[:, 1],
        "label": X.prod(axis=1) + draw.normal(size=3000) / 3 > 0,
        "is_test": np.arange(3000) >= 2000,
    }
)
CREATE = (
    "CREATE OR REPLACE MODEL m TYPE 'gradient_boosting' OPTIONS (split_by = is_test, {}) AS FROM t"
)


@pytest.fixture
def gate():
    with connect(t=ROWS) as gate:
        yield gate


@pytest.mark.parametrize("more", [{}, {"cv": 3, "scoring": "roc_auc"}])
def test_the_leaderboard_is_that_of_python_on_the_training_rows_alone(gate, tmp_path, more):
    options = "n_estimators = GRID(1, 20), max_depth = GRID(1, 4), parallelism = 0"
    created = row(gate, CREATE.format(options + "".join(f", {k} = {v!r}" for k, v in more.items())))
    assert (created["rows"], created["test_rows"]) == (2000, 1000)
    grid = {"n_estimators": [1, 20], "max_depth": [1, 4]}
    search = gg.GridSearch(
        gg.GradientBoostingClassifier(random_state=0, device="cpu"), grid, **more
    )
    search.fit(X[:2000], ROWS["label"][:2000])

    gate.sql(f"EXPORT MODEL m TO '{tmp_path}/m'; IMPORT MODEL copy FROM '{tmp_path}/m'")
    trials = gate.sql("FROM trials('copy')").to_pydict()
    assert list(trials) == ["rank", *grid, "score", "score_std", "seconds", "error"]
    assert trials["score"] == sorted(search.cv_results_["mean_test_score"], reverse=True)
    assert {name: trials[name][0] for name in grid} == search.best_params_
    assert column(gate, "SELECT m(a, b) FROM t") == search.predict(X).tolist()
    assert metrics(gate, "'m'")["auc"] > 0.8
    facts = gate.sql("DESCRIBE MODEL m")["value"].to_pylist()
    assert "n_estimators = 20, max_depth = 4, the best of 4 trials" in facts


@pytest.mark.parametrize(
    ("metric", "scorer", "sign"), [("auc", "roc_auc", 1), ("log_loss", "neg_log_loss", -1)]
)
def test_a_search_is_scored_by_a_metric_as_evaluate_names_it(gate, metric, scorer, sign):
    scores = []
    for name in (metric, scorer):
        gate.sql(CREATE.format(f"n_estimators = GRID(1, 20), scoring = '{name}'"))
        scores.append(column(gate, "SELECT score FROM trials('m')"))
    assert scores[0] == [sign * score for score in scores[1]]
    assert min(scores[0]) > 0


def test_a_candidate_that_fails_is_listed_last_with_its_error(gate):
    with pytest.warns(match="1 of 2 candidates failed"):
        gate.sql(CREATE.format("max_iters = 3, max_features = GRID('all', 1)"))
    good, bad = gate.sql("FROM trials('m')").to_pylist()
    assert (good["max_features"], good["error"], bad["score"]) == ("1", None, None)
    assert "max_features must be" in bad["error"]


@pytest.mark.parametrize(
    ("model", "rows", "count"),
    [
        ("'kmeans' OPTIONS (k = GRID(2, 3, 4), strategy = 'random', max_models = 2)", "a, b", 2),
        ("'linear_regression' OPTIONS (alpha = GRID(0, 0.5), label = a)", "a, is_test::TEXT", 2),
        ("'arima' OPTIONS (order = GRID([0, 1, 1], [1, 0, 0]), test_fraction = 0.1)", "a", 2),
    ],
)
def test_other_types_are_searched_too(gate, model, rows, count):
    gate.sql(f"CREATE MODEL m TYPE {model} AS SELECT {rows} FROM t")
    assert len(column(gate, "FROM trials('m') WHERE score IS NOT NULL")) == count
    assert metrics(gate, "'m'")


def test_cancelling_stops_every_candidate(gate):
    options = "n_estimators = GRID(1, 1_000_000), max_depth = GRID(1, 2), parallelism = 2"
    timer = threading.Timer(1, gate.sql, ["ALTER MODEL m CANCEL TRAINING"])
    timer.start()
    with pytest.raises(gg.TrainingCancelled):
        gate.sql(CREATE.format(options))
    assert not [thread for thread in threading.enumerate() if "search" in thread.name]
    assert column(gate, "SELECT status FROM training_runs()") == ["cancelled"]


def test_progress_counts_the_candidates(gate):
    seen = []
    with with_callback(Callback(lambda now: seen.append((now.iteration, now.max_iterations)))):
        gate.sql(CREATE.format("n_estimators = 2, max_depth = GRID(1, 2, 3)"))
    assert seen[:3] == [(1, 3), (2, 3), (3, 3)]


@pytest.mark.parametrize(
    ("marked", "cause"),
    [
        ("^parallelism = 2", "is for a search"),
        ("cv = 2, ^max_models = 2", "is for a search"),
        ("positive_class = FALSE, ^early_stopping_metric = f1", "not of positive_class"),
        ("^test_fraction = GRID(0.1, 0.2)", "cannot vary test_fraction"),
        ("max_depth = GRID(1, 2), ^scoring = 'best'", "scoring must be"),
        ("max_depth = GRID(1, 2), ^scoring = 'logloss'", "did you mean 'log_loss'"),
        ("max_depth = GRID(1, 2), ^parallelism = -1", "parallelism must be"),
        ("^max_depth = GRID(0, -1)", "none of the 2 candidates"),
    ],
)
def test_a_mistake_is_named(gate, marked, cause):
    assert re.search(cause, refusal(gate, CREATE.format(marked)))


def test_which_columns_are_categories_cannot_vary(gate):
    with pytest.raises(gg.InputError, match="categorical_features cannot vary"):
        gate.sql(CREATE.format("categorical_features = GRID(['a'], NULL)"))


@pytest.mark.parametrize("positive", [True, False])
def test_cv_alone_reports_the_folds_as_scikit_learn_does(gate, positive):
    gate.sql(
        "CREATE MODEL m TYPE 'logistic_regression' OPTIONS (cv = 3, scoring = 'recall',"
        f" standardize = FALSE, positive_class = {positive}) AS SELECT a, a * b, label FROM t"
    )
    rows = np.column_stack([X[:, 0], X.prod(axis=1)])
    model, y = gg.LogisticRegression(device="cpu"), ROWS["label"].to_numpy()
    scorers = {"auc": "roc_auc", "recall": make_scorer(recall_score, pos_label=positive)}
    expected, found = cross_validate(model, rows, y, cv=3, scoring=scorers), metrics(gate, "'m'")
    for name in scorers:
        assert found[name] == pytest.approx(expected[f"test_{name}"].mean())
    trial = row(gate, "FROM trials('m')")
    assert trial["score"] == pytest.approx(found["recall"])
    assert trial["score_std"] == pytest.approx(expected["test_recall"].std())
    assert set(metrics(gate, "'m'", "evaluated_on").values()) == {"cross-validation"}
    pooled = confusion_matrix(y, cross_val_predict(model, rows, y, cv=3))
    assert column(gate, "SELECT rows FROM confusion_matrix('m')") == pooled.ravel().tolist()
    assert column(gate, "SELECT m(a, a * b) FROM t") == model.fit(rows, y).predict(rows).tolist()


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        ("'logistic_regression' OPTIONS (sample_weight = w", "a * b, abs(b) AS w, label"),
        ("'logistic_regression' OPTIONS (seed = 1", "a, sign(round(a + b))::INT AS label"),
        ("'poisson_regression' OPTIONS (offset = b", "a, b, exp(b + a * a / 9) AS label"),
        ("'kmeans' OPTIONS (k = 3, sample_weight = w", "a, b, 1 + label::INT AS w"),
        ("'pca' OPTIONS (k = 1", "a, a + b AS b"),
    ],
)
def test_every_metric_of_evaluate_can_be_the_scoring(gate, model, rows):
    create = f"CREATE OR REPLACE MODEL m TYPE {model}, cv = 2{{}}) AS SELECT {rows} FROM t"
    gate.sql(create.format(""))
    for metric, value in metrics(gate, "'m'").items():
        gate.sql(create.format(f", scoring = '{metric}'"))
        assert row(gate, "FROM trials('m')")["score"] == pytest.approx(value), metric


def test_every_metric_of_a_series_can_be_the_scoring(gate):
    create = "CREATE OR REPLACE MODEL m TYPE 'arima' OPTIONS (order = [1, 0, 0], {}) AS SELECT a"
    gate.sql(create.format("seed = 0") + " FROM t LIMIT 150")
    expected = metrics(gate, "'m'")
    gate.sql(create.format("test_fraction = 0.25") + " FROM t LIMIT 200")
    expected |= metrics(gate, "'m'")
    expected["coverage_95"] = abs(expected["coverage_95"] - 0.95)
    assert len(expected) == 6
    for metric, value in expected.items():
        gate.sql(create.format(f"cv = 0.25, scoring = '{metric}'") + " FROM t LIMIT 200")
        assert row(gate, "FROM trials('m')")["score"] == pytest.approx(value), metric


def test_davies_bouldin_finds_the_number_of_clusters(gate):
    gate.sql(
        "CREATE MODEL m TYPE 'kmeans' OPTIONS (k = GRID(2, 3, 6), scoring = 'davies_bouldin')"
        " AS SELECT a + 30 * (hash(b) % 3) AS a FROM t"
    )
    assert column(gate, "SELECT k FROM trials('m')")[0] == 3


@pytest.mark.parametrize(
    ("kind", "options", "label"),
    [
        ("logistic_regression", "scoring = 'auc'", ", label"),
        ("kmeans", "scoring = 'davies_bouldin'", ""),
    ],
)
def test_cv_of_a_transform_is_that_of_its_features(gate, kind, options, label):
    rest = f"TYPE '{kind}' OPTIONS (cv = 2, {options}) AS SELECT"
    gate.sql(f"CREATE MODEL stored TRANSFORM (a * b AS a) {rest} a, b{label} FROM t")
    gate.sql(f"CREATE MODEL plain {rest} a * b AS a{label} FROM t")
    assert metrics(gate, "'stored'") == pytest.approx(metrics(gate, "'plain'"))
    scores = [row(gate, f"FROM trials('{name}')")["score"] for name in ("stored", "plain")]
    assert scores[0] == pytest.approx(scores[1])
