"""The rows that early stopping validates on, checked and read as the training rows are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from gpugnok.data.binding import Binding
from gpugnok.data.dataset import Dataset, contents, offsets_for
from gpugnok.data.inputs import as_weights
from gpugnok.data.statistics import finite_ranges, refuse_infinite
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.host import HostTable
from gpugnok.data.targets import Targets, as_classes, as_numbers, with_offsets
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import InputError
from gpugnok.estimators.shared.base import Training
from gpugnok.estimators.shared.supervised import truth_and_weights
from gpugnok.fixedpoint import AccumulatorOverflow


class ValidationData(NamedTuple):
    X: Any
    y: Any
    sample_weight: Any
    offset: Any = None

    def checked(self, early_stopping: bool) -> "ValidationData | None":
        """None if the caller gave no validation rows."""
        if self.X is None:
            if self.y is not None or self.sample_weight is not None:
                raise InputError("y_val and sample_weight_val need X_val")
            if self.offset is not None:
                raise InputError("offset_val needs X_val")
            return None
        if not early_stopping:
            raise InputError("X_val and y_val are for early stopping; set early_stopping=True")
        if self.y is None and not isinstance(self.X, Dataset):
            raise InputError("X_val and y_val must be given together")
        return self


@contextmanager
def validation_rows(
    run: Training, given: ValidationData | None, prepare: Callable[[Partitions], None]
) -> Iterator[Partitions | None]:
    """On the fit's first device, once `prepare` has made the first pass over them."""
    if given is None:
        yield None
        return
    try:
        X, (y, sample_weight) = given.X, truth_and_weights(*given[:3])
        table = Binding.of(run.table).read(contents(X).X if isinstance(X, Dataset) else X)
        placement = run.rows.placement.beside(table, as_weights(sample_weight, table))
        targets = _with_offsets(run, given, _targets(run, y, table))
    except InputError as error:
        raise InputError(f"in the validation rows, {error}") from None
    with run.rows.beside(placement.with_targets(targets)) as rows:
        try:
            finite_ranges(rows, targets)
            try:
                prepare(rows)
            except AccumulatorOverflow:
                refuse_infinite(table)
                raise
        except InputError as error:
            raise InputError(f"in the validation rows, {error}") from None
        yield rows


def _with_offsets(run: Training, given: ValidationData, targets: Table) -> Table:
    assert run.targets
    trained = run.targets.offsets
    own = offsets_for(given.X, given.offset, targets.count, trained and trained.column)
    if own is None and trained is not None:
        raise InputError("there is no offset, but the training rows have one; pass offset_val")
    if own is not None and trained is None:
        raise InputError("there is an offset, but the training rows have none")
    return targets if own is None else with_offsets(Targets(targets), own).table


def _targets(run: Training, y: Any, table: Table) -> Table:
    assert run.targets
    if run.targets.classes is None:
        targets = as_numbers(y, table).table
        if targets.width != (width := run.targets.table.width - (run.targets.offsets is not None)):
            raise InputError(f"y has {targets.width} columns, not {width}")
        return targets
    own = as_classes(y, table, None)
    assert own.classes is not None
    numbers = {label: number for number, label in enumerate(run.targets.classes.tolist())}
    if unseen := [label for label in own.classes.tolist() if label not in numbers]:
        raise InputError(f"y has the class {unseen[0]!r}, which the training rows lack")
    renumbered = np.array([numbers[label] for label in own.classes.tolist()], table.dtype)
    return HostTable(renumbered[own.table.column(0).astype(np.intp)][:, None])
