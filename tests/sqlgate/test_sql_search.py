"""`GRID(…)` and `trials`."""

import re
import threading

import numpy as np
import pyarrow as pa
import pytest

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
    options = "n_estimators = GRID(1, 100_000_000), max_depth = GRID(1, 2), parallelism = 2"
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
