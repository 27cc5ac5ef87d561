"""Rows placed once, for many fits."""

import threading
from collections.abc import Callable, Hashable, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np
import pyarrow as pa

from gpugnok.arrays import BLOCK_ROWS, Array
from gpugnok.config import is_count
from gpugnok.data.binding import Binding, for_training, listed
from gpugnok.data.encoding.learning import CategoryEncoding
from gpugnok.data.frames import Frame, as_frame, positions
from gpugnok.data.inputs import as_host_array, as_table, as_weights, joined
from gpugnok.data.offsets import Offsets, as_offsets, column_offsets
from gpugnok.data.sources import Source
from gpugnok.data.sparse_input import is_sparse
from gpugnok.data.statistics import Statistics, measure, refuse_non_finite
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.joined import Joined, JoinedTable
from gpugnok.data.tables.remote import computed
from gpugnok.data.targets import Targets, joined_targets
from gpugnok.engine.cluster.placement import place
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.placement import Placement
from gpugnok.engine.shards import ListedShard, Shard, ShardMap
from gpugnok.errors import InputError
from gpugnok.ops.common.columns import ColumnRanges


@dataclass(eq=False)
class PreparedData:
    """Rows in one encoding, on their devices, with what fits have found out about them."""

    placement: Placement
    statistics: Statistics | None = None
    #: The placement with `y` beside it, read as classes (True) or as numbers.
    supervised: dict[bool, tuple[Placement, Targets]] = field(default_factory=dict)
    #: Those met while placing the rows.
    faults: list[dict[str, Any]] = field(default_factory=list)
    #: Whether it is a search's fold, whose models are scored and dropped, their reports unread.
    trial: bool = False
    #: Held while a fit adds to it, so that fits on several threads share what they find.
    lock: threading.Lock = field(default_factory=threading.Lock)


