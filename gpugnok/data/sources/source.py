"""`Source`: a lazy table, and the forms that it can be read in."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from importlib import import_module
from itertools import repeat
from typing import Any

import pyarrow as pa

from gpugnok.arrays import Array
from gpugnok.config import is_count
from gpugnok.data.sources.scan import Pieces, Run, Scan, rebatched
from gpugnok.errors import InputError


class Source:
    """Rows that are read when they are needed. `gpugnok.read` and `gpugnok.query` make one.

    Pass it as `X` to an estimator or a `Dataset`, which read only the columns that they use. Every
    reading gives the same rows in the same order.
    """

    def __init__(
        self,
        scan: Scan,
        columns: Sequence[str] | None = None,
        start: int = 0,
        stop: int | None = None,
    ) -> None:
        self._scan, self._start, self._stop = scan, start, stop
        self._columns = None if columns is None else tuple(columns)

    @property
    def schema(self) -> pa.Schema:
        """The columns' names and Arrow types."""
        whole = self._scan.schema
        return whole if self._columns is None else pa.schema([whole[c] for c in self._positions()])

    def select(self, columns: Sequence[str]) -> "Source":
        """These columns alone, in this order."""
        if isinstance(columns, str):
            raise InputError(f"columns must be a list of names, such as [{columns!r}]")
        names, counts = list(columns), Counter(self.schema.names)
        if not names:
            raise InputError("select needs at least one column")
        for name, times in Counter(names).items():
            if name not in counts:
                raise InputError(f"the source has no column {name!r}; it has {list(counts)[:20]}")
            if counts[name] > 1 or times > 1:
                raise InputError(f"there is more than one column {name!r}")
        return Source(self._scan, names, self._start, self._stop)

    def batches(self, rows: int) -> Iterator[pa.RecordBatch]:
        """Arrow batches of `rows` rows each, but for the last. Reading stays a little ahead."""
        if not is_count(rows):
            raise InputError(f"rows must be a positive whole number, not {rows!r}")
        return self._cut(repeat(int(rows)))

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_batches(list(self._pieces()), self.schema)

    def to_pandas(self) -> Any:
        _require("pandas", "pandas")
        return self.to_arrow().to_pandas(date_as_object=False)

    def to_numpy(self) -> Array:
        """A row-major matrix: float32 if every column is, else float64, with NaN for NULL."""
        from gpugnok.data.sources.matrices import held, matrix_type, whole_matrix

        matrix_type(self.schema)  # refuse text before any is read
        if (runs := self._runs()) is None:
            return whole_matrix(self.schema, *held(self._pieces()))
        return whole_matrix(self.schema, runs, count_rows(self))

    def to_cupy(self) -> Any:
        """The matrix of `to_numpy`, on CuPy's current device. The host holds only a few batches."""
        from gpugnok.data.sources.matrices import fill_on_device, matrix_type

        cupy, dtype = _require("cupy", "'gpugnok[cuda13]'"), matrix_type(self.schema)
        matrix = cupy.empty((count_rows(self), len(self.schema)), dtype)
        return fill_on_device(matrix, self._pieces())

    def to_cudf(self) -> Any:
        return _require("cudf", "'gpugnok[rapids13]'").DataFrame.from_arrow(self.to_arrow())

    def to_torch(self, batch_size: int, rank: int = 0, world_size: int = 1) -> Any:
        """An `IterableDataset` of matrices like that of `to_numpy`, of `batch_size` rows at most.

        Each of `world_size` ranks has its own run of the rows, which a `DataLoader`'s workers
        share. Give the loader `batch_size=None`.
        """
        _require("torch", "torch")
        from gpugnok.data.sources.torch_rows import TorchRows

        return TorchRows(self, batch_size, rank, world_size)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        reader = pa.RecordBatchReader.from_batches(self.schema, self._pieces())
        return reader.__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        if (files := self._scan.files) is None:
            return "<Source of a query>"
        more = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
        return f"<Source of {files[0].path!r}{more}>"

    def __reduce__(self) -> tuple[Any, ...]:
        from gpugnok.data.sources.opening import reopened

        if (files := self._scan.files) is None:
            raise TypeError("a query's rows stay in this process; write them to Parquet files")
        return reopened, (files, self._scan.format, self._columns, self._start, self._stop)

    def _positions(self) -> Sequence[int]:
        schema = self._scan.schema
        if self._columns is None:
            return range(len(schema))
        return [schema.get_field_index(name) for name in self._columns]

    def _pieces(self) -> Pieces:
        return self._scan.pieces(self._positions(), self._start, self._stop)

    def _runs(self) -> list[Run] | None:
        runs = self._scan.runs(self._positions(), self._start, self._stop)
        return runs and [(first - self._start, read) for first, read in runs]

    def _cut(self, sizes: Iterator[int]) -> Pieces:
        with closing(self._pieces()) as pieces:
            yield from rebatched(pieces, sizes)


def count_rows(source: Source) -> int:
    """It takes a pass over CSV and JSON files, and runs a query to its end."""
    count = source._scan.count
    return max((count if source._stop is None else min(source._stop, count)) - source._start, 0)


def part(source: Source, start: int, stop: int) -> Source:
    """The rows from `start` up to `stop`. CSV and JSON files are parsed from their first row."""
    start, stop = source._start + start, source._start + stop
    stop = stop if source._stop is None else min(stop, source._stop)
    return Source(source._scan, source._columns, start, stop)


def _require(module: str, package: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ModuleNotFoundError(
            f"{module} is not installed; run: pip install {package}", name=module
        ) from None
