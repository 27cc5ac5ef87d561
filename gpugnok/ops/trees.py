"""Pickles from release 0.1.0 name this module."""

from gpugnok.ops.tree.ensemble import Trees

__all__ = ["Trees"]
