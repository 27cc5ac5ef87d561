"""Looking up a `TYPE`, which estimators declare, and what its models return."""

from gpugnok.errors import InputError
from gpugnok.estimators.registry import ModelType, model_types
from gpugnok.estimators.shared.tasks import CLASSIFICATION, CLUSTERING, PROJECTION
from gpugnok.sqlgate.parse.positions import suggestion


def own_return_type(task: str, label_type: str) -> str:
    return {CLASSIFICATION: label_type, CLUSTERING: "INTEGER", PROJECTION: "DOUBLE[]"}.get(
        task, "DOUBLE"
    )


def model_type(name: str) -> ModelType:
    if name not in (known := model_types()):
        raise InputError(
            f"unknown model type {name!r}{suggestion(name, known)};"
            f" the types are {', '.join(map(repr, known))}"
        )
    return known[name]
