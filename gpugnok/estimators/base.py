"""What every estimator shares: getting rows onto devices, binding columns, and saving."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from gpugnok.arrays import Array
from gpugnok.config import current_config
from gpugnok.data.dataset import Dataset
from gpugnok.data.encoding import Encoding
from gpugnok.data.inputs import as_table, as_weights
from gpugnok.data.statistics import Statistics, finite_ranges, measure
from gpugnok.data.table import Table
from gpugnok.data.targets import Targets, as_classes, as_numbers
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.placement import Placement
from gpugnok.engine.progress import progress_bar
from gpugnok.engine.report import Report
from gpugnok.errors import DeviceError, FallbackWarning, InputError, warn
from gpugnok.estimators import model_file, parameters
from gpugnok.files import write_atomically
from gpugnok.fixedpoint import TotalsOverflow
from gpugnok.ops.scores import Scorers, affine

Task = Literal["numbers", "classes"] | None


class Columns(Protocol):
    """What a model remembers of its training table."""

    @property
    def names(self) -> tuple[str, ...] | None: ...

    @property
    def width(self) -> int: ...

    @property
    def encoding(self) -> Encoding | None: ...


@dataclass(frozen=True)
class Training:
    rows: Partitions
    table: Table
    columns: Statistics
    targets: Targets | None


class Estimator(BaseEstimator):
    #: The model's name in reports, in model files and in SQL.
    _algorithm: ClassVar[str]
    #: The fitted attributes that a model file holds, besides those of every model.
    _stored: ClassVar[tuple[str, ...]]

    _encoding: Encoding | None = None

    partitions: int | str
    device: str
    verbose: bool | int
    n_features_in_: int
    feature_names_in_: Array
    report_: Report

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one safetensors file, which `gpugnok.load` opens on any machine.

        If writing fails, an earlier file at `path` is left as it was.
        """
        write_atomically(Path(path), model_file.to_bytes(self))

    def _check_restored(self) -> None:
        """Raise ValueError if the attributes that came from a file do not fit one another."""
        raise NotImplementedError

    @contextmanager
    def _training(
        self, X: Any, sample_weight: Any, resume: bool = False, y: Any = None, task: Task = None
    ) -> Iterator[Training]:
        """The rows of a fit, placed and measured. To `resume`, they are read as the last were."""
        bar = progress_bar(self._algorithm) if parameters.verbosity(self.verbose) else nullcontext()
        placement, targets = self._place(X, sample_weight, resume), None
        measured = isinstance(X, Dataset) and placement is X._placement
        if task is not None:
            placement, targets = self._supervise(X, placement, y, task == "classes")
        rows = Partitions(placement, self._algorithm)
        del placement  # a traceback keeps this frame, which must not keep the devices' memory
        with rows, bar:
            table = cast(Table, rows.placement.source)
            try:
                rows.tally.faults += X._faults if measured else []
                columns = X._statistics if measured else measure(rows, table)
                if targets is not None and task == "numbers" and targets.statistics is None:
                    targets.statistics = measure(rows, targets.table)
                yield Training(rows, table, columns, targets)
            except TotalsOverflow:
                raise InputError(
                    f"a sum overflowed {table.dtype}: the values or the weights are too large, "
                    "or the rows changed after they were placed"
                ) from None

    def _supervise(
        self, X: Any, placement: Placement, y: Any, classes: bool
    ) -> tuple[Placement, Targets]:
        kept: dict[bool, tuple[Placement, Targets]] = {}
        if isinstance(X, Dataset) and y is None:
            y, kept = X._y, X._supervised if placement is X._placement else {}
        if y is None:
            name = type(self).__name__
            raise InputError(f"{name} requires y to be passed, but the target y is None")
        if classes not in kept:
            table = cast(Table, placement.source)
            targets = as_classes(y, table, placement.weights) if classes else as_numbers(y, table)
            kept[classes] = placement.with_targets(targets.table), targets
        return kept[classes]

    def _adopt(self, table: Columns, **fitted: Any) -> None:
        """Take on a finished fit. Nothing is set before, so a failed fit leaves the last whole."""
        self.__dict__.pop("feature_names_in_", None)
        if table.names is not None:
            self.feature_names_in_ = np.array(table.names, dtype=object)
        self.__dict__.update(fitted, n_features_in_=table.width, _encoding=table.encoding)

    @contextmanager
    def _scoring(
        self, X: Any, sample_weight: Any = None, bind: bool = True
    ) -> Iterator[tuple[Partitions, Table]]:
        """New rows, bound to the model's columns and encoded as its training rows were."""
        check_is_fitted(self)
        with Partitions(self._place(X, sample_weight, bind, scoring=True)) as rows:
            table = cast(Table, rows.placement.source)
            try:
                yield rows, table
            except TotalsOverflow:
                # Good rows are read only once; the search for the cause is left until there is one.
                ranges = finite_ranges(rows, table)
                column = table.title(int(np.argmax(np.maximum(ranges.high, -ranges.low))))
                raise InputError(
                    f"{column} has values too far from the model's for {table.dtype}"
                ) from None

    def _place(self, X: Any, sample_weight: Any, bind: bool, scoring: bool = False) -> Placement:
        """To `bind` is to take the fitted model's columns, by name, and its encoding."""
        names = tuple(getattr(self, "feature_names_in_", ())) if bind else ()

        def read(data: Any) -> Table:
            table = data if isinstance(data, Table) else as_table(data, names or None)
            return self._check_width(table).encoded(self._encoding) if bind else table

        if not isinstance(X, Dataset):
            table = read(X)
            plan = self._plan_scoring if scoring else self._plan
            return plan(table, as_weights(sample_weight, table))

        if sample_weight is not None:
            raise InputError("a Dataset carries its own weights: pass sample_weight when making it")
        placed, own_names = X._placement, X._table.names
        table = read(X._input if names and own_names and names != own_names else X._table)
        if table is X._table:
            return placed
        return Placement(table, as_weights(placed.weights, table), placed.shard_map, placed.devices)

    def _plan(self, table: Table, weights: Array | None) -> Placement:
        return Placement.plan(table, weights, self.partitions, self.device)

    def _plan_scoring(self, table: Table, weights: Array | None) -> Placement:
        if table.home is not None:  # moving the rows would cost many times one pass over them
            return Placement.plan(table, weights, 1, self.device)
        try:
            return self._plan(table, weights)
        except DeviceError as absent:  # as when a pickled model has come to another machine
            if current_config().on_fault == "raise":
                raise
            warn(f"scoring on the CPU: {absent}", FallbackWarning)
            return Placement.plan(table, weights, 1, "cpu")

    def _scorers(self, table: Table, origin: Array, slopes: Array, at_origin: Array) -> Scorers:
        """For `at_origin + slopes @ (x − origin)` in source units, on rows that may be encoded."""
        if slopes.shape[1:] != (table.width,):
            raise InputError(
                f"the model has {slopes.shape[-1]} slopes, but X has {table.width} features"
            )
        if table.encoding is not None:
            origin, slopes = table.encoding.encode(origin), slopes / table.encoding.factors
        return affine(origin, slopes, at_origin, table.dtype)

    def _check_width(self, table: Any) -> Any:
        if table.width != self.n_features_in_:
            raise InputError(
                f"X has {table.width} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input"
            )
        return table
