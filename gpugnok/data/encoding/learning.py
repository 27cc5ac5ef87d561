"""Learning an encoding from the training rows of positive weight."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.data.encoding.profile import ColumnProfile, profile_columns
from gpugnok.data.encoding.schema import Category, Encoding, Level
from gpugnok.data.statistics import Statistics, refuse_non_finite
from gpugnok.data.tables.base import Table
from gpugnok.errors import DataWarning, InputError, warn

MOST_INDICATORS, MOST_DECLARED_INDICATORS = 1024, 4096
MOST_CODES = 65_536
# With fewer levels than this, a column is too short to tell an identifier from a category.
_LEAST_IDENTIFIERS = 20
_NUMBER = re.compile(r"\s*[-+]?([0-9][0-9,]*|(?=\.[0-9]))(\.[0-9]+)?([eE][-+]?[0-9]+)?\s*")

#: What a categorical column becomes: one column of codes, or an indicator for each level.
#: Drop-first encoding leaves out the heaviest level, so that the indicators are not collinear with
#: an intercept. With no intercept, the first categorical column keeps all of its levels instead.
CategoryEncoding = Literal["codes", "one-hot", "drop-first", "drop-first-no-intercept"]


@dataclass(frozen=True)
class Recipe:
    categories: CategoryEncoding
    #: These two apply to numbers, and not where categories are "codes".
    impute: bool = False
    standardize: bool = False
    dtype: DType | None = None
    #: Whether standardising may shift. That would give an intercept to a model that has none.
    centre: bool = True


def learn(
    table: Table, weights: Array | None, recipe: Recipe, seen: ColumnProfile | None = None
) -> tuple[Encoding | None, int]:
    """The encoding, or None if the rows serve as they are; and how many cells are missing."""
    seen, native = seen or profile_columns(table, weights), recipe.categories == "codes"
    rules: list[tuple[float, float, float]] = []
    categories: list[Category] = []
    missing = int(seen.missing.sum())
    for column in range(table.width):
        if column in table.dictionaries:
            levels, shares, absent = _levels(table, seen, column, native)
            dropped = recipe.categories == "drop-first" or (
                recipe.categories == "drop-first-no-intercept" and bool(categories)
            )
            shares = shares[:0] if native else shares[dropped and len(levels) > 1 :]
            categories.append(Category(column, levels, len(shares)))
            rules += [(fill, 0.0, 1.0) for fill in shares or [np.nan]]
            missing += absent
        else:
            rules.append(_rule(table, seen, column, recipe))
    dtype = recipe.dtype or table.dtype
    encoding = Encoding(np.array(rules), dtype, tuple(categories), table.times)
    needed = categories or table.times or dtype != table.dtype or (recipe.impute and not native)
    return encoding if needed else None, missing


def encoded_statistics(table: Table, seen: ColumnProfile) -> Statistics | None:
    """Of unweighted rows once encoded, if the column profile tells them. It saves passes.

    Encoding and rounding keep the order of values, so the extremes are exact. Rounding moves a mean
    by nothing that matters, unless it is to fewer digits than the source has.
    """
    encoding = table.encoding
    if encoding is None or table.source.dictionaries or table.dtype != table.source.dtype:
        return None
    low, high, mean = (encoding.encode(values) for values in (seen.low, seen.high, seen.mean))
    # A missing value becomes the mean, which adds nothing to the squares.
    deviation = seen.deviation * encoding.factors * np.sqrt(1 - seen.missing / table.count)
    low, high = (values.astype(table.dtype).astype(np.float64) + 0.0 for values in (low, high))
    if not np.isfinite([low, high, mean, deviation]).all():
        return None
    return Statistics(
        low, high, np.clip(mean, low, high), deviation, float(table.count), 1.0, table.count
    )


def _rule(
    table: Table, seen: ColumnProfile, column: int, recipe: Recipe
) -> tuple[float, float, float]:
    if seen.low[column] == -np.inf or seen.high[column] == np.inf:
        refuse_non_finite(table.title(column), table.column(column), imputed=True)
    if recipe.categories == "codes" or not recipe.impute:
        return np.nan, 0.0, 1.0
    mean, deviation = seen.mean[column], seen.deviation[column]
    if np.isnan(mean):
        raise _all_missing(table.title(column))
    scaled = recipe.standardize and deviation > np.finfo(np.float64).tiny
    shift = mean if recipe.standardize and recipe.centre else 0.0
    return mean, shift, 1 / deviation if scaled else 1.0


def _all_missing(title: str) -> InputError:
    return InputError(f"{title} is NULL in every training row; leave it out")


def _levels(
    table: Table, seen: ColumnProfile, column: int, native: bool
) -> tuple[tuple[Level, ...], list[float], int]:
    """The levels in order, each one's share of the weight, and how many cells are missing."""
    dictionary, title = table.dictionaries[column], table.title(column)
    counts, masses = seen.counts[column][1:], seen.weights[column][1:]
    blank = dictionary.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    used = np.flatnonzero((masses > 0) & ~blank)
    if not len(used) and not native:
        raise _all_missing(title)
    declared = column in table.declared
    texts = dictionary.take(used[: MOST_CODES + 1]).to_pylist()
    stray = None if declared else _stray(texts, counts[used[: len(texts)]])
    advice = f"{title} is text that reads as numbers{stray}"
    try:
        _check_count(title, len(used), int(counts[used].sum()), native, declared)
    except InputError as error:
        if not stray:
            raise
        raise InputError(
            f"{advice}; correct that value, or convert the column. As text, {error}"
        ) from None

    weights: Counter[Level] = Counter()
    for level, mass in zip(texts, masses[used].tolist(), strict=True):
        weights[level] += mass
    levels, total = sorted(weights, key=lambda level: (-weights[level], level)), weights.total()
    if stray is not None:
        remedy = "convert it to numbers, or list it as categorical"
        warn(f"{advice}. It is used as {len(levels):,} categories; {remedy}", DataWarning)
    absent = int(seen.counts[column][0] + counts[blank].sum())
    return tuple(levels), [weights[level] / total for level in levels], absent


def _check_count(title: str, levels: int, rows: int, native: bool, declared: bool) -> None:
    most_declared = MOST_CODES if native else MOST_DECLARED_INDICATORS
    most = most_declared if native or declared else MOST_INDICATORS
    if levels >= _LEAST_IDENTIFIERS and 2 * levels > rows and (not declared or levels > most):
        remedy = "" if levels > most_declared else ", or list it as categorical if it is not one"
        raise InputError(
            f"{title} looks like an identifier: it has {levels:,} distinct values in {rows:,} "
            f"rows; leave it out{remedy}"
        )
    if levels > most:
        others = ", list it as categorical" if levels <= most_declared else ""
        others += ", use a tree model" if levels <= MOST_CODES else ""
        raise InputError(
            f"{title} has {levels:,} distinct values, and the limit is {most:,}; if it is not an "
            f"identifier, group its rare values{others} or leave it out"
        )


def _stray(texts: list[Level], counts: Array) -> str | None:
    """How to name the stray value of text that is mostly numbers; None for any other column."""
    numeric = np.array([isinstance(t, str) and bool(_NUMBER.fullmatch(t)) for t in texts], bool)
    mostly = 2 * counts[numeric].sum() > counts.sum() or 2 * numeric.sum() > len(texts)
    if len(texts) <= 2 or not mostly:
        return None
    return "" if numeric.all() else f", but for {texts[numeric.argmin()]!r}"
