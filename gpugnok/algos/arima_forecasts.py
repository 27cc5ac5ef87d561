"""Pickles from release 0.1.0 name this module."""

from gpugnok.algos.arima.forecasts import FittedSeries as Models

__all__ = ["Models"]
