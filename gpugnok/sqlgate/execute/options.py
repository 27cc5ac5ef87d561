"""`OPTIONS (…)`: which go to the estimator, and which the gate acts on itself."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpugnok.estimators.interface import takes_offset
from gpugnok.estimators.registry import ModelType, model_types
from gpugnok.estimators.shared.tasks import CLASSIFICATION, FORECASTING, REGRESSION, SUPERVISED
from gpugnok.search.scorers import SCORERS
from gpugnok.sqlgate.parse.positions import StatementError, suggestion
from gpugnok.sqlgate.parse.statements import Grid, Option, Span, Value

Rule = tuple[Callable[[Value], bool], str]


def _one_of(*words: str) -> Rule:
    return lambda value: value in words, f"must be {' or '.join(map(repr, words))}"


def _is_names(value: Value) -> bool:
    return all(isinstance(name, str) for name in (value if isinstance(value, list) else [value]))


_COLUMN: Rule = (lambda value: isinstance(value, str), "must name a column of the query")
_COLUMNS: Rule = (_is_names, "must name columns of the query, as in ['a', 'b']")
_FLAG: Rule = (lambda value: isinstance(value, bool), "must be TRUE or FALSE")
#: The options that the gate checks itself. An estimator checks the rest.
_RULES: dict[str, Rule] = {
    **dict.fromkeys(("label", "offset", "sample_weight", "split_by", "time"), _COLUMN),
    **dict.fromkeys(("categorical", "series", "regressors"), _COLUMNS),
    "positive_class": (lambda value: isinstance(value, str | int | float), "must be a label"),
    **dict.fromkeys(("standardize", "verbose"), _FLAG),
    "dtype": _one_of("float32", "float64"),
    "task": _one_of(*SUPERVISED),
    "split": _one_of("random", "time", "group", "custom"),
    "test_fraction": (
        lambda value: type(value) in (int, float) and 0 <= value < 1,  # type: ignore[operator]
        "must be at least 0 and below 1, such as 0.2",
    ),
    "random_state": (
        lambda value: value is None or (type(value) is int and value >= 0),
        "must be a whole number of at least 0, or NULL",
    ),
    "warm_start": (lambda value: value is False, "is not supported in SQL: each run starts anew"),
}
_SPELLINGS = {"max_iters": "max_iter", "seed": "random_state"}
OF_SEARCH = ("scoring", "cv", "strategy", "parallelism", "max_models", "max_runtime_secs")
_OF_EVERY_TYPE = ("random_state", "split", "split_by", "test_fraction", *OF_SEARCH)
_OF_TABLES = ("categorical", "dtype", "sample_weight", "standardize")
#: Boosting's `scoring` parameter has this name, as the option `scoring` is the search's.
_STOPPING_METRIC = "early_stopping_metric"
_TUPLES = ("hidden_layer_sizes", "order", "seasonal_order")


@dataclass(frozen=True)
class Options:
    kind: ModelType
    given: dict[str, Option]  # under each option's main name
    #: Once the rows are read: the features' names, and the index of the positive class.
    features: Sequence[str] = ()
    positive: int = 1

    def get(self, key: str, default: Any = None) -> Any:
        return self.given[key].value if key in self.given else default

    def refusal(self, key: str, cause: str) -> StatementError:
        return StatementError(cause, self.given[key].key.offset)

    def estimator(self, type_name: str, task: str, device: str) -> Any:
        estimator = self.kind.new_estimator(task)
        parameters = {option_of(name): name for name in estimator.get_params()}
        own = _own(self.kind)
        for key in self.given:
            if key not in parameters and key not in own:
                raise self.refusal(key, f"option {key!r} does not apply to {task}")
        values: dict[str, Any] = {"device": device, "random_state": 0}
        if type_name == "sarima" and not {"order", "seasonal_order"} & self.given.keys():
            values["season_length"] = "auto"
        values |= {key: self._parameter(key, self.get(key)) for key in self.given}
        values |= {option_of(key): tried[0] for key, tried in self.grid().items()}
        values.pop("verbose", None)  # the gate draws the bar, and a stored model stays quiet
        return estimator.set_params(
            **{parameters[key]: values[key] for key in values if key in parameters}
        )

    def grid(self) -> dict[str, list[Any]]:
        """By the estimator's names for its parameters."""
        return {
            "scoring" if key == _STOPPING_METRIC else key: [
                self._parameter(key, value) for value in option.value.values
            ]
            for key, option in self.given.items()
            if isinstance(option.value, Grid)
        }

    def oriented(self, key: str, value: Any) -> Any:
        """In SQL a direction is that of the positive class, and in an estimator that of the greater
        label. This turns either into the other."""
        if key != "monotonic_cst" or self.positive == 1:
            return value
        if isinstance(value, dict):
            return {name: self.oriented(key, own) for name, own in value.items()}
        if isinstance(value, list):
            return [self.oriented(key, own) for own in value]
        return -value if value in (-1, 1) and not isinstance(value, bool) else value

    def _parameter(self, key: str, value: Any) -> Any:
        if key == _STOPPING_METRIC and isinstance(value, str):
            return (SCORERS[CLASSIFICATION] | SCORERS[REGRESSION]).get(value, value)
        if key in ("monotonic_cst", "interaction_cst"):
            return self.oriented(key, self._with_feature_names(value))
        return tuple(value) if key in _TUPLES and isinstance(value, list) else value

    def _with_feature_names(self, value: Any) -> Any:
        """Columns as the query spells them, since SQL ignores their case."""
        spellings = {name.lower(): name for name in self.features}

        def spelt(name: Any) -> Any:
            return spellings.get(name.lower(), name) if isinstance(name, str) else name

        if isinstance(value, dict):
            return {spelt(name): own for name, own in value.items()}
        if isinstance(value, list):
            return [[*map(spelt, own)] if isinstance(own, list) else own for own in value]
        return value

    def named_in(self, message: str) -> Option | None:
        """The option that an estimator's complaint is about: the first one that it names."""
        if re.match(r"(weight )?column|(the )?series", message):
            return None
        words = re.findall(r"\w+", message)
        words = [option_of(word) for word in words] if _STOPPING_METRIC in self.given else words
        return next((self.given[word] for word in words if word in self.given), None)


