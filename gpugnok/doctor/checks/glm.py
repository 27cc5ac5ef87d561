"""The loss and the means of the families without classes, which take offsets."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from gpugnok.arrays import Array
from gpugnok.data.tables.host import HostTable
from gpugnok.doctor import parity
from gpugnok.doctor.parity import Shape, Verdict
from gpugnok.engine.placement import Placement
from gpugnok.fixedpoint import Scale
from gpugnok.ops.base import Op
from gpugnok.ops.common.scores import Score, affine
from gpugnok.ops.linear.families import GAMMA, GAUSSIAN, POISSON, Family, tweedie
from gpugnok.ops.linear.logistic import InverseLink, LossAndGradient


def targets_for(shape: Shape, family: Family, offset: bool) -> Array:
    """With zeros and negative values, where the family allows them."""
    generator = np.random.default_rng(shape.rows)
    levels = [y for y in (-1.5, 0.0, 0.25, 1.0, 7.0) if family.allows(y)]
    columns = generator.choice(levels, shape.rows), generator.uniform(-0.5, 0.5, shape.rows)
    return np.column_stack(columns[: 1 + offset]).astype(shape.dtype)


def every_op(shape: Shape, family: Family, offset: bool) -> list[Op]:
    width, dtype = shape.width, np.dtype(shape.dtype)
    coef = np.random.default_rng(width).normal(0, 0.1 * width**-0.5, (1, width))
    coefficients = affine(np.full(width, 3.0), coef, np.array([2.0]), dtype)
    score, scale = Score(coefficients, True), Scale.for_terms(np.full(width + 1, 2**24), shape.rows)
    return [
        score,
        InverseLink(score.output, family == POISSON, offset),
        LossAndGradient(coefficients, family.constants(dtype, True), scale, False, family, offset),
        LossAndGradient(coefficients, family.constants(dtype), scale, True, family, offset),
    ]


def results(shape: Shape, family: Family, offset: bool, device: str) -> list[list[Array]]:
    (values, weights), targets = parity.sample(shape), targets_for(shape, family, offset)
    placement = Placement.plan(HostTable(values), weights, "auto", device)
    ops = every_op(shape, family, offset)
    return parity.run_ops(ops, placement.with_targets(HostTable(targets)))


def check(shape: Shape, families: list[Family], offset: bool, device: str) -> Iterator[Verdict]:
    tolerance = parity.ROUNDING_UNITS * float(np.finfo(shape.dtype).eps)
    for family in families:
        found, expected = (results(shape, family, offset, at) for at in (device, "cpu"))
        for op, ours, on_cpu in zip(every_op(shape, family, offset), found, expected, strict=True):
            problems = (
                parity.difference(*pair, tolerance) for pair in zip(ours, on_cpu, strict=True)
            )
            name = f"{type(op).__name__} ({family.link.name.lower()} link, power {family.power})"
            yield name, next(filter(None, problems), None)


LOG_FAMILIES = [POISSON, GAMMA, tweedie(1.5, True), tweedie(3.0, True), tweedie(0.0, True)]
CHECKS = [
    partial(check, Shape(1100, 32, 1, "float32", False), LOG_FAMILIES, True),
    partial(check, Shape(1100, 19, 1, "float64", True), [GAUSSIAN, tweedie(1.5, False)], False),
]
