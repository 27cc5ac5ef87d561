"""The connector: Parquet, CSV and JSON files and SQL results, read lazily as Arrow batches.

Users have `read`, `query` and the methods of `Source`. The rest of the package also has:

- `spooled(reader)`: a Source of an Arrow stream, such as `relation.to_arrow_reader()` on a DuckDB
  connection that the caller holds. It drains the stream, so the connection is free afterwards.
- `derived(source, schema, change)`: a Source whose batches pass through a function, to filter
  rows or add columns. DuckDB can scan any Source, any number of times, once it is registered.
- `count_rows(source)` and `part(source, start, stop)`.
- `describe(source)` and `restore(description)`: files as plain data, for another process to read.
  `fingerprint(source)` changes when they do. A `Table` that was read from a Source has it as its
  `origin`, and `Binding.of(table).read(part(origin, start, stop))` gives those rows of the table.

Nothing here loads Numba before rows are converted, or DuckDB before it is needed.
"""

from gpugnok.data.sources.opening import describe, fingerprint, query, read, restore, spooled
from gpugnok.data.sources.source import Source, count_rows, derived, part

__all__ = [
    "Source",
    "count_rows",
    "derived",
    "describe",
    "fingerprint",
    "part",
    "query",
    "read",
    "restore",
    "spooled",
]
