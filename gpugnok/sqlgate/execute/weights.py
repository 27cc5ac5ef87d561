"""`weights('name')`: what a model has learnt, under the source columns' names."""

from gpugnok.arrays import Array
from gpugnok.data.encoding.schema import Level
from gpugnok.data.sql_text import Column
from gpugnok.errors import InputError
from gpugnok.estimators.interface import model_columns
from gpugnok.estimators.registry import weights_kind
from gpugnok.estimators.shared.coefficient_table import (
    arima_terms,
    day_and_clock,
    linear_coefficients,
    ranked_importances,
)
from gpugnok.estimators.shared.tasks import CLUSTERING, FORECASTING, PROJECTION
from gpugnok.sqlgate.execute.scoring import StoredModel
from gpugnok.sqlgate.execute.series import key_columns


def weights(model: StoredModel) -> list[Column]:
    estimator, task = model.estimator, model.definition.task
    if task == FORECASTING:
        return _terms(model)
    if task == CLUSTERING:
        centres = estimator.cluster_centers_
        return [("cluster", "INTEGER", list(range(len(centres)))), *_matrix(model, centres)]
    if task == PROJECTION:
        return [
            ("component", "INTEGER", list(range(1, len(estimator.components_) + 1))),
            ("explained_variance_ratio", "DOUBLE", estimator.explained_variance_ratio_.tolist()),
            *_matrix(model, estimator.components_),
        ]
    return (
        _coefficients(model) if weights_kind(estimator) == "coefficients" else _importances(model)
    )


def _matrix(model: StoredModel, rows: Array) -> list[Column]:
    names = [
        name if level is None else f"{name}={_spelt(model, name, level)}"
        for name, level in model_columns(model.estimator)
    ]
    return [(name, "DOUBLE", values) for name, values in zip(names, rows.T.tolist(), strict=True)]


def _spelt(model: StoredModel, feature: str, level: Level | None) -> str | None:
    """A category as SQL writes it. The encoding has dates and times as days."""
    if level is None:
        return None
    sql_type = model.definition.learnt_from[feature]
    if sql_type.startswith(("DATE", "TIME")) and not isinstance(level, str):
        day, clock = day_and_clock(level)
        return {"DATE": day, "TIME": clock}.get(sql_type, f"{day} {clock}")
    return str(level).lower() if isinstance(level, bool) else str(level)


def _coefficients(model: StoredModel) -> list[Column]:
    definition = model.definition
    rows = linear_coefficients(model.estimator, definition.classes)
    columns: list[Column] = [
        ("feature", "VARCHAR", [row.feature for row in rows]),
        ("category", "VARCHAR", [_spelt(model, row.feature, row.level) for row in rows]),
        ("weight", "DOUBLE", [row.weight for row in rows]),
    ]
    if definition.classes:
        return [("class", definition.label_type, [row.label for row in rows]), *columns]
    return [*columns, ("standard_error", "DOUBLE", [row.standard_error for row in rows])]


def _importances(model: StoredModel) -> list[Column]:
    definition = model.definition
    has_own = weights_kind(model.estimator) == "importances"
    each = model.estimator.feature_importances_ if has_own else definition.sensitivities
    if not len(each):
        raise InputError(f"model {definition.name!r} was fitted in Python, and has no importances")
    ranked = ranked_importances(list(definition.learnt_from), each)
    return [("feature", "VARCHAR", [*ranked]), ("importance", "DOUBLE", [*ranked.values()])]


def _terms(model: StoredModel) -> list[Column]:
    series, orders, terms, values = map(list, zip(*arima_terms(model.estimator), strict=True))
    return [
        *key_columns(model, series),
        ("orders", "VARCHAR", orders),
        ("term", "VARCHAR", terms),
        ("weight", "DOUBLE", values),
    ]
