"""What every estimator shares: getting rows onto devices, binding columns, and saving."""

import inspect
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, cast

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from gpugnok.arrays import Array
from gpugnok.config import current_config
from gpugnok.data.binding import Binding, Columns, for_training
from gpugnok.data.dataset import (
    Dataset,
    PreparedData,
    contents,
    offsets_for,
    prepared_for_fit,
    prepared_for_model,
)
from gpugnok.data.encoding.learning import Recipe
from gpugnok.data.encoding.schema import Encoding, Level
from gpugnok.data.frames import is_cudf
from gpugnok.data.inputs import as_table, as_weights
from gpugnok.data.ranges import warn_outside
from gpugnok.data.statistics import Statistics, finite_ranges, measure, refuse_infinite
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.remote import RemoteTable
from gpugnok.data.targets import Targets, as_classes, as_numbers, with_offsets
from gpugnok.engine.cluster.placement import place
from gpugnok.engine.interrupts import keeping_interrupts
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.placement import Placement
from gpugnok.engine.progress import progress_bar
from gpugnok.engine.report import Report
from gpugnok.errors import DeviceError, FallbackWarning, InputError, warn
from gpugnok.estimators import export
from gpugnok.estimators.registry import SqlType
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.serving import Finish, Scorer, drop_predictor, serve
from gpugnok.estimators.storage import model_file
from gpugnok.files import write_atomically
from gpugnok.fixedpoint import AccumulatorOverflow
from gpugnok.ops.base import RowBuffer
from gpugnok.ops.common.scores import Coefficients, affine

if TYPE_CHECKING:
    import onnx

    from gpugnok.data.transform import Transform

Task = Literal["numbers", "classes"] | None


class ModelColumn(NamedTuple):
    source: str
    #: The category that it indicates, if any.
    level: Level | None


class FitSize(NamedTuple):
    """What a fit's memory depends on, besides its parameters."""

    rows: int
    device_rows: int
    width: int
    itemsize: int
    #: The number of classes, or of targets.
    outputs: int


class Rounds(NamedTuple):
    total: int = 1
    #: The parameter that sets the total, if a fit with fewer rounds is a prefix of this one.
    parameter: str | None = None


@dataclass(frozen=True)
class Training:
    rows: Partitions
    table: Table
    _columns: Statistics | None
    targets: Targets | None
    #: Whether the model is only scored and dropped, its report unread.
    trial: bool

    @property
    def columns(self) -> Statistics:
        """Rows are not measured for a native estimator."""
        assert self._columns is not None
        return self._columns


