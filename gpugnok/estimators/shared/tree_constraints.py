"""Reading `monotonic_cst` and `interaction_cst` against a table's columns."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.errors import InputError
from gpugnok.ops.tree.growth import CONSTRAINT

_MOST_SETS = 64


def by_column(
    monotonic: Any, interactions: Any, names: Sequence[str] | None, levels: Sequence[int]
) -> Array:
    """A `CONSTRAINT` for each column. `levels` is zero for a column of numbers."""
    constraints = np.zeros(width := len(levels), CONSTRAINT)
    constraints["column"], constraints["sets"] = np.arange(width), _sets(interactions, names, width)
    for column, direction in _directions(monotonic, names, width):
        name = column if names is None else names[column]
        is_number = isinstance(direction, Real) and not isinstance(direction, bool)
        if not is_number or direction not in (-1, 0, 1):
            raise InputError(
                f"monotonic_cst must be -1, 0 or 1, but is {direction!r} for column {name!r}"
            )
        if direction and levels[column]:
            raise InputError(
                f"monotonic_cst constrains column {name!r}, whose categories have no order"
            )
        constraints["direction"][column] = int(direction)
    return constraints


def _is_list(given: Any) -> bool:
    """An iterator is none, as it would be empty at the next fit."""
    text_or_mapping = isinstance(given, str | bytes | Mapping)
    return not text_or_mapping and np.iterable(given) and hasattr(given, "__len__")


def _position(parameter: str, column: Any, names: Sequence[str] | None, width: int) -> int:
    if isinstance(column, str) and names is not None and column in names:
        return list(names).index(column)
    if isinstance(column, Integral) and not isinstance(column, bool) and 0 <= int(column) < width:
        return int(column)
    has = f"has {width} columns" + (", with no names" if names is None else ", and not that one")
    raise InputError(f"{parameter} names column {column!r}, but X {has}")


def _directions(given: Any, names: Sequence[str] | None, width: int) -> list[tuple[int, Any]]:
    if given is None:
        return []
    if hasattr(given, "items"):
        return [(_position("monotonic_cst", c, names, width), d) for c, d in given.items()]
    if not _is_list(given) or isinstance(given, set | frozenset) or len(given) != width:
        raise InputError(
            f"monotonic_cst must have -1, 0 or 1 for each of the {width} columns, or map columns "
            f"to those; not {given!r}"
        )
    return list(enumerate(given))


def _sets(given: Any, names: Sequence[str] | None, width: int) -> Array:
    """For each column, a bit for each set that has it. A column may always follow itself."""
    if given is None:
        return np.full(width, -1)
    bits = np.zeros(width, np.uint64)
    if isinstance(given, str) and given in ("pairwise", "no_interactions"):
        return bits
    if not _is_list(given) or not all(map(_is_list, given)):
        raise InputError(
            "interaction_cst must be 'pairwise', 'no_interactions' or a list of lists of columns; "
            f"not {given!r}"
        )
    sets = [frozenset(_position("interaction_cst", c, names, width) for c in own) for own in given]
    sets.append(frozenset(range(width)).difference(*sets))
    sets = [own for own in dict.fromkeys(sets) if len(own) > 1]
    if len(sets) > _MOST_SETS:
        raise InputError(
            f"interaction_cst may have {_MOST_SETS} sets of several columns, counting that of the "
            f"columns left out; it has {len(sets)}"
        )
    for bit, own in enumerate(sets):
        bits[list(own)] |= np.uint64(1 << bit)
    return bits.view(np.int64)
