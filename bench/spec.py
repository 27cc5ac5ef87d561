"""What a workload declares: cases, the contenders in each, and targets over their results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from numpy.typing import ArrayLike

from bench.results import Results, Role, Side
from bench.rows import Rows
from bench.setting import Setting

Call = Callable[[], Any]

# The same contender has the same name in every workload.
CPU, TRANSFER, RESIDENT = "gpugnok CPU", "gpugnok GPU, transfer", "gpugnok GPU, resident"
DEVICE_ARRAY, PLAIN_CUPY = "gpugnok GPU, device array", "plain CuPy"
FOUR_PARTITIONS = "gpugnok CPU, 4 partitions"
#: Where a case has it, its peers use one thread too, and are held against it.
ONE_THREAD = "gpugnok CPU, 1 thread"
SKLEARN, FAISS, CUML, FLASHLIB = "scikit-learn", "faiss", "cuML", "FlashLib"
INTELEX, GLUM = "scikit-learn-intelex", "glum"


class Answer(NamedTuple):
    #: What is compared, by the names in the case's `tolerances`.
    values: Mapping[str, ArrayLike]
    #: The iterations really done.
    iterations: int | None = None
    #: The counts from `report_`.
    traffic: Mapping[str, int] | None = None
    #: A metric on held-out rows, by its name. It is shown beside the time, and `tolerances` may
    #: name it too.
    quality: Mapping[str, float] = {}


class Clocked(NamedTuple):
    """What a call returns if it has timed itself more closely than the runner can."""

    seconds: float


@dataclass(frozen=True)
class Contender:
    name: str
    role: Role
    side: Side
    #: Untimed set-up, which gives the call to time. It may raise `NotRun`.
    prepare: Callable[[], Call]
    #: False for one that is there only to check the others, or to be counted.
    timed: bool = True
    #: Widens the tolerances, for a library that computes in less than float32.
    slack: float = 1.0


@dataclass(frozen=True)
class Case:
    """One job on one input. Its first contender is the reference, for answers and for speed."""

    name: str
    title: str
    rows: Rows
    contenders: Sequence[Contender]
    #: Reads what a contender's call returned, outside the timing.
    answer: Callable[[Any], Answer]
    #: Bounds on ‖value − reference‖ / ‖reference‖, or for integers on the share that differ.
    tolerances: Mapping[str, float]
    #: The iterations that every contender must do.
    iterations: int | None = None
    #: Whether the case is left out, host contenders and all, where there is no device.
    needs_device: bool = False
    note: str | None = None
    #: Cases with the same name here are one job at several sizes, by `CPU` and by `TRANSFER`.
    sweep: str | None = None
    #: Whether `--headline` runs it.
    headline: bool = False


@dataclass(frozen=True)
class Target:
    name: str
    relation: Literal["≤", "<", "≥", ">"]
    limit: float
    #: May raise `NotMeasured`.
    measure: Callable[[Results], float]
    #: A count holds on an emulated device too, as no time does.
    counted: bool = False


def over_fastest_peer(name: str, case: str, limit: float) -> Target:
    return Target(f"{name}, × the fastest peer", "≥", limit, lambda r: r.over_fastest(case, CPU))


@dataclass(frozen=True)
class Workload:
    #: Cases that come in one tuple have their repeats interleaved, so a target may compare them.
    cases: Callable[[Setting], Iterator[Case | tuple[Case, ...]]]
    targets: Sequence[Target] = ()