class CompatibleEstimator(BaseEstimator):
    """A pickle that is older than a parameter gets its default, as a model file does.

    So a new parameter's default must describe what the earlier releases did.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A user's subclass need not list the parameters of the constructor that it calls.
        defaults = {
            name: parameter.default
            for kind in reversed(type(self).__mro__)
            if kind is not CompatibleEstimator and issubclass(kind, CompatibleEstimator)
            for name, parameter in inspect.signature(kind.__init__).parameters.items()
            if parameter.default is not parameter.empty
        }
        super().__setstate__(defaults | state)


class Estimator(CompatibleEstimator):
    """A subclass declares what the rest of the package needs to know of it.

    That is the class attributes below, and where the defaults do not fit, `_recipe`,
    `_categorical_columns`, `_bytes` and `_planned_rounds`. The registry finds it from there.
    """

    #: The model's name in reports and in model files.
    _algorithm: ClassVar[str]
    _sql: ClassVar[SqlType | None] = None
    #: The fitted attributes that a model file holds, besides those of every model.
    _stored: ClassVar[tuple[str, ...]]
    #: The version of its model file, if the first cannot hold it.
    _format_version: ClassVar[int | None] = None
    #: Whether it takes NaN as missing and categories as codes, with no statistics and no scaling.
    _native: ClassVar[bool] = False
    _numbers_only: ClassVar[bool] = False
    #: Whether it adds an offset to each row's raw score. They are placed as the last target.
    _takes_offset: ClassVar[bool] = False
    #: How it reads `y`.
    _task: Task = None

    _encoding: Encoding | None = None
    #: Those of a frame whose labels are not all text, and so are not `feature_names_in_`.
    _column_labels: tuple[str, ...] | None = None
    _offset_column: str | None = None
    #: What makes its features from raw columns, and their ranges, if it was trained in SQL.
    _feature_transform: "Transform | None" = None
    _training_ranges: Array | None = None

    partitions: int | str
    device: str
    verbose: bool | int
    n_features_in_: int
    feature_names_in_: Array
    report_: Report

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to one safetensors file.

        `gpugnok.load` opens the file on any machine. If writing fails, an earlier file at `path` is
        left as it was.

        Parameters
        ----------
        path : str or path-like
            The file to write. An existing file is replaced.
        """
        write_atomically(Path(path), model_file.to_bytes(self))

    def to_onnx(self, *, offset: bool = False) -> "onnx.ModelProto":
        """Convert the fitted model, with its encoding of the columns, to ONNX.

        It needs the `onnx` package. ARIMA, and a model with a SQL `TRANSFORM`, have no ONNX
        form, and raise `InputError`.

        Parameters
        ----------
        offset : bool, default=False
            Whether to add an input `offset`, for a model whose `predict` takes one. A model that
            was fitted with an offset column always has an input of that column's name.

        Returns
        -------
        model : onnx.ModelProto
            It has a vector input for each column if the model was fitted on named columns, and
            otherwise one matrix `X`. Numbers are float64. Its outputs are a classifier's `label`
            and `probabilities`, a regressor's `prediction`, the `label` and `distances` of
            k-means, or the `components` of PCA.
        """
        check_is_fitted(self)
        export.refuse_transform(self, "ONNX")
        export.require("onnx")
        from gpugnok.estimators.export.onnx_model import to_onnx

        return to_onnx(self, parameters.flag("offset", offset))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _check_restored(self) -> None:
        """Raise ValueError if the attributes that came from a file do not fit one another.

        While this runs, `n_features_in_` counts the model's own columns, indicators included.
        """
        raise NotImplementedError

    @property
    def encoded_features_(self) -> list[str]:
        """A name for each column of the coefficients, centres or components: `x` or `x=level`."""
        columns = self._model_columns()
        return [name if level is None else f"{name}={level}" for name, level in columns]

    def _model_columns(self) -> list[ModelColumn]:
        width = self.n_features_in_
        names = self._names() or [f"x{at}" for at in range(width)]
        if self._encoding is None:
            return [ModelColumn(name, None) for name in names]
        return [ModelColumn(names[at], level) for at, level in self._encoding.columns]

    def _recipe(self) -> Recipe:
        """What categories become, and whether standardising may shift a column."""
        return Recipe("codes" if self._native else "one-hot")

    def _categorical_columns(self) -> Sequence[Any]:
        """The columns whose numbers its parameters declare to be categories."""
        return ()

    def _bytes(self, size: FitSize) -> int:
        """About the most that a fit takes on one device, beside the rows and their scores.

        The default suits a model that solves a system of equations in its coefficients.
        """
        return 8 * size.device_rows + 64 * size.width**2 * max(size.outputs - 1, 1)

    def _planned_rounds(self) -> Rounds:
        return Rounds()

    @contextmanager
    def _training(
        self, X: Any, sample_weight: Any, y: Any = None, *, resume: bool = False, offset: Any = None
    ) -> Iterator[Training]:
        """The rows of a fit, placed and measured. To `resume`, they are read as the last were.

        `Binding.of(training.table).read` reads validation rows in the same way.
        """
        if resume and self._feature_transform is not None:
            raise InputError("a model with a TRANSFORM cannot go on training; train it anew in SQL")
        bar = progress_bar(self._algorithm) if parameters.verbosity(self.verbose) else nullcontext()
        data = self._prepare(X, sample_weight, resume, categorical=self._categorical_columns())
        columns, faults, trial = data.statistics, data.faults, data.trial
        placement, targets = (
            self._with_targets(X, data, y, offset) if self._task else (data.placement, None)
        )
        rows, kept = Partitions(placement, self._algorithm), weakref.ref(data)
        del placement, data  # a traceback keeps this frame, which must not keep the devices' memory
        with keeping_interrupts(), rows, bar:
            table = cast(Table, rows.placement.source)
            if table.encoding and self._numbers_only:
                raise InputError(f"{self._algorithm} take columns of numbers only")
            try:
                rows.counters.faults += faults
                if columns is None and not self._native:
                    columns = measure(rows, table)
                    _keep(kept(), columns)
                if targets is not None and self._task == "numbers" and targets.statistics is None:
                    targets.statistics = measure(rows, targets.table)
                yield Training(rows, table, columns, targets, trial)
            except AccumulatorOverflow:
                if self._native:
                    refuse_infinite(table)
                raise InputError(
                    f"a sum overflowed {table.dtype}: the values or the weights are too large, "
                    "or the rows changed after they were placed"
                ) from None

    def _with_targets(
        self, X: Any, data: PreparedData, y: Any, offset: Any = None
    ) -> tuple[Placement, Targets]:
        placement, kept, classes = data.placement, {}, self._task == "classes"
        if isinstance(X, Dataset) and y is None:
            y, kept = contents(X).y, data.supervised if offset is None else {}
        offsets = offsets_for(X, offset, placement.source.count)
        if offsets is not None and not self._takes_offset:
            raise InputError(f"{type(self).__name__} takes no offset")
        if y is None and classes not in kept:
            name = type(self).__name__
            raise InputError(f"{name} requires y to be passed, but the target y is None")
        table, weights = cast(Table, placement.source), placement.weights
        with data.lock:
            if classes not in kept:
                targets = as_classes(y, table, weights) if classes else as_numbers(y, table)
                targets = targets if offsets is None else with_offsets(targets, offsets)
                kept[classes] = placement.with_targets(targets.table), targets
        return kept[classes]

    def _adopt(self, table: Columns, **fitted: Any) -> None:
        """Take on a finished fit. Nothing is set before, so a failed fit leaves the last whole."""
        drop_predictor(self)
        for name in (
            "feature_names_in_",
            "_column_labels",
            "_feature_transform",
            "_training_ranges",
        ):
            self.__dict__.pop(name, None)
        if table.names is not None:
            self.feature_names_in_ = np.array(table.names, dtype=object)
        if table.labels is not None:
            self._column_labels = table.labels
        self.__dict__.update(
            fitted, n_features_in_=Binding.of(table).width, _encoding=table.encoding
        )
        if table.encoding is not None:
            self.__dict__.pop("_summary", None)  # moments merge only in the source's own units

    def _predicted(self, X: Any, scorer: Scorer, finish: Finish, offset: Any = None) -> Any:
        """A result for each new row: from the prepared predictor, or else from the engine."""
        if (served := serve(self, X, scorer, finish, offset)) is not None:
            return served
        with self._scoring(X, offset=offset) as (rows, _):
            return finish(rows, scorer(rows))

    @contextmanager
    def _scoring(
        self, X: Any, sample_weight: Any = None, bind: bool = True, offset: Any = None
    ) -> Iterator[tuple[Partitions, Table]]:
        """New rows, bound to the model's columns and encoded as its training rows were."""
        check_is_fitted(self)
        X = self._features_of(X) if bind else X
        with Partitions(self._scored_rows(X, sample_weight, bind, offset)) as rows:
            table = cast(Table, rows.placement.source)
            if bind and self._training_ranges is not None:
                warn_outside(self._training_ranges, table.source)
            try:
                yield rows, table
            except AccumulatorOverflow:
                # Good rows are read only once; the search for the cause is left until there is one.
                if self._native:
                    refuse_infinite(table)
                    raise InputError("the rows changed while they were read") from None
                ranges = finite_ranges(rows, table)
                column = table.title(int(np.argmax(np.maximum(ranges.high, -ranges.low))))
                column += ", or the offset," * (self._takes_offset and bool(rows.placement.targets))
                raise InputError(
                    f"{column} has values too far from the model's for {table.dtype}"
                ) from None

    def _features_of(self, X: Any) -> Any:
        return X if self._feature_transform is None else self._feature_transform.apply(X)

    def _scored_rows(self, X: Any, sample_weight: Any, bind: bool, offset: Any) -> Placement:
        """Any offsets are their only targets."""
        placement = self._prepare(X, sample_weight, bind, scoring=True).placement
        source = placement.source
        if self._takes_offset and (
            found := offsets_for(X, offset, source.count, self._offset_column)
        ):
            return placement.with_targets(found.table(source.dtype))
        return placement

    def _transformed(self, X: Any, rows: Partitions, row_buffer: RowBuffer) -> Any:
        """The result of `transform`. The frames that `set_output` asks for are on the host."""
        own = getattr(self, "_sklearn_output_config", {})
        container = own.get("transform", get_config()["transform_output"])
        if container == "default":
            return rows.deliver(row_buffer)
        if container == "pandas" and is_cudf(X):  # scikit-learn keeps only a pandas frame's index
            import pandas as pd

            return pd.DataFrame(rows.fetch(row_buffer), index=X.index.to_pandas(), copy=False)
        return rows.fetch(row_buffer)

    def _prepare(
        self,
        X: Any,
        sample_weight: Any,
        bind: bool,
        scoring: bool = False,
        categorical: Sequence[Any] = (),
    ) -> PreparedData:
        """To `bind` is to take the fitted model's columns, by name, and its encoding."""
        if isinstance(X, Dataset):
            if sample_weight is not None:
                raise InputError(
                    "a Dataset carries its own weights: pass sample_weight when making it"
                )
            if bind:
                return prepared_for_model(X, self._binding())
            return prepared_for_fit(X, self._recipe().categories, categorical)

        learning = not (bind or scoring or isinstance(X, Table))
        if bind:
            table = self._binding().read(X)
        else:
            table = (
                X if isinstance(X, Table) else as_table(X, None, categorical if learning else None)
            )
        weights = as_weights(sample_weight, table)
        if learning:
            table = for_training(table, weights, self._recipe().categories)
        return PreparedData((self._plan_scoring if scoring else self._plan)(table, weights))

    def _names(self) -> tuple[str, ...] | None:
        names = getattr(self, "feature_names_in_", None)  # SHAP's explainers set it to None
        return None if names is None else tuple(names) or None

    def _binding(self) -> Binding:
        width, owner = self.n_features_in_, type(self).__name__
        return Binding(self._names(), width, self._encoding, owner, self._column_labels)

    def _plan(self, table: Table, weights: Array | None) -> Placement:
        return place(table, weights, self.partitions, self.device)

    def _plan_scoring(self, table: Table, weights: Array | None) -> Placement:
        if table.home is not None:  # moving the rows would cost many times one pass over them
            return Placement.plan(table, weights, 1, self.device)
        # Sending rows to workers would cost as much, so only those that they can read go there.
        plan = place if isinstance(table, RemoteTable) else Placement.plan
        try:
            return plan(table, weights, self.partitions, self.device)
        except DeviceError as absent:  # as when a pickled model has come to another machine
            if current_config().on_fault == "raise":
                raise
            warn(f"scoring on the CPU: {absent}", FallbackWarning)
            return Placement.plan(table, weights, 1, "cpu")

    def _coefficients(
        self, table: Table, origin: Array, coef: Array, at_origin: Array
    ) -> Coefficients:
        """For `at_origin + coef @ (x − origin)` in source units, on rows that may be encoded."""
        if coef.shape[1:] != (table.width,):
            raise InputError(
                f"the model has {coef.shape[-1]} coefficients, but X has {table.width} features"
            )
        if table.encoding is not None:
            origin, coef = table.encoding.encode(origin), coef / table.encoding.factors
        return affine(origin, coef, at_origin, table.dtype)


def _keep(data: PreparedData | None, statistics: Statistics) -> None:
    """For later fits, if a Dataset holds the prepared data."""
    if data is not None:
        data.statistics = statistics
