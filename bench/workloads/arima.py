"""ARIMA: fitting monthly series and forecasting two years, with given and with chosen orders."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from scipy.signal import lfilter

import gpugnok as gg
from bench.peers import arima as peers
from bench.peers.arima import Series
from bench.results import Results
from bench.rows import DTYPE, Rows
from bench.setting import Setting
from bench.spec import (
    CPU,
    CUML,
    ONE_THREAD,
    TRANSFER,
    Answer,
    Call,
    Case,
    Contender,
    Target,
    Workload,
)
from gpugnok.arrays import Array

STATSMODELS, STATSFORECAST = "statsmodels", "StatsForecast"

_TOURISM = Path(__file__).parents[3] / "shared" / "data" / "tourism_monthly.parquet"
# The tourism set's count of series, and their mean length.
_SERIES, _MONTHS = 366, 275
_DEVICE_SERIES, _GROWTH_SERIES = 20_000, 1_000
_EMULATED_SERIES, _EMULATED_MONTHS = 2, 34
# The slow peers take one series after another, so a sample shows their speed. It hides some of
# ours, which grows with the batch.
_STATSMODELS_STRIDE, _SEARCH_STRIDE = 15, 90

# Between ours: logarithms that differ in the last bit move where the optimiser stops.
_TOLERANCE = 1e-5
# The peers stop sooner. On a few tourism series StatsForecast stops well short of the maximum.
_SLACK = {STATSMODELS: 30, STATSFORECAST: 2000, CUML: 300}
# Two libraries' searches often end at different orders, and even ours may where two nearly tie.
_SEARCH_SLACK = {STATSFORECAST: 5000, TRANSFER: 300}


def _simulated(setting: Setting, count: int) -> list[Series]:
    """From the airline model, with coefficients of each series' own."""
    months = _EMULATED_MONTHS if setting.emulated else _MONTHS
    count = _EMULATED_SERIES if setting.emulated else setting.rows(count)
    generator, between = np.random.default_rng(0), np.zeros(peers.SEASON - 1)

    def airline(plain: float, seasonal: float) -> Array:
        return np.convolve([1, plain], [1, *between, seasonal])

    def draw() -> Array:
        ma = airline(*generator.uniform(-0.8, -0.3, 2))
        return lfilter(ma, airline(-1, -1), generator.normal(size=months)) + 100

    return [Series(draw().astype(DTYPE)) for _ in range(count)]


def _tourism(setting: Setting) -> tuple[list[Series], str | None]:
    """The tourism competition's monthly series (Athanasopoulos, Hyndman, Song and Wu).

    Each is over its yearly change: statsmodels' starting variance is too small for large units.
    """
    if setting.emulated or not _TOURISM.exists():
        return _simulated(setting, _SERIES), "simulated series stand in for the tourism set"
    table = pq.read_table(_TOURISM, filters=[("is_test", "=", False)])
    table = table.sort_by([("series", "ascending"), ("t", "ascending")])
    starts = np.unique(table["series"].to_numpy(), return_index=True)[1]
    series = np.split(table["y"].to_numpy().astype(DTYPE), starts[1:])[: setting.rows(_SERIES)]
    return [Series(y / np.std(y[peers.SEASON :] - y[: -peers.SEASON])) for y in series], None


def _with_calendar(series: Series) -> Series:
    """Trading-day regressors, as are usual for monthly data: each month's weekend days, and its
    Fridays. The tourism set has no dates, so every series is taken to end in December 2004."""
    months = np.datetime64("2005-01") + np.arange(-len(series.y), peers.HORIZON + 1)
    firsts = months.astype("M8[D]")
    counts = [np.busday_count(firsts[:-1], firsts[1:], days) for days in ("Sat Sun", "Fri")]
    X = np.column_stack(counts).astype(DTYPE)
    return Series(series.y, X[: -peers.HORIZON], X[-peers.HORIZON :])


