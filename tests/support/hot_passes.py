"""The passes that most of a fit's time goes to. Each function gives a builder of an op for rows."""

from gpugnok.doctor import parity
from gpugnok.doctor.checks import kmeans, linear
from gpugnok.ops.common.scores import Score
from gpugnok.ops.kmeans.lloyd import AssignAndSum
from gpugnok.ops.linear.gram import Gram
from gpugnok.ops.linear.logistic import LossAndGradient


def first(kind, ops):
    return next(op for op in ops if isinstance(op, kind))


def lloyd(k):
    return lambda values: first(AssignAndSum, kmeans.every_op(values, k))


def gram(targets):
    def build(values):
        op, columns = first(Gram, linear.every_op(values, 2)), values.shape[1] + targets
        return Gram(op.shift[:columns], op.shrink[:columns], op.scale)

    return build


def gradient(classes):
    def build(values):
        op = first(LossAndGradient, linear.every_op(values, classes))
        return LossAndGradient(op.coefficients, op.constants, op.scale)

    return build


def scores(classes):
    return lambda values: first(Score, linear.every_op(values, classes))


def run_emulated(build, rows, width):
    values, _ = parity.sample(parity.Shape(rows, width, 2, "float32", False))
    parity.run_ops([build(values)], parity.place(values, None, 2, "emulated"))
