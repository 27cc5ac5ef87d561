"""`Source`: a lazy table, and the containers that it can be read into."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from importlib import import_module
from itertools import pairwise, repeat
from typing import Any

import pyarrow as pa

from gpugnok.arrays import Array
from gpugnok.config import is_count
from gpugnok.data.sources.listing import File, Format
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
        return _batches(self, repeat(int(rows)))

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_batches(list(pieces_of(self)), self.schema)

    def to_pandas(self) -> Any:
        _require("pandas", "pandas")
        return self.to_arrow().to_pandas(date_as_object=False)

    def to_numpy(self) -> Array:
        """A row-major matrix: float32 if every column is, else float64, with NaN for NULL."""
        from gpugnok.data.sources.matrices import held, matrix_type, whole_matrix

        matrix_type(self.schema)  # refuse text before any is read
        if (runs := runs_of(self)) is None:
            return whole_matrix(self.schema, *held(pieces_of(self)))
        return whole_matrix(self.schema, runs, count_rows(self))

    def to_cupy(self) -> Any:
        """The matrix of `to_numpy`, on CuPy's current device. The host holds only a few batches."""
        from gpugnok.data.sources.matrices import fill_on_device, matrix_type

        cupy, dtype = _require("cupy", "'gpugnok[cuda13]'"), matrix_type(self.schema)
        matrix = cupy.empty((count_rows(self), len(self.schema)), dtype)
        return fill_on_device(matrix, pieces_of(self))

    def to_cudf(self) -> Any:
        return _require("cudf", "'gpugnok[rapids13]'").DataFrame.from_arrow(self.to_arrow())

    def to_torch(self, batch_size: int, rank: int = 0, world_size: int = 1) -> Any:
        """An `IterableDataset` of matrices like that of `to_numpy`, of `batch_size` rows at most.

        Each of `world_size` ranks has its own run of the rows, which a `DataLoader`'s workers
        share. Give the loader `batch_size=None`.
        """
        _require("torch", "torch")
        from gpugnok.data.sources.matrices import matrix_type
        from gpugnok.data.sources.torch_rows import TorchRows

        for name, value in (("batch_size", batch_size), ("world_size", world_size)):
            if not is_count(value):
                raise InputError(f"{name} must be a positive whole number, not {value!r}")
        if rank not in range(world_size):
            raise InputError(f"rank must be from 0 to {world_size - 1}, not {rank!r}")
        matrix_type(self.schema)
        count = count_rows(self)  # which also ends a query before any worker is forked
        return TorchRows(partial(_batches_between, self), count, batch_size, rank, world_size)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        reader = pa.RecordBatchReader.from_batches(self.schema, pieces_of(self))
        return reader.__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        if (files := self._scan.files) is None:
            return "<Source of a query>"
        more = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
        return f"<Source of {files[0].path!r}{more}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if (files := self._scan.files) is None:
            raise TypeError("a query's rows stay in this process; write them to Parquet files")
        return reopened, (files, self._scan.format, self._columns, self._start, self._stop)

    def _positions(self) -> Sequence[int]:
        schema = self._scan.schema
        if self._columns is None:
            return range(len(schema))
        return [schema.get_field_index(name) for name in self._columns]


def pieces_of(source: Source) -> Pieces:
    """The rows in the batches in which they are stored or parsed, which copies none."""
    return source._scan.pieces(source._positions(), source._start, source._stop)


def runs_of(source: Source) -> list[Run] | None:
    """Runs of rows that can be read independently, or None if they must be read in order."""
    runs = source._scan.runs(source._positions(), source._start, source._stop)
    return runs and [(first - source._start, read) for first, read in runs]


def _batches(source: Source, sizes: Iterator[int]) -> Pieces:
    with closing(pieces_of(source)) as pieces:
        yield from rebatched(pieces, sizes)


def _batches_between(source: Source, cuts: Sequence[int]) -> Pieces:
    sizes = (stop - start for start, stop in pairwise(cuts))
    return _batches(part(source, cuts[0], cuts[-1]), sizes)


def count_rows(source: Source) -> int:
    """It takes a pass over CSV and JSON files, and runs a query to its end."""
    count = source._scan.count
    return max((count if source._stop is None else min(source._stop, count)) - source._start, 0)


def part(source: Source, start: int, stop: int) -> Source:
    """The rows from `start` up to `stop`. CSV and JSON files are parsed from their first row."""
    start, stop = source._start + start, source._start + stop
    stop = stop if source._stop is None else min(stop, source._stop)
    return Source(source._scan, source._columns, start, stop)


def reopened(
    files: list[File], format: Format, columns: Sequence[str] | None, start: int, stop: int | None
) -> Source:
    """A pickled source. Reading it raises `InputError` if a file is absent here, or has changed."""
    return Source(file_scan(files, format), columns, start, stop)


def file_scan(files: list[File], format: Format) -> Scan:
    if format == "parquet":
        from gpugnok.data.sources.parquet import ParquetScan

        return ParquetScan(files)
    from gpugnok.data.sources.text_files import TextScan

    return TextScan(files, format)


def _require(module: str, package: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ModuleNotFoundError(
            f"{module} is not installed; run: pip install {package}", name=module
        ) from None
