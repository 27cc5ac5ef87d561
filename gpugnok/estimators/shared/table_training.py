"""Around a fit on a stream of tables: holding rows out before it, and evaluating after it."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugnok.algos.metrics.evaluation import Evaluation
from gpugnok.data.holdout import Holdout
from gpugnok.data.sources import Source, count_rows
from gpugnok.data.spooling import filtered, sample, spool, tables
from gpugnok.errors import InputError, without_row_numbers
from gpugnok.estimators.registry import weights_kind
from gpugnok.estimators.shared import forecasting
from gpugnok.estimators.shared.table_model import TableModel, with_label
from gpugnok.estimators.shared.tasks import FORECASTING

#: Of more training rows than this, a sample is evaluated: all would take as long as a fit.
MOST_EVALUATED_ROWS = 100_000
#: With a hold-out, the last column has this name, and the values that `Holdout.choose` goes by.
SPLIT_KEY = "gpugnok split key"
_SHUFFLED_CELLS = 200_000
_ABOUT_Y = re.compile(r"(^(Unknown label type: continuous\. )?|(?<=: ))y(?= (has|holds|needs) )")


class TrainTest(NamedTuple):
    train: Source
    test: Source | None
    #: The number of rows that had no label.
    dropped: int
    #: Those rows, for series only.
    unlabelled: list[pa.Table]


def split(
    batches: Iterator[pa.Table],
    label: str | None,
    holdout: Holdout | None,
    series: forecasting.SeriesColumns | None,
) -> TrainTest:
    first, counts, unlabelled = next(batches), [], []

    def labelled(part: pa.Table) -> pa.Table:
        counts.append(len(part))
        if series is not None:
            unlabelled.append(part.filter(part[label].is_null(nan_is_null=True)))
        return with_label(part, label)

    rows = spool(first.schema, map(labelled, chain([first], batches)))
    if not any(counts):
        raise InputError("the query gave no rows to train on")
    if count_rows(rows) == 0:
        raise InputError(f"column {label!r}, the label, is NULL in every row")
    dropped = sum(counts) - count_rows(rows)
    if holdout is None:
        return TrainTest(rows, None, dropped, unlabelled)
    if series is not None and holdout.by is None:
        held = holdout.checked(forecasting.last_rows(rows.to_arrow(), series, holdout.fraction))
    else:
        held = holdout.choose(rows.select([SPLIT_KEY]).to_arrow()[SPLIT_KEY])
    rows = rows.select(rows.schema.names[:-1])
    return TrainTest(filtered(rows, ~held), filtered(rows, held), dropped, unlabelled)


@contextmanager
def naming_label(label: str | None) -> Iterator[None]:
    """To an estimator the label is `y`."""
    try:
        yield
    except InputError as error:
        name = f"column {label!r}, the label,"
        error.args = (_ABOUT_Y.sub(lambda _: name, str(error), count=1),)
        raise


def classes(rows: Source, label: str) -> list[Any]:
    """In the order of a classifier's `classes_`."""
    return sorted(pc.unique(rows.select([label]).to_arrow().column(0)).to_pylist())


def is_zero_or_one(rows: Source, label: str) -> bool:
    parts = tables(rows.select([label]))
    return all(np.isin(part.column(0).to_numpy(), (0, 1)).all() for part in parts)


def sensitivities(model: TableModel, rows: Source) -> list[float]:
    """Permutation importances on a few rows, for a model whose weights do not tell them."""
    if model.task == FORECASTING or weights_kind(model.estimator) != "sensitivities":
        return []
    count = min(max(_SHUFFLED_CELLS // len(model.features), 100), 2000, count_rows(rows))
    return model.permutation_importances(sample(rows, count).to_arrow())


def assess(
    model: TableModel,
    rows: Source,
    test: Source | None,
    cross_validated: Callable[[Sequence[float]], Evaluation] | None = None,
) -> tuple[Evaluation, str]:
    """Learn the model's prior from the training rows, and evaluate it on the best rows at hand.

    It also says which rows those were. `cross_validated` takes the prior.
    """
    count, where = count_rows(rows), "training rows" if test is None else "held-out rows"
    if model.task == FORECASTING:
        if test is None:
            return forecasting.evaluate_in_sample(model.estimator, count), where
        return model.evaluate([test.to_arrow()]), where
    if model.label is not None:
        labels = rows.select([*filter(None, (model.label, model.weight))])
        model.prior = model.learn_prior(tables(labels))
    if test is None and cross_validated is not None:
        return cross_validated(model.prior), "cross-validation"
    if test is None and count > MOST_EVALUATED_ROWS:
        test, where = sample(rows, MOST_EVALUATED_ROWS), "sample of the training rows"
    with without_row_numbers(f"in the {where}, "):
        return model.evaluate(tables(test or rows, model.batch_rows())), where
