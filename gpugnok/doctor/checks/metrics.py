"""The sums behind a model's quality."""

import numpy as np

from gpugnok.arrays import Array
from gpugnok.doctor.parity import op_checks
from gpugnok.ops.base import Op
from gpugnok.ops.common.metrics import ClassTallies, ResidualSums, ScoreRanks
from gpugnok.ops.common.sampling import TakeRows
from gpugnok.ops.common.scores import Score, affine


def _score(values: Array, count: int) -> Score:
    width = values.shape[1]
    coef = np.random.default_rng(count).normal(0, width**-0.5, (count, width))
    return Score(affine(np.full(width, 3.0), coef, np.zeros(count), values.dtype), count == 1)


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


# Ranks are of two classes.
CHECKS = [*op_checks(_ranks, k=2), *op_checks(_tallies)]