def _case(
    setting: Setting,
    statsforecast: peers.StatsForecast,
    name: str,
    series: Sequence[Series],
    names: Sequence[str],
    search: bool = False,
) -> Case:
    lengths = [len(own.y) for own in series]
    orders = () if search else (peers.ORDER, peers.SEASONAL_ORDER)
    regressors = 0 if series[0].X is None else series[0].X.shape[1]

    def ours(device: str, threads: int = setting.threads) -> Call:
        columns = zip(*series, strict=True)
        y, X, future = (None if parts[0] is None else np.concatenate(parts) for parts in columns)
        labels = np.repeat(np.arange(len(series)), lengths)

        def call() -> tuple[Array, Any]:
            with gg.config_context(threads=threads):
                model = gg.ARIMA(*orders, season_length=peers.SEASON, device=device)
                return model.fit(y, labels, X=X).forecast(peers.HORIZON, X=future), model.report_

        return call

    def answer(returned: Any) -> Answer:
        """Over each series' mean, so that small series count as much as large ones."""
        returned = returned.forecasts if isinstance(returned, peers.Timed) else returned
        forecasts, report = returned if isinstance(returned, tuple) else (returned, None)
        means = np.array([[own.y.mean()] for own in series])
        return Answer(
            {"forecasts": forecasts / means}, None, report and report.to_dict()["traffic"]
        )

    everyone = [
        Contender(CPU, "ours", "host", partial(ours, "cpu")),
        Contender(ONE_THREAD, "ours", "host", partial(ours, "cpu", 1)),
        Contender(STATSMODELS, "peer", "host", partial(peers.statsmodels, series)),
        Contender(STATSFORECAST, "peer", "host", partial(statsforecast.prepare, series, search)),
        Contender(TRANSFER, "ours", "device", lambda: ours(setting.placement["device"])),
        Contender(CUML, "peer", "device", partial(peers.cuml, [s.y for s in series], setting)),
    ]
    slack = _SEARCH_SLACK if search else _SLACK
    title = f"{len(series):,} series, {'orders by search' if search else 'airline model'}"
    title += f" with {regressors} regressors" * (regressors > 0)
    chosen = [replace(c, slack=slack.get(c.name, 1)) for c in everyone if c.name in names]
    rows = Rows(setting, sum(lengths), 1 + regressors)
    return Case(name, title, rows, chosen, answer, {"forecasts": _TOLERANCE})


def _cases(setting: Setting) -> Iterator[Case | tuple[Case, ...]]:
    with peers.StatsForecast() as statsforecast:
        yield from _each_case(setting, partial(_case, setting, statsforecast))


def _each_case(setting: Setting, case: Callable[..., Case]) -> Iterator[Case | tuple[Case, ...]]:
    series, note = _tourism(setting)
    dated = list(map(_with_calendar, series[::_STATSMODELS_STRIDE]))
    for made in (
        case("tourism", series, [CPU, ONE_THREAD, STATSFORECAST, TRANSFER]),
        case("sample", series[::_STATSMODELS_STRIDE], [ONE_THREAD, STATSMODELS]),
        case("regressors", dated, [ONE_THREAD, STATSMODELS, STATSFORECAST, TRANSFER]),
        case("search", series[::_SEARCH_STRIDE], [ONE_THREAD, STATSFORECAST], True),
        replace(case("gpu-search", series, [CPU, TRANSFER], True), needs_device=True),
    ):
        yield replace(made, note=note)
    many = _simulated(setting, _DEVICE_SERIES)
    yield replace(case("gpu", many, [CPU, TRANSFER, CUML]), needs_device=True)
    yield tuple(
        case(f"series-x{times}", _simulated(setting, times * _GROWTH_SERIES), [CPU])
        for times in (1, 10)
    )


def _ahead(case: str, ours: str, peer: str) -> Callable[[Results], float]:
    return lambda results: results.speedup(case, ours, peer)


def _a_pass(count: str, results: Results) -> float:
    traffic = results.entry("gpu", TRANSFER).traffic
    assert traffic is not None
    return traffic[count] / traffic["passes"]


def _growth(results: Results) -> float:
    return results.figure("series-x10", CPU) / results.figure("series-x1", CPU)


def _allocated(results: Results) -> float:
    return results.figure("tourism", CPU, "host_peak_bytes") / results.case("tourism").input_bytes


WORKLOAD = Workload(
    _cases,
    [
        Target(f"CPU, × {STATSMODELS}", "≥", 30, _ahead("sample", ONE_THREAD, STATSMODELS)),
        Target(
            f"CPU with two regressors, × {STATSMODELS}",
            "≥",
            100,
            _ahead("regressors", ONE_THREAD, STATSMODELS),
        ),
        Target(f"CPU, × {STATSFORECAST}", ">", 1, _ahead("tourism", ONE_THREAD, STATSFORECAST)),
        Target(
            f"CPU search, × {STATSFORECAST}", ">", 1, _ahead("search", ONE_THREAD, STATSFORECAST)
        ),
        Target("CPU time of 10 × the series", "≤", 12, _growth),
        Target("CPU memory over the array's size", "≤", 2.5, _allocated),
        Target(f"GPU, × {CUML}", ">", 1, _ahead("gpu", TRANSFER, CUML)),
        Target("GPU, launches a pass", "≤", 1, partial(_a_pass, "launches"), counted=True),
    ],
)
