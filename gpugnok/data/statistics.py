"""Column statistics, taken once when rows are placed. They check the rows and set every scale."""

from dataclasses import dataclass

import numpy as np

from gpugnok.arrays import Array
from gpugnok.data.table import Table
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import InputError
from gpugnok.ops.columns import ColumnRanges, ColumnSpread, Ranges


@dataclass(frozen=True)
class Statistics:
    """Of the rows of positive weight, in float64."""

    low: Array
    high: Array
    mean: Array
    deviation: Array
    weight: float
    max_weight: float


def measure(rows: Partitions, table: Table) -> Statistics:
    ranges = finite_ranges(rows, table)
    weights = rows.placement.weights
    max_weight = 1.0 if weights is None else float(weights.max())
    spread = rows.reduce(ColumnSpread.within(ranges, rows.count, max_weight)).fetch()
    return Statistics(
        ranges.low, ranges.high, spread.mean, spread.deviation, spread.weight, max_weight
    )


def finite_ranges(rows: Partitions, table: Table) -> Ranges:
    """Each column's range, or an error that names the first column with a NaN or an infinity."""
    ranges = rows.reduce(ColumnRanges(rows.width)).fetch()
    if not ranges.finite.all():
        column = int(np.argmin(ranges.finite))
        refuse_non_finite(table.title(column), table.column(column), table.encoding is not None)
        raise InputError(f"{table.title(column)} has values too large for {table.dtype}")
    return ranges


def refuse_non_finite(title: str, values: Array, imputed: bool) -> None:
    """Raise for infinities, and for NaN unless it is to be imputed."""
    remedy = "filter them or set them to NULL" if imputed else "drop those rows or fill them"
    tests = [("infinite", np.isinf), *([] if imputed else [("NaN or missing", np.isnan)])]
    for kind, test in tests:
        rows = np.flatnonzero(test(values))
        if len(rows):
            amount = f"{len(rows):,} {kind} value{'s' * (len(rows) > 1)}"
            raise InputError(f"{title} has {amount}, first in row {rows[0]}; {remedy}")
