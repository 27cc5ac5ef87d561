"""Rows placed once, for many fits."""

from collections.abc import Sequence, Sized
from typing import Any, cast

from gpugnok.arrays import Array
from gpugnok.data.frames import Frame, as_frame
from gpugnok.data.inputs import as_table, as_weights
from gpugnok.data.statistics import measure
from gpugnok.data.table import Table
from gpugnok.data.targets import Targets
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.placement import Placement
from gpugnok.engine.shards import ShardMap
from gpugnok.errors import InputError


class Dataset:
    """Rows checked and placed on their devices once, to be passed to `fit` or `predict` as `X`.

    Its placement wins over the estimator's `device` and `partitions`. It reads `X` in place, on
    the CPU and after a fault, so `X` must not change while it is in use.

    Parameters
    ----------
    X : array or frame
    y : array, optional
        What supervised models predict. It is placed by the first fit that needs it.
    label : str, optional
        The column of `X` that holds `y`.
    features : list of str, optional
        The columns to use, in this order. By default, all but the label and the weights.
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
        sample_weight: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
    ) -> None:
        self._input = X
        self._table, weights = select(X, label, features, sample_weight)
        if y is not None and label is not None:
            raise InputError("give y or label, not both")
        self._y = y if label is None else cast(Frame, as_frame(X)).column(label)
        if isinstance(y, Sized) and len(y) != self._table.count:
            raise InputError(f"y has {len(y)} rows, but X has {self._table.count}")
        #: The placement with `y` beside it, read as classes (True) or as numbers.
        self._supervised: dict[bool, tuple[Placement, Targets]] = {}
        with Partitions(Placement.plan(self._table, weights, partitions, device)) as rows:
            self._statistics = measure(rows, self._table)
            self._placement, self._faults = rows.placement, rows.tally.faults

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


def select(
    X: Any, label: str | None, features: Sequence[str] | None, sample_weight: Any
) -> tuple[Table, Array | None]:
    """The features and the weights, where the arguments may name columns of `X`."""
    weight_column = sample_weight if isinstance(sample_weight, str) else None
    reserved = [name for name in (label, weight_column) if name is not None]
    if features is None and not reserved:
        table = as_table(X)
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
    table = frame.table(names)
    if weight_column is None:
        return table, as_weights(sample_weight, table)
    column = frame.table([weight_column])
    return table, as_weights(column.column(0), table, f"weight {column.title(0)}")
