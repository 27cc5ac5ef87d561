"""`CREATE MODEL`: check all that can be checked, run the query once, and fit."""

from datetime import UTC, datetime
from typing import Any

from gpugnok.errors import InputError
from gpugnok.estimators.encoded import fit_encoded
from gpugnok.estimators.model_file import to_bytes
from gpugnok.sqlgate.catalog import Definition
from gpugnok.sqlgate.columns import argument_names, family, split_columns
from gpugnok.sqlgate.database import Database
from gpugnok.sqlgate.model_types import ModelType, model_type
from gpugnok.sqlgate.options import read_options
from gpugnok.sqlgate.positions import StatementError
from gpugnok.sqlgate.statements import CreateModel, Span


def train(
    database: Database, statement: CreateModel, *, device: str, progress: bool
) -> tuple[Definition, bytes]:
    """The new model's catalog entry, and its model file."""
    type_name = statement.type.text.lower()
    try:
        kind = model_type(type_name)
    except InputError as error:
        raise StatementError(str(error), statement.type.offset) from None
    estimator = kind.new_estimator()
    parameters = estimator.get_params()
    options = read_options(statement.options, kind, parameters)
    defaults = {"device": device, "verbose": progress, "random_state": 0}
    estimator.set_params(**{key: value for key, value in defaults.items() if key in parameters})
    estimator.set_params(**options.parameters)
    returns = _return_type(database, statement.returns, kind, estimator)

    query = statement.query
    rows = database.bind(query)
    features, weight = split_columns(database, rows, query, options.given.get("sample_weight"))
    arguments = argument_names(database, statement, features)
    table = database.fetch(rows, query)
    if table.num_rows == 0:
        raise StatementError("the query gave no rows to train on", query.offset)
    try:
        imputed_cells = fit_encoded(
            estimator,
            table,
            features=list(features),
            sample_weight=weight,
            standardize=options.standardize,
            dtype=options.dtype,
        )
    except InputError as error:
        option = options.named_in(str(error))
        raise StatementError(str(error), option.key.offset if option else query.offset) from None

    definition = Definition(
        name=statement.name.text,
        type=type_name,
        created=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        query=query.text,
        options={option.key.text: option.value for option in statement.options},
        features={name: str(sql_type) for name, sql_type in features.items()},
        arguments=arguments,
        returns=returns,
        imputed_cells=int(imputed_cells),
        report=estimator.report_.to_dict(),
    )
    return definition, to_bytes(estimator)


def _return_type(database: Database, written: Span | None, kind: ModelType, estimator: Any) -> str:
    if written is None:
        return kind.prediction
    declared = database.resolve_type(written)
    is_plain = family(declared) is not None or declared.id == "varchar"
    for value in kind.extremes(estimator):
        there_and_back = f"SELECT TRY_CAST(TRY_CAST(? AS {declared}) AS {kind.prediction})"
        if not is_plain or database.execute(there_and_back, value) != [(value,)]:
            raise StatementError(
                f"RETURNS {declared} cannot hold the prediction {value};"
                f" write RETURNS {kind.prediction}, or leave it out",
                written.offset,
            )
    return str(declared)
