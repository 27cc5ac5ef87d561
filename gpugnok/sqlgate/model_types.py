"""What the gate knows of each `TYPE`. To add a type, add an entry to `MODEL_TYPES`."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from gpugnok.config import is_count
from gpugnok.errors import InputError
from gpugnok.sqlgate.positions import suggestion


@dataclass(frozen=True)
class ModelType:
    estimator: str  # "module.Class" under gpugnok.estimators, imported on first use
    spellings: dict[str, str]  # further names for the estimator's parameters
    standardize: bool  # the default of that option
    prediction: str  # the SQL type of the scalar function, unless RETURNS gives another
    # From an unfitted estimator, the predictions that are hardest for a RETURNS type to hold.
    extremes: Callable[[Any], list[Any]]
    # From a fitted estimator, the columns of weights(): each a name, a SQL type and values.
    weights: Callable[[Any], list[tuple[str, str, list[Any]]]]

    def new_estimator(self) -> Any:
        module, name = self.estimator.split(".")
        return getattr(import_module(f"gpugnok.estimators.{module}"), name)()


def _last_cluster(model: Any) -> list[int]:
    # A bad count is left for `fit` to refuse.
    return [min(model.n_clusters, 2**31) - 1 if is_count(model.n_clusters) else 0]


def _centres(model: Any) -> list[tuple[str, str, list[Any]]]:
    centres = zip(model.feature_names_in_, model.cluster_centers_.T.tolist(), strict=True)
    return [
        ("cluster", "INTEGER", list(range(len(model.cluster_centers_)))),
        *((str(feature), "DOUBLE", values) for feature, values in centres),
    ]


MODEL_TYPES = {
    "kmeans": ModelType(
        estimator="kmeans.KMeans",
        spellings={"k": "n_clusters"},
        standardize=True,
        prediction="INTEGER",
        extremes=_last_cluster,
        weights=_centres,
    ),
}


def model_type(name: str) -> ModelType:
    if name not in MODEL_TYPES:
        raise InputError(
            f"model type {name!r} is not supported{suggestion(name, MODEL_TYPES)};"
            f" the types are {', '.join(map(repr, MODEL_TYPES))}"
        )
    return MODEL_TYPES[name]
