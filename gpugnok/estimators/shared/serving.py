"""Prepared predictors, which score a small batch of host rows on the CPU."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from itertools import chain
from operator import is_
from typing import Any, NamedTuple, cast

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
from sklearn.utils.validation import check_is_fitted

from gpugnok.arrays import BLOCK_ROWS, Array
from gpugnok.data.dataset import offsets_for
from gpugnok.data.ranges import warn_outside
from gpugnok.data.small_frames import SmallFrameReader
from gpugnok.data.tables.base import Table
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.placement import Placement
from gpugnok.engine.small_batches import PreparedOp, Recorder, SmallBatch
from gpugnok.fixedpoint import AccumulatorOverflow
from gpugnok.kernels.runtime.stream import Traffic
from gpugnok.ops.base import Op, RowBuffer

#: A method that leaves each row's scores in a row buffer. Its ops depend on the model, on the rows'
#: type and on whether they have offsets, but never on their values or their number.
Scorer = Callable[[Partitions], RowBuffer]
#: Makes the user's result from the scores, which are in this row buffer. It may only call what
#: `SmallBatch` has too.
Finish = Callable[[Partitions, RowBuffer], Any]

# A batch is converted whole, so a wide one must also be short.
_MOST_CELLS = 1 << 20
# Private attributes, and those with a value for each training row, which no prediction reads.
_UNWATCHED = "_", "labels_", "oob_"
_FLOATS = np.dtype(np.float32), np.dtype(np.float64)


class _Recording(NamedTuple):
    ops: list[Op]
    scores: RowBuffer
    #: Prepared copies of the ops that no thread is using.
    idle: list[list[PreparedOp]]


class PreparedPredictor:
    """Scores small batches for a model, for as long as the model's attributes stay as they are."""

    def __init__(self, model: Any) -> None:
        own = vars(model)
        self._attributes = tuple(own.values())
        # What users can change in place, such as `coef_`, or the list `coefs_` and its arrays.
        names = *model._stored, "feature_names_in_"
        public = [own.get(name) for name in names if not name.startswith(_UNWATCHED)]
        lists = [v for v in public if isinstance(v, list) and v and np.ndim(v[0])]
        values = [*public, *chain.from_iterable(lists)]
        self._lists, self._items = lists, [tuple(items) for items in lists]
        self._arrays = [value for value in values if isinstance(value, np.ndarray)]
        self._contents = [array.tobytes() for array in self._arrays]

        self._binding = model._binding()
        self._frames = SmallFrameReader(self._binding)
        needs = model._feature_transform, model._training_ranges, model._offset_column
        self._needs_table = any(need is not None for need in needs)
        width = self._binding.width if model._encoding is None else len(model._encoding.rules)
        self.most_rows = min(max(_MOST_CELLS // width, 1), BLOCK_ROWS)
        self._recordings: dict[Hashable, _Recording] = {}

    def is_current(self, model: Any) -> bool:
        return (
            _same(self._attributes, vars(model).values())
            and all(map(_same, self._lists, self._items))
            and [array.tobytes() for array in self._arrays] == self._contents
        )

    def predict(self, model: Any, X: Any, scorer: Scorer, finish: Finish, offset: Any) -> Any:
        """None if a score is not finite."""
        values = self._plain(X) if offset is None and not self._needs_table else None
        if (
            values is not None
            and (key := (scorer.__name__, values.dtype, False)) in self._recordings
        ):
            return _replay(self._recordings[key], SmallBatch(values, None), finish)

        X = model._features_of(X)
        table, offsets = self._binding.read(X), None
        if model._takes_offset and (
            found := offsets_for(X, offset, table.count, model._offset_column)
        ):
            offsets = found.table(table.dtype)
        if model._training_ranges is not None:
            warn_outside(model._training_ranges, table.source)
        key = scorer.__name__, table.dtype, offsets is not None
        if table.sparse is None and (recording := self._recordings.get(key)):
            batch = SmallBatch(_matrix(table), None if offsets is None else _matrix(offsets))
            return _replay(recording, batch, finish)

        placement = Placement.plan(table, None, model.partitions, "cpu")
        with Recorder(placement if offsets is None else placement.with_targets(offsets)) as rows:
            scores = scorer(rows)
            if table.sparse is None:
                self._recordings[key] = _Recording(rows.ops.copy(), scores, [])
            return finish(rows, scores)

    def _plain(self, X: Any) -> Array | None:
        """The rows as the kernels read them, if that takes no table."""
        if type(X) is not np.ndarray:
            return self._frames.read(X)
        binding = self._binding
        if binding.encoding is not None or X.shape[1] != binding.width or X.dtype not in _FLOATS:
            return None
        values = X.view() if X.flags.c_contiguous and X.flags.aligned else X.copy()
        values.flags.writeable = False
        return values


#: By the model's `id`. Outside the model, they are neither pickled nor copied with it.
_predictors: dict[int, tuple[weakref.ref[Any], PreparedPredictor]] = {}


def serve(model: Any, X: Any, scorer: Scorer, finish: Finish, offset: Any) -> Any:
    """The result for a small batch on the host. None leaves the rows to the engine, which also
    finds out what is wrong with them."""
    count = _host_rows(X)
    if not 0 < count <= BLOCK_ROWS or model.device not in ("auto", "cpu"):
        return None
    kept = _predictors.get(key := id(model))
    if kept is None or not kept[1].is_current(model):
        check_is_fitted(model)
        pop = _predictors.pop  # the module's names are gone when the interpreter ends
        owner = weakref.ref(model, lambda _: pop(key, None))
        kept = _predictors[key] = owner, PreparedPredictor(model)
    if count <= kept[1].most_rows:
        with suppress(AccumulatorOverflow):
            return kept[1].predict(model, X, scorer, finish, offset)
    return None


def drop_predictor(model: Any) -> None:
    """Free what it holds of the model's last fit."""
    _predictors.pop(id(model), None)


def _host_rows(X: Any) -> int:
    """How many rows an array, a list or a frame in host memory has; 0 for anything else."""
    if isinstance(X, np.ndarray):
        return len(X) if X.ndim == 2 else 0
    is_frame = nw.dependencies.is_pandas_dataframe(X) or nw.dependencies.is_polars_dataframe(X)
    return len(X) if is_frame or isinstance(X, list | tuple | pa.Table | pa.RecordBatch) else 0


def _replay(recording: _Recording, batch: SmallBatch, finish: Finish) -> Any:
    try:
        prepared = recording.idle.pop()
    except IndexError:
        prepared = [PreparedOp(op, batch.width, batch.dtype) for op in recording.ops]
    for op in prepared:
        batch.run(op)
    if not np.isfinite(batch.row_buffers[recording.scores]).all():
        return None
    recording.idle.append(prepared)  # only now, as bad rows may leave NaN in its working memory
    return finish(cast(Partitions, batch), recording.scores)


def _matrix(table: Table) -> Array:
    values = np.empty((table.count, table.width), table.dtype)
    table.on_host(Traffic()).read_into(0, values)
    values.flags.writeable = False
    return values


def _same(before: Any, now: Any) -> bool:
    return len(before) == len(now) and all(map(is_, before, now))
