"""A multi-layer perceptron for two classes. Everyone starts from the same weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import gpugnok as gg
from bench import floors, real_tables
from bench import linear_fits as fits
from bench.peers import mlp as peers
from bench.results import NotMeasured, Results
from bench.rows import DTYPE, Rows, to_host
from bench.setting import Setting, require
from bench.spec import (
    CPU,
    DEVICE_ARRAY,
    FOUR_PARTITIONS,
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
from gpugnok.algos.mlp.training import random_start
from gpugnok.arrays import Array, ceil_div
from gpugnok.ops.mlp.network import Network

TORCH = "PyTorch eager"

_SMALL, _WIDE = (64, 64), (256, 256)
_HOST_ROWS, _BATCH, _LARGE_BATCH = 200_000, 256, 65_536
_CHECKED_ROWS = 10_000

# Each library shuffles in its own way, so their weights differ. The bound on the epochs' losses
# lies between what another order does and what half the rows do. The last weights' loss is noisier.
_TOLERANCES = {"losses": 0.02, "final loss": 0.05}


def _drawn_class(X: Array, generator: np.random.Generator) -> Array:
    """Most of the signal is in a product, which takes the hidden layers many steps to find."""
    first, second, third = fits.scores(X, 3).T
    return (3 * first * second + third > generator.logistic(size=len(X))).astype(np.int32)


def job(setting: Setting, count: int) -> fits.Job:
    return fits.Job(Rows(setting, count, fits.WIDTH, fits.round_cloud), _drawn_class)


def plan(
    hidden: Sequence[int], batch_size: int, epochs: int, width: int = fits.WIDTH
) -> peers.Plan:
    network = Network((width, *hidden, 1), "relu")
    return peers.Plan(network.layers(random_start(network, 0).astype(DTYPE)), batch_size, epochs)


def _answer(job: fits.Job, fitted: Any) -> Answer:
    assert job.y is not None
    X, y = job.rows.host[:_CHECKED_ROWS], job.y[:_CHECKED_ROWS, None]
    for at, (matrix, biases) in enumerate(zip(fitted.coefs_, fitted.intercepts_, strict=True)):
        X = (np.maximum(X, 0) if at else X) @ matrix + biases
    traffic = fitted.report_.to_dict()["traffic"] if hasattr(fitted, "report_") else None
    values = {"losses": fitted.loss_curve_, "final loss": np.mean(np.logaddexp(X, 0) - X * y)}
    return Answer(values, len(fitted.loss_curve_), traffic)


def fit_case(
    name: str,
    job: fits.Job,
    plan: peers.Plan,
    names: Sequence[str],
    untimed: Sequence[str] = (),
    **settings: Any,
) -> Case:
    rows, setting = job.rows, job.rows.setting
    plan = replace(plan, epochs=setting.iterations(plan.epochs))

    def ours(*data: Any, **placement: Any) -> Call:
        model = partial(gg.MLPClassifier, **plan.settings, **settings, **placement)
        return peers.cut_short()(lambda: model().fit(*data))

    def from_host(**placement: Any) -> Call:
        return ours(rows.host, job.y, **placement)

    def sklearn() -> Call:
        assert job.y is not None
        return peers.sklearn_fit(rows.host, job.y, plan)

    def plain() -> Call:
        X, y = job.cupy
        return partial(peers.plain_fit, setting.cupy(), X, y, plan)

    def eager() -> Call:
        arrays, torch = job.cupy, require("torch")
        X, y = map(torch.from_dlpack, arrays)
        return partial(peers.torch_fit, torch, X, y, plan)

    everyone = [
        Contender(CPU, "ours", "host", partial(from_host, device="cpu")),
        Contender(FOUR_PARTITIONS, "ours", "host", partial(from_host, device="cpu", partitions=4)),
        Contender(SKLEARN, "peer", "host", sklearn),
        Contender(TRANSFER, "ours", "device", lambda: from_host(**setting.placement)),
        Contender(RESIDENT, "ours", "device", lambda: ours(job.dataset)),
        Contender(TORCH, "peer", "device", eager),
        Contender(PLAIN_CUPY, "peer", "device", plain),
        floors.device_read(rows),
    ]
    chosen = [replace(c, timed=c.name not in untimed) for c in everyone if c.name in names]
    sizes = "-".join(map(str, (rows.width, *plan.settings["hidden_layer_sizes"], 1)))
    title = f"fit, {sizes}, batch {plan.batch_size:,}" + ", early stopping" * bool(settings)
    return Case(name, title, rows, chosen, partial(_answer, job), _TOLERANCES, plan.epochs)


def _scoring_case(name: str, job: fits.Job, hidden: Sequence[int]) -> Case:
    """Ours and scikit-learn's model are given the same weights."""
    rows, brief = job.rows, plan(hidden, _BATCH, 1)

    def predictor(X: Any, model: Any) -> Call:
        model.coefs_ = [layer[:-1] for layer in brief.layers]
        model.intercepts_ = [layer[-1] for layer in brief.layers]
        return partial(model.predict_proba, X)

    def ours(X: Any, **placement: Any) -> Call:
        with peers.cut_short():
            model = gg.MLPClassifier(**brief.settings, device="cpu").fit(rows.host[:2], [0, 1])
        return predictor(X, model.set_params(**placement))

    def sklearn() -> Call:
        return predictor(rows.host, peers.sklearn_fit(rows.host[:2], np.arange(2), brief)())

    def on_device() -> Call:
        return ours(rows.on_device, **rows.setting.placement)

    def answer(values: Any) -> Answer:
        return Answer({"probabilities": to_host(values)})

    contenders = [
        Contender(CPU, "ours", "host", lambda: ours(rows.host)),
        Contender(SKLEARN, "peer", "host", sklearn),
        Contender(DEVICE_ARRAY, "ours", "device", on_device),
    ]
    title = f"predict_proba, {'-'.join(map(str, (rows.width, *hidden, 1)))}"
    return Case(name, title, rows, contenders, answer, {"probabilities": 1e-5})


