"""`gpugnok.Moments`, and what the estimators that fit from moments share."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import DataConversionWarning

from gpugnok.algos.linear import few_rows, wide_sparse
from gpugnok.algos.linear.few_rows import FewRows
from gpugnok.algos.linear.moments import DOUBLE, Summary, indicators, summarise
from gpugnok.algos.linear.small_solves import blas_threads_for
from gpugnok.arrays import Array
from gpugnok.data.dataset import Dataset, contents
from gpugnok.data.encoding.schema import Encoding
from gpugnok.data.statistics import Statistics
from gpugnok.data.tables.base import Table
from gpugnok.engine.memory.capacity import has_room
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History, Report, Run, RunCounters
from gpugnok.engine.shards import ShardMap
from gpugnok.errors import InputError, NoRows, warn
from gpugnok.estimators.shared.base import Estimator, Task, Training
from gpugnok.estimators.storage import model_file
from gpugnok.files import write_atomically

# The square of a smaller deviation would have few digits, or none, in float64.
_LEAST_SPREAD = 1e-150

# The share of a target's deviation that may be lost to its float type, unremarked.
_MOST_ROUNDING = 0.05

# With fewer indicators than this share of the columns, a pass in float32 is likely to do.
_INDICATOR_SHARE = 0.25

# Summing and factoring a matrix takes about this many times its own size.
_WORKING_COPIES = 4


@dataclass(frozen=True)
class MomentColumns:
    """Which columns a summary has: `width` features, and then any targets."""

    width: int
    names: tuple[str, ...] | None
    #: Whether y had one dimension.
    flat: bool
    encoding: Encoding | None = None
    #: Only where there are several: a lone target may go by any name.
    target_names: tuple[str, ...] | None = None
    labels: tuple[str, ...] | None = None


Layout = MomentColumns  # pickles of Moments from release 0.1.0 use this name


class Moments:
    """A mergeable summary of rows: their weight, means and centred products, in float64.

    Make one with `Moments.of`, add summaries with `+` or `sum` in any order, and pass the total to
    the `fit` of `LinearRegression`, `Ridge`, `Lasso`, `ElasticNet` or `PCA`. Named columns are
    matched by name. `Moments()` is the summary of no rows. It adds nothing, and neither does
    `None`, which may stand for a missing shard.

    Attributes
    ----------
    rows : int
        The number of rows of positive weight that it summarises.

    Examples
    --------
    >>> import numpy as np
    >>> import gpugnok as gg
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> y = X @ [2.0, -1.0]
    >>> total = gg.Moments.of(X[:50], y[:50]) + gg.Moments.of(X[50:], y[50:])
    >>> total
    <Moments of 200 rows: 2 features, 1 targets>
    >>> gg.LinearRegression().fit(total).coef_.round(6)
    array([ 2., -1.])
    """

    _algorithm: ClassVar[str] = "moments"

    def __init__(self) -> None:
        """The summary of no rows."""
        self._content: tuple[Summary, MomentColumns] | None = None

    @classmethod
    def of(
        cls,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
    ) -> Self:
        """Summarise rows, with their targets if there are any.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features), with columns of finite numbers only.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
            Target values, which a regression needs and `PCA` ignores. If omitted, the label
            of a `Dataset` is used.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row; None weighs all rows equally. A `Dataset` carries
            its own weights.
        partitions : int or "auto", default=1
            How many pieces the rows are split into; "auto" is one for each GPU. At most this many
            devices are used.
        device : str, default="auto"
            Where to run. "auto" takes the GPUs if there are any, and otherwise the CPU. The other
            values are "cpu", "cuda", a list of GPUs such as "cuda:0,2", and "emulated" or
            "emulated:N", which run the CUDA kernels slowly on the CPU, for tests.

        Returns
        -------
        moments : Moments
            The summary. It is empty if there is no row of positive weight.
        """
        supervised = y is not None or (isinstance(X, Dataset) and contents(X).y is not None)
        reader = _MomentsReader(partitions, device, "numbers" if supervised else None)
        try:
            with reader._training(X, sample_weight, y) as run:
                _check_room(run, few=False)
                return cls._holding(summarise(run.rows, _columns(run), DOUBLE), _schema(run))
        except NoRows:
            return cls()

    @classmethod
    def _holding(cls, summary: Summary, schema: MomentColumns) -> Self:
        moments = cls()
        moments._content = summary, schema
        return moments

    @property
    def rows(self) -> int:
        """How many rows of positive weight it stands for."""
        return 0 if self._content is None else self._content[0].rows

    def __add__(self, other: "Moments | None") -> "Moments":
        if other is None or (isinstance(other, int) and other == 0):  # `sum` starts from 0
            return self
        if not isinstance(other, Moments):
            return NotImplemented
        if self._content is None or other._content is None:
            return self if other._content is None else other
        return self._holding(*_merged(self._content, other._content))

    __radd__ = __add__

    def __repr__(self) -> str:
        if self._content is None:
            return "<Moments of no rows>"
        summary, schema = self._content
        targets = len(summary.mean) - schema.width
        return f"<Moments of {summary.rows:,} rows: {schema.width} features, {targets} targets>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the summary to one safetensors file, which `gpugnok.load` opens.

        If writing fails, an earlier file at `path` is left as it was.

        Parameters
        ----------
        path : str or path-like
            The file to write. An existing file is replaced.
        """
        names, fitted = None, {}
        if self._content is not None:
            summary, schema = self._content
            names = schema.names
            fitted = {"_summary": summary, "n_features_in_": schema.width, "flat": schema.flat}
            fitted["_target_names"] = schema.target_names
        write_atomically(Path(path), model_file.encode(self._algorithm, names, None, fitted=fitted))

    @classmethod
    def _restore(cls, contents: model_file.Contents) -> Self:
        fitted, names = contents.section("fitted"), contents.description["feature_names"]
        if not fitted:
            return cls()
        width = fitted["n_features_in_"]
        if names is not None and len(names) != width:
            raise ValueError("the names do not fit the columns")
        schema = MomentColumns(width, None if names is None else tuple(names), bool(fitted["flat"]))
        schema = replace(schema, target_names=fitted["_target_names"])
        return cls._holding(_restored_summary(fitted["_summary"], schema), schema)


