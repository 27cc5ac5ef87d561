"""`GRID(…)` and `cv`: the search that a model's options ask for, and its leaderboard."""

import json
from typing import Any

import numpy as np
from sklearn.metrics import get_scorer_names

import gpugnok
from gpugnok.data.sources import Source
from gpugnok.data.sql_text import Column
from gpugnok.engine.report import Report
from gpugnok.estimators.shared.table_model import TableModel
from gpugnok.estimators.shared.table_training import classes
from gpugnok.estimators.shared.tasks import FORECASTING
from gpugnok.search import scorers
from gpugnok.search.scorers import OF_ONE_CLASS, SCORERS, FoldRecorder, scoring_of
from gpugnok.sqlgate.execute.options import OF_SEARCH, Options, option_of
from gpugnok.sqlgate.parse.positions import suggestion

_SQL_TYPES = {
    frozenset({bool}): "BOOLEAN",
    frozenset({int}): "BIGINT",
    **dict.fromkeys((frozenset({float}), frozenset({int, float})), "DOUBLE"),
}


def search(model: TableModel, rows: Source, options: Options) -> tuple[Any, FoldRecorder | None]:
    """What to fit: a search, or the estimator itself. And for `cv` alone, what keeps the folds."""
    stopping = options.grid().get("scoring", [options.get(option_of("scoring"))])
    if model.positive == 0 and any(metric in list(OF_ONE_CLASS) for metric in stopping):
        cause = "early stopping takes this metric of the greater label, not of positive_class"
        raise options.refusal(option_of("scoring"), f"{cause}; use 'auc', or a boolean label")
    if not (grid := options.grid()) and "cv" not in options.given:
        return model.estimator, None
    settings = {key: options.get(key) for key in OF_SEARCH if key in options.given}
    metric, own = settings.get("scoring"), SCORERS[model.task]
    if metric is not None and metric not in (known := [*own, *own.values(), *get_scorer_names()]):
        cause = f"scoring must be {', '.join(map(repr, own))}, or a scorer of scikit-learn"
        raise options.refusal("scoring", f"{cause}; not {metric!r}{suggestion(str(metric), known)}")
    scoring = scoring_of(model, metric, lambda: classes(rows, str(model.label)))
    folds = None if grid or model.task == FORECASTING else FoldRecorder(model, scoring)
    settings |= {"scoring": folds or scoring, "random_state": options.get("random_state", 0)}
    return gpugnok.GridSearch(model.estimator, grid, **settings), folds


def outcome(fitted: Any, task: str, options: Options) -> tuple[Any, list[Column]]:
    """The model to store, and the columns of `trials`, the best first."""
    if not isinstance(fitted, gpugnok.GridSearch):
        return fitted, []
    best, results, whole = fitted.best_estimator_, fitted.cv_results_, fitted.report_.to_dict()
    costs = {key: whole[key] for key in ("seconds", "faults", "traffic")}
    best.report_ = Report(best.report_.to_dict() | costs)
    order = np.argsort(results["rank_test_score"], kind="stable")
    tried = [results["params"][at] for at in order]
    seconds = (results["mean_fit_time"] + results["mean_score_time"]) * fitted.n_splits_
    # A scorer negates an error. Asked for by `evaluate`'s name, it reads as it does there.
    sign = scorers.sign(task, options.get("scoring"))
    return best, [
        ("rank", "BIGINT", results["rank_test_score"][order].tolist()),
        *(
            _column(
                options.given[option_of(key)].key.text,
                [options.oriented(key, own[key]) for own in tried],
            )
            for key in options.grid()
        ),
        ("score", "DOUBLE", (sign * results["mean_test_score"][order]).tolist()),
        ("score_std", "DOUBLE", results["std_test_score"][order].tolist()),
        ("seconds", "DOUBLE", seconds[order].tolist()),
        ("error", "VARCHAR", [results["error"][at] for at in order]),
    ]


def _column(name: str, values: list[Any]) -> Column:
    if sql_type := _SQL_TYPES.get(frozenset(type(value) for value in values if value is not None)):
        return name, sql_type, values
    return name, "VARCHAR", [v if isinstance(v, str | None) else json.dumps(v) for v in values]