def table_case(name: str, table: real_tables.Table, epochs: int) -> Case:
    def chosen() -> peers.Plan:
        return plan(_SMALL, _BATCH, epochs, table.X.shape[1])

    def ours() -> Call:
        model = partial(gg.MLPClassifier, **chosen().settings, device="cpu")
        return peers.cut_short()(lambda: model().fit(table.X, table.y))

    def answer(fitted: Any) -> Answer:
        losses = fitted.loss_curve_
        return Answer({"losses": losses}, len(losses), quality=table.score(fitted))

    contenders = [
        Contender(CPU, "ours", "host", ours),
        Contender(SKLEARN, "peer", "host", lambda: peers.sklearn_fit(table.X, table.y, chosen())),
    ]
    title, tolerances = f"MLP 64-64; {table.title}", {"losses": _TOLERANCES["losses"], "AUC": 0.03}
    return Case(name, title, table, contenders, answer, tolerances, epochs)


def _cases(setting: Setting) -> Iterator[Case | tuple[Case, ...]]:
    yield table_case("flights", real_tables.flights(setting, "one-hot", standardised=True), 1)
    yield table_case("adult", real_tables.adult(setting, "one-hot", standardised=True), 5)
    usual, small = job(setting, setting.rows(_HOST_ROWS)), partial(plan, _SMALL, _BATCH)
    rivals = [CPU, RESIDENT, TORCH, PLAIN_CUPY]
    yield fit_case("fit", usual, small(5), [CPU, FOUR_PARTITIONS, SKLEARN])
    yield fit_case("stopping", usual, small(1), [CPU, TRANSFER], early_stopping=True)
    yield fit_case("wide", usual, plan(_WIDE, 1024, 1), [SKLEARN, *rivals])
    yield _scoring_case("predict", usual, _SMALL)
    yield _scoring_case("predict-wide", usual, _WIDE)

    # A small batch's time is that of its launches, so more rows would only make the run longer.
    long = fit_case("gpu-small", usual, small(2), rivals, [CPU])
    short = fit_case("gpu-small-short", usual, small(1), [CPU, RESIDENT], [CPU, RESIDENT])
    yield replace(long, needs_device=True), replace(short, needs_device=True)
    row_bytes = fits.WIDTH * DTYPE.itemsize
    count, note = setting.rows_for_devices("gpu-large", fits.DEVICE_ROWS, row_bytes)
    rivals = [*rivals, floors.DEVICE_READ]
    large = fit_case("gpu-large", job(setting, count), plan(_SMALL, _LARGE_BATCH, 1), rivals, [CPU])
    yield replace(large, needs_device=True, note=note, headline=True)
    del large

    # Both are too large for a cache, which would favour the smaller.
    few, checked = setting.rows(500_000), ([CPU, FOUR_PARTITIONS], [FOUR_PARTITIONS])
    yield tuple(
        fit_case(f"rows-x{times}", job(setting, times * few), small(1), *checked)
        for times in (1, 10)
    )


def _an_epoch(results: Results, *counts: str) -> float:
    return results.per_iteration("gpu-small", "gpu-small-short", RESIDENT, *counts)


def _launches(results: Results) -> float:
    steps = ceil_div(results.case("gpu-small").rows, _BATCH)
    return _an_epoch(results, "launches") / steps / results.devices


def _waits(results: Results) -> float:
    if results.devices > 1:
        raise NotMeasured("the budget is for one device")
    return _an_epoch(results, "syncs")


def _moved(results: Results) -> float:
    """The weights and their two moments come back once. Rows would dwarf them."""
    weights = Network((fits.WIDTH, *_SMALL, 1), "relu").size * DTYPE.itemsize
    return _an_epoch(results, "bytes_to_device", "bytes_from_device") / weights


def _ahead_of(peer: str, case: str, results: Results) -> float:
    return results.speedup(case, RESIDENT, peer)


WORKLOAD = Workload(
    _cases,
    [
        *(over_fastest_peer(case, case, 2) for case in ("flights", "adult")),
        fits.speed_target("CPU", "fit", SKLEARN, 2),
        *fits.host_targets("fit"),
        *(
            Target(f"GPU batch {batch:,}, × {peer}", "≥", 3, partial(_ahead_of, peer, case))
            for peer in (TORCH, PLAIN_CUPY)
            for case, batch in (("gpu-small", _BATCH), ("gpu-large", _LARGE_BATCH))
        ),
        Target("launches a step and device", "≤", 3, _launches, counted=True),
        Target("waits an epoch", "≤", 1, _waits, counted=True),
        Target("bytes an epoch over the weights'", "≤", 4, _moved, counted=True),
    ],
)
