"""`gpugnok.fit_many`: one model for each group of rows."""

from collections.abc import Iterator, Mapping
from contextvars import copy_context
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning

from gpugnok.algos.linear.groups import MOST_COLUMNS, least_squares_by_group
from gpugnok.algos.linear.least_squares import Solution
from gpugnok.algos.linear.moments import Summary
from gpugnok.arrays import Array
from gpugnok.config import config_context, current_config
from gpugnok.data.dataset import Dataset
from gpugnok.data.frames import Frame, as_frame
from gpugnok.data.inputs import as_table
from gpugnok.data.selection import indexable, rereadable, take, without_columns
from gpugnok.data.sources import Source
from gpugnok.data.tables.host import HostTable
from gpugnok.data.targets import as_numbers, encode_labels
from gpugnok.engine.cluster.placement import place
from gpugnok.engine.devices import check_partitions, parse_device
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History
from gpugnok.errors import DeviceError, InputError, TrainingCancelled, warn
from gpugnok.estimators.linear import LinearRegression
from gpugnok.estimators.moments import MomentColumns
from gpugnok.estimators.ridge import Ridge
from gpugnok.estimators.shared.base import Estimator
from gpugnok.fallback.runtime.pool import share_out

_BATCHED = (LinearRegression, Ridge)


class Models(Mapping[Any, Any]):
    """The result of `fit_many`: a read-only mapping from each group to its fitted estimator.

    It iterates over the groups in sorted order. Looking up a group that failed raises a `KeyError`
    with the reason.

    Attributes
    ----------
    failures : dict
        The exception of each group that failed. Those groups are not in the mapping.

    Examples
    --------
    >>> import gpugnok as gg
    >>> X, y = [[1.0], [2.0], [1.0], [2.0]], [2.0, 4.0, 5.0, 10.0]
    >>> models = gg.fit_many(gg.LinearRegression(), X, y, groups=["a", "a", "b", "b"])
    >>> list(models), models.failures
    (['a', 'b'], {})
    """

    def __init__(self, models: dict[Any, Any], failures: dict[Any, Exception]) -> None:
        self._models, self.failures = models, failures

    def __getitem__(self, group: Any) -> Any:
        if group in self.failures:
            raise KeyError(f"group {group!r} failed: {self.failures[group]}")
        return self._models[group]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    def __repr__(self) -> str:
        return f"<{len(self):,} models by group; {len(self.failures):,} groups failed>"


def fit_many(estimator: Any, X: Any, y: Any = None, *, groups: Any) -> Models:
    """Fit a copy of an estimator to each group of rows.

    `LinearRegression` and `Ridge`, with up to 63 numeric features and targets, sum all groups
    together. Any other estimator is fitted group by group on a pool of threads.

    Parameters
    ----------
    estimator : estimator object
        One of gpugnok's estimators, or any other in scikit-learn's style. It is cloned, not
        changed.
    X : array-like, DataFrame or Source
        The rows of all groups, of shape (n_samples, n_features). A `Source` is read whole, and a
        `Dataset` is not accepted.
    y : array-like or str, default=None
        The targets, if the estimator takes any; or the name of their column in `X`, which then is
        not a feature.
    groups : array-like of shape (n_samples,), str or list of str
        Each row's group; or the names of the columns of `X` that hold it, which then are not
        features. A list of names makes each group a tuple.

    Returns
    -------
    models : Mapping
        A read-only mapping from each group to its fitted estimator, in sorted order. A group that
        failed is left out, and the mapping's `failures` attribute, a dict, has its exception.

    Warns
    -----
    FitFailedWarning
        Once, if any groups failed.

    Examples
    --------
    >>> import numpy as np
    >>> import gpugnok as gg
    >>> X = np.array([[1.0], [2.0], [3.0], [1.0], [2.0], [3.0]])
    >>> y = np.array([2.0, 4.0, 6.0, 5.0, 10.0, 15.0])
    >>> shops = ["north"] * 3 + ["south"] * 3
    >>> models = gg.fit_many(gg.LinearRegression(), X, y, groups=shops)
    >>> {shop: model.coef_.round(6).tolist() for shop, model in models.items()}
    {'north': [2.0], 'south': [5.0]}
    """
    estimator = clone(estimator)
    if isinstance(estimator, Estimator):  # a mistake here would only fail every group in turn
        parse_device(estimator.device)
        check_partitions(estimator.partitions)
    rows = _GroupedRows(X, y, groups)
    outcomes = _fit_together(estimator, rows) if type(estimator) in _BATCHED else {}
    outcomes |= _fit_apart(estimator, rows, [g for g in range(len(rows.keys)) if g not in outcomes])

    by_key = {key: outcomes[group] for group, key in enumerate(rows.keys)}
    failures = {key: error for key, error in by_key.items() if isinstance(error, Exception)}
    if failures:
        key, error = next(iter(failures.items()))
        summary = (
            f"{len(failures):,} of {len(by_key):,} groups failed; the first is {key!r}: {error}"
        )
        warn(f"{summary}. The result's `failures` has them all", FitFailedWarning)
    return Models({key: model for key, model in by_key.items() if key not in failures}, failures)


