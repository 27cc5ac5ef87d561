"""KMeans: fitting from given centres, seeding, predicting and transforming."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import gpugnok as gg
from bench import floors, real_tables
from bench.peers import kmeans as peers
from bench.results import Results
from bench.rows import DTYPE, Rows, to_host
from bench.setting import Setting
from bench.spec import (
    CPU,
    CUML,
    DEVICE_ARRAY,
    FAISS,
    FLASHLIB,
    FOUR_PARTITIONS,
    INTELEX,
    PLAIN_CUPY,
    RESIDENT,
    SKLEARN,
    TRANSFER,
    Answer,
    Call,
    Case,
    Contender,
    Target,
    Workload,
    over_fastest_peer,
)
from gpugnok.arrays import Array

_WIDTH, _HOST_ROWS, _DEVICE_ROWS = 32, 2_000_000, 50_000_000
_ON_HOST = (CPU, SKLEARN, FAISS, floors.HOST_READ)
_ON_DEVICE = (TRANSFER, RESIDENT, PLAIN_CUPY, CUML, FLASHLIB, floors.DEVICE_READ)

# Rounding sends a row on a border either way, and later iterations spread that difference. Each
# bound lies between what that does and what leaving out the twentieth iteration does.
_FIT_TOLERANCES = {"centres": 3e-3, "labels": 6e-3, "inertia": 1e-4}
# FlashLib multiplies in TF32, and both it and cuML add millions of rows with float32 atomics.
_COARSE_SLACK = 10
_INERTIA_ROWS = 100_000


def uneven_blobs(out: Array, generator: np.random.Generator) -> None:
    """Eight distant blobs, each half the size of the last. Poor seeding misses the small ones."""
    means = np.random.default_rng(0).normal(0, 10, (8, out.shape[1])).astype(DTYPE)
    generator.standard_normal(out.shape, DTYPE, out)
    out += means[np.minimum(generator.geometric(0.5, len(out)), len(means)) - 1]


def _first_rows(rows: Rows, k: int) -> Array:
    return np.array(rows.host[:k], order="C")


def _model(k: int, init: Any, iterations: int, **placement: Any) -> gg.KMeans:
    return gg.KMeans(
        k, init=init, n_init=1, max_iter=iterations, tol=0, random_state=0, **placement
    )


def _read_fit(rows: Rows, model: Any) -> Answer:
    centres = model.cluster_centers_
    inertia = peers.inertia(rows.host[:_INERTIA_ROWS], centres)
    traffic = model.report_.to_dict()["traffic"] if isinstance(model, gg.KMeans) else None
    values = {"centres": centres, "labels": model.labels_, "inertia": inertia}
    return Answer(values, int(model.n_iter_), traffic)


def fit_case(
    name: str,
    rows: Rows,
    k: int,
    iterations: int,
    names: Sequence[str],
    *,
    untimed: Sequence[str] = (),
    seeding: str | None = None,
) -> Case:
    """A fit by the contenders in `names`: from the first k rows, or from their own `seeding`."""
    setting = rows.setting
    turns, devices = setting.iterations(iterations), setting.placement

    def start() -> Any:
        return seeding or _first_rows(rows, k)

    def ours(X: Any, **placement: Any) -> Call:
        init = start()
        return lambda: _model(k, init, turns, **placement).fit(X)

    def sklearn() -> Call:
        init, X = start(), rows.host
        return lambda: peers.sklearn_model(k, init, turns).fit(X)

    def cuml() -> Call:
        return peers.cuml_fit(rows, k, start(), turns)

    def peer(fit: Callable[[Rows, Array, int], Call]) -> Callable[[], Call]:
        return lambda: fit(rows, start(), turns)

    everyone = [
        Contender(CPU, "ours", "host", lambda: ours(rows.host, device="cpu")),
        Contender(
            FOUR_PARTITIONS, "ours", "host", lambda: ours(rows.host, device="cpu", partitions=4)
        ),
        Contender(SKLEARN, "peer", "host", sklearn),
        Contender(FAISS, "peer", "host", peer(peers.faiss_fit)),
        floors.host_read(rows),
        Contender(TRANSFER, "ours", "device", lambda: ours(rows.host, **devices)),
        Contender(RESIDENT, "ours", "device", lambda: ours(rows.dataset)),
        Contender(DEVICE_ARRAY, "ours", "device", lambda: ours(rows.on_device, **devices)),
        Contender(PLAIN_CUPY, "peer", "device", peer(peers.cupy_fit)),
        Contender(CUML, "peer", "device", cuml, slack=1 if seeding else _COARSE_SLACK),
        Contender(FLASHLIB, "peer", "device", peer(peers.flashlib_fit), slack=_COARSE_SLACK),
        floors.device_read(rows),
        floors.arithmetic(setting, rows.count * k * rows.width),
    ]
    chosen = [replace(c, timed=c.name not in untimed) for c in everyone if c.name in names]
    title = f"fit, k = {k}" + f", {rows.layout} layout" * (rows.layout != "C")
    # Different draws give different centres, but a missed blob would add a fifth to the inertia.
    tolerances = {"inertia": 0.02} if seeding else _FIT_TOLERANCES
    title += f", seeded by {seeding}" * bool(seeding)
    return Case(name, title, rows, chosen, partial(_read_fit, rows), tolerances, turns)


def _device_cases(
    setting: Setting, name: str, wanted: int, width: int, k: int, iterations: int
) -> tuple[Case, Case]:
    """A long fit on many rows, and a short one whose counts are taken from the long one's."""
    count, note = setting.rows_for_devices(name, wanted, width * DTYPE.itemsize)
    # Past a few centres the CPU would take most of the run, so there it only checks the answers.
    heavy = k > 64
    # On the emulator's few rows, that many centres and their sums would outweigh the rows.
    rows = Rows(setting, 2 * count if heavy and setting.emulated else count, width)
    names = [CPU, *_ON_DEVICE, floors.ARITHMETIC if heavy else floors.HOST_READ]
    long = fit_case(name, rows, k, iterations, names, untimed=[CPU] if heavy else [])
    short = fit_case(f"{name}-short", rows, k, 1, [CPU, RESIDENT], untimed=[CPU, RESIDENT])
    long = replace(long, needs_device=True, note=note, headline=True)
    return long, replace(short, needs_device=True)


