"""Other libraries' seasonal ARIMA. Each call fits every series, and gives their forecasts."""

import json
import os
import subprocess
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.setting import NotRun, Setting, require
from bench.spec import Call, Clocked
from gpugnok.arrays import Array

SEASON, HORIZON = 12, 24
#: Box and Jenkins's airline model.
ORDER, SEASONAL_ORDER = (0, 1, 1), (0, 1, 1, SEASON)

#: Names the interpreter of an environment that has StatsForecast, which needs pandas below 3.
STATSFORECAST_PYTHON = "GPUGNOK_STATSFORECAST_PYTHON"

_CUML_WITHOUT_ARIMA = (26, 12)


class Series(NamedTuple):
    y: Array
    #: Any regressors, and their values over the horizon.
    X: Array | None = None
    future: Array | None = None


class Timed(Clocked):
    forecasts: Array


def statsmodels(series: Sequence[Series]) -> Call:
    """Without the standard errors and the diagnostics, which our fit includes."""
    sarimax = require("statsmodels.tsa.statespace.sarimax").SARIMAX
    doubles = [[part if part is None else part.astype(np.float64) for part in s] for s in series]

    def forecast(y: Array | None, X: Array | None, future: Array | None) -> Array:
        model = sarimax(y, X, order=ORDER, seasonal_order=SEASONAL_ORDER)
        start = model.start_params
        if X is not None:
            # From its own start it stalls at a unit root on one tourism series, 7 below the peak
            # of the log-likelihood. So it starts from white noise, as ours does.
            start[X.shape[1] : -1] = 0
        fitted = model.fit(start, disp=False, cov_type="none", low_memory=True)
        return fitted.forecast(HORIZON, exog=future)

    def call() -> Array:
        with warnings.catch_warnings(action="ignore"):
            return np.array([forecast(*own) for own in doubles])

    return call


class StatsForecast(ExitStack):
    """One process serves all the cases. It clocks itself, so the pipe's time is not counted."""

    def prepare(self, series: Sequence[Series], search: bool) -> Call:
        process = self._process
        request = {
            "season": SEASON,
            "steps": HORIZON,
            "orders": None if search else (ORDER, SEASONAL_ORDER),
            "series": series,
        }
        text = json.dumps(request, default=np.ndarray.tolist)

        def call() -> Timed:
            assert process.stdin is not None
            assert process.stdout is not None
            print(text, file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"StatsForecast's process ended with status {process.wait()}")
            reply = json.loads(line)
            timed = Timed(reply["seconds"])
            timed.forecasts = np.array(reply["forecasts"])
            return timed

        return call

    @cached_property
    def _process(self) -> "subprocess.Popen[str]":
        python = os.environ.get(STATSFORECAST_PYTHON)
        if python is None and find_spec("statsforecast") is None:
            raise NotRun(f"statsforecast is not installed, and {STATSFORECAST_PYTHON} is not set")
        script, pipe = Path(__file__).with_name("statsforecast_process.py"), subprocess.PIPE
        command = [python or sys.executable, "-I", str(script)]
        return self.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))


def cuml(series: Sequence[Array], setting: Setting) -> Call:
    """For series of one length, which it takes as columns."""
    version = require("cuml").__version__
    if tuple(map(int, version.split(".")[:2])) >= _CUML_WITHOUT_ARIMA:
        raise NotRun(f"cuML {version} has no ARIMA: it was removed in 26.12")
    columns = setting.cupy().asarray(np.array(series, np.float64).T)
    arima = require("cuml.tsa.arima").ARIMA
    options = {"seasonal_order": SEASONAL_ORDER, "fit_intercept": False, "output_type": "numpy"}

    def call() -> Array:
        model = arima(columns, order=ORDER, **options)
        model.fit()
        return model.forecast(HORIZON).T

    return call
