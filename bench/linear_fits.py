"""The cases and targets that linear regression, logistic regression and PCA have in common."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import gpugnok as gg
from bench import floors
from bench.results import Results
from bench.rows import DTYPE, Rows, to_host
from bench.setting import Setting
from bench.spec import (
    CPU,
    CUML,
    DEVICE_ARRAY,
    FLASHLIB,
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
)
from gpugnok.arrays import Array
from gpugnok.fallback.runtime.pool import share_out

WIDTH, HOST_ROWS, DEVICE_ROWS = 32, 2_000_000, 50_000_000

_CHUNK_ROWS = 1 << 16
_DEVICE_PEERS = (PLAIN_CUPY, CUML, FLASHLIB)
# cuML and FlashLib add up all the rows in float32.
_COARSE_SLACK = 10

#: Makes a chunk's targets from its rows.
Label = Callable[[Array, np.random.Generator], Array]


def round_cloud(out: Array, generator: np.random.Generator) -> None:
    generator.standard_normal(out.shape, DTYPE, out)


def scores(X: Array, count: int) -> Array:
    """Of about unit variance on a round cloud, from the same coefficients at every call."""
    width = X.shape[1]
    coef = np.random.default_rng(0).normal(0, width**-0.5, (width, count)).astype(DTYPE)
    return np.einsum("ij,jk->ik", X, coef)  # BLAS would start threads inside ours


def noisy_score(X: Array, generator: np.random.Generator) -> Array:
    return scores(X, 1)[:, 0] + 3 + generator.standard_normal(len(X), DTYPE)


@dataclass(frozen=True)
class Job:
    """Rows and their targets, in each place where a contender may want them."""

    rows: Rows
    label: Label | None = None

    @cached_property
    def y(self) -> Array | None:
        label, X, parts = self.label, self.rows.host, {}
        if label is None:
            return None

        def draw(tops: Iterator[int]) -> None:
            for top in tops:
                parts[top] = label(X[top : top + _CHUNK_ROWS], np.random.default_rng([2, top]))

        share_out(range(0, len(X), _CHUNK_ROWS), draw, self.rows.setting.threads)
        return np.concatenate([parts[top] for top in sorted(parts)])

    @cached_property
    def dataset(self) -> gg.Dataset:
        return gg.Dataset(self.rows.host, self.y, **self.rows.setting.placement)

    @cached_property
    def cupy(self) -> tuple[Any, ...]:
        cupy = self.rows.setting.cupy()
        return (
            (self.rows.cupy,) if self.y is None else (self.rows.cupy, cupy.asarray(self.y, DTYPE))
        )


@dataclass(frozen=True)
class Model:
    title: str
    #: Our estimator, given its placement.
    ours: Callable[..., Any]
    #: Each prepares a call that gives something with scikit-learn's attributes.
    peers: Mapping[str, Callable[[Job], Call]]
    read: Callable[[Any], Mapping[str, ArrayLike]]
    tolerances: Mapping[str, float]
    fill: Callable[[Array, np.random.Generator], None] = round_cloud
    label: Label | None = None

    def job(self, setting: Setting, count: int, width: int = WIDTH) -> Job:
        return Job(Rows(setting, count, width, self.fill), self.label)

    @property
    def host_peers(self) -> list[str]:
        return [name for name in self.peers if name not in _DEVICE_PEERS]

    def case(self, name: str, job: Job, names: Sequence[str], untimed: Sequence[str] = ()) -> Case:
        """A fit by those of the contenders in `names` that this model has."""
        rows = job.rows

        def ours(**placement: Any) -> Call:
            X, y = rows.host, job.y
            return lambda: self.ours(**placement).fit(X, y)

        def resident() -> Call:
            dataset = job.dataset
            return lambda: self.ours().fit(dataset)

        def peer(name: str) -> Contender:
            slack = _COARSE_SLACK if name in (CUML, FLASHLIB) else 1
            prepare, on_device = partial(self.peers[name], job), name in _DEVICE_PEERS
            return Contender(name, "peer", "device" if on_device else "host", prepare, slack=slack)

        everyone = [
            Contender(CPU, "ours", "host", partial(ours, device="cpu")),
            Contender(FOUR_PARTITIONS, "ours", "host", partial(ours, device="cpu", partitions=4)),
            *map(peer, self.host_peers),
            floors.host_read(rows),
            Contender(TRANSFER, "ours", "device", partial(ours, **rows.setting.placement)),
            Contender(RESIDENT, "ours", "device", resident),
            *(peer(name) for name in _DEVICE_PEERS if name in self.peers),
            floors.device_read(rows),
        ]
        chosen = [replace(c, timed=c.name not in untimed) for c in everyone if c.name in names]
        return Case(name, self.title, rows, chosen, self._answer, self.tolerances)

    def _answer(self, fitted: Any) -> Answer:
        traffic = fitted.report_.to_dict()["traffic"] if hasattr(fitted, "report_") else None
        return Answer(self.read(fitted), None, traffic)

    def host_case(self, name: str, job: Job) -> Case:
        on_host = [CPU, FOUR_PARTITIONS, *self.host_peers, floors.HOST_READ]
        return self.case(name, job, [*on_host, TRANSFER, RESIDENT])

    def device_case(self, name: str, setting: Setting, wanted: int, width: int = WIDTH) -> Case:
        count, note = setting.rows_for_devices(name, wanted, width * DTYPE.itemsize)
        names = [CPU, RESIDENT, *_DEVICE_PEERS, floors.DEVICE_READ]
        case = self.case(name, self.job(setting, count, width), names, untimed=[CPU])
        return replace(case, needs_device=True, note=note, headline=True)

    def growth_cases(self, setting: Setting, checker: str) -> tuple[Case, ...]:
        """Both are too large for a cache, which would favour the smaller."""
        few = setting.rows(1_000_000)
        jobs = {f"rows-x{times}": self.job(setting, times * few) for times in (1, 10)}
        return tuple(self.case(name, job, [CPU, checker], [checker]) for name, job in jobs.items())

    def scoring_case(self, method: str, job: Job) -> Case:
        """Ours and scikit-learn's model are given the same fitted attributes."""
        rows, setting = job.rows, job.rows.setting
        few = Job(replace(rows, count=min(rows.count, 2000)), job.label)

        def ours(X: Any, **placement: Any) -> Call:
            model = self.ours(device="cpu").fit(few.rows.host, few.y)
            return partial(getattr(model.set_params(**placement), method), X)

        def sklearn() -> Call:
            model, own = self.peers[SKLEARN](few)(), self.ours(device="cpu")
            for name, value in vars(own.fit(few.rows.host, few.y)).items():
                if name in ("coef_", "intercept_", "components_", "mean_"):
                    setattr(model, name, np.asarray(value, DTYPE))
            return partial(getattr(model, method), rows.host)

        def on_device() -> Call:
            return ours(rows.on_device, **setting.placement)

        contenders = [
            Contender(CPU, "ours", "host", lambda: ours(rows.host)),
            Contender(SKLEARN, "peer", "host", sklearn),
            floors.host_read(rows),
            Contender(DEVICE_ARRAY, "ours", "device", on_device),
            floors.device_read(rows),
        ]

        def answer(values: Any) -> Answer:
            return Answer({method: to_host(values)})

        return Case(method, method, rows, contenders, answer, {method: 1e-5})