def _scoring_case(rows: Rows, method: str, k: int, tolerance: float) -> Case:
    """Rows from the host are answered on the host, and rows on a device on that device."""
    setting = rows.setting

    def predictor(make: Callable[[int, Array, int], Any], X: Any) -> Call:
        centres = _first_rows(rows, k)  # a fit on the centres alone leaves them where they are
        return partial(getattr(make(k, centres, 1).fit(centres), method), X)

    def plain() -> Call:
        cupy, function = setting.cupy(), getattr(peers, f"plain_{method}")
        return partial(function, cupy, rows.cupy, cupy.asarray(_first_rows(rows, k)))

    def faiss() -> Call:
        return peers.faiss_predict(rows, _first_rows(rows, k))

    on_cpu, on_devices = partial(_model, device="cpu"), partial(_model, **setting.placement)
    contenders = [
        Contender(CPU, "ours", "host", lambda: predictor(on_cpu, rows.host)),
        Contender(SKLEARN, "peer", "host", lambda: predictor(peers.sklearn_model, rows.host)),
        *([Contender(FAISS, "peer", "host", faiss)] if method == "predict" else []),
        floors.host_read(rows),
        Contender(TRANSFER, "ours", "device", lambda: predictor(on_devices, rows.host)),
        Contender(DEVICE_ARRAY, "ours", "device", lambda: predictor(on_devices, rows.on_device)),
        Contender(PLAIN_CUPY, "peer", "device", plain),
        Contender(CUML, "peer", "device", lambda: predictor(peers.cuml_model, rows.cupy)),
        floors.device_read(rows),
    ]

    def answer(values: Any) -> Answer:
        return Answer({method: to_host(values)})

    return Case(method, f"{method}, k = {k}", rows, contenders, answer, {method: tolerance})


def table_case(name: str, table: real_tables.Table, k: int, iterations: int) -> Case:
    """Tied values put many rows on borders, so only the held-out rows' inertia must agree."""

    def start() -> Array:
        # Neighbouring rows of a table are much alike.
        return table.X[np.random.default_rng(0).choice(table.count, k, replace=False)]

    def prepare(make: Callable[..., Any], **more: str) -> Call:
        X, init = table.X, start()
        return lambda: make(k, init, iterations, **more).fit(X)

    def answer(model: Any) -> Answer:
        inertia = peers.inertia(table.X_test, model.cluster_centers_) / len(table.X_test)
        return Answer({}, int(model.n_iter_), quality={"inertia": inertia})

    theirs = partial(prepare, peers.sklearn_model)
    contenders = [
        Contender(CPU, "ours", "host", partial(prepare, _model, device="cpu")),
        Contender(SKLEARN, "peer", "host", theirs),
        Contender(INTELEX, "peer", "host", partial(theirs, library="sklearnex")),
        Contender(FAISS, "peer", "host", lambda: peers.faiss_fit(table, start(), iterations)),
    ]
    title = f"KMeans, k = {k}; {table.title}"
    return Case(name, title, table, contenders, answer, {"inertia": 2e-3}, iterations)


