"""Checks of estimators' parameters. Each error names the parameter and what it may be."""

import math
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from gpugnok.config import config_context, is_count
from gpugnok.errors import InputError

MOST_TREES = 1_000_000


def count(name: str, value: Any, most: float = math.inf) -> int:
    if not is_count(value):
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}")
    if value > most:
        raise InputError(f"{name} is {value:,}, and the limit is {most:,}")
    return int(value)


def threads(n_jobs: Any) -> AbstractContextManager[Any]:
    """A context with that many CPU threads. None or a negative number keeps the setting."""
    if n_jobs is None or (isinstance(n_jobs, Integral) and n_jobs < 0):
        return nullcontext()
    return config_context(threads=count("n_jobs", n_jobs))


def non_negative(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a finite number of at least 0, not {value!r}")
    return float(value)


def positive(name: str, value: Any) -> float:
    """Infinity is allowed."""
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise InputError(f"{name} must be a number above 0, not {value!r}")
    return float(value)


def finite_positive(name: str, value: Any) -> float:
    return non_negative(name, positive(name, value))


def share(name: str, value: Any, whole: bool = False) -> float:
    """Above 0 and below 1, or with `whole` up to 1."""
    number = positive(name, value)
    if number > 1 or (number == 1 and not whole):
        limit = "at most" if whole else "below"
        raise InputError(f"{name} must be above 0 and {limit} 1: {value!r}")
    return number


def below_one(name: str, value: Any) -> float:
    if non_negative(name, value) >= 1:
        raise InputError(f"{name} must be below 1, not {value!r}")
    return float(value)


def count_or_one(value: Any) -> int:
    """For estimates. A parameter that is not valid counts as small, as its fit fails at once."""
    return int(value) if is_count(value) else 1


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}; not {value!r}")
    return value


def supported(name: str, value: Any, values: tuple[Any, ...], nearest: str) -> None:
    """Refuse the other values of a scikit-learn parameter, which would change the model."""
    if not (value is None or isinstance(value, str | Real)) or value not in values:
        raise InputError(
            f"{name} must be {' or '.join(map(repr, values))}, not {value!r}: {nearest}"
        )


def verbosity(value: Any) -> bool:
    if not isinstance(value, int | np.integer | np.bool_) or value < 0:
        raise InputError(f"verbose must be true, false or a whole number, not {value!r}")
    return bool(value)


def seed(random_state: Any) -> int:
    """The number that all of a fit's draws derive from."""
    if isinstance(random_state, int | np.integer) and random_state >= 0:
        return int(random_state)
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**62))
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return int(check_random_state(random_state).randint(2**62, dtype=np.int64))
    raise InputError(
        "random_state must be None, a whole number of at least 0, or a NumPy generator; "
        f"not {random_state!r}"
    )
