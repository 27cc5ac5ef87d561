"""Column statistics, sampling and k-means."""

import numpy as np

from gpugnok.arrays import Array
from gpugnok.doctor.parity import Shape, op_check, op_checks
from gpugnok.fixedpoint import Scale
from gpugnok.ops.base import Op
from gpugnok.ops.common.columns import ColumnRanges, ColumnSpread, Ranges
from gpugnok.ops.common.sampling import DrawRows, TakeRows, slots_for
from gpugnok.ops.kmeans import lloyd as kmeans


def every_op(values: Array, k: int) -> list[Op]:
    """The ops, in an order in which each finds the row buffers that it reads."""
    (n, width), dtype = values.shape, values.dtype
    generator = np.random.default_rng(k)
    first, second = (kmeans.Centres.of(generator.normal(3, 1, (k, width)), dtype) for _ in range(2))
    ranges = Ranges(np.full(width, -32.0), np.full(width, 32.0), np.ones(width, bool))
    return [
        ColumnRanges(width),
        ColumnSpread.within(ranges, n, 7),
        kmeans.AssignAndSum(first, Scale.for_terms(np.full(width + 1, 7 * 64), n)),
        kmeans.Nearest(first),
        kmeans.Nearest(second, first_label=k),
        kmeans.LabelWeights(2 * k, Scale.for_terms(np.array([7]), n)),
        DrawRows(k, slots_for(k, n), kmeans.SQUARED_DISTANCES, key=2**63 + 5),
        TakeRows(generator.integers(0, n, 5), width),
        kmeans.Distances(first),
    ]


# The third shape labels its rows on tensor cores.
CHECKS = [*op_checks(every_op), op_check(every_op, Shape(1100, 32, 70, "float32", True))]
