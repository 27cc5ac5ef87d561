"""The connector: Parquet, CSV and JSON files and SQL results, read lazily as Arrow batches.

Users have `read`, `query` and the methods of `Source`. The rest of the package also has:

- `spooled(reader)`: a Source of an Arrow stream, such as `relation.to_arrow_reader()` on a DuckDB
  connection that the caller holds. It drains the stream, so the connection is free afterwards.
- `count_rows`, `part`, `pieces_of` and `runs_of`, which each take a Source.

Nothing here loads Numba before rows are converted, or DuckDB before it is needed.
"""

from gpugnok.data.sources.opening import query, read, spooled
from gpugnok.data.sources.source import Source, count_rows, part, pieces_of, runs_of

__all__ = ["Source", "count_rows", "part", "pieces_of", "query", "read", "runs_of", "spooled"]
