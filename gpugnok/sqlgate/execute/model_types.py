"""What the gate knows of each `TYPE`. To add a type, add an entry to `MODEL_TYPES`."""

from dataclasses import dataclass, field
from typing import Any

import gpugnok
from gpugnok.errors import InputError
from gpugnok.estimators.shared.tasks import (
    CLASSIFICATION,
    CLUSTERING,
    FORECASTING,
    PROJECTION,
    REGRESSION,
)
from gpugnok.sqlgate.parse.positions import suggestion


@dataclass(frozen=True)
class ModelType:
    classes: dict[str, str]  # for each task, the estimator's name in the package
    standardize: bool = False  # the default of that option
    spellings: dict[str, str] = field(default_factory=dict)  # further names for parameters

    def new_estimator(self, task: str) -> Any:
        return getattr(gpugnok, self.classes[task])()


def _both(stem: str) -> dict[str, str]:
    return {CLASSIFICATION: f"{stem}Classifier", REGRESSION: f"{stem}Regressor"}


_TREES = {"max_iters": "n_estimators"}
_LOGISTIC = ModelType({CLASSIFICATION: "LogisticRegression"}, standardize=True)
_MLP = ModelType(_both("MLP"), standardize=True)
_ARIMA = ModelType({FORECASTING: "ARIMA"})

MODEL_TYPES = {
    "kmeans": ModelType({CLUSTERING: "KMeans"}, True, {"k": "n_clusters"}),
    "linear_regression": ModelType({REGRESSION: "LinearRegression"}),
    "logistic_regression": _LOGISTIC,
    "multinomial_logistic_regression": _LOGISTIC,
    "pca": ModelType({PROJECTION: "PCA"}, True, {"k": "n_components"}),
    "decision_tree": ModelType(_both("DecisionTree")),
    "random_forest": ModelType(_both("RandomForest"), spellings=_TREES),
    "gradient_boosting": ModelType(_both("GradientBoosting"), spellings=_TREES),
    "mlp": _MLP,
    "dnn": _MLP,
    "arima": _ARIMA,
    "sarima": _ARIMA,
}


def own_return_type(task: str, label_type: str) -> str:
    return {CLASSIFICATION: label_type, CLUSTERING: "INTEGER", PROJECTION: "DOUBLE[]"}.get(
        task, "DOUBLE"
    )


def model_type(name: str) -> ModelType:
    if name not in MODEL_TYPES:
        raise InputError(
            f"unknown model type {name!r}{suggestion(name, MODEL_TYPES)};"
            f" the types are {', '.join(map(repr, MODEL_TYPES))}"
        )
    return MODEL_TYPES[name]
