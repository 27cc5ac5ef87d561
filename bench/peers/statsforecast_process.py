"""StatsForecast in a process of its own, whose environment needs neither gpugnok nor its pandas.

Each line of standard input is a request in JSON. The reply has the forecasts, and the seconds that
fitting and forecasting took.
"""

import json
import sys
import time
import warnings
from importlib import import_module
from typing import Any

import numpy as np


def _reply(request: dict[str, Any]) -> dict[str, Any]:
    models, season = import_module("statsforecast.models"), request["season"]
    if orders := request["orders"]:
        model = models.ARIMA(tuple(orders[0]), season, tuple(orders[1][:3]))
    else:
        model = models.AutoARIMA(season_length=season)
    series = [[None if part is None else np.array(part) for part in s] for s in request["series"]]
    began = time.perf_counter()
    forecasts = [model.forecast(y, request["steps"], X, future)["mean"] for y, X, future in series]
    return {"seconds": time.perf_counter() - began, "forecasts": np.array(forecasts).tolist()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        print(json.dumps(_reply(json.loads(line))), flush=True)
