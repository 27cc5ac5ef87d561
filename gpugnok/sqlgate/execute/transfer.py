"""Models on their way out of the catalog and into it: loading, `EXPORT MODEL`, `IMPORT MODEL`."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gpugnok.errors import InputError, StatementWarning, warn
from gpugnok.estimators.interface import feature_transform, target_count
from gpugnok.estimators.loading import from_bytes
from gpugnok.estimators.registry import sql_type
from gpugnok.estimators.shared import forecasting
from gpugnok.estimators.shared.sql_columns import column_types, type_of
from gpugnok.estimators.shared.tasks import CLASSIFICATION, FORECASTING, PROJECTION, SUPERVISED
from gpugnok.estimators.storage import exporting, model_file
from gpugnok.sqlgate.catalog import listings
from gpugnok.sqlgate.catalog.definition import Definition, now
from gpugnok.sqlgate.catalog.store import SUFFIX, Catalog, Version
from gpugnok.sqlgate.execute.expressions import own_return_type
from gpugnok.sqlgate.execute.scoring import StoredModel
from gpugnok.sqlgate.execute.series import time_type
from gpugnok.sqlgate.parse.lexer import fold


def load(catalog: Catalog, version: Version, device: str) -> StoredModel:
    return StoredModel(version.definition, from_bytes(catalog.model_file(version), device))


def export(catalog: Catalog, version: Version, path: Path, *, as_onnx: bool) -> None:
    """In gpugnok's own format, the definition goes beside the rest."""
    if as_onnx:
        exporting.write_onnx(path, load(catalog, version, "cpu").estimator)
    else:
        contents = model_file.parse(catalog.model_file(version), "the stored model")
        exporting.write_own(path, contents.with_entry("sql", asdict(version.definition)))


def imported(name: str, path: Path) -> tuple[Definition, bytes]:
    """From a file that `EXPORT MODEL` or an estimator's `save` wrote."""
    try:
        content, origin = path.read_bytes(), repr(str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    contents = model_file.parse(content, origin)
    definition = _checked(name, content, contents.description.get("sql"), origin)
    return replace(definition, created=now()), contents.with_entry("sql", None)


@contextmanager
def with_models(catalog: Catalog, verb: str, folder: Path) -> Iterator[None]:
    """Around DuckDB's `EXPORT DATABASE` or `IMPORT DATABASE`: the catalog goes with the tables."""
    with closing(Catalog(folder / "gpugnok")) as copy, ExitStack() as undo:
        if verb == "EXPORT":
            yield
            catalog.copy_to(folder / f"gpugnok{SUFFIX}")
            return
        for current in copy.current():  # first, as views may call them
            if present := catalog.find(name := current.definition.name):
                if catalog.model_file(present) != copy.model_file(current):
                    warn(
                        f"model {name!r} exists, so the exported one is left out", StatementWarning
                    )
                continue
            undo.callback(catalog.drop, name)
            for version in copy.versions(name):
                content, stored = copy.model_file(version), asdict(version.definition)
                definition = _checked(name, content, stored, f"model {name!r} in {folder}")
                catalog.add(definition, content, replace=True)
            catalog.restore(name, current.number)
        yield
        undo.pop_all()


def _checked(name: str, content: bytes, stored: Any, origin: str) -> Definition:
    """A model file's definition: the `stored` one, which must fit the model, or else its own."""
    definition = _of_estimator(name, from_bytes(content, "cpu", origin), origin)
    try:
        if stored is not None:
            own = Definition.restored(stored)
            fixed = ("task", "classes", "components", "transform")
            if any(getattr(own, key) != getattr(definition, key) for key in fixed) or (
                own.task != FORECASTING and list(own.features) != list(definition.features)
            ):
                raise ValueError("its SQL definition is that of another model")
            definition = replace(own, name=name)
        # An entry that cannot be listed would break SHOW MODELS for every model.
        listings.described(Version(0, 0, definition), [])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{origin} is not a valid model: {error!r}") from None
    return definition


def learnt_facts(estimator: Any, task: str) -> dict[str, Any]:
    """The part of a definition that only the fitted estimator knows."""
    return {
        "report": estimator.report_.to_dict(),
        "classes": estimator.classes_.tolist() if task == CLASSIFICATION else [],
        "components": len(estimator.components_) if task == PROJECTION else 0,
    }


def described_transform(estimator: Any) -> dict[str, list[str]]:
    if (transform := feature_transform(estimator)) is None:
        return {}
    types = transform.types()
    return {name: [str(types[name]), text] for name, text in transform.expressions.items()}


def _of_estimator(name: str, estimator: Any, origin: str) -> Definition:
    if (declared := sql_type(estimator)) is None:
        raise InputError(f"{origin} holds {type(estimator).__name__}, which is no model for SQL")
    type_name, task = declared.names[0], declared.task
    if (outputs := target_count(estimator)) > 1:
        raise InputError(f"{origin} predicts {outputs} columns, and a model in SQL predicts one")
    features, categorical = column_types(estimator, task)
    if len(set(map(fold, features))) < len(features) or "" in features:
        raise InputError(f"{origin} has column names that SQL cannot tell apart")
    label_type = type_of(estimator.classes_) if task == CLASSIFICATION else "DOUBLE"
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
        transform=described_transform(estimator),
        **learnt_facts(estimator, task),
    )