class Dataset:
    """Rows checked and placed on their devices once, to be passed to `fit` or `predict` as `X`.

    Its placement overrides the estimator's `device` and `partitions`. On the CPU and after a
    device fault it reads `X` in place, so `X` must not change while the dataset is in use.

    Text and categorical columns become integer codes for tree models and one-hot columns for the
    others. The first fit that needs an encoding places it. Only tree models take missing numbers.

    Parameters
    ----------
    X : array-like, data frame or Source of shape (n_samples, n_columns)
        The rows, in host or device memory, or in files.
    y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
        What supervised models predict. It is placed by the first fit that needs it.
    label : str, default=None
        The column of `X` that holds `y`. Give this or `y`, not both.
    features : list of str, default=None
        The columns to use, in this order. By default, all but the label and the weights.
    categorical : list of str or int, default=None
        Features, by name or position, whose numbers are categories. Text needs no listing.
    sample_weight : array-like of shape (n_samples,) or str, default=None
        A weight for each row, or the name of the column that holds them.
    offset : array-like of shape (n_samples,) or str, default=None
        A known part of each row's raw score, for the models that take one. If it names a column,
        that is no feature, and a model reads the same column of the rows that it predicts.
    partitions : int or str, default=1
        The number of parts that the rows are cut into, as for an estimator.
    device : str, default="auto"
        Where the rows are placed: "auto", "cpu", "cuda", some GPUs as in "cuda:0,2", or "emulated".
    replicas : {1, 2}, default=1
        On a cluster, with 2, another worker keeps a copy of each shard in its host memory. A lost
        worker's shards are then taken over without reading `X` again.

    Attributes
    ----------
    shape : tuple of (int, int)
        The numbers of rows and of features.
    shard_map : sequence of shards
        Which rows are on which worker and device.

    Examples
    --------
    >>> import numpy as np
    >>> import gpugnok as gg
    >>> X = np.arange(12.0).reshape(6, 2)
    >>> data = gg.Dataset(X, X.sum(axis=1), device="cpu")
    >>> data.shape
    (6, 2)
    >>> models = [gg.LinearRegression(alpha=alpha).fit(data) for alpha in (0.1, 1.0)]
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
        offset: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
        replicas: int = 1,
    ) -> None:
        if not is_count(replicas) or replicas > 2:
            raise InputError(f"replicas must be 1 or 2, not {replicas!r}")
        self._input = X = _whole(X)
        self._table, weights = select(
            X, label, features, sample_weight, listed(categorical), offset
        )
        self._offsets = _offsets_of(X, offset, self._table.count)
        self._y = _targets_of(X, y, label, self._table.count)
        self._label = label
        self._weight_column = sample_weight if isinstance(sample_weight, str) else None
        #: Each input's first row, and how the shard map names it.
        self._sources = [(0, _title(X))]
        self._lock = threading.RLock()
        placement = place(self._table, weights, partitions, device, replicas)
        self._partitions = len(placement.shard_map)
        self._adopt(self._table, placement)

    def _adopt(self, table: Table, placement: Placement) -> None:
        """Check and measure rows that are all numbers. Nothing is changed if that fails."""
        prepared: dict[Hashable, PreparedData] = {}
        if not table.dictionaries:
            encoded = for_training(table, placement.weights, "codes")
            data = prepared[_key(encoded)] = _checked(replace(placement, source=encoded))
            placement = data.placement
        self._table, self._placed = table, placement
        #: By encoding, and by each request that has led to one.
        self._prepared = prepared

    def append(
        self, X: Any, y: Any = None, *, sample_weight: Any = None, offset: Any = None
    ) -> Self:
        """Add rows after the last, in new shards. Earlier rows stay on their devices.

        Fits that are running keep the rows that they began with.

        Parameters
        ----------
        X : array-like, data frame or Source of shape (n_samples, n_columns)
            The new rows. They need the features, and any label and weight columns.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
            Their targets, if the earlier rows have targets that no `label` column supplies.
        sample_weight : array-like of shape (n_samples,) or str, default=None
            Their weights, or the column that holds them. Rows with no weight given weigh one.
        offset : array-like of shape (n_samples,), default=None
            Their offsets, if the earlier rows have offsets that no column supplies.

        Returns
        -------
        self : Dataset
            This dataset, with the new rows.
        """
        with self._lock:
            X, old, count = _whole(X), self._placement, self._table.count
            table = joined(self._table, [X], ())
            new = cast(JoinedTable, table).parts[-1]
            given = _targets_of(X, y, self._label if y is None else None, new.count)
            if (given is None) != (self._y is None):
                which = "new" if given is None else "earlier"
                raise InputError(f"the {which} rows have no y, but the others have")
            targets = None if given is None else joined_targets(self._y, given)
            weights = self._joined_weights(X, sample_weight, table, new)
            offsets = self._joined_offsets(X, offset, new.count)

            placement = old.like(table, weights, old.appended_map(table.count))
            if table.dtype == self._table.dtype and not table.dictionaries:
                placement.holdings = replace(old.holdings, targets=placement.holdings.targets)
            try:
                self._adopt(table, placement)
            except BaseException:
                placement.discard(count - count % BLOCK_ROWS)
                raise
            earlier = self._input.parts if isinstance(self._input, Joined) else (self._input,)
            self._input, self._y = Joined((*earlier, X)), targets
            self._offsets = offsets
            self._sources.append((count, _title(X)))
        return self

    def _joined_weights(self, X: Any, given: Any, table: Table, new: Table) -> Array | None:
        earlier, given = self._placed.weights, self._weight_column if given is None else given
        if earlier is None and given is None:
            return None
        if isinstance(given, str):
            given = _frame(X).table([given]).column(0)
        added = np.ones(new.count) if given is None else as_host_array(given, "sample_weight")
        if added.shape not in ((), (new.count,)):
            raise InputError(
                f"sample_weight has shape {added.shape}, but there are {new.count} rows"
            )
        earlier = np.ones(self._table.count) if earlier is None else earlier
        return as_weights(np.concatenate([earlier, np.broadcast_to(added, new.count)]), table)

    def _joined_offsets(self, X: Any, given: Any, count: int) -> Offsets | None:
        earlier = self._offsets
        new = _offsets_of(X, earlier.column if earlier and given is None else given, count)
        if earlier and new:
            return earlier._replace(values=np.concatenate([earlier.values, new.values]))
        if earlier or new:
            which = "new" if earlier else "earlier"
            raise InputError(f"the {which} rows have no offset, but the others have")
        return None

    def rebalance(self) -> Self:
        """Cut the shards anew, so that each device's share follows its speed in the last fit.

        It also joins the shards that `append` added, and gives rows to workers that have joined
        the cluster. The rows move when they are next used.

        Returns
        -------
        self : Dataset
            This dataset, with a new `shard_map`.
        """
        with self._lock:
            shard_map = self._placement.rebalanced_map(self._partitions)

            def recut(old: Placement) -> Placement:
                return self._placed.like(old.source, old.weights, shard_map)

            prepared = {
                f: PreparedData(recut(f.placement), f.statistics, faults=f.faults)
                for f in self._prepared.values()
            }
            kept = [new.placement for old, new in prepared.items() if old.placement is self._placed]
            self._placed = kept[0] if kept else recut(self._placed)
            self._prepared = {key: prepared[data] for key, data in self._prepared.items()}
        return self

    @property
    def _placement(self) -> Placement:
        return self._placed.latest()

    @property
    def _statistics(self) -> Statistics | None:
        """Those taken when the rows were placed, if they are all numbers."""
        return self._for_fit("codes", ()).statistics

    def _for_fit(self, categories: CategoryEncoding, categorical: Sequence[Any]) -> PreparedData:
        """The rows for a new fit, which may call more columns categorical."""
        table = self._table
        declared = table.declared | positions(categorical, table.names, table.width)
        with self._lock:
            if (categories, declared) not in self._prepared:
                if declared != table.declared:
                    table = as_table(
                        self._input, table.names, sorted(declared), labels=table.labels
                    )
                table = for_training(table, self._placement.weights, categories)
                data = self._prepared.setdefault(_key(table), PreparedData(self._beside(table)))
                self._prepared[categories, declared] = data
            return self._prepared[categories, declared]

    def _for_model(self, binding: Binding) -> PreparedData:
        """The rows for a fitted model. They are placed anew unless a fit has read them so."""
        if not binding.fits(self._table):
            return PreparedData(self._beside(binding.read(self._input)))
        key = binding.encoding and binding.encoding.key
        if key in self._prepared and binding.width == self._table.width:
            return self._prepared[key]
        return PreparedData(self._beside(binding.read(self._table)))

    def _beside(self, table: Table) -> Placement:
        placed = self._placement
        weights = placed.weights
        if weights is not None and weights.dtype != table.dtype:
            weights = as_weights(weights, table)
        return placed.like(table, weights)

    @property
    def shard_map(self) -> ShardMap:
        """A sequence of shards, with a `version` that rises whenever they change.

        Each has `start`, `stop`, `rows`, `worker`, `device`, `source` and `fingerprint`.
        """
        with self._lock:
            placement, sources = self._placement, list(self._sources)
        ends = [*(start for start, _ in sources[1:]), placement.source.count]
        fingerprinter = placement.fingerprinter()

        def listed(shard: Shard) -> Shard:
            pairs = zip(sources, ends, strict=True)
            own = [name for (a, name), b in pairs if max(a, shard.start) < min(b, shard.stop)]
            return ListedShard(**vars(shard), source=", ".join(own), _fingerprinter=fingerprinter)

        return replace(placement.shard_map, shards=tuple(map(listed, placement.shard_map)))

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of features, before categories are encoded."""
        return self._table.count, self._table.width

    def __repr__(self) -> str:
        devices = ", ".join(dict.fromkeys(shard.device for shard in self.shard_map))
        size = f"{self._table.count:,} × {self._table.width} {self._table.dtype}"
        return f"<Dataset of {size} in {len(self.shard_map)} partitions on {devices}>"

    def __reduce__(self) -> str:
        raise TypeError(
            "a Dataset holds addresses in this process; copy or pickle its rows instead"
        )


