"""`CREATE MODEL`: check all that can be checked, run the query once, fit and evaluate."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import pyarrow as pa

from gpugnok.config import is_count
from gpugnok.data.sources import Source, count_rows
from gpugnok.data.spooling import batch_rows
from gpugnok.data.sql_text import identifier
from gpugnok.data.sql_types import family
from gpugnok.data.transform import transformed
from gpugnok.engine.progress import progress_bar, stop_if_cancelled
from gpugnok.engine.report import Report
from gpugnok.errors import InputError, without_row_numbers
from gpugnok.estimators.interface import set_feature_transform
from gpugnok.estimators.shared import forecasting, table_training, tasks
from gpugnok.estimators.shared.encoded import fit_encoded
from gpugnok.estimators.shared.table_model import TableModel, positive_index
from gpugnok.estimators.shared.table_training import SPLIT_KEY
from gpugnok.estimators.storage.model_file import to_bytes
from gpugnok.sqlgate.catalog.definition import Definition, now
from gpugnok.sqlgate.execute import searching
from gpugnok.sqlgate.execute.columns import Roles, argument_names, assign_roles, return_type
from gpugnok.sqlgate.execute.database import Database
from gpugnok.sqlgate.execute.expressions import own_return_type
from gpugnok.sqlgate.execute.holdout import read_holdout, split_key
from gpugnok.sqlgate.execute.options import Options, read_options
from gpugnok.sqlgate.execute.scoring import StoredModel, measured
from gpugnok.sqlgate.execute.transfer import described_transform, learnt_facts
from gpugnok.sqlgate.parse.positions import StatementError
from gpugnok.sqlgate.parse.statements import CreateModel, Forwarded

_ANY_NUMBER = 1234.5678901234567
_POSITIVE_NOTICE = "model %r: the positive class is %r; the option positive_class can make it %r"
_log = logging.getLogger("gpugnok")


def train(
    database: Database,
    statement: CreateModel,
    query: Forwarded,
    *,
    run_id: str,
    device: str,
    progress: bool,
) -> tuple[Definition, bytes]:
    """The new model's catalog entry, and its model file. `query` is the statement's, rewritten."""
    options = read_options(statement.options, statement.type)
    type_name = statement.type.text.lower()
    with _blaming(options, query):
        source = database.bind(query)
        roles = assign_roles(source, statement, options)
        arguments = argument_names(database, statement, roles)
        given_label = None if roles.label is None else roles.stored_type(roles.label)
        roles = roles.with_exact_keys(options)
        holdout = read_holdout(options, roles)
        key = [f"{split_key(holdout, roles)} AS {identifier(SPLIT_KEY)}"] if holdout else []
        selected = roles.selected() + key
        relation, size = source.project(", ".join(selected)), batch_rows(len(selected))
        roles = roles.transformed()
        with closing(database.batches(relation, query, size)) as batches:
            series = roles.series() if tasks.FORECASTING in options.kind.classes else None
            parts_read = transformed(
                batches, roles.transform, [roles.label, roles.weight, SPLIT_KEY]
            )
            rows, test, dropped, unlabelled = table_training.split(
                parts_read, roles.label, holdout, series
            )

        task = _task(options, roles, rows)
        positive = _positive(task, rows, roles, options)
        options = replace(options, features=roles.features, positive=positive)
        estimator = options.estimator(type_name, task, device)
        label_type = "DOUBLE" if roles.label is None else roles.stored_type(roles.label)
        returns = own_return_type(task, given_label or label_type)
        if statement.returns:
            probes = _predictions(task, estimator, rows, roles, options)
            returns = return_type(database, statement.returns, returns, probes)

        bar = progress_bar(type_name) if options.get("verbose", progress) else nullcontext()
        numbering = without_row_numbers() if dropped or holdout else nullcontext()
        with bar, numbering, table_training.naming_label(roles.label):
            stop_if_cancelled()
            template = TableModel(
                estimator, task, roles.features, roles.label, roles.weight, (), positive
            )
            fitted, folds = searching.search(template, rows, options)
            if series is None:
                imputed = _fit(fitted, rows, roles, options)
            else:
                parts = rows.to_arrow(), pa.concat_tables(unlabelled), series
                imputed = forecasting.fit(fitted, *parts, database.frames.values())
        estimator, trials = searching.outcome(fitted, task, options)
        report = estimator.report_.to_dict() | {"run_id": run_id, "rows": count_rows(rows)}
        estimator.report_ = Report(report)

        definition = Definition(
            name=statement.name.text,
            type=type_name,
            task=task,
            created=now(),
            features={name: roles.stored_type(name) for name in roles.features},
            arguments=arguments,
            returns=returns,
            query=statement.query.text,
            options=", ".join(option.text for option in statement.options),
            categorical=roles.categorical,
            label=roles.label,
            label_type=label_type,
            positive=positive,
            weight=roles.weight,
            time=roles.time,
            time_type="BIGINT" if roles.time is None else roles.stored_type(roles.time),
            imputed_cells=imputed,
            dropped_rows=dropped,
            test_rows=0 if test is None else count_rows(test),
            trials=trials,
            **learnt_facts(estimator, task),
        )
        if report["faults"]:  # that device has had its chance, and its warning
            estimator.device = "cpu"
        model = StoredModel(definition, estimator)
        definition = replace(definition, sensitivities=table_training.sensitivities(model, rows))
        evaluation = table_training.assess(model, rows, test, folds.evaluation if folds else None)
        definition = replace(definition, prior=list(model.prior), **measured(*evaluation))
        if roles.transform:  # only now, as the rows so far were its results
            set_feature_transform(estimator, roles.transform)
            made = described_transform(estimator)
            definition = replace(definition, features=roles.transform.inputs, transform=made)
        classes = definition.classes
        if len(classes) == 2 and classes != [0, 1] and "positive_class" not in options.given:
            _log.warning(_POSITIVE_NOTICE, definition.name, *reversed(classes))
        return definition, to_bytes(estimator)


@contextmanager
def _blaming(options: Options, query: Forwarded) -> Iterator[None]:
    """Place an error at the option that it names, or else at the query."""
    try:
        yield
    except StatementError:
        raise
    except InputError as error:
        option = options.named_in(str(error))
        raise StatementError(str(error), option.key.offset if option else query.offset) from None


def _task(options: Options, roles: Roles, rows: Source) -> str:
    possible = list(options.kind.classes)
    if (task := options.get("task")) not in (None, *possible):
        raise options.refusal("task", f"this type does {possible[0]} only")
    if roles.label is None or possible == [tasks.FORECASTING]:
        return possible[0]
    kind = family(roles.types[roles.label])
    if task is None and len(possible) > 1:
        is_class = kind in ("text", "boolean") or table_training.is_zero_or_one(rows, roles.label)
        task = tasks.CLASSIFICATION if is_class else tasks.REGRESSION
    task = task or possible[0]
    if task == tasks.REGRESSION and kind == "text":
        raise InputError(
            f"column {roles.label!r}, the label, is text, and regression needs numbers;"
            " convert it, or use a type that classifies"
        )
    return task


def _positive(task: str, rows: Source, roles: Roles, options: Options) -> int:
    """The index of the positive class."""
    if "positive_class" not in options.given:
        return 1
    classes = table_training.classes(rows, str(roles.label)) if task == tasks.CLASSIFICATION else []
    return positive_index(classes, options.get("positive_class"))


def _predictions(
    task: str, estimator: Any, rows: Source, roles: Roles, options: Options
) -> list[Any]:
    """Enough of them to tell whether a type holds them all."""
    if task == tasks.CLASSIFICATION:
        return table_training.classes(rows, str(roles.label))
    if task == tasks.CLUSTERING:
        counts = options.grid().get("n_clusters", [estimator.n_clusters])
        return [*(k - 1 for k in counts if is_count(k)), 0]
    return [[_ANY_NUMBER] if task == tasks.PROJECTION else _ANY_NUMBER]


def _fit(estimator: Any, rows: Source, roles: Roles, options: Options) -> int:
    """Gives the number of missing cells."""
    return fit_encoded(
        estimator,
        rows,
        features=[name for name in roles.features if name != roles.offset],
        offset=roles.offset,
        label=roles.label,
        sample_weight=roles.weight,
        standardize=options.get("standardize", options.kind.standardize),
        dtype=options.get("dtype"),
        categorical=roles.categorical,
    )
