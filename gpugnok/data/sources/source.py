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
    reading gives the same rows in the same order. A source of files can be pickled.

    Attributes
    ----------
    schema : pyarrow.Schema
        The columns' names and types.

    Examples
    --------
    >>> import gpugnok as gg
    >>> source = gg.query("SELECT range AS x, 2 * range AS y FROM range(5)")
    >>> source.schema.names
    ['x', 'y']
    >>> source.select(["y"]).to_numpy().ravel().tolist()
    [0.0, 2.0, 4.0, 6.0, 8.0]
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
        """Keep some of the columns.

        Parameters
        ----------
        columns : list of str
            Their names, in the order wanted.

        Returns
        -------
        Source
            The same rows, with these columns alone.
        """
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
        """Iterate over the rows in batches. Reading stays a little ahead of the consumer.

        Parameters
        ----------
        rows : int
            The number of rows in each batch. The last may have fewer.

        Returns
        -------
        iterator of pyarrow.RecordBatch
            The batches, in order.
        """
        if not is_count(rows):
            raise InputError(f"rows must be a positive whole number, not {rows!r}")
        return _batches(self, repeat(int(rows)))

    def to_arrow(self) -> pa.Table:
        """Read all rows into an Arrow table.

        Returns
        -------
        pyarrow.Table
            The rows, with the types of `schema`.
        """
        return pa.Table.from_batches(list(pieces_of(self)), self.schema)

    def to_pandas(self) -> Any:
        """Read all rows into a pandas data frame.

        Returns
        -------
        pandas.DataFrame
            The rows. Dates become `datetime64`.
        """
        _require("pandas", "pandas")
        return self.to_arrow().to_pandas(date_as_object=False)

    def to_numpy(self) -> Array:
        """Read all rows into a row-major matrix. Text columns are refused.

        Returns
        -------
        ndarray of shape (n_samples, n_columns)
            In float32 if every column is, else in float64, with NaN for NULL.
        """
        from gpugnok.data.sources.matrices import held, matrix_type, whole_matrix

        matrix_type(self.schema)  # refuse text before any is read
        if (runs := runs_of(self)) is None:
            return whole_matrix(self.schema, *held(pieces_of(self)))
        return whole_matrix(self.schema, runs, count_rows(self))

    def to_cupy(self) -> Any:
        """Read all rows onto CuPy's current device. The host holds only a few batches at a time.

        Returns
        -------
        cupy.ndarray of shape (n_samples, n_columns)
            The same matrix as `to_numpy` gives.
        """
        from gpugnok.data.sources.matrices import fill_on_device, matrix_type

        cupy, dtype = _require("cupy", "'gpugnok[cuda13]'"), matrix_type(self.schema)
        matrix = cupy.empty((count_rows(self), len(self.schema)), dtype)
        return fill_on_device(matrix, pieces_of(self))

    def to_cudf(self) -> Any:
        """Read all rows into a cuDF data frame, by way of an Arrow table on the host.

        Returns
        -------
        cudf.DataFrame
            The rows, on the current device.
        """
        return _require("cudf", "'gpugnok[rapids13]'").DataFrame.from_arrow(self.to_arrow())

    def to_torch(self, batch_size: int, rank: int = 0, world_size: int = 1) -> Any:
        """Make a PyTorch data set of the rows. Give its `DataLoader` `batch_size=None`.

        Parameters
        ----------
        batch_size : int
            The most rows in a batch.
        rank : int, default=0
            This process's number in distributed training, from 0 to `world_size - 1`.
        world_size : int, default=1
            The number of processes. Each has its own run of rows, which its loader's workers share.

        Returns
        -------
        torch.utils.data.IterableDataset
            It yields tensors like the matrix of `to_numpy`.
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
