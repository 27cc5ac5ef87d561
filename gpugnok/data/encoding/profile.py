"""One pass over a table as it came, for all that an encoding is learnt from."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpugnok.arrays import Array
from gpugnok.config import current_config
from gpugnok.data.tables.base import Table
from gpugnok.fallback.common import profile as sums
from gpugnok.fallback.runtime.pool import share_out

# Rows are summarised while they are in the second cache, and the summaries merged in row order.
_PIECE_BYTES = 512 << 10
_LEAST_PIECE_ROWS = 1024


@dataclass(frozen=True)
class ColumnProfile:
    """For each column. Only `missing` and `counts` include the rows of no weight."""

    low: Array
    high: Array
    #: NaN where no value is known.
    mean: Array
    deviation: Array
    missing: Array
    #: For columns with a dictionary: the rows of NULL and then of each entry, and their weights
    #: in some unit.
    counts: dict[int, Array]
    weights: dict[int, Array]


def profile_columns(table: Table, weights: Array | None = None) -> ColumnProfile:
    """The same bits, however the table is chunked and however many threads read it."""
    host = table.doubles()
    step = max(_PIECE_BYTES // (8 * table.width), _LEAST_PIECE_ROWS)
    tops = range(0, table.count, step)
    summaries = np.empty((len(tops), 7, table.width))
    heaviest = 1.0 if weights is None else float(weights.max())
    unit = 2.0 ** (table.count.bit_length() - 62)

    def work(pieces: Iterator[int]) -> dict[int, Array]:
        room = np.empty((min(step, table.count), table.width))
        totals = {c: np.zeros((len(d) + 1, 2), np.int64) for c, d in table.dictionaries.items()}
        for top in pieces:
            rows = room[: table.count - top]
            host.read_into(top, rows)
            part = np.empty(0)
            if weights is not None:
                part = np.ldexp(weights[top : top + step], -np.frexp(heaviest)[1], dtype=np.float64)
            sums.summarise(rows, part, summaries[top // step])
            for column, lines in totals.items():
                sums.tally(rows, column, part, unit, lines)
        return totals

    shares = share_out(tops, work, current_config().thread_count)
    totals = {c: np.sum([share[c] for share in shares], axis=0) for c in table.dictionaries}
    counts, masses = ({c: lines[:, at] for c, lines in totals.items()} for at in (0, 1))
    return ColumnProfile(*_merged(summaries), counts, masses)


def _merged(summaries: Array) -> tuple[Array, Array, Array, Array, Array]:
    lows, highs, spans, missing, weights, firsts, seconds = summaries.transpose(1, 0, 2)
    low, high, known = lows.min(axis=0), highs.max(axis=0), weights > 0
    with np.errstate(all="ignore"):  # a column may be all missing, or have an infinity
        span = np.maximum(high / 2 - low / 2, np.finfo(np.float64).tiny)
        offsets = np.where(known, (lows / 2 - low / 2) / span, 0.0)
        scales, local = np.where(known, spans / span, 0.0), np.where(known, firsts / weights, 0.0)
        means, weight = offsets + scales * local, weights.sum(axis=0)
        middle = (weights * means).sum(axis=0) / weight
        squares = scales**2 * (seconds - firsts * local) + weights * (means - middle) ** 2
        deviation = np.sqrt(np.maximum(squares.sum(axis=0) / weight, 0.0)) * 2 * span
        mean = np.clip((low / 2 + middle * span) * 2, low, high)
    return low, high, np.where(weight > 0, mean, np.nan), deviation, missing.sum(axis=0)