class _MomentsReader(Estimator):
    _algorithm, _numbers_only = Moments._algorithm, True

    def __init__(self, partitions: int | str, device: str, task: Task) -> None:
        self.partitions, self.device, self.verbose, self._task = partitions, device, False, task


def _columns(run: Training) -> Statistics:
    """Of the features and any targets, which must be such that their products mean something."""
    columns, targets = run.columns, run.targets
    if 0 < (widest := columns.deviation.max()) < _LEAST_SPREAD:
        raise InputError(
            f"no column deviates by more than {widest:.3g}, so products vanish; scale them up"
        )
    if targets is None or targets.statistics is None:
        return columns
    _warn_of_rounding(targets.table, targets.statistics)
    return columns.beside(targets.statistics)


def _warn_of_rounding(targets: Table, rounded: Statistics) -> None:
    """Targets are read in the features' type, which may be narrower than their own."""
    grain = float(np.finfo(targets.dtype).eps) * np.abs(rounded.mean)
    for column in np.flatnonzero(grain > _MOST_ROUNDING * rounded.deviation).tolist():
        values = targets.column(column)
        with np.errstate(over="ignore"):  # rows of no weight may hold anything
            lost = np.ptp(values - values.astype(targets.dtype))
        if lost > _MOST_ROUNDING * rounded.deviation[column]:
            warn(
                f"{targets.title(column)} is read as {targets.dtype}, like X, which rounds away "
                "much of its variation; subtract its mean, or pass X as float64",
                DataConversionWarning,
            )


def _check_room(run: Training, few: bool) -> None:
    """Sparse rows can have far more columns than any matrix of their pairs could."""
    width = run.rows.width
    nbytes = _WORKING_COPIES * 8 * width * (run.columns.rows if few else width)
    if wide_sparse.suits(run.rows) and not has_room(nbytes):
        raise InputError(
            f"the moments of {width:,} sparse columns need about {nbytes:,} bytes, which are not "
            "free; use fewer columns. Only a regression's `fit` does without them"
        )


def _read(run: Training, columns: Statistics, partial: bool) -> Summary | FewRows:
    if partial and run.table.encoding is not None:
        raise InputError("partial_fit takes columns of numbers only")
    _check_room(run, few=not partial and few_rows.suits(run.columns))
    if not partial and few_rows.suits(run.columns):
        return FewRows.take(run.rows, run.targets.table if run.targets else None)
    # Rows that will not come again cannot be refined, so are summed in float64.
    precise = partial or (run.targets is not None and _has_categories(run.columns))
    return summarise(run.rows, columns, DOUBLE if precise else run.rows.dtype)


def _has_categories(columns: Statistics) -> bool:
    """A regression on these would be too ill conditioned for sums in float32."""
    count = int(np.count_nonzero(indicators(columns)))
    return count >= max(2, _INDICATOR_SHARE * len(columns.mean))


def _schema(run: Training) -> MomentColumns:
    table, targets = run.table, run.targets
    names = targets.table.names if targets and targets.table.width > 1 else None
    return MomentColumns(
        table.width,
        table.names,
        targets is None or targets.flat,
        table.encoding,
        names,
        table.labels,
    )


def _merged(
    first: tuple[Summary, MomentColumns], second: tuple[Summary, MomentColumns]
) -> tuple[Summary, MomentColumns]:
    """Named columns are matched by name, and keep the first's order."""
    (summary, schema), (other, other_schema) = first, second
    shapes = [(at.width, len(s.mean) - at.width) for s, at in (first, second)]
    if shapes[0] != shapes[1]:
        described = (f"{features} features and {targets} targets" for features, targets in shapes)
        raise InputError("cannot add moments of {} to moments of {}".format(*described))
    features = _places(schema.names, other_schema.names, schema.width)
    if schema.labels and set(schema.labels) == set(other_schema.labels or ()):
        features = _places(schema.labels, other_schema.labels, schema.width)
    targets = _places(schema.target_names, other_schema.target_names, shapes[0][1])
    return summary + other.select(np.append(features, schema.width + targets)), replace(
        schema,
        names=schema.names or other_schema.names,
        flat=schema.flat and other_schema.flat,
        target_names=schema.target_names or other_schema.target_names,
    )


