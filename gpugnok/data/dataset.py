"""Rows placed once, for many fits."""

import threading
from collections.abc import Hashable, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import pyarrow as pa

from gpugnok.arrays import Array
from gpugnok.data.binding import Binding, for_training, listed
from gpugnok.data.frames import Frame, as_frame, positions
from gpugnok.data.inputs import as_table, as_weights
from gpugnok.data.learning import Layout
from gpugnok.data.statistics import Statistics, measure, refuse_non_finite
from gpugnok.data.table import Table
from gpugnok.data.targets import Targets
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.placement import Placement
from gpugnok.engine.shards import ShardMap
from gpugnok.errors import InputError
from gpugnok.ops.columns import ColumnRanges


@dataclass(eq=False)
class Form:
    """Rows in one encoding, on their devices, with what fits have found out about them."""

    placement: Placement
    statistics: Statistics | None = None
    #: The placement with `y` beside it, read as classes (True) or as numbers.
    supervised: dict[bool, tuple[Placement, Targets]] = field(default_factory=dict)
    #: Those met while placing the rows.
    faults: list[dict[str, Any]] = field(default_factory=list)
    #: Held while a fit adds to it, so that fits on several threads share what they find.
    lock: threading.Lock = field(default_factory=threading.Lock)


class Dataset:
    """Rows checked and placed on their devices once, to be passed to `fit` or `predict` as `X`.

    Its placement wins over the estimator's `device` and `partitions`. It reads `X` in place, on
    the CPU and after a fault, so `X` must not change while it is in use.

    Text and categorical columns become codes for tree models and indicators for the others; the
    first fit that needs either form places it. Only tree models take missing numbers.

    Parameters
    ----------
    X : array, frame or Source
    y : array, optional
        What supervised models predict. It is placed by the first fit that needs it.
    label : str, optional
        The column of `X` that holds `y`.
    features : list of str, optional
        The columns to use, in this order. By default, all but the label and the weights.
    categorical : list of str or int, optional
        Features, by name or position, whose numbers are categories. Text needs no listing.
    sample_weight : array or str, optional
        A weight for each row, or the name of the column that holds them.
    partitions, device
        As for an estimator.
    """

    def __init__(
        self,
        X: Any,
        y: Any = None,
        *,
        label: str | None = None,
        features: Sequence[str] | None = None,
        categorical: Sequence[str | int] | None = None,
        sample_weight: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
    ) -> None:
        self._input = X = X.read_all() if isinstance(X, pa.RecordBatchReader) else X
        self._table, weights = select(X, label, features, sample_weight, listed(categorical))
        if y is not None and label is not None:
            raise InputError("give y or label, not both")
        self._y = y if label is None else cast(Frame, as_frame(X)).column(label)
        if isinstance(y, Sized) and len(y) != self._table.count:
            raise InputError(f"y has {len(y)} rows, but X has {self._table.count}")
        self._placement = Placement.plan(self._table, weights, partitions, device)
        self._lock = threading.RLock()
        #: By encoding, and by each request that has led to one.
        self._forms: dict[Hashable, Form] = {}
        if not self._table.dictionaries:
            table = for_training(self._table, weights, "codes")
            form = self._forms[_key(table)] = _checked(self._beside(table))
            self._placement = form.placement

    @property
    def _statistics(self) -> Statistics | None:
        """Those taken when the rows were placed, if they are all numbers."""
        return self._form("codes", ()).statistics

    def _form(self, layout: Layout, categorical: Sequence[Any]) -> Form:
        """The rows for a new fit, which may call more columns categorical."""
        table = self._table
        declared = table.declared | positions(categorical, table.names, table.width)
        with self._lock:
            if (layout, declared) not in self._forms:
                if declared != table.declared:
                    table = as_table(self._input, table.names, sorted(declared))
                table = for_training(table, self._placement.weights, layout)
                form = self._forms.setdefault(_key(table), Form(self._beside(table)))
                self._forms[layout, declared] = form
            return self._forms[layout, declared]

    def _form_for(self, binding: Binding) -> Form:
        """The rows for a fitted model. They are placed anew unless a fit has read them so."""
        if not binding.fits(self._table):
            return Form(self._beside(binding.read(self._input)))
        key = binding.encoding and binding.encoding.key
        if key in self._forms and binding.width == self._table.width:
            return self._forms[key]
        return Form(self._beside(binding.read(self._table)))

    def _beside(self, table: Table) -> Placement:
        placed = self._placement
        weights = placed.weights
        if weights is not None and weights.dtype != table.dtype:
            weights = as_weights(weights, table)
        return Placement(table, weights, placed.shard_map, placed.devices, speeds=placed.speeds)

    @property
    def shard_map(self) -> ShardMap:
        """A sequence of shards, each with `start`, `stop`, `rows` and `device`."""
        return self._placement.shard_map

    @property
    def shape(self) -> tuple[int, int]:
        return self._table.count, self._table.width

    def __repr__(self) -> str:
        devices = ", ".join(dict.fromkeys(shard.device for shard in self.shard_map))
        size = f"{self._table.count:,} × {self._table.width} {self._table.dtype}"
        return f"<Dataset of {size} in {len(self.shard_map)} partitions on {devices}>"

    def __reduce__(self) -> str:
        raise TypeError(
            "a Dataset holds addresses in this process; copy or pickle its rows instead"
        )


def _key(table: Table) -> Hashable:
    return table.encoding and table.encoding.key


def _checked(placement: Placement) -> Form:
    """Place rows and, unless some numbers are missing, measure them. No model takes infinities."""
    table = cast(Table, placement.source)
    with Partitions(placement) as rows:
        ranges = rows.reduce(ColumnRanges(table.width)).fetch()
        for column in np.flatnonzero(~ranges.finite).tolist():
            refuse_non_finite(table.title(column), table.column(column), imputed=True)
        statistics = measure(rows, table, ranges) if ranges.finite.all() else None
        return Form(rows.placement, statistics, faults=rows.tally.faults)


def select(
    X: Any,
    label: str | None,
    features: Sequence[str] | None,
    sample_weight: Any,
    categorical: Sequence[Any],
) -> tuple[Table, Array | None]:
    """The features and the weights, where the arguments may name columns of `X`."""
    weight_column = sample_weight if isinstance(sample_weight, str) else None
    reserved = [name for name in (label, weight_column) if name is not None]
    if features is None and not reserved:
        table = as_table(X, None, categorical)
        return table, as_weights(sample_weight, table)

    frame = as_frame(X)
    if frame is None:
        raise InputError("label, features and sample_weight can name columns only if X is a frame")
    if isinstance(features, str):
        raise InputError(f"features must be a list of names, such as [{features!r}]")
    if label is not None and label not in frame.labels:
        raise InputError(f"the frame has no label column {label!r}")
    names = [c for c in frame.labels if c not in reserved] if features is None else list(features)
    if features is not None and len(set(names)) < len(names):
        raise InputError(f"features lists {max(names, key=names.count)!r} twice")
    for name in reserved:
        if name in names:
            raise InputError(f"column {name!r} is the label or the weight, so it is not a feature")
    table = frame.table(names, categorical)
    if weight_column is None:
        return table, as_weights(sample_weight, table)
    column = frame.table([weight_column])
    return table, as_weights(column.column(0), table, f"weight {column.title(0)}")
