"""The SQL on both sides of a model: what converts its inputs, and what spells its outputs."""

from gpugnok.data.sql_text import list_literal
from gpugnok.data.sql_types import reading
from gpugnok.estimators.shared.tasks import CLASSIFICATION, CLUSTERING, PROJECTION
from gpugnok.sqlgate.catalog.definition import Definition


def features(definition: Definition, values: list[str]) -> list[str]:
    """A transform converts numbers itself, to the very types that it was trained on."""
    return [
        value
        if definition.transform and not sql_type.startswith(("VARCHAR", "DATE", "TIME"))
        else reading(value, sql_type, exact=name in definition.categorical)
        for value, (name, sql_type) in zip(values, definition.features.items(), strict=True)
    ]


def prediction(definition: Definition, value: str, values: str) -> str:
    """`value` and `values` are SQL for the two parts of a model's `Outputs`."""
    if definition.task == CLASSIFICATION:
        value = f"list_extract({_classes(definition)}, CAST({value} AS BIGINT) + 1)"
    elif definition.task == CLUSTERING:
        value = f"CAST({value} AS INTEGER)"
    return f"CAST({values if definition.task == PROJECTION else value} AS {definition.returns})"


def own_return_type(task: str, label_type: str) -> str:
    types = {CLASSIFICATION: label_type, CLUSTERING: "INTEGER", PROJECTION: "DOUBLE[]"}
    return types.get(task, "DOUBLE")


def probabilities(definition: Definition, values: str) -> str:
    return f"map({_classes(definition)}, {values})"


def predicted_columns(definition: Definition, value: str, values: str) -> dict[str, str]:
    """What `predict(…)` adds to its rows."""
    if definition.task == PROJECTION:
        return {f"pc{at}": f"{values}[{at}]" for at in range(1, definition.components + 1)}
    columns = {"prediction": prediction(definition, value, values)}
    if definition.task == CLASSIFICATION:
        columns["probabilities"] = probabilities(definition, values)
        if len(definition.classes) == 2:
            columns["probability"] = f"{values}[{definition.positive + 1}]"
    elif definition.task == CLUSTERING:
        columns["distance"] = f"{values}[1]"
    return columns


def _classes(definition: Definition) -> str:
    return list_literal(definition.classes, definition.label_type)
