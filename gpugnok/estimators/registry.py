"""The estimators that exist, found from what each class declares about itself.

Importing this module is quick. The estimators, and scikit-learn, are imported on the first lookup.
"""

import pkgutil
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from gpugnok import estimators

if TYPE_CHECKING:
    from gpugnok.estimators.shared.base import Estimator


class SqlType(NamedTuple):
    """How SQL sees an estimator. A classifier and a regressor may share their names."""

    #: What may follow `TYPE`. An imported model gets the first.
    names: tuple[str, ...]
    task: str
    #: The default of that option.
    standardize: bool = False
    #: Further names for parameters.
    spellings: dict[str, str] = {}  # noqa: RUF012  (never changed)
    #: What `weights` lists for a supervised model: `coef_`, `feature_importances_`, or how much
    #: its outputs change when a column is shuffled.
    weights: Literal["coefficients", "importances", "sensitivities"] | None = None


class ModelType(NamedTuple):
    """What one `TYPE` stands for."""

    classes: "dict[str, type[Estimator]]"  # by task
    standardize: bool
    spellings: dict[str, str]

    def new_estimator(self, task: str) -> Any:
        return self.classes[task]()


@cache
def estimator_classes() -> "dict[str, type[Estimator]]":
    """The public estimators in this package's modules, by the name that model files give them."""
    from gpugnok.estimators.shared.base import Estimator

    return {
        kind._algorithm: kind
        for module in pkgutil.iter_modules(estimators.__path__, f"{estimators.__name__}.")
        for name, kind in vars(import_module(module.name)).items()
        if isinstance(kind, type) and issubclass(kind, Estimator)
        if "_algorithm" in vars(kind) and not name.startswith("_")
    }


@cache
def model_types() -> dict[str, ModelType]:
    """By name, in alphabetical order."""
    found: dict[str, ModelType] = {}
    for _, kind in sorted(estimator_classes().items()):
        if sql := kind._sql:
            for name in sql.names:
                own = found.setdefault(name, ModelType({}, sql.standardize, sql.spellings))
                own.classes[sql.task] = kind
    return dict(sorted(found.items()))


def sql_type(model: Any) -> SqlType | None:
    """None for what is no model in SQL, such as `Moments`."""
    from gpugnok.estimators.shared.base import Estimator

    return model._sql if isinstance(model, Estimator) else None


def weights_kind(model: Any) -> str | None:
    """What `weights` lists for this model, if its task alone does not say."""
    declared = sql_type(model)
    return declared.weights if declared else None
