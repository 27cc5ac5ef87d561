"""The sums behind a model's quality."""

from collections.abc import Iterator

import numpy as np

from gpugnok.arrays import Array
from gpugnok.doctor.parity import Verdict, compare_quickly
from gpugnok.ops.base import Op
from gpugnok.ops.metrics import ClassTallies, ResidualSums, ScoreRanks
from gpugnok.ops.sampling import TakeRows
from gpugnok.ops.scores import Score, affine


def checks(device: str) -> Iterator[Verdict]:
    # Ranks are of two classes.
    yield from compare_quickly(_ranks, device, k=2)
    yield from compare_quickly(_tallies, device)


def _score(values: Array, count: int) -> Score:
    width = values.shape[1]
    slopes = np.random.default_rng(count).normal(0, width**-0.5, (count, width))
    return Score(affine(np.full(width, 3.0), slopes, np.zeros(count), values.dtype), count == 1)


def _ranks(values: Array, _: int) -> list[Op]:
    score = _score(values, 1)
    return [
        score,
        TakeRows(np.arange(0, len(values), 97), 1, score.output),
        ScoreRanks(score.output, np.linspace(-3, 3, 37), 2.0**30),
        ResidualSums(score.output),
        ClassTallies(score.output, True, 2.0**40),
    ]


def _tallies(values: Array, k: int) -> list[Op]:
    score = _score(values, k)
    return [score, ClassTallies(score.output, True, 2.0**40)]