class PreparedDataset(Dataset):
    """Rows that are already encoded for the model that gets them, such as a search's fold.

    `prepare` places them when they are needed, so that this need not hold a device's memory.
    """

    def __init__(self, table: Table, prepare: Callable[[], PreparedData]) -> None:
        self._input = self._table = table
        self._y, self._offsets, self._prepare = None, None, prepare
        self._sources, self._lock = [(0, _title(table))], threading.RLock()

    @property
    def _placement(self) -> Placement:
        return self._prepare().placement

    def _for_fit(self, categories: CategoryEncoding, categorical: Sequence[Any]) -> PreparedData:
        return self._prepare()

    def _for_model(self, binding: Binding) -> PreparedData:
        return self._prepare()


class DatasetContents(NamedTuple):
    """What a Dataset was made of."""

    X: Any
    y: Any
    #: The first row of each input that was appended, after a zero.
    starts: list[int]


# These are functions because every method of a Dataset is part of the public interface.
def contents(dataset: Dataset) -> DatasetContents:
    return DatasetContents(dataset._input, dataset._y, [start for start, _ in dataset._sources])


def weights_of(dataset: Dataset) -> Array | None:
    return dataset._placement.weights


def has_offsets(X: Any) -> bool:
    return isinstance(X, Dataset) and X._offsets is not None


