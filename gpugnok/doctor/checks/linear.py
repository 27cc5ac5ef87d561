"""Scores, Gram matrices and the logistic loss."""

import numpy as np

from gpugnok.arrays import Array
from gpugnok.doctor.parity import op_checks
from gpugnok.fixedpoint import Scale
from gpugnok.ops.base import Op
from gpugnok.ops.common.columns import ColumnRanges
from gpugnok.ops.common.scores import ChooseClass, Score, Softmax, affine
from gpugnok.ops.linear.gram import ClassPair, Gram, GroupGram, GroupReach
from gpugnok.ops.linear.logistic import LossAndGradient, probabilities_row_buffer

# Past this width the Gram matrix is too large to check quickly.
_WIDEST_GRAM = 1100


def every_op(values: Array, k: int) -> list[Op]:
    """Their one target, from `place`, serves as a value, a class and a group alike."""
    (n, width), dtype = values.shape, values.dtype
    classes, generator = max(k, 2), np.random.default_rng(k)
    scored = 1 if classes == 2 else classes
    coef = generator.normal(0, width**-0.5, (scored, width))
    coefficients = affine(np.full(width, 3.0), coef, generator.normal(size=scored), dtype)
    score = Score(coefficients, flat=scored == 1)
    class_weights = generator.uniform(0.5, 1, classes).astype(dtype)
    ops: list[Op] = [
        ColumnRanges(1, of_targets=True),
        score,
        Softmax(score.output, logarithm=classes % 3 == 0),
        ChooseClass(score.output, np.arange(classes, dtype=np.int16) * 3),
        LossAndGradient(
            coefficients, class_weights, Scale.for_terms(np.full(width + 1, 7 * 32), n), True
        ),
    ]
    if width > _WIDEST_GRAM:
        return ops
    shift, shrink = np.full(width + 1, 3.0), np.append(np.full(width, 1 / 32), 1 / 1024)
    transform = np.eye(width + 2)
    transform[:-1] += generator.normal(0, 0.1 / width, (width + 1, width + 2))
    scale, pair = (
        Scale.for_terms(np.array([28]), n),
        ClassPair(probabilities_row_buffer(classes), 0, classes - 1),
    )
    ops += [
        Gram(shift.astype(dtype), shrink.astype(dtype), scale),
        Gram(shift[:-1].astype(dtype), shrink[:-1].astype(dtype), scale, pair=pair),
        Gram(shift, shrink, scale),
        Gram(shift, shrink, scale, transform),
        Gram(shift, shrink, scale, sparse=np.append(np.arange(width) % 3 > 0, False)),
    ]
    if width < 40:
        shifts = generator.normal(3, 1, (classes - 1, width))
        shrinks = np.ldexp(shrink[:-1], -generator.integers(0, 3, shifts.shape))
        ops += [GroupReach(1, shifts), GroupGram(1, shifts, shrinks, scale)]
    return ops


CHECKS = op_checks(every_op)