def _places(names: Sequence[str] | None, among: Sequence[str] | None, count: int) -> Array:
    if not names or not among or names == among:
        return np.arange(count)
    if unmatched := sorted(set(names) ^ set(among)):
        raise InputError(f"cannot add moments of which only one has column {unmatched[0]!r}")
    return np.array([*map(among.index, names)])


def _restored_summary(stored: dict[str, Any], schema: MomentColumns) -> Summary:
    summary, width = Summary(**stored), schema.width
    (size,) = summary.mean.shape
    if summary.products.shape != (size, size) or not 0 < width <= size or not summary.weight > 0:
        raise ValueError("the moments do not fit one another")
    if schema.target_names is not None and len(schema.target_names) != size - width:
        raise ValueError("the names do not fit the targets")
    return summary


#: The rows behind a summary, for further passes.
SummarisedRows = tuple[Partitions, Statistics] | None
#: Gives the fitted attributes, and the loss and whether the solve converged.
Solve = Callable[[Summary | FewRows, MomentColumns, SummarisedRows], tuple[dict[str, Any], History]]
#: The same, straight from sparse rows that have too many columns for moments.
Iterate = Callable[[Training, MomentColumns], tuple[dict[str, Any], History]]


class MomentsEstimator(Estimator):
    """A model that is a function of moments. It keeps them, so that more rows can be added."""

    _summary: Summary
    _target_names: tuple[str, ...] | None = None

    def _fit_moments(
        self,
        solve: Solve,
        X: Any,
        y: Any,
        sample_weight: Any,
        partial: bool,
        iterate: Iterate | None = None,
    ) -> Self:
        more = partial and hasattr(self, "n_features_in_")
        if more and not hasattr(self, "_summary"):
            raise InputError(
                "this model keeps no moments, so it cannot take more rows: its columns were "
                "encoded, or `fit` was given wide sparse rows, or fewer rows than columns, as "
                "partial_fit may be"
            )

        def finish(
            summary: Summary | FewRows, schema: MomentColumns, source: SummarisedRows
        ) -> tuple[MomentColumns, dict[str, Any], History]:
            if more:
                assert isinstance(summary, Summary)
                summary, schema = _merged((self._summary, self._fitted_schema()), (summary, schema))
            with blas_threads_for(schema.width):
                fitted, history = solve(summary, schema, None if more else source)
            kept = {"_summary": summary} if isinstance(summary, Summary) else {}
            return schema, fitted | kept, history

        if isinstance(X, Moments):
            if y is not None or sample_weight is not None:
                raise InputError("Moments carry their own y and weights: give them to Moments.of")
            if more and X._content is None:
                return self
            began = time.perf_counter()
            schema, fitted, history = finish(*self._opened(X), None)
            facts = Run(self._algorithm, X.rows, history, seconds=time.perf_counter() - began)
            report = Report.of(facts, RunCounters.of(0), ShardMap(()), 0)
        else:
            try:
                with self._training(X, sample_weight, y, resume=more) as run:
                    columns = _columns(run)
                    schema, source = _schema(run), (run.rows, columns)
                    if iterate is not None and not partial and wide_sparse.suits(run.rows):
                        fitted, history = iterate(run, schema)
                    else:
                        schema, fitted, history = finish(
                            _read(run, columns, partial), schema, source
                        )
                    report = run.rows.report(history)
            except NoRows:
                if more:
                    return self
                raise
        self.__dict__.pop("_summary", None)
        self._adopt(schema, **fitted, _target_names=schema.target_names, report_=report)
        return self

    def _opened(self, moments: Moments) -> tuple[Summary, MomentColumns]:
        if moments._content is None:
            raise InputError("these Moments summarise no rows")
        summary, schema = moments._content
        if self._task is None:
            return summary.select(np.arange(schema.width)), MomentColumns(
                schema.width, schema.names, True, labels=schema.labels
            )
        if len(summary.mean) == schema.width:
            raise InputError("these Moments have no targets; make them with Moments.of(X, y)")
        return summary, schema

    def _fitted_schema(self) -> MomentColumns:
        names, labels = self._names(), self._column_labels
        flat = np.ndim(getattr(self, "intercept_", 0)) == 0
        return MomentColumns(self.n_features_in_, names, flat, None, self._target_names, labels)

    def _check_restored(self) -> None:
        if isinstance(stored := self.__dict__.get("_summary"), dict):
            self._summary = _restored_summary(stored, self._fitted_schema())


def in_source_units(point: Array, schema: MomentColumns) -> Array:
    return point if schema.encoding is None else schema.encoding.decode(point)
