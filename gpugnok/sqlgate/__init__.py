"""The SQL gate: model statements and scoring functions on top of embedded DuckDB."""

from gpugnok.sqlgate.connection import Connection, connect

__all__ = ["Connection", "connect"]
