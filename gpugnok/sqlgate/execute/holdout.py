"""Which rows are held out of training. The choice never depends on the order of the rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugnok.arrays import Array
from gpugnok.draws import derive_key
from gpugnok.errors import InputError
from gpugnok.estimators.shared.parameters import seed
from gpugnok.sqlgate.execute.columns import Roles, family
from gpugnok.sqlgate.execute.model_types import FORECASTING
from gpugnok.sqlgate.execute.options import Options
from gpugnok.sqlgate.parse.lexer import quote_name

_DEFAULT_FRACTION = 0.2


@dataclass(frozen=True)
class Holdout:
    method: str
    fraction: float
    by: str | None
    seed: int
    #: SQL for the value of each row that `choose` goes by.
    key: str

    @classmethod
    def of(cls, options: Options, roles: Roles) -> Self | None:
        by, fraction = roles.split_by, options.get("test_fraction", _DEFAULT_FRACTION)
        kind = by and family(roles.types[by])
        is_series = FORECASTING in options.kind.classes
        method = options.get("split", "custom" if kind == "boolean" else None)
        if method is None and by is not None:
            raise options.refusal("split_by", "split_by needs split = 'time', 'group' or 'custom'")
        if fraction == 0 or (method is None and "test_fraction" not in options.given):
            return None
        method = method or ("time" if is_series else "random")

        if method == "custom" and "test_fraction" in options.given:
            cause = f"column {by!r} says which rows are held out, so test_fraction has no use"
            raise options.refusal("test_fraction", cause)
        if is_series and method != "custom":
            if method != "time" or by not in (None, roles.time):
                cause = (
                    "a series is held out at its end: use test_fraction alone, or split = 'custom'"
                )
                raise options.refusal("split", cause)
            return cls(method, fraction, None, 0, "NULL")
        if method == "random" and by is not None:
            raise options.refusal("split_by", "split = 'random' has no use for split_by")
        if method != "random" and by is None:
            raise options.refusal("split", f"split = {method!r} needs split_by = 'a column'")
        needs = {"custom": ("boolean",), "time": ("whole", "fractional", "date", "time")}
        if by and kind not in needs.get(method, (kind,)):
            wanted = "a boolean" if method == "custom" else "a date, a time stamp or a number"
            cause = f"column {by!r} is {roles.types[by]}, and split = {method!r} needs {wanted}"
            raise options.refusal("split_by", cause)

        if by is None:
            key = f"hash({', '.join(map(quote_name, roles.types))})"
        elif method == "group":
            key = f"CASE WHEN {quote_name(by)} IS NOT NULL THEN hash({quote_name(by)}) END"
        else:
            key = quote_name(by)
        return cls(
            method, fraction, by, derive_key(seed(options.get("random_state", 0)), "split"), key
        )

    def choose(self, keys: pa.ChunkedArray) -> Array:
        """True for each row that is held out."""
        if missing := pc.sum(keys.is_null(nan_is_null=True)).as_py():
            raise InputError(
                f"column {self.by!r} is NULL in {missing:,} of {len(keys):,} rows, so they are on"
                " neither side of the split; filter them, or give them a value with coalesce"
            )
        values = (keys.cast(pa.float64()) if pa.types.is_decimal(keys.type) else keys).to_numpy()
        wanted = round(self.fraction * len(values))
        if self.method == "custom":
            held = values
        elif self.method == "random":
            draws = _mix(_mix(values ^ np.uint64(self.seed)) + _occurrences(values))
            held = (
                draws < np.partition(draws, wanted)[wanted] if wanted < len(draws) else draws >= 0
            )
        else:
            # Equal values go together, so the cut is the boundary nearest to the wanted count.
            values = _mix(values ^ np.uint64(self.seed)) if self.method == "group" else values
            distinct, counts = np.unique(values, return_counts=True)
            if len(distinct) < 2:
                raise InputError(f"column {self.by!r} has one value, so it cannot split the rows")
            beyond = len(values) - np.cumsum(counts)[:-1]
            held = values > distinct[np.argmin(np.abs(beyond - wanted))]
        return self.checked(held)

    def checked(self, held: Array) -> Array:
        if (count := np.count_nonzero(held)) in (0, len(held)):
            what = f"column {self.by!r}" if self.by else f"test_fraction = {self.fraction}"
            raise InputError(
                f"{what} holds out {count:,} of the {len(held):,} rows; a split needs at least one"
                " row to train on and one to test"
            )
        return held


def _occurrences(hashes: Array) -> Array:
    """Each row's number among identical rows. Without it, all copies would go to one side."""
    numbers, ordered = np.zeros(len(hashes), np.uint64), np.sort(hashes)
    is_first = np.append(True, ordered[1:] != ordered[:-1])
    if not is_first.all():
        places = np.arange(len(hashes), dtype=np.uint64)
        numbers[np.argsort(hashes)] = places - np.maximum.accumulate(places * is_first)
    return numbers


def _mix(bits: Array) -> Array:
    """The SplitMix64 finaliser."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
