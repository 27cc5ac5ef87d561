"""Making a `Dataset`: checking the rows, placing them, and taking the column statistics."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import gpugnok as gg
from bench import floors
from bench.rows import Rows, to_host
from bench.setting import Setting
from bench.spec import CPU, DEVICE_ARRAY, PLAIN_CUPY, TRANSFER, Answer, Case, Contender, Workload

# Extremes are exact. Sums may be rounded, which shows most in the means, as they are near zero.
_TOLERANCES = {"low": 0.0, "high": 0.0, "mean": 1e-4, "deviation": 1e-6}


def plain(X: Any) -> tuple[Any, ...]:
    """In NumPy or CuPy, whichever holds `X`."""
    return X.min(axis=0), X.max(axis=0), X.mean(axis=0, dtype=float), X.std(axis=0, dtype=float)


def _answer(placed: gg.Dataset | tuple[Any, ...]) -> Answer:
    if isinstance(placed, gg.Dataset):
        return Answer({name: getattr(placed._statistics, name) for name in _TOLERANCES})
    return Answer(dict(zip(_TOLERANCES, map(to_host, placed), strict=True)))


def _case(setting: Setting, layout: str) -> Case:
    rows = Rows(setting, setting.rows(2_000_000), 32, layout=layout)
    on_devices = partial(gg.Dataset, **setting.placement)
    contenders = [
        Contender(CPU, "ours", "host", lambda: partial(gg.Dataset, rows.host, device="cpu")),
        Contender("plain NumPy", "peer", "host", lambda: partial(plain, rows.host)),
        floors.host_read(rows),
        Contender(TRANSFER, "ours", "device", lambda: partial(on_devices, rows.host)),
        Contender(DEVICE_ARRAY, "ours", "device", lambda: partial(on_devices, rows.on_device)),
        Contender(PLAIN_CUPY, "peer", "device", lambda: partial(plain, rows.cupy)),
        floors.device_read(rows),
    ]
    title = f"column statistics, {layout} order"
    return Case(layout.lower(), title, rows, contenders, _answer, _TOLERANCES)


def _cases(setting: Setting) -> Iterator[Case]:
    yield _case(setting, "C")
    yield _case(setting, "Fortran")


WORKLOAD = Workload(_cases)