class _GroupedRows:
    def __init__(self, X: Any, y: Any, groups: Any) -> None:
        if isinstance(X, Dataset):
            raise InputError("fit_many takes an array or a frame, not a Dataset")
        X = rereadable(X)
        X = X.to_arrow() if isinstance(X, Source) else X
        y = y.to_arrow() if isinstance(y, Source) else y
        frame = as_frame(X)
        several = list(groups) if frame and _names_columns(groups, frame) else []
        if named := [name for name in (y, groups, *several) if isinstance(name, str)]:
            if frame is None:
                raise InputError("y and groups can name columns only if X is a frame")
            several = [frame.column(name) for name in several]
            y, groups = (frame.column(v) if isinstance(v, str) else v for v in (y, groups))
            X = without_columns(X, named)
        self.X, self.y = X, y
        self.keys, self.codes = _combinations(several) if several else _distinct(groups)

    @cached_property
    def _indexable(self) -> list[Any]:
        sources = [None if values is None else indexable(values) for values in (self.X, self.y)]
        for title, values in zip("Xy", sources, strict=True):
            if values is not None:
                self.check_length(title, len(values))
        return sources

    def check_length(self, title: str, count: int) -> None:
        if count != len(self.codes):
            raise InputError(f"groups has {len(self.codes)} rows, but {title} has {count}")

    def members(self) -> list[Array]:
        self._indexable  # noqa: B018  (a mistake in the whole is not one group's failure)
        return np.split(
            np.argsort(self.codes, kind="stable"), np.cumsum(np.bincount(self.codes))[:-1]
        )

    def take(self, numbers: Array) -> list[Any]:
        return [take(values, numbers) for values in self._indexable if values is not None]


def _names_columns(groups: Any, frame: Frame) -> bool:
    listed = isinstance(groups, list | tuple) and 0 < len(groups) < len(frame.labels)
    return listed and all(isinstance(name, str) and name in frame.labels for name in groups)


def _distinct(values: Any) -> tuple[list[Any], Array]:
    """The groups in order, and each row's place among them."""
    keys, codes = encode_labels(values, "groups")
    return list(keys) if keys.dtype.kind in "Mm" else keys.tolist(), codes


def _combinations(columns: list[Any]) -> tuple[list[Any], Array]:
    """The same for several columns, whose groups are tuples."""
    parts = [_distinct(column) for column in columns]
    first_rows, joint = np.zeros(1, np.intp), np.zeros(len(parts[0][1]), np.int64)
    for keys, codes in parts:
        _, first_rows, joint = np.unique(joint * len(keys) + codes, True, True)
    return [tuple(keys[codes[row]] for keys, codes in parts) for row in first_rows], joint


def _fit_apart(estimator: Any, rows: _GroupedRows, groups: list[int]) -> dict[int, Any]:
    if not groups:
        return {}
    members, context, outcomes = rows.members(), copy_context(), {}
    threads = current_config().thread_count

    def work(tasks: Iterator[int]) -> None:
        with config_context(threads=max(threads // len(groups), 1)):
            for group in tasks:
                try:
                    outcomes[group] = clone(estimator).fit(*rows.take(members[group]))
                except (TrainingCancelled, DeviceError):
                    raise
                except Exception as error:
                    outcomes[group] = error.with_traceback(None)

    share_out(groups, lambda tasks: context.copy().run(work, tasks), threads)
    return outcomes


def _fit_together(estimator: LinearRegression | Ridge, rows: _GroupedRows) -> dict[int, Any]:
    """The groups whose answer the batched pass can vouch for."""
    table = as_table(rows.X, None, ())
    rows.check_length("X", table.count)
    if rows.y is None:
        name = type(estimator).__name__
        raise InputError(f"{name} requires y to be passed, but the target y is None")
    objective, targets = estimator._objective(), as_numbers(rows.y, table)
    too_wide = table.width + targets.table.width > MOST_COLUMNS
    encoded = table.dictionaries or table.times  # each group then learns its own encoding
    if too_wide or encoded or objective.positive or np.ndim(objective.l2):
        return {}
    schema = MomentColumns(table.width, table.names, targets.flat, labels=table.labels)
    problem = estimator._problem(objective, schema)
    beside = np.empty((table.count, targets.table.width + 1), table.dtype)
    with np.errstate(over="ignore"):
        for column in range(targets.table.width):
            beside[:, column] = targets.table.column(column)
    beside[:, -1] = rows.codes
    first_rows = np.full(len(rows.keys), table.count)
    np.minimum.at(first_rows, rows.codes, np.arange(table.count))

    placement = place(table, None, estimator.partitions, estimator.device)
    with Partitions(placement.with_targets(HostTable(beside)), estimator._algorithm) as placed:
        batches = list(least_squares_by_group(placed, problem, first_rows, beside[first_rows, :-1]))
        report = placed.report(History([], True))

    models, progress = {}, (np.ones(targets.table.width, int), np.zeros(targets.table.width))
    target_names = targets.table.names if targets.table.width > 1 else None
    estimator._adopt(schema, _target_names=target_names, report_=report)
    epsilons = float(np.finfo(np.float64).eps), float(np.finfo(table.dtype).eps)
    for batch in batches:
        parts = zip(*batch.solutions[:-1], strict=True)
        each = zip(batch.reliable, parts, batch.rows.tolist(), batch.mean, batch.gram, strict=True)
        for group, (reliable, solution, count, mean, products) in enumerate(each, batch.first):
            if reliable:
                # Thousands of calls to `clone` would take longer than all the fitting.
                model = models[group] = object.__new__(type(estimator))
                found = Solution(*solution, table.width)
                model.__dict__.update(
                    estimator.__dict__,
                    **estimator._attributes(objective, found, round(count), mean, schema, progress),
                    _summary=Summary(round(count), count, mean, products, *epsilons),
                )
    return models
