"""Pickles from release 0.1.0 name this module."""

from gpugnok.algos.linear.moments import Summary

__all__ = ["Summary"]
