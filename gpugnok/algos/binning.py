"""Pickles from release 0.1.0 name this module."""

from gpugnok.algos.tree.binning import Binning

__all__ = ["Binning"]
