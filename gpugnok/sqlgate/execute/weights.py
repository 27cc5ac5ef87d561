"""`weights('name')`: what a model has learnt, under the source columns' names."""

import numpy as np

from gpugnok.arrays import Array
from gpugnok.data.encoding.schema import Level
from gpugnok.errors import InputError
from gpugnok.sqlgate.catalog.listings import Column
from gpugnok.sqlgate.execute.model_types import CLUSTERING, FORECASTING, PROJECTION
from gpugnok.sqlgate.execute.scoring import StoredModel
from gpugnok.sqlgate.execute.series import key_columns

_MILLISECONDS_A_DAY = 86_400_000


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
    return _coefficients(model) if hasattr(estimator, "coef_") else _importances(model)


def _matrix(model: StoredModel, rows: Array) -> list[Column]:
    names = [name if level is None else f"{name}={level}" for name, level in _columns(model)]
    return [(name, "DOUBLE", values) for name, values in zip(names, rows.T.tolist(), strict=True)]


def _columns(model: StoredModel) -> list[tuple[str, str | None]]:
    """Each of the model's columns: its source's name, and the category that it indicates."""
    types = model.definition.features
    return [
        (name, None if level is None else _spelt(level, types[name]))
        for name, level in model.estimator._model_columns()
    ]


def _spelt(level: Level, sql_type: str) -> str:
    """As SQL writes it. The encoding has dates and times as days."""
    if sql_type.startswith(("DATE", "TIME")) and not isinstance(level, str):
        # A number of days in float64 is good to a microsecond or so.
        stamp = str(np.datetime64(round(level * _MILLISECONDS_A_DAY), "ms"))
        day, _, clock = stamp.removesuffix(".000").partition("T")
        return {"DATE": day, "TIME": clock}.get(sql_type, f"{day} {clock}")
    return str(level).lower() if isinstance(level, bool) else str(level)


def _coefficients(model: StoredModel) -> list[Column]:
    estimator = model.estimator
    terms = [*_columns(model), ("(intercept)", None)]
    table = np.column_stack([np.atleast_2d(estimator.coef_), np.atleast_1d(estimator.intercept_)])
    columns: list[Column] = [
        ("feature", "VARCHAR", [name for name, _ in terms] * len(table)),
        ("category", "VARCHAR", [level for _, level in terms] * len(table)),
        ("weight", "DOUBLE", table.reshape(-1).tolist()),
    ]
    if classes := model.definition.classes:  # of two, the weights speak for the second
        labels = [label for label in classes[-len(table) :] for _ in terms]
        return [("class", model.definition.label_type, labels), *columns]
    errors = np.append(estimator.coef_stderr_, estimator.intercept_stderr_)
    return [*columns, ("standard_error", "DOUBLE", errors.tolist())]


def _importances(model: StoredModel) -> list[Column]:
    definition = model.definition
    each = getattr(model.estimator, "feature_importances_", definition.sensitivities)
    if not len(each):
        raise InputError(f"model {definition.name!r} was fitted in Python, and has no importances")
    shares = dict(zip(definition.features, map(float, each), strict=True))
    ranked = sorted(shares, key=lambda name: -shares[name])
    return [("feature", "VARCHAR", ranked), ("importance", "DOUBLE", [shares[n] for n in ranked])]


def _terms(model: StoredModel) -> list[Column]:
    estimator = model.estimator
    series, terms, values = map(list, zip(*estimator._coefficient_table(), strict=True))
    plain, seasonal = (
        np.atleast_2d(o).tolist() for o in (estimator.order_, estimator.seasonal_order_)
    )
    orders = [
        "".join(f"({','.join(map(str, part))})" for part in (first, second)[: 1 + bool(second[3])])
        for first, second in zip(plain, seasonal, strict=True)
    ]
    return [
        *key_columns(model, series),
        ("orders", "VARCHAR", [orders[at] for at in series]),
        ("term", "VARCHAR", terms),
        ("weight", "DOUBLE", values),
    ]
