"""What a search asks of its rows, and the candidates that one model can stand for."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from gpugnok.estimators.interface import planned_rounds
from gpugnok.estimators.shared.encoded import FrameFeatures

#: The sides of a fold.
TRAINING, VALIDATION = range(2)


class SearchData(NamedTuple):
    """The arguments of a search's `fit`."""

    X: Any
    y: Any
    sample_weight: Any
    groups: Any = None
    series: Any = None
    time: Any = None
    regressors: Any = None
    #: For a search in SQL, the columns of `X` to encode as each candidate needs them.
    features: FrameFeatures | None = None
    offset: Any = None


class CrossValidation(NamedTuple):
    #: One for each metric.
    scorings: Sequence[Any]
    cv: Any
    seed: int


class TrialResult(NamedTuple):
    """One candidate on one fold."""

    #: One for each metric; of the training rows, none unless they were asked for.
    scores: Sequence[float]
    train_scores: Sequence[float]
    fit_seconds: float
    score_seconds: float


class Capacity(NamedTuple):
    #: How many models fill the hardware.
    models: int
    free_bytes: float


class Trials(Protocol):
    """Rows, cut into folds. Any thread may train or evaluate."""

    folds: int
    count: int
    #: Whether workers do the passes, with threads of their own.
    on_cluster: bool

    def capacity(self) -> Capacity: ...

    def bytes_for(self, model: Any) -> int:
        """About the most memory that training this model takes, beside the rows."""

    def train(self, model: Any, fold: int | None) -> None:
        """On the fold's training rows, or with None on all rows."""

    def evaluate(self, model: Any, fold: int, stops: Sequence[int], side: int) -> list[list[float]]:
        """For each metric, the model's score on one side of the fold; or, given ascending `stops`,
        its score after each of those rounds."""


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
    """Ensembles that differ only in their number of rounds go together."""
    groups: dict[Any, list[int]] = {}
    rounds = [planned_rounds(model) for model in models]
    for at, own in enumerate(settings):
        varied = rounds[at].parameter
        # A grid hands out the same objects again, so equal values need no comparing.
        rest = frozenset((name, id(value)) for name, value in own.items() if name != varied)
        groups.setdefault(rest if varied else at, []).append(at)
    found = []
    for members in groups.values():
        stops = sorted((rounds[at].total, at) for at in members if len(members) > 1)
        found.append(
            Family(tuple(at for _, at in stops) or (*members,), tuple(n for n, _ in stops))
        )
    return found


def run(
    trials: Trials, model: Any, fold: int, stops: Sequence[int], train_scores: bool
) -> list[TrialResult]:
    """A prefix is charged its share of the whole model's time."""
    shares = [stop / stops[-1] for stop in stops] or [1.0]
    began = time.perf_counter()
    trials.train(model, fold)
    trained = time.perf_counter()
    held = trials.evaluate(model, fold, stops, VALIDATION)
    scoring = (time.perf_counter() - trained) / len(shares)
    seen = trials.evaluate(model, fold, stops, TRAINING) if train_scores else []
    return [
        TrialResult(
            [scores[at] for scores in held],
            [scores[at] for scores in seen],
            (trained - began) * share,
            scoring,
        )
        for at, share in enumerate(shares)
    ]
