"""A search's results, laid out as `GridSearchCV` lays them out, and its costs."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from scipy.stats import rankdata

from gpugnok.engine.report import RunCounters
from gpugnok.kernels.runtime.stream import Traffic
from gpugnok.search.scheduler import Candidate


def table(
    records: Sequence[Candidate],
    settings: list[dict[str, Any]],
    folds: int,
    metrics: Sequence[str],
    train_scores: bool,
    error_score: float,
) -> dict[str, Any]:
    """A candidate that failed has `error_score`, no times, the last rank, and its `error`."""
    sides = ("test", "train") if train_scores else ("test",)
    scores = [f"{side}_{metric}" for side in sides for metric in metrics]
    names = [*scores, "fit_time", "score_time"]
    figures = np.full((len(records), folds, len(names)), np.nan)
    figures[..., : len(scores)] = error_score
    for lines, record in zip(figures, records, strict=True):
        for fold, result in record.results.items() if record.error is None else ():
            lines[fold] = [
                *result.scores,
                *result.train_scores,
                result.fit_seconds,
                result.score_seconds,
            ]
    columns: dict[str, Any] = {"params": settings}
    for name in sorted({name for own in settings for name in own}):
        values = columns[f"param_{name}"] = np.ma.masked_all(len(settings), object)
        for at, own in enumerate(settings):
            if name in own:
                values[at] = own[name]
    for at, name in enumerate(names):
        if name in scores:
            columns |= {f"split{fold}_{name}": figures[:, fold, at] for fold in range(folds)}
        with np.errstate(invalid="ignore"):  # a score may be infinite
            columns[f"mean_{name}"] = figures[..., at].mean(axis=1)
            columns[f"std_{name}"] = figures[..., at].std(axis=1)
    for name in scores[: len(metrics)]:
        means = columns[f"mean_{name}"]
        scored = ~np.isnan(means) & [record.error is None for record in records]
        ranks = columns[f"rank_{name}"] = np.full(
            len(means), np.count_nonzero(scored) + 1, np.int32
        )
        ranks[scored] = rankdata(-means[scored], "min")
    columns["error"] = [record.error and str(record.error) for record in records]
    return columns


class Costs:
    """What all the runs of a search cost. Any thread may add to it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.traffic: Counter[str] = Counter(asdict(Traffic()))
        self.faults: list[dict[str, Any]] = []

    def add(self, counters: RunCounters) -> None:
        with self._lock:
            self.traffic.update(asdict(counters.traffic))
            # Every run meets a lost device, each after its own number of iterations.
            known = [{**fault, "iteration": 0} for fault in self.faults]
            self.faults += [f for f in counters.faults if {**f, "iteration": 0} not in known]
