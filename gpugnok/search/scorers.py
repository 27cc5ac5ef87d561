"""The metrics of `TableModel.evaluate` as a search's scorers, and cross-validation by them all."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.metrics import f1_score, make_scorer, precision_score, recall_score

from gpugnok.algos.metrics.evaluation import Evaluation
from gpugnok.arrays import Array
from gpugnok.estimators.shared.table_model import TableModel
from gpugnok.estimators.shared.tasks import (
    CLASSIFICATION,
    CLUSTERING,
    FORECASTING,
    PROJECTION,
    REGRESSION,
)
from gpugnok.search.copied import scorer_for
from gpugnok.search.placed import WithOffset

#: A search takes these of the greater label, where scikit-learn's scorers take the label 1.
OF_ONE_CLASS = {"precision": precision_score, "recall": recall_score, "f1": f1_score}
_ERRORS = {"rmse": "neg_root_mean_squared_error", "mae": "neg_mean_absolute_error"}
#: For each task's metrics, the scorer's name. It starts with "neg_" where less is better.
SCORERS = {
    CLASSIFICATION: {
        **{name: name for name in ("accuracy", "balanced_accuracy", *OF_ONE_CLASS)},
        **{"auc": "roc_auc", "macro_f1": "f1_macro", "log_loss": "neg_log_loss"},
    },
    REGRESSION: _ERRORS | {"r2": "r2"},
    CLUSTERING: {
        "mean_squared_distance": "neg_mean_squared_distance",
        "explained_variance": "explained_variance",
        "davies_bouldin": "neg_davies_bouldin",
    },
    PROJECTION: {
        "reconstruction_error": "neg_reconstruction_error",
        "explained_variance": "explained_variance",
    },
    FORECASTING: {
        **_ERRORS,
        "mase": "neg_mean_absolute_scaled_error",
        "coverage_95": "neg_coverage_error",
        "log_likelihood": "log_likelihood",
        "aicc": "neg_aicc",
    },
}


def sign(task: str, metric: Any) -> int:
    """What turns a search's score back into the metric."""
    return -1 if SCORERS[task].get(metric, "").startswith("neg_") else 1


def scoring_of(model: TableModel, metric: Any, classes: Callable[[], list[Any]]) -> Any:
    """A search's `scoring` for a metric, or for a scorer's own name. The search's rows must be a
    table with the columns that `model` names."""
    metric = {scorer: name for name, scorer in SCORERS[model.task].items()}.get(metric, metric)
    if metric in OF_ONE_CLASS and model.positive == 0:
        return make_scorer(OF_ONE_CLASS[metric], pos_label=classes()[0], zero_division=0)
    if model.task in (CLUSTERING, PROJECTION) and metric in SCORERS[model.task]:
        return partial(_without_labels, model, metric)
    return SCORERS[model.task].get(metric, metric)


def _without_labels(like: TableModel, metric: str, estimator: Any, rows: pa.Table) -> float:
    evaluation = replace(like, estimator=estimator).evaluate([rows])
    return sign(like.task, metric) * evaluation.metrics[metric]


class FoldRecorder:
    """The scorer of a search with one candidate. It keeps what each fold's model predicted."""

    def __init__(self, model: TableModel, scoring: Any) -> None:
        self._like, self._scorer = model, scorer_for(model.estimator, scoring)
        self._folds: list[tuple[TableModel, list[tuple[Array, ...]]]] = []

    def __call__(self, estimator: Any, rows: pa.Table, y: Any, sample_weight: Any = None) -> float:
        score = self._scorer(estimator, rows, y, sample_weight)
        own = estimator.model if isinstance(estimator, WithOffset) else estimator
        model = replace(self._like, estimator=own)
        self._folds.append((model, model.row_results([rows])))
        return score

    def evaluation(self, prior: Sequence[float]) -> Evaluation:
        """Each metric's mean over the folds. The curves are those of all the folds' predictions."""
        each = [replace(model, prior=prior).summarise(parts) for model, parts in self._folds]
        pooled = self._folds[0][0].summarise([part for _, parts in self._folds for part in parts])
        own, naive = (
            {name: float(np.mean([fold[name] for fold in folds])) for name in folds[0]}
            for folds in ([fold.metrics for fold in each], [fold.baseline for fold in each])
        )
        return pooled._replace(metrics=own, baseline=naive)