def offsets_for(X: Any, given: Any, count: int, column: str | None = None) -> Offsets | None:
    """Those given, or a Dataset's own, or else those in a column."""
    if isinstance(X, Dataset) and X._offsets is not None:
        if given is not None:
            raise InputError("this Dataset carries its own offset, so pass none beside it")
        return X._offsets
    if given is None and column is not None:
        return column_offsets(X._input if isinstance(X, Dataset) else X, column)
    return as_offsets(given, count)


def prepared_for_fit(
    dataset: Dataset, categories: CategoryEncoding, categorical: Sequence[Any]
) -> PreparedData:
    return dataset._for_fit(categories, categorical)


def prepared_for_model(dataset: Dataset, binding: Binding) -> PreparedData:
    return dataset._for_model(binding)


def _whole(X: Any) -> Any:
    if isinstance(X, Dataset):
        raise InputError("X is a Dataset already; pass the rows that it was made of")
    return X.read_all() if isinstance(X, pa.RecordBatchReader) else X


def _title(X: Any) -> str:
    return repr(X).strip("<>") if isinstance(X, Source) else type(X).__name__


def _frame(X: Any) -> Frame:
    if (frame := as_frame(X)) is None:
        raise InputError("label, features and sample_weight can name columns only if X is a frame")
    return frame


def _targets_of(X: Any, y: Any, label: str | None, count: int) -> Any:
    if y is not None and label is not None:
        raise InputError("give y or label, not both")
    if is_sparse(y):
        raise InputError("y is sparse, which only X may be; call .toarray()")
    if isinstance(y := computed(y), Sized) and len(y) != count:
        raise InputError(f"y has {len(y)} rows, but X has {count}")
    return y if label is None else _frame(X).column(label)


def _offsets_of(X: Any, offset: Any, count: int) -> Offsets | None:
    return column_offsets(X, offset) if isinstance(offset, str) else as_offsets(offset, count)


def _key(table: Table) -> Hashable:
    return table.encoding and table.encoding.key


def _checked(placement: Placement) -> PreparedData:
    """Place rows and, unless some numbers are missing, measure them. No model takes infinities."""
    table = cast(Table, placement.source)
    with Partitions(placement) as rows:
        ranges = rows.reduce(ColumnRanges(table.width)).fetch()
        for column in np.flatnonzero(~ranges.finite).tolist():
            refuse_non_finite(table.title(column), table.column(column), imputed=True)
        statistics = measure(rows, table, ranges) if ranges.finite.all() else None
        return PreparedData(
            rows.placement, statistics, faults=rows.counters.faults[len(placement.faults) :]
        )


def select(
    X: Any,
    label: str | None,
    features: Sequence[str] | None,
    sample_weight: Any,
    categorical: Sequence[Any],
    offset: Any = None,
) -> tuple[Table, Array | None]:
    """The features and the weights, where the arguments may name columns of `X`."""
    weight_column = sample_weight if isinstance(sample_weight, str) else None
    reserved = [name for name in (label, weight_column) if name is not None]
    reserved += [offset] if isinstance(offset, str) else []
    if features is None and not reserved:
        table = as_table(X, None, categorical)
        return table, as_weights(sample_weight, table)

    frame = _frame(X)
    if isinstance(features, str):
        raise InputError(f"features must be a list of names, such as [{features!r}]")
    if label is not None and label not in frame.labels:
        raise InputError(f"the frame has no label column {label!r}")
    names = [c for c in frame.labels if c not in reserved] if features is None else list(features)
    if features is not None and len(set(names)) < len(names):
        raise InputError(f"features lists {max(names, key=names.count)!r} twice")
    for name in reserved:
        if name in names:
            role = "label or the weight" if name in (label, weight_column) else "offset"
            raise InputError(f"column {name!r} is the {role}, so it is not a feature")
    table = frame.table(names, categorical)
    if weight_column is None:
        return table, as_weights(sample_weight, table)
    column = frame.table([weight_column])
    return table, as_weights(column.column(0), table, f"weight {column.title(0)}")
