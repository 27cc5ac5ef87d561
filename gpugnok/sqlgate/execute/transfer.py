"""Models on their way out of the catalog and into it: loading, `EXPORT MODEL`, `IMPORT MODEL`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpugnok.errors import InputError
from gpugnok.estimators.interface import binding, model_columns, offset_column, target_count
from gpugnok.estimators.loading import from_bytes
from gpugnok.estimators.registry import sql_type
from gpugnok.estimators.shared import forecasting
from gpugnok.estimators.shared.tasks import (
    CLASSIFICATION,
    FORECASTING,
    PROJECTION,
    SUPERVISED,
)
from gpugnok.estimators.storage import model_file
from gpugnok.files import write_atomically
from gpugnok.sqlgate.catalog import listings
from gpugnok.sqlgate.catalog.definition import Definition, now
from gpugnok.sqlgate.catalog.store import Catalog, Version
from gpugnok.sqlgate.execute.model_types import own_return_type
from gpugnok.sqlgate.execute.scoring import StoredModel
from gpugnok.sqlgate.execute.series import time_type
from gpugnok.sqlgate.parse.lexer import fold

_SQL_TYPES = {"b": "BOOLEAN", "i": "BIGINT", "u": "UBIGINT", "f": "DOUBLE"}
_FORMAT_MARK = f'"format":"{model_file.FORMAT}"'.encode()
_MOST_HEADER_BYTES = 100_000_000  # as in safetensors


def load(catalog: Catalog, version: Version, device: str) -> StoredModel:
    return StoredModel(version.definition, from_bytes(catalog.model_file(version), device))


def export(catalog: Catalog, version: Version, path: Path) -> None:
    """The model's own file, with its definition beside the rest."""
    contents = model_file.parse(catalog.model_file(version), "the stored model")
    description = contents.description | {"sql": asdict(version.definition)}
    try:
        if path.exists() and not _is_replaceable(path):
            raise InputError(f"{path} exists and is not a model file; remove it, or name another")
        write_atomically(path, model_file.assembled(description, contents.tensors))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def imported(name: str, path: Path) -> tuple[Definition, bytes]:
    """From a file that `EXPORT MODEL` or an estimator's `save` wrote."""
    try:
        content, origin = path.read_bytes(), repr(str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    estimator = from_bytes(content, "cpu", origin)
    contents = model_file.parse(content, origin)
    description = dict(contents.description)
    stored, definition = description.pop("sql", None), _of_estimator(name, estimator, origin)
    try:
        if stored is not None:
            own = Definition.restored(stored)
            fixed = ("task", "classes", "components")
            if any(getattr(own, key) != getattr(definition, key) for key in fixed) or (
                own.task != FORECASTING and list(own.features) != list(definition.features)
            ):
                raise ValueError("its SQL definition is that of another model")
            definition = replace(own, name=name, created=definition.created)
        # An entry that cannot be listed would break SHOW MODELS for every model.
        listings.described(Version(0, 0, definition), [])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{origin} is not a valid model: {error!r}") from None
    return definition, model_file.assembled(description, contents.tensors)


def learnt_facts(estimator: Any, task: str) -> dict[str, Any]:
    """The part of a definition that only the fitted estimator knows."""
    return {
        "report": estimator.report_.to_dict(),
        "classes": estimator.classes_.tolist() if task == CLASSIFICATION else [],
        "components": len(estimator.components_) if task == PROJECTION else 0,
    }


def _of_estimator(name: str, estimator: Any, origin: str) -> Definition:
    if (declared := sql_type(estimator)) is None:
        raise InputError(f"{origin} holds {type(estimator).__name__}, which is no model for SQL")
    type_name, task = declared.names[0], declared.task
    if (outputs := target_count(estimator)) > 1:
        raise InputError(f"{origin} predicts {outputs} columns, and a model in SQL predicts one")
    features, categorical = _columns(estimator, task)
    if (offset := offset_column(estimator)) is not None:
        features[offset] = "DOUBLE"
    if len(set(map(fold, features))) < len(features) or "" in features:
        raise InputError(f"{origin} has column names that SQL cannot tell apart")
    label_type = _sql_type(estimator.classes_) if task == CLASSIFICATION else "DOUBLE"
    label = "label" if task in (*SUPERVISED, FORECASTING) else None
    time = forecasting.columns_of(estimator)[1] if task == FORECASTING else None
    return Definition(
        name=name,
        type=type_name,
        task=task,
        created=now(),
        features=features,
        arguments=list(features),
        returns=own_return_type(task, label_type),
        categorical=categorical,
        label=label and label + "_" * (label in map(fold, features)),
        label_type=label_type,
        time=time,
        time_type=time_type(estimator) if time else "BIGINT",
        **learnt_facts(estimator, task),
    )


def _columns(estimator: Any, task: str) -> tuple[dict[str, str], list[str]]:
    if task == FORECASTING:
        pairs = zip(
            forecasting.columns_of(estimator)[0], forecasting.series_keys(estimator)[0], strict=True
        )
        return {name: _sql_type(np.array([value])) for name, value in pairs}, []
    names = list(dict.fromkeys(name for name, _ in model_columns(estimator)))
    types, encoding = dict.fromkeys(names, "DOUBLE"), binding(estimator).encoding
    if encoding is None:
        return types, []
    types |= {names[at]: "TIMESTAMP" for at in encoding.times}
    types |= {names[c.column]: _sql_type(np.array(c.levels[:1])) for c in encoding.categories}
    return types, [names[category.column] for category in encoding.categories]


def _sql_type(values: Any) -> str:
    return _SQL_TYPES.get(np.array(values[:1].tolist()).dtype.kind, "VARCHAR")


def _is_replaceable(path: Path) -> bool:
    """A slip of the pen must not cost a database or a table."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return path.stat().st_size == 0 or (
            length <= _MOST_HEADER_BYTES and _FORMAT_MARK in file.read(length)
        )