def option_of(parameter: str) -> str:
    return _STOPPING_METRIC if parameter == "scoring" else parameter


def option_names(kind: ModelType) -> dict[str, str]:
    """Each spelling, and the main name. SQL ignores case, and a parameter may be a capital."""
    parameters = [name for task in kind.classes for name in kind.new_estimator(task).get_params()]
    main_names = {name.lower(): name for name in (*map(option_of, parameters), *_own(kind))}
    spellings = _SPELLINGS | kind.spellings
    return main_names | {spelt: name for spelt, name in spellings.items() if name in main_names}


def read_options(written: list[Option], model_type: Span) -> Options:
    name, known = model_type.text.lower(), model_types()
    if (kind := known.get(name)) is None:
        cause = f"unknown model type {name!r}{suggestion(name, known)}; the types are"
        raise StatementError(f"{cause} {', '.join(map(repr, known))}", model_type.offset)
    main_names = option_names(kind)
    given: dict[str, Option] = {}
    for option in written:
        key, offset = option.key.text, option.key.offset
        if key not in main_names:
            raise StatementError(
                f"unknown option {key!r}{suggestion(key, main_names)};"
                f" the options of this type are {', '.join(sorted(main_names))}",
                offset,
            )
        earlier = given.setdefault(main_names[key], option)
        if earlier is not option:
            raise StatementError(f"option {key!r} repeats {earlier.key.text!r}; keep one", offset)
        if isinstance(option.value, Grid):
            if main_names[key] in (*_RULES, *OF_SEARCH, "device", "partitions"):
                raise StatementError(f"a search cannot vary {key}; give one value", offset)
        elif (rule := _RULES.get(main_names[key])) and not rule[0](option.value):
            raise StatementError(f"{key} {rule[1]}", offset)
    options = Options(kind, given)
    usable = ("cv", "scoring") if "cv" in given else ()
    if (idle := [key for key in OF_SEARCH if key in given.keys() - usable]) and not options.grid():
        raise options.refusal(idle[0], f"{idle[0]} is for a search; write GRID(…) for some option")
    return options


def _own(kind: ModelType) -> tuple[str, ...]:
    if FORECASTING in kind.classes:
        return (*_OF_EVERY_TYPE, "label", "series", "time", "regressors")
    is_supervised = any(task in SUPERVISED for task in kind.classes)
    offset = any(takes_offset(kind.new_estimator(task)) for task in kind.classes)
    own = ("label", "task") * is_supervised + ("positive_class",) * (CLASSIFICATION in kind.classes)
    return (*_OF_EVERY_TYPE, *_OF_TABLES, *own, *("offset",) * offset)
