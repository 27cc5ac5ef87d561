"""Pickles from release 0.1.0 name this module."""

from gpugnok.algos.arima.forecasts import Models

__all__ = ["Models"]
