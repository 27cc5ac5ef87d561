"""Column statistics, taken once when rows are placed. They check the rows and set every scale."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.data.tables.base import Table
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import InputError
from gpugnok.ops.common.columns import ColumnRanges, ColumnSpread, Ranges


@dataclass(frozen=True)
class Statistics:
    """Of the rows of positive weight, in float64."""

    low: Array
    high: Array
    mean: Array
    deviation: Array
    weight: float
    max_weight: float
    rows: int

    def beside(self, other: "Statistics") -> "Statistics":
        """Of these columns followed by the other's, over the same rows."""
        names = ("low", "high", "mean", "deviation")
        joined: dict[str, Any] = {n: np.append(getattr(self, n), getattr(other, n)) for n in names}
        return replace(self, **joined)

    def followed_by(self, other: "Statistics") -> "Statistics":
        """Of these rows followed by the other's, in the same columns."""
        weight, gap = self.weight + other.weight, other.mean - self.mean
        own, share = self.weight / weight, other.weight / weight
        within = np.hypot(own**0.5 * self.deviation, share**0.5 * other.deviation)
        return Statistics(
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.mean + share * gap,
            np.hypot(within, (own * share) ** 0.5 * gap),
            weight,
            max(self.max_weight, other.max_weight),
            self.rows + other.rows,
        )


def measure(rows: Partitions, table: Table, ranges: Ranges | None = None) -> Statistics:
    """Of the placement's features or its targets, whichever `table` is."""
    if table.surveyed is not None and rows.placement.weights is None:
        return table.surveyed
    ranges, weights = ranges or finite_ranges(rows, table), rows.placement.weights
    max_weight = 1.0 if weights is None else float(weights.max())
    op = ColumnSpread.within(ranges, rows.count, max_weight, table is rows.placement.targets)
    weight, mean, deviation = rows.reduce(op).fetch()
    counted = rows.count if weights is None else int(np.count_nonzero(weights))
    return Statistics(ranges.low, ranges.high, mean, deviation, weight, max_weight, counted)


def finite_ranges(rows: Partitions, table: Table) -> Ranges:
    """Each column's range, or an error that names the first column with a NaN or an infinity."""
    ranges = rows.reduce(ColumnRanges(table.width, table is rows.placement.targets)).fetch()
    if not ranges.finite.all():
        column = int(np.argmin(ranges.finite))
        imputed = not np.isnan(table.rules[column, 0])
        refuse_non_finite(table.title(column), table.column(column), imputed)
        raise InputError(f"{table.title(column)} has values too large for {table.dtype}")
    return ranges


def refuse_infinite(table: Table) -> None:
    """For models that take NaN: raise for the first column that is infinite as they read it."""
    for column in table.suspect_columns():
        values = table.column(column)
        refuse_non_finite(table.title(column), values, imputed=True)
        if (np.abs(values) > np.finfo(table.dtype).max).any():
            raise InputError(f"{table.title(column)} has values too large for {table.dtype}")


def refuse_non_finite(title: str, values: Array, imputed: bool) -> None:
    """Raise for infinities, and for NaN unless it is to be imputed."""
    remedy = "filter them or set them to NULL" if imputed else "drop those rows or fill them"
    tests = [("infinite", np.isinf), *([] if imputed else [("NaN or missing", np.isnan)])]
    for kind, test in tests:
        rows = np.flatnonzero(test(values))
        if len(rows):
            amount = f"{len(rows):,} {kind} value{'s' * (len(rows) > 1)}"
            raise InputError(f"{title} has {amount}, first in row {rows[0]}; {remedy}")
