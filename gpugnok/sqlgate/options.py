"""`OPTIONS (…)`: which go to the estimator, and which the gate acts on itself."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from gpugnok.sqlgate.model_types import ModelType
from gpugnok.sqlgate.positions import StatementError, suggestion
from gpugnok.sqlgate.statements import Option, Value

_SPELLINGS = {"max_iters": "max_iter", "seed": "random_state"}
_GATE_OPTIONS = ("dtype", "sample_weight", "standardize")
_RULES: dict[str, tuple[Callable[[Value], bool], str]] = {
    "dtype": (lambda value: value in ("float32", "float64"), "must be 'float32' or 'float64'"),
    "sample_weight": (lambda value: isinstance(value, str), "must name a column of the query"),
    "standardize": (lambda value: isinstance(value, bool), "must be TRUE or FALSE"),
    "warm_start": (lambda value: value is False, "is not supported in SQL: each run starts anew"),
}
_UNSUPPORTED = (
    *("label", "task", "categorical", "test_fraction", "split", "split_by", "time", "series"),
    *("scoring", "strategy", "parallelism", "max_models", "max_runtime_secs"),
)


@dataclass(frozen=True)
class Options:
    given: dict[str, Option]  # under each option's main name
    standardize: bool
    dtype: str | None

    @property
    def parameters(self) -> dict[str, Any]:
        return {key: item.value for key, item in self.given.items() if key not in _GATE_OPTIONS}

    def named_in(self, message: str) -> Option | None:
        """The option that an estimator's complaint is about: the first one that it names."""
        if message.startswith("column"):
            return None
        words = re.findall(r"\w+", message)
        return next((self.given[word] for word in words if word in self.given), None)


def read_options(written: list[Option], kind: ModelType, parameters: Collection[str]) -> Options:
    """Check the names, and the values of the gate's own. The estimator checks its values."""
    # SQL ignores case, and a parameter may be a capital, such as `C`.
    main_names = {name.lower(): name for name in (*parameters, *_GATE_OPTIONS)}
    spellings = _SPELLINGS | kind.spellings
    main_names |= {spelt: name for spelt, name in spellings.items() if name in parameters}

    given: dict[str, Option] = {}
    for option in written:
        key = option.key.text
        if key in _UNSUPPORTED:
            raise StatementError(f"option {key!r} is not supported", option.key.offset)
        if key not in main_names:
            raise StatementError(
                f"unknown option {key!r}{suggestion(key, main_names)};"
                f" the options are {', '.join(sorted(main_names))}",
                option.key.offset,
            )
        earlier = given.setdefault(main_names[key], option)
        if earlier is not option:
            cause = f"option {key!r} repeats {earlier.key.text!r}; keep one"
            raise StatementError(cause, option.key.offset)

    for key, (is_valid, rule) in _RULES.items():
        if key in given and not is_valid(given[key].value):
            raise StatementError(f"{key} {rule}", given[key].key.offset)
    values: dict[str, Any] = {key: option.value for key, option in given.items()}
    return Options(given, values.get("standardize", kind.standardize), values.get("dtype"))
