"""What a search asks of its rows, and the candidates that one model can stand for."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from gpugnok.config import is_count
from gpugnok.estimators.shared.trees import TreeModel


class TrialResult(NamedTuple):
    """One candidate on one fold."""

    score: float
    fit_seconds: float
    score_seconds: float


class Capacity(NamedTuple):
    #: How many models fill the hardware.
    models: int
    free_bytes: float


class Trials(Protocol):
    """Rows, cut into folds. Any thread may train or judge."""

    folds: int
    count: int
    #: Whether workers do the passes, with threads of their own.
    on_cluster: bool

    def capacity(self) -> Capacity: ...

    def bytes_for(self, model: Any) -> int:
        """About the most memory that training this model takes, beside the rows."""

    def train(self, model: Any, fold: int | None) -> None:
        """On the fold's training rows, or with None on all rows."""

    def judge(self, model: Any, fold: int, stops: Sequence[int]) -> list[float]:
        """The model's score; or, given ascending `stops`, its score after each of those rounds."""


@dataclass(frozen=True)
class Family:
    """Candidates that are prefixes of the last one. Most families have one member."""

    #: Their places in the search.
    members: tuple[int, ...]
    #: Each member's rounds; empty for a lone candidate.
    stops: tuple[int, ...] = ()

    def without_last(self) -> "Family":
        return Family(self.members[:-1], self.stops[:-1])


def families(models: Sequence[Any], settings: Sequence[dict[str, Any]]) -> list[Family]:
    """Forests and boosting that differ only in `n_estimators` go together."""
    groups: dict[Any, list[int]] = {}
    for at, (model, own) in enumerate(zip(models, settings, strict=True)):
        rounds = getattr(model, "n_estimators", None)
        stopping = getattr(model, "early_stopping", False) is not False
        nested = isinstance(model, TreeModel) and is_count(rounds) and not stopping
        # A grid hands out the same objects again, so equal values need no comparing.
        rest = frozenset((name, id(value)) for name, value in own.items() if name != "n_estimators")
        groups.setdefault(rest if nested else at, []).append(at)
    found = []
    for members in groups.values():
        stops = sorted((int(models[at].n_estimators), at) for at in members if len(members) > 1)
        found.append(
            Family(tuple(at for _, at in stops) or (*members,), tuple(n for n, _ in stops))
        )
    return found


def run(trials: Trials, model: Any, fold: int, stops: Sequence[int]) -> list[TrialResult]:
    """A prefix is charged its share of the whole model's time."""
    began = time.perf_counter()
    trials.train(model, fold)
    trained = time.perf_counter()
    scores = trials.judge(model, fold, stops)
    judging = (time.perf_counter() - trained) / len(scores)
    shares = [stop / stops[-1] for stop in stops] or [1.0]
    return [
        TrialResult(score, (trained - began) * share, judging)
        for score, share in zip(scores, shares, strict=True)
    ]