def speed_target(title: str, case: str, peer: str, limit: float) -> Target:
    return Target(f"{title}, × {peer}", "≥", limit, lambda r: r.speedup(case, CPU, peer))


def host_targets(case: str) -> list[Target]:
    def allocated(results: Results) -> float:
        return results.figure(case, CPU, "host_peak_bytes") / results.case(case).input_bytes

    return [
        Target(
            "CPU time of 4 partitions over 1",
            "≤",
            1.1,
            lambda r: r.figure(case, FOUR_PARTITIONS) / r.figure(case, CPU),
        ),
        Target(
            "CPU time of 10 × the rows",
            "≤",
            12,
            lambda r: r.figure("rows-x10", CPU) / r.figure("rows-x1", CPU),
        ),
        Target("CPU memory over the array's size", "<", 0.5, allocated),
    ]


def device_targets(title: str, case: str, model: Model, reads: float, passes: int) -> list[Target]:
    """A resident fit may take `passes` passes of `reads` reads each, the host's work included."""

    def counted(results: Results, *names: str) -> int:
        traffic = results.entry(case, RESIDENT).traffic
        assert traffic is not None
        return sum(traffic[name] for name in names)

    def in_reads(results: Results) -> float:
        each = results.figure(case, RESIDENT) / counted(results, "passes")
        return each / results.figure(case, floors.DEVICE_READ)

    def moved(results: Results) -> float:
        """A pass's parameters and sums come to a few thousand bytes, whatever the rows."""
        nbytes = counted(results, "bytes_from_device") / counted(results, "passes")
        return nbytes / results.devices / 1000

    def ahead_of(peer: str, results: Results) -> float:
        return results.speedup(case, RESIDENT, peer)

    rivals = [peer for peer in (CUML, FLASHLIB) if peer in model.peers]
    return [
        Target(f"{title}, pass in reads", "≤", reads, in_reads),
        Target(f"{title}, × {PLAIN_CUPY}", "≥", 3, partial(ahead_of, PLAIN_CUPY)),
        *(Target(f"{title}, × {peer}", ">", 1, partial(ahead_of, peer)) for peer in rivals),
        Target(f"{title}, passes", "≤", passes, lambda r: counted(r, "passes"), counted=True),
        Target(f"{title}, kB to the host a pass", "≤", 16, moved, counted=True),
    ]
