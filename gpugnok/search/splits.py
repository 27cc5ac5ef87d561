"""Which rows each fold trains on, and which it is validated on."""

import math
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.model_selection import ShuffleSplit, StratifiedShuffleSplit, check_cv

from gpugnok.arrays import Array
from gpugnok.data.inputs import on_host
from gpugnok.errors import InputError

HELD_SHARE = 0.2

#: The numbers of the training rows, and of the validation rows.
Split = tuple[Array, Array]


def held_share(cv: Any) -> float | None:
    """The share of rows that a single hold-out takes; None if `cv` asks for something else."""
    if cv is None:
        return HELD_SHARE
    if isinstance(cv, Integral) and not isinstance(cv, bool) and int(cv) >= 2:
        return None
    if isinstance(cv, Real) and 0 < float(cv) < 1:
        return float(cv)
    if isinstance(cv, Real | str) or not (hasattr(cv, "split") or np.iterable(cv)):
        raise InputError(
            "cv must be a share to hold out, a number of folds from 2, a splitter or a list of "
            f"splits; not {cv!r}"
        )
    return None


def splits(cv: Any, count: int, classes: Array | None, groups: Any, seed: int) -> Iterator[Split]:
    """`classes` has each row's class number; every fold then gets its share of each class."""
    rows, share, found = np.empty((count, 0)), held_share(cv), 0
    if groups is not None and not hasattr(cv, "split"):
        raise InputError("groups needs a splitter that reads them, such as cv=GroupKFold(5)")
    if share is None:
        splitter = check_cv(cv, classes, classifier=classes is not None)
    else:
        held = math.ceil(share * count)
        if held >= count:
            raise InputError(f"holding out {share} of {count} rows leaves none to train on")
        sizes = np.zeros(1, int) if classes is None else np.bincount(classes)
        even = sizes.min() >= 2 and len(sizes) <= min(held, count - held)
        kind = StratifiedShuffleSplit if even else ShuffleSplit
        splitter = kind(1, test_size=held, random_state=seed % 2**32)
    try:
        for split in splitter.split(rows, classes, on_host(groups, "groups")):
            train, test = (
                np.arange(count)[np.asarray(on_host(side, "cv")) if len(side) else slice(0)]
                for side in split
            )
            if not len(train) or not len(test):
                raise ValueError("it has none to train on, or none to validate on")
            yield train, test
            found += 1
    except (ValueError, IndexError) as error:
        raise InputError(f"cv cannot make fold {found} of these {count} rows: {error}") from None
    if not found:
        raise InputError("cv gave no splits")