def _cases(setting: Setting) -> Iterator[Case | tuple[Case, ...]]:
    yield table_case("flights", real_tables.flights(setting, "numbers", standardised=True), 16, 20)
    rows = Rows(setting, setting.rows(_HOST_ROWS), _WIDTH)
    yield fit_case("k8", rows, 8, 20, [*_ON_HOST, FOUR_PARTITIONS, *_ON_DEVICE])
    yield fit_case("k64", rows, 64, 20, [*_ON_HOST, *_ON_DEVICE])
    yield _device_cases(setting, "gpu-k8", _DEVICE_ROWS, _WIDTH, 8, 20)
    yield _device_cases(setting, "gpu-k256", _DEVICE_ROWS, _WIDTH, 256, 10)
    yield _device_cases(setting, "gpu-k16", 10_000_000, 16, 16, 20)[0]  # FlashLib's own shape

    # Both are too large for a cache, which would favour the smaller.
    few, checked = setting.rows(1_000_000), partial(fit_case, untimed=[SKLEARN])
    yield tuple(
        checked(f"rows-x{times}", Rows(setting, times * few, _WIDTH), 8, 10, [CPU, SKLEARN])
        for times in (1, 10)
    )

    usual = [CPU, SKLEARN, TRANSFER]
    yield fit_case("fortran", replace(rows, layout="Fortran"), 8, 5, [*usual, DEVICE_ARRAY])
    yield fit_case("strided", replace(rows, layout="strided"), 8, 5, usual)
    uneven = Rows(setting, few, _WIDTH, uneven_blobs)
    yield fit_case("seeding", uneven, 16, 2, [*usual, RESIDENT, CUML], seeding="k-means++")
    # Only a row within rounding of a border may change its label.
    yield _scoring_case(rows, "predict", 64, 1e-3)
    # A distance near zero is the root of a rounding error.
    yield _scoring_case(rows, "transform", 8, 1e-4)


def _allocated(results: Results) -> float:
    return max(
        results.figure(case, CPU, "host_peak_bytes") / results.case(case).input_bytes
        for case in ("k8", "k64")
    )


def _over_floor(case: str, floor: str, results: Results) -> float:
    return results.figure(case, RESIDENT, "iteration_seconds") / results.figure(case, floor)


def _ahead_of(peer: str, case: str, results: Results) -> float:
    return results.speedup(case, RESIDENT, peer)


def _counted(case: str, results: Results, *counts: str) -> float:
    return results.per_iteration(case, f"{case}-short", RESIDENT, *counts)


def _waits(results: Results) -> float:
    """With several devices each may wait twice, before and after the all-reduce."""
    return _counted("gpu-k8", results, "syncs") / results.devices / min(results.devices, 2)


def _moved(results: Results) -> float:
    """The centres go out, and their sums come back in 16 bytes each. Rows would dwarf both."""
    moved = _counted("gpu-k8", results, "bytes_to_device", "bytes_from_device")
    return moved / results.devices / (8 * _WIDTH * DTYPE.itemsize)


def _workspace(results: Results) -> float:
    matrix = results.case("gpu-k256").rows * 256 * DTYPE.itemsize
    return results.figure("gpu-k256", RESIDENT, "device_peak_bytes") / matrix


_budget = partial(Target, counted=True)

_TARGETS = [
    over_fastest_peer("flights, k = 16", "flights", 3),
    Target("CPU k = 8, × the faster peer", "≥", 3, lambda r: r.speedup("k8", CPU, SKLEARN, FAISS)),
    Target(
        "CPU k = 64, × the faster peer", "≥", 2.5, lambda r: r.speedup("k64", CPU, SKLEARN, FAISS)
    ),
    Target(
        "CPU time of 4 partitions over 1",
        "≤",
        1.1,
        lambda r: r.figure("k8", FOUR_PARTITIONS) / r.figure("k8", CPU),
    ),
    Target(
        "CPU time of 10 × the rows",
        "≤",
        12,
        lambda r: r.figure("rows-x10", CPU) / r.figure("rows-x1", CPU),
    ),
    Target("CPU memory over the array's size", "<", 0.5, _allocated),
    Target(
        "GPU k = 8, iteration in reads",
        "≤",
        1.25,
        partial(_over_floor, "gpu-k8", floors.DEVICE_READ),
    ),
    Target(
        "GPU k = 256, iteration over arithmetic floor",
        "≤",
        1.5,
        partial(_over_floor, "gpu-k256", floors.ARITHMETIC),
    ),
    *(
        Target(f"GPU k = {k}, × {PLAIN_CUPY}", "≥", 3, partial(_ahead_of, PLAIN_CUPY, f"gpu-k{k}"))
        for k in (8, 16, 256)
    ),
    *(
        Target(f"GPU k = {k}, × {peer}", ">", 1, partial(_ahead_of, peer, f"gpu-k{k}"))
        for peer in (CUML, FLASHLIB)
        for k in (8, 16, 256)
    ),
    _budget("k = 8, passes an iteration", "≤", 1, lambda r: _counted("gpu-k8", r, "passes")),
    _budget(
        "k = 8, launches an iteration and device",
        "≤",
        3,
        lambda r: _counted("gpu-k8", r, "launches") / r.devices,
    ),
    _budget("k = 8, waits over those allowed", "≤", 1, _waits),
    _budget("k = 8, bytes an iteration over the centres'", "≤", 8, _moved),
    _budget("k = 256, passes an iteration", "≤", 2, lambda r: _counted("gpu-k256", r, "passes")),
    _budget("k = 256, workspace over an n × k buffer", "<", 0.25, _workspace),
]

WORKLOAD = Workload(_cases, _TARGETS)
