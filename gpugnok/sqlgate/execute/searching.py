"""`GRID(…)`: the search that a model's options ask for, and its leaderboard."""

import json
from typing import Any

import numpy as np
from sklearn.metrics import get_scorer_names

import gpugnok
from gpugnok.engine.report import Report
from gpugnok.sqlgate.catalog.listings import Column
from gpugnok.sqlgate.execute.options import OF_SEARCH, SCORERS, Options, option_of
from gpugnok.sqlgate.parse.positions import suggestion

_SQL_TYPES = {
    frozenset({bool}): "BOOLEAN",
    frozenset({int}): "BIGINT",
    **dict.fromkeys((frozenset({float}), frozenset({int, float})), "DOUBLE"),
}


def search(estimator: Any, options: Options) -> Any:
    """What to fit: a search over the estimator, or the estimator itself if no option varies."""
    if not (grid := options.grid()):
        return estimator
    settings = {key: options.get(key) for key in OF_SEARCH if key in options.given}
    if (scoring := settings.get("scoring")) is not None:
        known = [*SCORERS, *get_scorer_names()]
        if scoring not in known:
            cause = (
                "scoring must be a metric such as 'auc', 'accuracy', 'log_loss', 'rmse' or 'r2', or"
                f" a scorer of scikit-learn; not {scoring!r}{suggestion(str(scoring), known)}"
            )
            raise options.refusal("scoring", cause)
        settings["scoring"] = SCORERS.get(scoring, scoring)
    return gpugnok.GridSearch(
        estimator, grid, random_state=options.get("random_state", 0), **settings
    )


def outcome(fitted: Any, options: Options) -> tuple[Any, list[Column]]:
    """The model to store, and the columns of `trials`, the best first."""
    if not (grid := options.grid()):
        return fitted, []
    best, results, whole = fitted.best_estimator_, fitted.cv_results_, fitted.report_.to_dict()
    costs = {key: whole[key] for key in ("seconds", "faults", "traffic")}
    best.report_ = Report(best.report_.to_dict() | costs)
    order = np.argsort(results["rank_test_score"], kind="stable")
    tried = [results["params"][at] for at in order]
    seconds = (results["mean_fit_time"] + results["mean_score_time"]) * fitted.n_splits_
    # A scorer negates an error. Asked for by `evaluate`'s name, it reads as it does there.
    sign = -1 if SCORERS.get(options.get("scoring"), "").startswith("neg_") else 1
    return best, [
        ("rank", "BIGINT", results["rank_test_score"][order].tolist()),
        *(
            _column(options.given[option_of(key)].key.text, [own[key] for own in tried])
            for key in grid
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
